"""Times how much sooner two hosts on a very slow link reach one host's quality.

    tools/benchmark time_to_quality WORK_FOLDER [--resolution 96]

The base is the demo's with a UNet of twice the width, which first learns the class. A step has two instance and two
class images, so each of two hosts has one of each. On the link, an exact exchange would take 100 times half of one
host's step. The gain is measured every 32 steps, and the curves are the means over the seeds.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import StableDiffusionPipeline
from safetensors.torch import load_file, save_file

import drawn_world as world
import random_models
import timed_steps
from held_out import HeldOut
from lit_dreambooth.parallel.sync.cost import PERIODS
from lit_dreambooth.storage import shipped
from sync_quality import sync_keys, training_keys
from timed_steps import flags, on_one_core, on_two_hosts
from two_hosts import rate_for

EVERY = max(PERIODS)
STEPS = 8 * EVERY
RATIO = 100
PICTURES = 64


def make_base(work: Path, size: tuple[int, int]) -> Path:
    base = work / "base" / "model"
    if base.exists():
        return base
    pipeline = StableDiffusionPipeline.from_pretrained(shipped.resolve("demo:base"))
    torch.manual_seed(0)
    pipeline.unet = random_models.two_level_unet((96, 160), 48, attention_head_dim=4, norm_num_groups=8)
    pipeline.save_pretrained(work / "start")
    settings = {
        "output_dir": base.parent,
        "samples.prompts": "[]",
        "model.base": work / "start",
        "model.learning_rate": 1e-3,
        "model.lr_schedule": "cosine",
        "model.warmup_steps": 20,
        "data.instance_data": world.write_folder(work / "scenes", world.class_pictures(1024, 1, size)),
        "data.resolution": size[0],
        "data.global_batch_size": 8,
        "trainer.accelerator": "cpu",
        "trainer.max_steps": 300,
    }
    timed_steps.run(["lit_dreambooth", "fit", *flags(settings)])
    return base


def mean_weights(checkpoint: Path) -> Path:
    """Hosts that train apart would end with their mean."""
    replicas = [load_file(file) for file in checkpoint.glob("weights*.safetensors")]
    mean = {name: torch.stack([replica[name] for replica in replicas]).mean(0) for name in replicas[0]}
    save_file(mean, path := checkpoint.parent / "mean.safetensors")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--resolution", type=int, default=96)
    args = parser.parse_args()
    work, size = args.work.absolute() / str(args.resolution), (args.resolution, args.resolution)
    base = make_base(work, size)
    held_out = HeldOut(base, world.subject_pictures(PICTURES, 99, size))
    world.write_folder(work / "photos", world.subject_pictures(32, 2, size))
    others = world.write_folder(work / "class", world.class_pictures(64, 3, size))

    def curve(seed: int, rate: str | None) -> np.ndarray:
        """Gives the seconds and the gain at each checkpoint. The seconds include a last average, as a run's end has."""
        steps = STEPS + (EVERY if rate else 0)  # So that two hosts can pass one host's final quality.
        keys = training_keys(work, seed, 2, steps) | sync_keys(f"sparse:{EVERY}" if rate else "exact")
        keys |= {"model.base": base, "data.class_data": others, "data.resolution": size[0]}
        keys |= {"checkpoint_every": EVERY, "keep_checkpoints": 1000, "trainer.num_nodes": 2 if rate else 1}
        timing = timed_steps.run(["lit_dreambooth", "fit", *flags(keys)], on_two_hosts(rate) if rate else on_one_core())
        durations = timing.steps()
        settling = max(durations[-1] - float(np.median(durations)), 0.0)
        points = []
        for step in range(EVERY, steps + 1, EVERY):
            gain = held_out.gain(mean_weights(work / f"run/checkpoints/step-{step:08d}"))
            points.append((timing.ends[step - 1] + (settling if step < steps else 0.0), gain))
        return np.array(points)

    alone = np.mean([curve(seed, None) for seed in range(args.seeds)], axis=0)
    seconds, goal = alone[-1]
    gradient_bytes = (work / "run/checkpoints/mean.safetensors").stat().st_size
    rate = rate_for(gradient_bytes, RATIO * seconds / STEPS / 2)
    print(f"{gradient_bytes / 4e6:.1f} M weights, on {rate}. One host gains {goal:.4f} in {seconds:.1f} s.", flush=True)
    together = np.mean([curve(seed, rate) for seed in range(args.seeds)], axis=0)
    for name, points in (("one host", alone), ("two hosts", together)):
        print(f"{name}: {', '.join(f'{gain:.4f} at {at:.0f} s' for at, gain in points)}")
    if together[:, 1].max() < goal:
        print(f"Two hosts do not reach that in {together[-1, 0]:.1f} s.")
        return
    reached = np.interp(goal, np.maximum.accumulate(together[:, 1]), together[:, 0])
    print(f"Two hosts reach that in {reached:.1f} s, which is {seconds / reached:.2f} times as soon.")


if __name__ == "__main__":
    main()
