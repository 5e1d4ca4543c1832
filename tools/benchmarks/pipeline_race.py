"""Times full training of a transformer on two hosts with a slow link, under DDP, FSDP and as a pipeline.

    tools/benchmark pipeline_race WORK_FOLDER [--rate 200mbit] [--resolution 64]

A host is one core. The model has FLUX.1's layout and random weights. A step has four instance and four class images.
"""

import argparse
import re
import statistics
from pathlib import Path

import torch
from diffusers import FluxTransformer2DModel

import random_models
import timed_steps
from contestants import Task, photo_folders
from timed_steps import on_one_core, on_two_hosts

WARM_UP = 2
STEPS = 6
SIZES = {"num_layers": 4, "num_single_layers": 8, "num_attention_heads": 4, "attention_head_dim": 64}


def make_model(folder: Path) -> int:
    """Gives its number of weights."""
    pipeline = random_models.tiny("flux")
    torch.manual_seed(0)
    config = pipeline.transformer.config
    pipeline.transformer = FluxTransformer2DModel.from_config(config, **SIZES, axes_dims_rope=(8, 28, 28))
    pipeline.save_pretrained(folder)
    return int(pipeline.transformer.num_parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--rate", default="200mbit")
    parser.add_argument("--resolution", type=int, default=64)
    args = parser.parse_args()
    work = args.work.absolute()
    print(f"{make_model(work / 'flux') / 1e6:.1f} M weights, on {args.rate}", flush=True)
    task = Task(work / "flux", *photo_folders(work, None), work / "out", args.resolution, STEPS, batch=2)
    alone = statistics.mean(timed_steps.run(task.fresh(batch=4).ours(1), on_one_core()).steps(WARM_UP))
    print(f"| one host | {alone:.2f} | 1.00 |", flush=True)
    for strategy in ("ddp", "fsdp", "pipeline"):
        command = task.fresh().ours(2, **{"trainer.strategy": strategy})
        timing = timed_steps.run(command, on_two_hosts(args.rate))
        seconds = statistics.mean(timing.steps(WARM_UP))
        print(
            f"| `{strategy}` | {seconds:.2f} | {alone / seconds:.2f} |", *re.findall("Speed:.*", timing.log), flush=True
        )


if __name__ == "__main__":
    main()
