"""Callbacks and start-up functions that tests put into a run's processes."""

import json
import os
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import torch
from lightning.pytorch import Callback

from lit_dreambooth.callbacks.rank_watch import RankWatch
from lit_dreambooth.callbacks.step_log import StepLog
from lit_dreambooth.parallel import ddp
from lit_dreambooth.system import signals


class SignalAt(Callback):
    """Signals its own process in the middle of a step, counted from 1."""

    def __init__(self, step: int, name: str = "SIGTERM", rank: int = 0):
        self.step, self.name, self.rank = step, name, rank

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step and trainer.global_rank == self.rank:
            os.kill(os.getpid(), signal.Signals[self.name])


def callback(kind, **arguments):
    return {"trainer.callbacks": [{"class_path": f"{kind.__module__}.{kind.__name__}", "init_args": arguments}]}


class Record(Callback):
    """Saves the first step's images and noise, and the trained weights before it, into the run's folder."""

    def on_train_batch_start(self, trainer, module, step, *_):
        if trainer.global_step == 0:
            weights = {name: value.detach() for name, value in module.network.trained().items()}
            torch.save(
                ([vars(one) for one in step.micro_batches], weights), f"{trainer.default_root_dir}/first-step.pt"
            )


def refuse_connections():
    """Ends the process with status 99 when Python code looks up or connects to any other machine."""

    def listen(event, arguments):
        host = {"socket.getaddrinfo": arguments[:1], "socket.connect": arguments[1:2]}.get(event)
        if host and not any(local in str(host) for local in ("127.0.0.1", "localhost", "/")):
            print(event, host, file=sys.stderr, flush=True)
            os._exit(99)

    sys.addaudithook(listen)


class StuckAt(Callback):
    """Rank 1 stays alive, and never makes that step."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step and trainer.global_rank == 1:
            threading.Event().wait()


class LosePatience(Callback):
    """Shortens that rank's timeout from one step on, so that a slow start cannot run into it."""

    def __init__(self, step: int, rank: int, seconds: float):
        self.step, self.rank, self.seconds = step, rank, seconds

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step and trainer.global_rank == self.rank:
            watch = next(one for one in trainer.callbacks if isinstance(one, RankWatch))
            assert watch._watchdog.timeout == trainer.settings.timeout
            watch._watchdog.timeout = self.seconds


class Gate(Callback):
    """Holds the job at those steps until a signal comes, once for each, and leaves a mark in `folder`."""

    def __init__(self, folder: str, steps: list[int]):
        self.folder, self.steps = Path(folder), steps

    def on_train_batch_start(self, trainer, *_):
        mark = self.folder / f"at-{trainer.global_step + 1}-rank-{trainer.global_rank}"
        if trainer.global_step + 1 in self.steps and not mark.exists():
            mark.touch()
            while not signals.received():
                time.sleep(0.05)


class CountCompilations(Callback):
    """Notes how many graphs XLA has compiled after each step."""

    counts = ()

    def on_train_batch_end(self, trainer, *_):
        from torch_xla.debug import metrics

        self.counts = [*self.counts, metrics.metric_data("CompileTime")[0]]
        Path(trainer.default_root_dir, "compilations.json").write_text(json.dumps(self.counts))


class NanGradients(Callback):
    """Spoils the gradient of those steps, counted from 1."""

    def __init__(self, steps: list[int]):
        self.steps = steps

    def on_after_backward(self, trainer, module):
        if trainer.global_step + 1 in self.steps:
            next(iter(module.network.trained().values())).grad.fill_(float("nan"))


class QuickCompute(Callback):
    """Has the run take its computing for 20 ms a step, however busy the machine is. The link's time stays measured."""

    def setup(self, *_, **__):
        measured = StepLog._row

        def quick(*arguments):
            row = measured(*arguments)
            return replace(row, seconds=row.exchange_seconds + 0.02, data_seconds=0.0, alone_seconds=0.04)

        StepLog._row = quick
        ddp.timed = lambda *_: 0.02
