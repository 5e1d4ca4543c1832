"""Runs the GPU tests and benchmarks, with no network. docs/gpu-check.md is the manual."""

import argparse
import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

from gpu_check import parts, runner, wheels
from gpu_check.parts import ROUND_SECONDS, Part
from gpu_check.results import Results

ROUNDS = range(1, len(parts.rounds(Path())) + 1)
FIRST_ROUNDS = 4
"""So many fit into half an hour."""
ENDING_SECONDS = 10
"""Of a round, this much is left for ending its last part and removing the models."""


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="check-gpu", description=__doc__)
    add = parser.add_argument
    add("work", nargs="?", type=Path, metavar="WORK_FOLDER", help="where models and runs go; it needs 40 GB")
    add("script", nargs="?", type=Path, help="diffusers' train_dreambooth.py, to race against; it needs torchvision")
    add("--pack", action="store_true", help=f"download the wheels to carry into {wheels.FOLDER.name}/, and stop")
    add("--round", type=int, choices=ROUNDS, help=f"run that round alone, within {ROUND_SECONDS} s")
    add("--only", nargs="+", metavar="PART", help="run these parts alone")
    add("--out", type=Path, metavar="FOLDER", help="where the results go (default: WORK_FOLDER/check-gpu)")
    add("--rehearse", action="store_true", help="run with no GPU, on models of small widths")
    arguments = parser.parse_args()
    if not (arguments.pack or arguments.work):
        parser.error("give WORK_FOLDER, or --pack")
    if arguments.script and not arguments.script.is_file():
        parser.error(f"there is no script {arguments.script}")
    return arguments


def _chosen_parts(arguments: argparse.Namespace, scratch: Path) -> list[Part]:
    script = arguments.script and arguments.script.absolute()
    if arguments.round:
        found = parts.rounds(scratch, arguments.rehearse, script)[arguments.round - 1]
    else:
        found = parts.unhurried(scratch, arguments.rehearse, script)
    names = [part.name for part in found]
    unknown = set(arguments.only or ()) - set(names)
    if unknown:
        sys.exit(f"check-gpu: there is no part {', '.join(sorted(unknown))}. Choose from {', '.join(names)}.")
    return [part for part in found if part.name in (arguments.only or names)]


def _check(chosen: list[Part], scratch: Path, rehearsal: bool, deadline: float, results: Results) -> bool:
    site = scratch / "site"
    wheels.install(site)
    sys.path.append(str(site))  # So that a part's `needs` are looked for there too.
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(site)]),
        "XDG_CACHE_HOME": str(scratch / "cache"),
    }
    if rehearsal:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    machine = parts.machine(scratch, rehearsal)
    runner.run_part(machine, machine.seconds, results, environment)
    return results.is_good(machine.name) and runner.run(chosen, deadline, results, environment)


def main() -> None:
    started = time.monotonic()
    arguments = _arguments()
    if arguments.pack:
        wheels.pack()
        print("Carry both, and run there:")
        for number in ROUNDS[:FIRST_ROUNDS]:
            print(f"  tools/check-gpu WORK_FOLDER --round {number} --out RESULTS")
        return

    home = arguments.work.absolute() / "check-gpu"
    scratch = home / "scratch"  # Nothing outside this folder is ever removed.
    chosen = _chosen_parts(arguments, scratch)
    seconds = ROUND_SECONDS - ENDING_SECONDS if arguments.round else sum(part.seconds for part in chosen)
    results = Results(arguments.out or home)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running part is ended and recorded.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The core file of an aborted part could fill the disk.
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        status = 0 if _check(chosen, scratch, arguments.rehearse, started + seconds, results) else 1
    except KeyboardInterrupt:
        status = 130
    finally:
        print(f"\n{results.summary()}\nThe parts' output is in {results.log}.", flush=True)
        shutil.rmtree(scratch, ignore_errors=True)
    sys.exit(status)


if __name__ == "__main__":
    main()
