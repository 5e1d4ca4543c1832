"""Holds the gain over one device that a run on two prints against real runs on one.

    tools/benchmark speed_report WORK_FOLDER

A device is one core. The run on one device takes the same images in a step as that on two.
"""

import argparse
import re
import statistics
from pathlib import Path

import timed_steps
from contestants import Task, model_folder, photo_folders
from lit_dreambooth.callbacks.throughput import WARM_UP_STEPS
from timed_steps import on_one_core, on_two_hosts

# The model, its resolution, the steps, and the settings on two devices.
CASES: dict[str, tuple[str, int, int, dict[str, object]]] = {
    "compute-bound": ("small", 256, 20, {}),
    "host-bound": ("narrow", 64, 40, {}),
    "FSDP": ("small", 256, 20, {"trainer.strategy": "fsdp"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    work = args.work.absolute()
    for name in args.only:
        model, resolution, steps, settings = CASES[name]
        task = Task(model_folder(work, model), *photo_folders(work, None), work / "out", resolution, steps)
        one = timed_steps.run(task.fresh(batch=2).ours(1), on_one_core())
        two = timed_steps.run(task.fresh().ours(2, **settings), on_two_hosts("none"))
        (printed,) = map(float, re.findall(r"on one \(([\d.]+) times\)", two.log))
        real = statistics.mean(one.steps(WARM_UP_STEPS)) / statistics.mean(two.steps(WARM_UP_STEPS))
        waits = "yes" if "waits for the CPU" in two.log else "no"
        print(f"| {name} | {printed:.2f} | {real:.2f} | {printed / real - 1:+.0%} | {waits} |", flush=True)


if __name__ == "__main__":
    main()
