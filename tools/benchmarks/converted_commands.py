"""Trains the demo's base with diffusers' script and with the config that `convert` makes of the same command.

tools/benchmark converted_commands WORK_FOLDER --script PATH/TO/train_dreambooth.py
"""

import argparse
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import drawn_world as world
from held_out import HeldOut
from lit_dreambooth.storage import shipped
from timed_steps import flags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--script", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(8))
    args = parser.parse_args()
    work, base, rng = args.work.absolute(), shipped.resolve("demo:base"), np.random.default_rng(0)
    photos = world.write_folder(work / "photos", world.subject_pictures(32, seed=2))
    others = world.write_folder(work / "class", [world.draw_scene(rng, "ball") for _ in range(32)])
    for caption in (*photos.glob("*.txt"), *others.glob("*.txt")):  # The script takes every file for an image.
        caption.unlink()
    options = {"pretrained_model_name_or_path": base, "output_dir": work / "run", "resolution": world.SIZE}
    options |= {"instance_data_dir": photos, "instance_prompt": "a sks ball", "with_prior_preservation": True}
    options |= {"class_data_dir": others, "class_prompt": "a ball", "num_class_images": 32, "train_batch_size": 2}
    options |= {"learning_rate": 1e-4, "lr_scheduler": "linear", "lr_warmup_steps": 20, "max_train_steps": 200}
    ours, held_out = [sys.executable, "-m", "lit_dreambooth"], HeldOut(base)
    losses: dict[str, list[float]] = {"the script": [], "converted": []}
    for seed in args.seeds:
        theirs = [sys.executable, str(args.script), *flags({**options, "seed": seed})]
        config = subprocess.check_output([*ours, "convert", "-"], input=shlex.join(theirs).encode())
        (work / "converted.yaml").write_bytes(config)
        converted = [*ours, "fit", "--config", work / "converted.yaml", "--trainer.accelerator=cpu"]
        for name, command, model in (("the script", theirs, "run"), ("converted", converted, "run/model")):
            shutil.rmtree(work / "run", ignore_errors=True)
            subprocess.run(command, check=True, capture_output=True)
            gain = held_out.gain(work / model / "unet/diffusion_pytorch_model.safetensors", "unet.")
            losses[name].append(held_out.of_base - gain)
    print(f"The base's held-out loss is {held_out.of_base:.4f}.")
    for name, values in losses.items():
        each = ", ".join(f"{value:.4f}" for value in values)
        print(f"| {name} | {np.mean(values):.4f} | {np.std(values, ddof=1):.4f} | {each} |")


if __name__ == "__main__":
    main()
