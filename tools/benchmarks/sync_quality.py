"""Checks that the lossy `sync` modes train as good a model as `exact`, and that two hosts get there sooner than one.

    tools/benchmark sync_quality WORK_FOLDER --rate RATE [--modes local:32 powersgd:16 bf16]

Each run teaches the demo's base its subject, with all weights and prior preservation, on the same images and noise.
`exact` runs on one host, since it gives the same model on two. The others run on two hosts joined at RATE, which
tools/benchmarks/two_hosts.py prints. Quality is the fall in the loss on pictures of the subject that no run has seen.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

import drawn_world as world
import timed_steps
from held_out import HeldOut
from lit_dreambooth.parallel.cost import PERIODS, POWERSGD_RANK
from lit_dreambooth.storage import shipped
from timed_steps import flags, on_one_core, on_two_hosts

EVERY = max(PERIODS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--rate", default="none")
    parser.add_argument("--modes", nargs="+", default=[f"local:{max(PERIODS)}", f"powersgd:{POWERSGD_RANK}"])
    parser.add_argument("--batch", type=int, default=2, help="instance images in a step, over both hosts")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8 * EVERY)
    parser.add_argument("--learning_rate", type=float, default=3e-5)
    args = parser.parse_args()
    work, held_out = args.work.absolute(), HeldOut(shipped.resolve("demo:base"))
    photos = world.write_folder(work / "photos", world.subject_pictures(32, seed=2))

    def curve(mode: str, seed: int, steps: int) -> np.ndarray:
        """Seconds of training and the gain, at each checkpoint."""
        sync, _, setting = mode.partition(":")
        shutil.rmtree(run := work / "run", ignore_errors=True)
        settings = {
            "output_dir": run,
            "seed_everything": seed,
            "sync": sync,
            {"local": "sync_period", "powersgd": "sync_rank"}.get(sync, ""): setting or None,
            "checkpoint_every": EVERY,
            "keep_checkpoints": 1000,
            "samples.prompts": "[]",
            "model.base": "demo:base",
            "model.train_text_encoder": "true",
            "model.learning_rate": args.learning_rate,
            "model.class_image_steps": 10,
            "model.class_image_guidance_scale": 2,
            "data.instance_data": photos,
            "data.class_prompt": "a ball",
            "data.num_class_images": 64,
            "data.global_batch_size": args.batch,
            "data.cache_dir": work / "cache",
            "trainer.accelerator": "cpu",
            "trainer.num_nodes": 1 if mode == "exact" else 2,
            "trainer.max_steps": steps + 1,  # The step after a checkpoint has also waited for the averaging.
        }
        hosts = on_one_core() if mode == "exact" else on_two_hosts(args.rate)
        ends = timed_steps.run(["lit_dreambooth", "fit", *flags(settings)], hosts).ends
        saved = [(step, run / f"checkpoints/step-{step:08d}") for step in range(EVERY, steps + 1, EVERY)]
        return np.array([(ends[step], held_out.gain(folder / "weights.safetensors")) for step, folder in saved])

    count = args.steps // EVERY
    print(f"The base's held-out loss is {held_out.of_base:.4f}. Gains after {count * EVERY} steps:")
    for mode in ("exact", *args.modes):
        more = EVERY * mode.startswith("local")  # So that it can pass the one host's final quality.
        curves = np.array([curve(mode, seed, args.steps + more) for seed in range(args.seeds)])
        seconds, gains = curves.mean(axis=0).T
        if mode == "exact":
            goal = gains[count - 1]
        reached = seconds[gains >= goal]
        each = ", ".join(f"{gain:.4f}" for gain in curves[:, count - 1, 1])
        sooner = f"{reached[0]:.1f} s" if len(reached) else f"not in {seconds[-1]:.1f} s"
        print(f"| {mode} | {gains[count - 1]:.4f} ({each}) | {gains[count - 1] / goal:.1%} | {sooner} |")
        print(f"  by checkpoint: {', '.join(f'{gain:.4f}' for gain in gains)}", flush=True)


if __name__ == "__main__":
    main()
