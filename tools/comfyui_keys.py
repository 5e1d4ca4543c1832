"""Asks ComfyUI's own code what it makes of a single file and of a LoRA, and prints that as JSON.

    python tools/comfyui_keys.py COMFYUI MODEL.json LORA.json

Run it with a Python that has ComfyUI's requirements. Each JSON file gives the shapes of one file's tensors, by name.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

import torch


def _empty_tensors(path: str) -> dict[str, torch.Tensor]:
    shapes = json.loads(Path(path).read_text())
    return {name: torch.empty(shape, device="meta") if shape else torch.ones(()) for name, shape in shapes.items()}


def main() -> None:
    checkout, model_file, lora_file = sys.argv[1:]
    sys.path.insert(0, checkout)
    import_module("comfy.cli_args").args.cpu = True
    detection, loras = import_module("comfy.model_detection"), import_module("comfy.lora")

    stored = _empty_tensors(model_file)
    config = detection.model_config_from_unet(stored, "")
    if config is None:
        print(json.dumps({"model": None}))
        return
    config.set_inference_dtype(torch.bfloat16, None)
    model = config.get_model(stored, "", device=torch.device("meta"))
    given = {name: tensor.shape for name, tensor in config.process_unet_state_dict(stored).items()}
    wanted = {name: tensor.shape for name, tensor in model.diffusion_model.state_dict().items()}

    lora = _empty_tensors(lora_file)
    patches = loras.load_lora(lora, loras.model_lora_keys_unet(model, {}), log_missing=False)
    weights = model.state_dict()
    found = {
        "model": type(config).__name__,
        "misfits": sorted(name for name in given.keys() | wanted.keys() if given.get(name) != wanted.get(name)),
        "patched": len(patches),
        "unloaded": sorted(set(lora).difference(*(patch.loaded_keys for patch in patches.values()))),
        "misshapen": [
            name
            for name, patch in patches.items()
            if (patch.weights[0] @ patch.weights[1]).shape != weights[name].shape
        ],
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
