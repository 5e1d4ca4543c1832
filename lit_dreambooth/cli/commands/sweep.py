"""`lit-dreambooth sweep`: a W&B sweep file's trials on this machine, with no server."""

import logging
import os
import subprocess
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

import torch

from lit_dreambooth.cli import sweeping
from lit_dreambooth.cli.commands import compare, parsers
from lit_dreambooth.cli.sweeping import Trial
from lit_dreambooth.clusters import hardware, trial
from lit_dreambooth.errors import RunError, UserError
from lit_dreambooth.parallel.ranks import stopped_by
from lit_dreambooth.run import Run
from lit_dreambooth.system import gpu, signals

log = logging.getLogger(__name__)

FIT = [sys.executable, "-m", "lit_dreambooth", "fit"]
SECONDS_BETWEEN_LOOKS = 0.2
Place = dict[str, str]
"""These variables give a trial its devices."""


def places(asked: Any, each: int, at_once: int | None) -> list[Place]:
    """Gives a place for each trial that may run at once. `asked` holds the `trainer` keys."""
    accelerator = hardware.accelerator(asked.accelerator)
    if accelerator == "tpu":
        return [{}]
    if accelerator == "cpu":
        count = at_once or 1
        return [{"OMP_NUM_THREADS": str(max(torch.get_num_threads() // (count * each), 1))}] * count
    seen = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = seen.split(",") if seen else [str(device.index) for device in gpu.visible()]
    if isinstance(asked.devices, list) or "," in str(asked.devices):
        raise UserError(
            "In a sweep, trainer.devices is the number of GPUs for each trial. Choose the GPUs with "
            "CUDA_VISIBLE_DEVICES."
        )
    if each > len(names):
        raise UserError(f"trainer.devices is {each} for each trial, but there are {len(names)} GPU(s). Lower it.")
    starts = range(0, len(names) - each + 1, each)
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[start : start + each])} for start in starts][:at_once]


def _start(one: Trial, devices: int, place: Place, log_file: Path) -> subprocess.Popen[bytes]:
    command = [*FIT, *one.argv, f"--output_dir={one.output_dir}", f"--trainer.devices={devices}"]
    with log_file.open("ab") as output:
        environment = os.environ | place | {trial.OF_A_FILE: "1"}
        return subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)


def _cause(log_file: Path) -> str:
    lines = log_file.read_text(errors="replace").splitlines() or [""]
    return next((line for line in reversed(lines) if line.startswith("error:")), lines[-1])


def _run(trials: list[Trial], devices: int, free: list[Place], logs: Path) -> list[str]:
    """Gives the names of the trials that failed. After a signal, those that run are saved, and no other starts."""
    waiting = deque(trials)
    running: dict[subprocess.Popen[bytes], tuple[Trial, Place]] = {}
    failed = []
    is_stopping = False
    while running or (waiting and not is_stopping):
        if signals.received() and not is_stopping:
            is_stopping = True
            for process in running:
                process.terminate()
        while waiting and free and not is_stopping:
            one, place = waiting.popleft(), free.pop(0)
            running[_start(one, devices, place, logs / f"{one.name}.log")] = (one, place)
            log.info(f"Starting: {one.name}, {' '.join(one.own_flags)}")
        time.sleep(SECONDS_BETWEEN_LOOKS)
        for process in [process for process in running if process.poll() is not None]:
            one, place = running.pop(process)
            free.append(place)
            if not process.returncode:
                log.info(f"Done:     {one.name}")
            elif not signals.received():
                failed.append(one.name)
                log.warning(f"{one.name} ended with status {process.returncode}: {_cause(logs / f'{one.name}.log')}")
    if signals.received():
        raise stopped_by(signals.received())
    return failed


def main(argv: list[str]) -> None:
    own, rest = parsers.sweep().parse_known_args(argv)
    sweep = sweeping.plan(own.file, own.count, rest, "fit")
    config = sweep.trials[0].parsed.config
    if config.trainer.num_nodes > 1:
        raise UserError(f"`sweep` runs on one machine. For several, use `lit-dreambooth sbatch --sweep {own.file}`.")
    devices = 1 if str(config.trainer.devices) in ("auto", "-1") else hardware.count(config.trainer.devices)
    free = places(config.trainer, devices, own.at_once)
    folder = Run(config.output_dir)
    folder.check_writable()
    logs = Path.cwd() if folder.is_remote else Path(folder.root)
    logs.mkdir(parents=True, exist_ok=True)
    log.info(f"Sweep:    {len(sweep.trials)} trials, {len(free)} at once. Their logs are in {logs}.")

    with signals.caught():
        failed = _run(sweep.trials, devices, free, logs)
    if len(failed) < len(sweep.trials):
        compare.main(sweep.comparison)
    if failed:
        raise RunError(f"{', '.join(failed)} failed. Once that is mended, the same command goes on with them.")
