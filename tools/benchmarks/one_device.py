"""Races this package against its peers and the floor, on one model, set of photos, batch and precision.

    tools/benchmark one_device WORK_FOLDER --script PATH/TO/train_dreambooth.py
    tools/benchmark one_device WORK_FOLDER --host_bound --checkout PATH/TO/ANOTHER/CHECKOUT

The contestants take turns until each ratio's 95% confidence interval is within 5%. The peers need torchvision. For a
fair race, run this in an environment that has it, so that all share one torch. It uses a GPU where there is one. At
SD 1.5's size a CPU needs 19 GiB, and nothing else may run.
"""

import argparse
import os
import shutil
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from contestants import SHAPES, Task, model_folder, shaped_photo_folders
from gpu_check.results import record
from race import MAX_STEPS, Contestant, Race

HOST_BOUND = {"model": "narrow", "resolution": 64, "precision": "bf16", "lora_rank": 4, "steps": 8, "warm_up": 8}
ON_GPU = {"precision": "bf16", "steps": 20, "warm_up": 16}
"""The warm-up lets each of two shapes be recorded as a CUDA graph, and checked."""


def cpu_has_bf16() -> bool:
    """Without these instructions torch emulates it, at a fraction of fp32's speed."""
    return bool({"avx512_bf16", "amx_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split()))


def _target(text: str) -> tuple[str, float]:
    name, _, ratio = text.partition("=")
    return name, float(ratio)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    add = parser.add_argument_group("contestants").add_argument
    add("--script", type=Path, help="diffusers' examples/dreambooth/train_dreambooth.py, with its siblings beside it")
    add("--kohya", type=Path, help="a checkout of kohya's sd-scripts, for SD 1.5 at its true size")
    add("--kohya_python", default=sys.executable, help="the Python that has its requirements")
    add("--checkout", type=Path, help="another checkout of this package")
    add("--compile", action="store_true", help="also time this package with model.compile")
    add("--no_floor", action="store_true", help="leave out the floor")
    add = parser.add_argument_group("task").add_argument
    add("--host_bound", action="store_true", help="a bf16 LoRA on the narrow model at 64 px: its time is all overhead")
    add("--model", default="sd15", help="sd15, small or narrow, with random weights; or a folder of SD or SDXL")
    add("--photos", type=Path, help="a folder of photos, which are cropped to the shapes (default: four drawn ones)")
    add("--shapes", choices=SHAPES, default="mixed", help="mixed is half landscape and half portrait")
    add("--resolution", type=_positive, default=512)
    add("--batch", type=_positive, default=1, help="instance images in a step")
    add("--precision", choices=["no", "bf16", "fp16"], help="default: bf16 where the processor has it")
    add("--lora_rank", type=_positive, help="train a LoRA")
    add = parser.add_argument_group("race").add_argument
    add("--steps", type=_positive, default=2, help="timed in each turn (default: 2; GPU: 20)")
    add("--warm_up", type=_positive, default=2, help="steps before a process's first turn (default: 2; GPU: 16)")
    add("--minutes", type=float, default=60, help="the time limit, which the first round may exceed (default: 60)")
    add("--rounds", type=_positive, help="the most turns that a contestant gets")
    add("--turns", choices=["steps", "runs"], help="with runs, each turn is a new process (default: steps if all fit)")
    add("--target", type=_target, action="append", default=[], metavar="NAME=RATIO", help="say whether it is met")
    parser.set_defaults(precision="bf16" if cpu_has_bf16() else "no")
    if torch.cuda.is_available():
        parser.set_defaults(**ON_GPU)
    if parser.parse_args(argv).host_bound:
        parser.set_defaults(**HOST_BOUND)
    args = parser.parse_args(argv)
    for given, needed in ((args.checkout, "lit_dreambooth/__main__.py"), (args.kohya, "train_network.py")):
        if given and not (given / needed).is_file():
            parser.error(f"{given} is not the right checkout, since it has no {needed}")
    if args.script and not args.script.is_file():
        parser.error(f"there is no script {args.script}")
    if args.warm_up + args.steps > MAX_STEPS:
        parser.error(f"--warm_up and --steps may be {MAX_STEPS} together")
    return args


def contestants(args: argparse.Namespace, task: Task) -> list[Contestant]:
    def own(name: str) -> Task:
        """Gives the task in an empty folder of that contestant's."""
        return replace(task, out=task.out / name).fresh()

    def package(name: str, compiles: bool = False, graphs: bool = task.on_gpu) -> list[str]:
        # The cache outlives a run, so that whole runs in turn encode the photos once.
        settings = {"data.cache_dir": task.out / f"{name}-cache", "model.compile": str(compiles).lower()}
        if graphs:
            settings["model.cuda_graphs"] = "true"
        return own(name).ours(**settings)

    found = [Contestant("ours", lambda: package("ours"))]
    if args.compile:
        found.append(Contestant("compiled", lambda: package("compiled", compiles=True)))
    if args.checkout:
        path = {"PYTHONPATH": os.pathsep.join([str(args.checkout.absolute()), *sys.path])}
        found.append(Contestant("checkout", lambda: package("checkout", graphs=False), environment=path))
    if not args.no_floor:
        found.append(Contestant("floor", task.floor))
    if args.script:
        found.append(Contestant("diffusers", lambda: own("diffusers").diffusers(args.script)))
    if args.kohya:
        copies = task.out / "kohya-photos"  # It writes its cache beside the photos, where diffusers' script would fail.
        photos = shutil.copytree(task.photos, copies / "instance" / task.photos.name)
        class_photos = shutil.copytree(task.class_photos, copies / "class" / task.class_photos.name)

        def kohya() -> list[str]:
            return replace(own("kohya"), photos=photos, class_photos=class_photos).kohya(args.kohya)

        found.append(Contestant("kohya", kohya, args.kohya_python))
    return found


def report_round(race: Race, targets: dict[str, float]) -> None:
    times = ", ".join(f"{one.name} {one.times[-1]:.3g}" for one in race.contestants)
    print(f"round {len(race.contestants[0].times)}: {times} s a step", flush=True)
    for one in race.contestants:
        record(**{one.name: f"{statistics.mean(one.times):.3g} s a step, {one.peak_bytes / 1e9:.1f} GB"})
    for name, ratio in race.ratios().items():
        record(**{f"{name}_ratio": str(ratio)})
        if name in targets:
            record(**{f"{name}_target": f"{targets[name]:g} times, {ratio.verdict(targets[name])}"})


def print_table(race: Race, targets: dict[str, float]) -> None:
    ratios = race.ratios()
    print("\n| | s a step (range of turns) | x ours (95% interval) | peak GiB | trained weights |\n" + "|---" * 5 + "|")
    for one in race.contestants:
        step = f"{statistics.mean(one.times):.3g} ({min(one.times):.3g} to {max(one.times):.3g})"
        print(f"| {one.name} | {step} | {ratios.get(one.name, 1)} | {one.peak_bytes / 2**30:.1f} | {one.trained:,} |")
    turns = "in processes that stayed alive" if race.stay_alive else "each turn a run of its own"
    print(f"\nRounds: {len(race.contestants[0].times)}, {turns}. Steps in a turn: {race.steps}.")
    for one in race.contestants:
        print(f"Start and warm-up of {one.name}: {', '.join(f'{seconds:.0f} s' for seconds in one.starts)}.")
    for name, target in targets.items():
        print(f"The target of {target:g} times against {name} is {ratios[name].verdict(target)}.")


def main(argv: Sequence[str] | None = None) -> None:
    args = _arguments(argv)
    # For all contestants. On a CPU, faulting in fresh pages otherwise takes a third of a step, and varies widely.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    work = args.work.absolute()
    on_gpu = torch.cuda.is_available()
    folders = shaped_photo_folders(work, args.photos, args.shapes, args.resolution, args.batch)
    task = Task(model_folder(work, args.model), *folders, work / "out", args.resolution, MAX_STEPS).fresh(
        batch=args.batch, precision=args.precision, on_gpu=on_gpu, lora_rank=args.lora_rank, shapes=args.shapes
    )
    entered = contestants(args, task)
    targets = dict(args.target)
    unknown = set(targets) - {one.name for one in entered[1:]}
    if unknown:
        sys.exit(f"--target names {', '.join(sorted(unknown))}, which is not among the other contestants.")

    free = torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available
    stay_alive = {"steps": True, "runs": False}.get(args.turns)
    race = Race(entered, args.steps, args.warm_up, 60 * args.minutes, free, args.rounds, stay_alive)
    print(f"torch {torch.__version__}, {'GPU' if on_gpu else f'{torch.get_num_threads()} threads'}: {task}", flush=True)
    try:
        ending = race.run(lambda: report_round(race, targets))
    finally:
        task.fresh()
    print_table(race, targets)
    print(ending)
    record(ending=ending)


if __name__ == "__main__":
    main()
