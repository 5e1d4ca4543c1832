"""Takes recipes through a whole run at true size on the null GPU, and prints what torch's allocator reserved.

    .venv-cuda/bin/python tools/peak_memory.py RECIPE... [--gpu NAME...] [--host GB] [-- FLAGS OF FIT]

Nothing is downloaded, and no GPU is needed. A run makes class images, caches, trains on five buckets with prior
preservation, samples and exports. Its base is a folder of holes, and its photos are crops of those in --photos.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from PIL import Image, ImageOps

from lit_dreambooth.system import console

console.start()
sys.path.append(str(Path(__file__).parent / "rigs"))

import null_gpu  # noqa: E402
import true_size  # noqa: E402

ROOT = Path(__file__).resolve().parent.parent
PHOTOS = ROOT.parent / "shared/photos/dog"
GIB = 2**30
SHAPES = ((1216, 832), (1344, 768), (896, 1152), (832, 1216), (1024, 1024))
LAYOUTS = {
    "sd15": "sd15",
    "sdxl": "sdxl",
    "sd3": "sd35",
    "flux": "flux",
    "flux2-klein": "flux2-klein",
    "flux2-dev": "flux2-dev",
    "flux3-klein": "flux3-klein",
    "z-image": "z-image",
    "qwen-image": "qwen-image",
    "qwen-image-21": "qwen-image-21",
    **{name: name for name in ("krea2", "chroma", "anima", "flux-kontext", "qwen-image-edit")},
}
"""A recipe's name begins with one of these, and `true_size` knows its base by the other name."""
SHORTENED = (
    "--data.instance_prompt=a photo of sks dog",
    "--model.class_image_steps=1",
    "--samples.steps=1",
    "--model.frozen_lora=null",  # Only its file has its shapes.
    "--model.train_distilled=true",
)
"""These keep every stage, and all that decides a stage's memory."""


def layout_of(recipe: str) -> str:
    return LAYOUTS[max((start for start in LAYOUTS if recipe.startswith(f"{start}-")), key=len)]


def edits(recipe: str) -> bool:
    """Such a recipe is measured with one reference of each photo's shape."""
    return "-edit-" in recipe or "-kontext-" in recipe


def _crops(photos: Path, folder: Path) -> Path:
    folder.mkdir()
    for file, shape in zip(sorted(photos.glob("*.jpg")), SHAPES, strict=False):
        with Image.open(file) as photo:
            ImageOps.fit(photo, shape).save(folder / file.name)
    return folder


def measure(
    recipe: str,
    machine: null_gpu.Machine,
    flags: Sequence[str] = (),
    host_gib: float = 64,
    photos: Path = PHOTOS,
    steps_per_bucket: int = 2,
    **layout: Any,
) -> dict[str, Any]:
    """Gives what null_gpu/recipe.py finds. The other arguments are those of `true_size.write`."""
    name = layout_of(recipe)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        has_bf16 = int(null_gpu.settings(machine)["NULL_GPU_CAPABILITY"]) >= 80
        base = true_size.write(name, folder / "base", stored_as="BF16" if has_bf16 else "F16", **layout)
        command = [sys.executable, "-m", "null_gpu.recipe", folder / "found.json", f"--host={host_gib}"]
        command += [f"--buckets={len(SHAPES)}", f"--steps_per_bucket={steps_per_bucket}", f"--config={recipe}"]
        command += [f"--model.base={base}", f"--data.instance_data={_crops(photos, folder / 'photos')}"]
        command += [f"--output_dir={folder / 'run'}", f"--data.cache_dir={folder / 'cache'}", *SHORTENED]
        if yaml.safe_load((ROOT / f"configs/{recipe}.yaml").read_text()).get("samples", {}).get("base"):
            command.append(f"--samples.base={base}")
        if edits(recipe):
            command.append(f"--data.reference_data={_crops(photos, folder / 'before')}")
        else:
            command += ["--data.class_prompt=a photo of a dog", "--data.num_class_images=2"]
        environment = os.environ | null_gpu.environment(machine) | {"HF_HUB_OFFLINE": "1"}
        subprocess.run([*command, *flags], env=environment, stdout=sys.stderr, check=True)
        return json.loads((folder / "found.json").read_text())


def describe(found: dict[str, Any]) -> str:
    if "refusal" in found:
        return f"refused: {found['refusal']}"
    reserved, predicted, on_host = (found[f"{name}_bytes"] / GIB for name in ("reserved", "predicted", "host"))
    return (
        f"{found['plan']}, peak {reserved:.1f} GB, predicted {predicted:.1f} ({predicted / reserved - 1:+.1%}), "
        f"offloaded {on_host:.1f}, {found['compiled_blocks']} compiled blocks, {found['replayed_passes']} replays"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="+", metavar="RECIPE")
    parser.add_argument("--gpu", nargs="+", default=["RTX4090"], help="names that doctor takes; each gives a line")
    parser.add_argument("--host", type=float, default=64, help="the host's RAM in GB")
    parser.add_argument("--desktop", type=float, default=0, help="other programs hold so many GB of the GPU")
    parser.add_argument("--photos", type=Path, default=PHOTOS, help="a folder with five .jpg files")
    parser.add_argument("--json", action="store_true", help="print all findings")
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    args = parser.parse_args(own)
    if reason := null_gpu.why_unavailable():
        sys.exit(f"Cannot run: {reason}. `tools/test-null-gpu` makes such an environment.")
    for recipe in args.recipes:
        for name in args.gpu:
            machine = null_gpu.Machine(name, desktop_gib=args.desktop, is_unbacked=True)
            found = measure(recipe, machine, sys.argv[len(own) + 2 :], args.host, args.photos)
            print(f"{recipe} on {name}: {json.dumps(found) if args.json else describe(found)}", flush=True)


if __name__ == "__main__":
    main()
