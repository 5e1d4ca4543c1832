"""Times this package, its peers and the floor in turn, on one model, set of photos, batch and precision.

    tools/benchmark one_device WORK_FOLDER --script PATH/TO/train_dreambooth.py

The peers need torchvision. For a fair race, run this in an environment that has it, so that all share one torch.
It uses a GPU where there is one. At SD 1.5's size a CPU needs 19 GiB, and nothing else may run.
"""

import argparse
import os
import statistics
import sys
from pathlib import Path

import timed_steps
from contestants import Task, model_folder, photo_folders
from gpu_check.results import record
from timed_steps import Timing


def table(results: dict[str, list[Timing]], warm_up: int) -> None:
    steps = {name: [step for run in runs for step in run.steps(warm_up)] for name, runs in results.items()}
    figures = {
        name: (
            statistics.median(steps[name]),
            statistics.median(run.seconds for run in runs),
            max(run.peak_bytes for run in runs) / 2**30,
        )
        for name, runs in results.items()
    }
    print("\n| | s a step (range) | x ours | whole run, s | x ours | peak GiB | x ours |\n" + "|---" * 7 + "|")
    for name, (step, whole, peak) in figures.items():
        ratios = [f"{value / ours:.2f}" for value, ours in zip(figures[name], figures["ours"], strict=True)]
        spread = f"{step:.3g} ({min(steps[name]):.3g} to {max(steps[name]):.3g})"
        print(f"| {name} | {spread} | {ratios[0]} | {whole:.0f} | {ratios[1]} | {peak:.1f} | {ratios[2]} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--script", type=Path, help="diffusers' examples/dreambooth/train_dreambooth.py")
    parser.add_argument("--kohya", type=Path, help="a checkout of kohya's sd-scripts")
    parser.add_argument("--kohya_python", default=sys.executable, help="the Python that has its requirements")
    parser.add_argument("--model", default="sd15", help="sd15 or small, with random weights; or a diffusers folder")
    parser.add_argument("--photos", type=Path, help="a folder of photos (default: five drawn ones)")
    parser.add_argument("--resolution", type=int, default=512)
    parser.add_argument("--batch", type=int, default=1, help="instance images in a step")
    parser.add_argument("--precision", choices=["no", "bf16", "fp16"], help="default: bf16 on a GPU")
    parser.add_argument("--lora_rank", type=int, help="train a LoRA")
    parser.add_argument("--compile", action="store_true", help="also time this package with model.compile")
    parser.add_argument("--steps", type=int, help="timed in each run (default: 4; GPU: 100)")
    parser.add_argument("--warm_up", type=int, default=3, help="steps before those")
    parser.add_argument("--rounds", type=int, default=2, help="every other one is in reverse order")
    args = parser.parse_args()
    # For all contestants. On a CPU, faulting in fresh pages otherwise takes a third of a step, and varies widely.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    work = args.work.absolute()
    base = model_folder(work, args.model)

    import torch

    on_gpu = torch.cuda.is_available()
    steps = args.warm_up + (args.steps or (100 if on_gpu else 4))
    precision = args.precision or ("bf16" if on_gpu else "no")
    folders = photo_folders(work, args.photos)
    task = Task(base, *folders, work / "out", args.resolution, steps, args.batch, precision, on_gpu, args.lora_rank)
    contestants = {"ours": lambda: timed_steps.run(task.ours()), "floor": lambda: timed_steps.run(task.floor())}
    if args.compile:
        contestants["ours, compiled"] = lambda: timed_steps.run(task.ours(**{"model.compile": "true"}))
    if args.script:
        contestants["diffusers"] = lambda: timed_steps.run(task.diffusers(args.script))
    if args.kohya:
        contestants["kohya"] = lambda: timed_steps.run(task.kohya(args.kohya), python=args.kohya_python)

    print(f"torch {torch.__version__}, {'GPU' if on_gpu else f'{torch.get_num_threads()} threads'}: {task}")
    results: dict[str, list[Timing]] = {name: [] for name in contestants}
    for number in range(args.rounds):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            task.fresh()
            results[name].append(timing := contestants[name]())
            print(f"{name}: {', '.join(f'{step:.3g}' for step in timing.steps(1)[:12])} s", flush=True)
            median = statistics.median(timing.steps(args.warm_up))
            record(**{name: f"{median:.3g} s a step, {timing.peak_bytes / 1e9:.1f} GB"})
    task.fresh()
    table(results, args.warm_up)


if __name__ == "__main__":
    main()
