"""Runs the command in real processes, and reads what it left."""

import csv
import ctypes
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

# Importing the libraries takes longer than most runs here, so processes are forked from one that has done it.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.preloaded"])
PATIENCE = 300
PR_SET_PDEATHSIG = 1
ROOT = Path(__file__).parent.parent


def flags(settings):
    return [
        f"--{key}={value if isinstance(value, str | Path) else json.dumps(value)}" for key, value in settings.items()
    ]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _child(argv, environment, directory, logs, before, program):
    from lit_dreambooth.__main__ import run
    from lit_dreambooth.system import gpu

    if sys.platform == "linux":  # The fork server ends with its worker, also with one that is killed.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    for descriptor, path in enumerate(logs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if before:
        before()
    if gpu.TYPE != "cuda":  # The twin encodes in batches, which rounds otherwise, and tests on the CPU compare bits.
        os.environ["XDG_CACHE_HOME"] += "/twin"
    status = program() if program else run(argv)
    sys.stdout.flush()
    os._exit(status or 0)


@dataclass
class Result:
    statuses: list
    stdout: str
    stderr: str

    @property
    def status(self):
        assert len(set(self.statuses)) == 1, (self.statuses, self.stderr)
        return self.statuses[0]

    def succeeded(self):
        assert self.status == 0, self.stderr
        return self


class Started:
    """One process for each rank, with the variables that torchrun sets.

    Each calls `before`, and then the command, or `program` in its place. Both functions must pickle.
    """

    def __init__(self, argv, scratch, ranks=1, nodes=1, before=None, env=None, program=None):
        self.logs = [scratch / f"{time.monotonic_ns()}.{name}" for name in ("out", "err")]
        self.processes = []
        port, per_node = free_port(), ranks // nodes
        if ranks > 1:
            argv = [*argv, f"--trainer.devices={per_node}", f"--trainer.num_nodes={nodes}"]
        for rank in range(ranks):
            place = {"RANK": rank, "LOCAL_RANK": rank % per_node, "GROUP_RANK": rank // per_node, "WORLD_SIZE": ranks}
            place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
            added = {**(place if ranks > 1 else {}), **(env or {})}
            environment = {**os.environ, **{name: str(value) for name, value in added.items()}}
            process = FORKS.Process(target=_child, args=(argv, environment, os.getcwd(), self.logs, before, program))
            process.start()
            self.processes.append(process)

    def wait(self):
        deadline = time.monotonic() + PATIENCE
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        return Result([process.exitcode for process in self.processes], *(log.read_text() for log in self.logs))


def weights(folder):
    """A pipeline's trainable weights, or a LoRA's, read by the safetensors library."""
    folder = Path(folder)
    if (lora := folder / "pytorch_lora_weights.safetensors").exists():
        return load_file(lora)
    files = [file for part in ("unet", "transformer", "text_encoder*") for file in folder.glob(f"{part}/*.safetensors")]
    return {
        f"{file.parent.name}.{name.removeprefix('text_model.')}": value.float()
        for file in files
        for name, value in load_file(file).items()
    }


def disagreement(first, second, base=None):
    """How far two runs' models are apart, over how far the first has moved. A LoRA is judged by its up matrices."""
    a, b = weights(Path(first) / "model"), weights(Path(second) / "model")
    assert a.keys() == b.keys()
    if any("lora_B" in name for name in a):
        start = {name: torch.zeros_like(value) for name, value in a.items() if "lora_B" in name}
    else:
        start = weights(base)
    apart, moved = (
        sum((a[name] - other[name]).double().square().sum() for name in start) ** 0.5 for other in (b, start)
    )
    assert moved > 0
    return float(apart / moved)


def contents(folder):
    """Every file below the folder, by its relative path."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def metrics(run):
    with (Path(run) / "metrics.csv").open() as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def report(run):
    return json.loads((Path(run) / "report.json").read_text())


def offline(*command, timeout=900, **options):
    if subprocess.run([ROOT / "tools/offline", "true"], capture_output=True).returncode:
        pytest.skip("needs network namespaces")
    done = subprocess.run(
        [ROOT / "tools/offline", *command], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
