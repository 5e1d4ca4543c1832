"""Measures what each lossy memory setting costs the model.

    tools/benchmark memory_quality WORK_FOLDER

The demo's base learns its subject with prior preservation, at batch 1, on the same photos with each seed. Quality is
the gain, which is the fall in the loss on pictures of the subject that no run has seen. A LoRA is judged on the plain
base, as it is used. Each setting's mean gain is held against that of the same runs without it.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

import drawn_world as world
from held_out import HeldOut
from lit_dreambooth.storage import shipped
from step_quality import PHOTOS, ROOT, Arm, train

LORA = {"model.lora_rank": 8, "model.learning_rate": 1e-3}
FULL = {"model.train_text_encoder": "true", "model.learning_rate": 3e-5, "trainer.precision": "bf16-mixed"}
TRIALS = {
    "model.quantize": (Arm([world.SQUARE], 128, LORA), ["null", "int8", "fp8", "nf4"]),
    "model.weights_dtype": (Arm([world.SQUARE], 256, FULL), ["fp32", "bf16"]),
}
"""For each key, its runs and its values. The first value loses nothing."""


def gain(arm: Arm, settings: dict[str, object], work: Path) -> float:
    run = work / "run"
    shutil.rmtree(run, ignore_errors=True)
    places = {"output_dir": run, "data.instance_data": work / "photos", "data.cache_dir": work / "cache"}
    train(ROOT, arm, settings | places | {"trainer.max_steps": arm.steps, "trainer.accelerator": "cpu"})
    judge = HeldOut(shipped.resolve("demo:base"))
    if "model.lora_rank" in arm.settings:
        return judge.gain_of_lora(run / "model")
    return judge.gain(run / f"checkpoints/step-{arm.steps:08d}/weights.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--keys", nargs="+", choices=list(TRIALS), default=list(TRIALS))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    work = args.work.absolute()
    world.write_folder(work / "photos", world.subject_pictures(PHOTOS, 2))
    for key in args.keys:
        arm, values = TRIALS[key]
        means = []
        for value in values:
            gains = [gain(arm, {key: value, "seed_everything": seed}, work) for seed in range(args.seeds)]
            means.append(np.mean(gains))
            each = ", ".join(f"{one:.4f}" for one in gains)
            print(f"| `{key}: {value}` | {means[-1]:.4f} ({each}) | {means[-1] / means[0]:.1%} |", flush=True)


if __name__ == "__main__":
    main()
