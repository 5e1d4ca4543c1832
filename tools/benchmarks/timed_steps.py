"""Runs any trainer, and notes when each of its optimizer steps ends, so that all contestants are timed alike.

python tools/benchmarks/timed_steps.py RESULT.json SCRIPT_OR_MODULE ARGUMENTS...
"""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SLOW_LINK = Path(__file__).parents[1] / "rigs" / "slow-link"
TORCHRUN_VARIABLES = "RANK=$NODE_RANK GROUP_RANK=$NODE_RANK LOCAL_RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1"


@dataclass
class Timing:
    ends: list[float]
    """Seconds from the first step's end to each step's."""
    sent: list[int]
    """The host had sent so many bytes to others at each step's end."""
    peak_bytes: int
    seconds: float
    """Of the whole command."""
    log: str

    def steps(self, warm_up: int = 3) -> list[float]:
        return [end - start for start, end in zip(self.ends[warm_up - 1 :], self.ends[warm_up:], strict=False)]


def flags(settings: Mapping[str, object]) -> list[str]:
    """True is a switch, as the peers have them."""
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in settings.items() if value is not None]


def on_one_core() -> list[str]:
    return ["env", "OMP_NUM_THREADS=1", "taskset", "-c", str(min(os.sched_getaffinity(0)))]


def on_two_hosts(rate: str) -> list[str]:
    return [str(SLOW_LINK), rate, "sh", "-c", f'{TORCHRUN_VARIABLES} exec "$@"', "sh"]


def run(target: Sequence[object], before: Sequence[str] = (), python: str = sys.executable, **env: str) -> Timing:
    """`before` is a command that starts Python."""
    with tempfile.TemporaryDirectory() as scratch:
        result, started = Path(scratch, "result.json"), time.perf_counter()
        command = [*before, python, __file__, str(result), *map(str, target)]
        done = subprocess.run(
            command, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if done.returncode:
            sys.exit(f"{done.stdout[-4000:]}\nThis failed: {' '.join(command)}")
        return Timing(**json.loads(result.read_text()), seconds=time.perf_counter() - started, log=done.stdout)


def run_trainer(command: Sequence[str], after_step: Callable[[Any], None]) -> None:
    """Runs a script or module in this process, and calls `after_step` with its optimizer as each step ends."""
    target = command[0]
    if target == "lit_dreambooth":
        _after_lightning_steps(after_step)
    else:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        register_optimizer_step_post_hook(lambda optimizer, *_: after_step(optimizer))
    sys.argv = list(command)
    try:
        if target.endswith(".py"):
            sys.path.insert(0, str(Path(target).parent))
            runpy.run_path(target, run_name="__main__")
        else:
            runpy.run_module(target, run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise


def _after_lightning_steps(after_step: Callable[[Any], None]) -> None:
    """A replayed CUDA graph calls no optimizer hook. A callback would make the run gather its loss in each step."""
    from lightning.pytorch.strategies import Strategy

    training_step = Strategy.training_step

    def marked(strategy: Strategy, *args: Any, **kwargs: Any) -> Any:
        outputs = training_step(strategy, *args, **kwargs)
        after_step(strategy.optimizers[0])
        return outputs

    Strategy.training_step = marked


def main() -> None:
    import psutil
    import torch

    result, *command = sys.argv[1:]
    marks: list = []
    sent: list[int] = []
    if os.environ.get("HOLES_AS_NOISE"):
        import true_size

        true_size.leave_holes_unread(as_noise=True)

    def mark(_: object) -> None:
        sent.append(sum(one.bytes_sent for name, one in psutil.net_io_counters(pernic=True).items() if name != "lo"))
        marks.append(torch.cuda.Event(enable_timing=True) if torch.cuda.is_initialized() else time.perf_counter())
        if torch.cuda.is_initialized():
            marks[-1].record()

    run_trainer(command, mark)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        ends, peak = [marks[0].elapsed_time(end) / 1000 for end in marks], torch.cuda.max_memory_reserved()
    else:
        ends = [end - marks[0] for end in marks]
        peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    if os.environ.get("RANK", "0") == "0":
        Path(result).write_text(json.dumps({"ends": ends, "sent": sent, "peak_bytes": peak}))


if __name__ == "__main__":
    main()
