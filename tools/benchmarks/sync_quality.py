"""Checks that the lossy `sync` modes train as good a model as `exact`.

    tools/benchmark sync_quality WORK_FOLDER [--hosts 2 4 8] [--modes local:32 sparse:32 outer:32 powersgd:16 bf16]

Each run teaches the demo's base its subject, with all weights and prior preservation, on the same images and noise.
A host is a process with one instance and one class image a step. `exact` runs in one process, since it gives the same
model in several. Quality is the fall in the loss on pictures of the subject that no run has seen. `outer` is `sparse`
with an outer optimizer.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

import drawn_world as world
import timed_steps
from held_out import HeldOut
from lit_dreambooth.parallel.sync.cost import PERIODS
from lit_dreambooth.storage import shipped
from timed_steps import flags, on_one_core

OUTER = Path(__file__).with_name("outer_optimizer.py")
LEARNING_RATE = 3e-5


def sync_keys(mode: str) -> dict[str, object]:
    sync, _, setting = mode.partition(":")
    keys: dict[str, object] = {"sync": "sparse" if sync == "outer" else sync}
    return keys | ({"sync_rank" if sync == "powersgd" else "sync_period": setting} if setting else {})


def training_keys(work: Path, seed: int, batch: int, steps: int) -> dict[str, object]:
    """The run's folder is emptied."""
    shutil.rmtree(work / "run", ignore_errors=True)
    return {
        "output_dir": work / "run",
        "seed_everything": seed,
        "checkpoint_every": "null",
        "samples.prompts": "[]",
        "model.base": "demo:base",
        "model.train_text_encoder": "true",
        "model.learning_rate": LEARNING_RATE,
        "model.class_image_steps": 10,
        "model.class_image_guidance_scale": 2,
        "data.instance_data": work / "photos",
        "data.class_prompt": "a ball",
        "data.num_class_images": 64,
        "data.global_batch_size": batch,
        "data.cache_dir": work / "cache",
        "trainer.accelerator": "cpu",
        "trainer.max_steps": steps,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--hosts", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--modes", nargs="+", default=[f"sparse:{max(PERIODS)}"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=256)
    args = parser.parse_args()
    work = args.work.absolute()
    held_out = HeldOut(shipped.resolve("demo:base"))
    world.write_folder(work / "photos", world.subject_pictures(32, seed=2))

    def gain(mode: str, hosts: int, seed: int) -> float:
        ranks = 1 if mode == "exact" else hosts
        keys = training_keys(work, seed, hosts, args.steps) | sync_keys(mode) | {"trainer.devices": ranks}
        start = on_one_core() if ranks == 1 else ["torchrun", f"--nproc-per-node={ranks}", "--no-python"]
        program = OUTER if mode.startswith("outer") else "lit_dreambooth"
        timed_steps.run([program, "fit", *flags(keys)], start)
        return held_out.gain(work / f"run/checkpoints/step-{args.steps:08d}/weights.safetensors")

    print(f"The base's held-out loss is {held_out.of_base:.4f}. Gains after {args.steps} steps:")
    for hosts in args.hosts:
        means = []
        for mode in ("exact", *args.modes):
            gains = [gain(mode, hosts, seed) for seed in range(args.seeds)]
            means.append(np.mean(gains))
            each = ", ".join(f"{one:.4f}" for one in gains)
            print(f"| {hosts} | {mode} | {means[-1]:.4f} ({each}) | {means[-1] / means[0]:.1%} |", flush=True)


if __name__ == "__main__":
    main()
