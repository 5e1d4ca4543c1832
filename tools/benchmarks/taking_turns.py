"""Runs any trainer, and lets it take steps only when the race asks for some.

    python tools/benchmarks/taking_turns.py SOCKET WARM_UP_STEPS SCRIPT_OR_MODULE ARGUMENTS...

After each turn, of which the warm-up is the first, it writes a line of JSON to the socket with that descriptor. It then
waits for a line with the next turn's number of steps.
"""

import json
import os
import re
import socket
import sys
import time
from pathlib import Path

import torch
from torch.optim import Optimizer

from timed_steps import run_trainer

PROCESS = Path("/proc/self")


def _bytes(field: str, text: str) -> int:
    return 1024 * int(text.split(f"\n{field}:")[1].split()[0])


def forget_memory_use() -> None:
    """Resets the kernel's marks on the pages that were read (1), and its peak of resident memory (5)."""
    for request in ("1", "5"):
        (PROCESS / "clear_refs").write_text(request)


def host_memory() -> int:
    """Gives the peak of the process's own memory, and the pages of mapped model files that it has read meanwhile.

    So weights count once if the steps use them, whether they were copied or are mapped. Files that are merely still
    mapped do not count, and nor does the libraries' code.
    """
    status = (PROCESS / "status").read_text()
    total = _bytes("VmHWM", status) - _bytes("RssFile", status)
    for mapping in re.split(r"\n(?=[0-9a-f]+-)", (PROCESS / "smaps").read_text()):
        if mapping.split("\n")[0].endswith(".safetensors"):
            total += max(0, _bytes("Referenced", mapping) - _bytes("Anonymous", mapping))
    return total


class Turns:
    def __init__(self, descriptor: int, warm_up: int) -> None:
        self._race = socket.socket(fileno=descriptor).makefile("rw")
        self._steps_left = warm_up
        self._is_warm = False
        self._started = time.perf_counter()

    def end_step(self, optimizer: Optimizer) -> None:
        """Waits for a GPU only at a turn's end, so that the host runs ahead of it as it always does."""
        self._steps_left -= 1
        if self._steps_left:
            return
        on_gpu = torch.cuda.is_initialized()
        if on_gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._started
        peak = torch.cuda.max_memory_reserved() if on_gpu else host_memory()
        trained = sum(weight.numel() for group in optimizer.param_groups for weight in group["params"])
        if not self._is_warm:
            forget_memory_use()
            self._is_warm = True
        print(json.dumps({"seconds": seconds, "peak_bytes": peak, "trained": trained}), file=self._race, flush=True)
        request = self._race.readline()
        if not request:  # The race is over, and nobody wants the model.
            os._exit(0)
        self._steps_left = int(request)
        self._started = time.perf_counter()


if __name__ == "__main__":
    run_trainer(sys.argv[3:], Turns(int(sys.argv[1]), int(sys.argv[2])).end_step)
