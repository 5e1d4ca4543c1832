"""Trains a recipe at one image a step on one GPU and on all of them, and compares the losses and the times."""

import argparse
import csv
import shutil
import statistics
import sys
from pathlib import Path

import torch

import timed_steps
from contestants import PROMPT, photo_folders
from gpu_check.bases import Base
from gpu_check.results import record, skip
from timed_steps import flags

STEPS = 100
"""A run of this length records CUDA graphs by itself."""
WARM_UP_STEPS = 30
COMPARED_STEPS = 14
LOSS_TOLERANCE = 0.02
SMALL = {"trainer.accelerator": "cpu", "trainer.max_steps": 3, "data.resolution": 64, "model.max_caption_tokens": 64}


def _losses(run: Path) -> torch.Tensor:
    with (run / "metrics.csv").open() as file:
        return torch.tensor([float(row["train/loss"]) for row in csv.DictReader(file)][:COMPARED_STEPS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("model", help="a name that tools/true_size.py knows")
    parser.add_argument("--rehearse", action="store_true", help="run on two CPU processes, at a small width")
    own = parser.parse_args()
    devices = 2 if own.rehearse else torch.cuda.device_count()
    if devices < 2:
        skip("it needs several GPUs")
    folder = own.scratch / "splitting"
    shutil.rmtree(folder, ignore_errors=True)
    settings = {
        "config": f"{own.model}-lora",
        "model.base": Base(own.scratch, own.model, own.rehearse, {}).without_weights(),
        "data.instance_data": photo_folders(folder, None)[0],
        "data.instance_prompt": PROMPT,
        "data.buckets": "false",
        "data.cache_dir": folder / "cache",
        "samples.prompts": "[]",
        "trainer.max_steps": STEPS,
        **(SMALL if own.rehearse else {}),
    }
    seconds = {}
    for count in (1, devices):
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", "--no-python"]
        launcher.insert(3, "--master-addr=127.0.0.1")
        arguments = flags(settings | {"output_dir": folder / str(count), "trainer.devices": count})
        timing = timed_steps.run(["lit_dreambooth", "fit", *arguments], launcher, HOLES_AS_NOISE="1")
        print(timing.log, flush=True)
        seconds[count] = statistics.median(timing.steps(1 if own.rehearse else WARM_UP_STEPS))
        record(**{f"seconds_on_{count}": seconds[count]})
    alone, split = (_losses(folder / str(count)) for count in (1, devices))
    shutil.rmtree(folder)
    apart = float(((alone - split) / alone).abs().max())
    record(speed_up=seconds[1] / seconds[devices], loss_apart=apart)
    if not apart <= LOSS_TOLERANCE:
        sys.exit(f"On {devices} GPUs a loss is off by {apart:.1%}.")
    if " off (" in timing.log:
        sys.exit("A shortcut fell back.")


if __name__ == "__main__":
    main()
