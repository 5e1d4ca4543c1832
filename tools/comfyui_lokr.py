"""Has ComfyUI's own code apply a LoKr's file to a denoiser's weights, and prints as JSON how near it comes to ours.

    python tools/comfyui_lokr.py COMFYUI LOKR.safetensors BASE.safetensors MERGED.safetensors

The last two are the denoiser in diffusers' names. Run it with a Python that has ComfyUI's requirements.
"""

import json
import sys
from importlib import import_module

from safetensors.torch import load_file


def main() -> None:
    checkout, *files = sys.argv[1:]
    sys.path.insert(0, checkout)
    import_module("comfy.cli_args").args.cpu = True
    loras = import_module("comfy.lora")
    lokr, base, merged = map(load_file, files)
    # These are ComfyUI's names for a layer of diffusers'.
    stems = {name.removesuffix(".weight").replace(".", "_"): name for name in base if name.endswith(".weight")}
    patches = loras.load_lora(
        lokr, {f"{start}_{stem}": name for stem, name in stems.items() for start in ("lycoris", "lora_unet")}
    )
    patched = {
        name: loras.calculate_weight([(1.0, patch, 1.0, None, None)], base[name].clone(), name)
        for name, patch in patches.items()
    }
    found = {
        "patched": len(patches),
        "unloaded": sorted(set(lokr).difference(*(patch.loaded_keys for patch in patches.values()))),
        "largest_error": max((patched.get(name, base[name]) - merged[name]).abs().max().item() for name in base),
        "largest_change": max((base[name] - merged[name]).abs().max().item() for name in base),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
