"""Checks that this checkout's faster step trains as good a model as another checkout's step.

    tools/benchmark step_quality WORK_FOLDER --against CHECKOUT [--arms pairs plain16]

Both checkouts teach the demo's base its subject with prior preservation, at batch 1, on the same photos and seeds.
Quality is the gain, which is the fall in the loss on pictures of the subject that no run has seen. The target is a
mean gain within 3% of the other checkout's. The loss on true pictures of the class is printed too, since that is what
the class images are for.

pairs     All weights in fp32 on the CPU, with landscape and portrait photos. Release 0.1 generates square class images
          for them, and this checkout generates and pairs class images of their shapes.
plain16   A LoRA in bf16-mixed on the twin, with square photos. Release 0.1 runs the base under CUDA's autocast lists,
          and this checkout runs it in plain 16 bits.
"""

import argparse
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import drawn_world as world
from held_out import PICTURES, HeldOut
from lit_dreambooth.storage import shipped
from timed_steps import flags

ROOT = Path(__file__).resolve().parents[2]
PHOTOS = 32
TOLERANCE = 0.03
SHARED = {
    "samples.prompts": "[]",
    "model.base": "demo:base",
    "model.class_image_steps": 10,
    "model.class_image_guidance_scale": 2,
    "data.class_prompt": "a ball",
    "data.num_class_images": 64,
    "data.global_batch_size": 1,
}


@dataclass(frozen=True)
class Arm:
    sizes: list[world.Size]
    """The photos have these sizes in equal numbers. Each is a bucket's, so nothing is cropped."""
    steps: int
    settings: dict[str, object]
    is_lora_on_twin: bool = False


ARMS = {
    "pairs": Arm(
        sizes=[(36, 28), (28, 36)],
        steps=256,
        settings={"model.train_text_encoder": "true", "model.learning_rate": 3e-5, "trainer.accelerator": "cpu"},
    ),
    "plain16": Arm(
        sizes=[world.SQUARE],
        steps=128,
        settings={"model.lora_rank": 8, "model.learning_rate": 1e-3, "trainer.precision": "bf16-mixed"},
        is_lora_on_twin=True,
    ),
}


def train(checkout: Path, arm: Arm, settings: dict[str, object]) -> None:
    program = [str(Path(__file__).with_name("on_twin.py"))] if arm.is_lora_on_twin else ["-m", "lit_dreambooth"]
    command = [sys.executable, *program, "fit", *flags(SHARED | arm.settings | settings)]
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr[-4000:]}\nThis failed in {checkout}: {' '.join(command)}")
    if arm.is_lora_on_twin:
        print(f"  {checkout} ran {int(done.stdout.split()[-1]):,} operators on the twin.", flush=True)


def mean_gain(judges: list[HeldOut], arm: Arm, run: Path) -> float:
    if arm.is_lora_on_twin:
        return float(np.mean([judge.gain_of_lora(run / "model") for judge in judges]))
    weights = run / f"checkpoints/step-{arm.steps:08d}/weights.safetensors"
    return float(np.mean([judge.gain(weights) for judge in judges]))


def compare(name: str, work: Path, other: Path, seeds: int) -> bool:
    """Prints an arm's table, and says whether it meets the target."""
    arm = ARMS[name]
    base = shipped.resolve("demo:base")
    pictures = []
    subject_judges = []
    class_judges = []
    for number, size in enumerate(arm.sizes):
        held_out = PICTURES // len(arm.sizes)
        pictures += world.subject_pictures(PHOTOS // len(arm.sizes), 2 + number, size)
        subject_judges.append(HeldOut(base, world.subject_pictures(held_out, 99 + number, size)))
        class_judges.append(HeldOut(base, world.class_pictures(held_out, 199 + number, size)))
    photos = world.write_folder(work / "photos", pictures)
    subject_loss = np.mean([judge.of_base for judge in subject_judges])
    class_loss = np.mean([judge.of_base for judge in class_judges])
    print(
        f"{name}: the base's held-out loss is {subject_loss:.4f} for the subject, and {class_loss:.4f} for the class."
    )

    means = {}
    for label, checkout in {"other": other, "this": ROOT}.items():
        gains = []
        class_losses = []
        for seed in range(seeds):
            run = work / "run"
            shutil.rmtree(run, ignore_errors=True)
            places = {"output_dir": run, "data.instance_data": photos, "data.cache_dir": work / f"cache-{label}"}
            train(checkout, arm, places | {"seed_everything": seed, "trainer.max_steps": arm.steps})
            gains.append(mean_gain(subject_judges, arm, run))
            class_losses.append(class_loss - mean_gain(class_judges, arm, run))
        means[label] = np.mean(gains)
        each = ", ".join(f"{gain:.4f}" for gain in gains)
        print(f"| {label} | gain {means[label]:.4f} ({each}) | class loss {np.mean(class_losses):.4f} |", flush=True)
    ratio = means["this"] / means["other"]
    is_met = bool(abs(ratio - 1) <= TOLERANCE)
    print(f"This checkout has {ratio:.1%} of the other's gain, {'within' if is_met else 'beyond'} {TOLERANCE:.0%}.")
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--against", type=Path, required=True, metavar="CHECKOUT", help="the other checkout's root")
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if not (args.against / "lit_dreambooth/__main__.py").is_file():
        parser.error(f"{args.against} is no checkout of lit-dreambooth. Make one with `git worktree add`.")
    met = [compare(name, args.work.absolute() / name, args.against.absolute(), args.seeds) for name in args.arms]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
