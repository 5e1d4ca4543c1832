"""Callbacks and start-up functions that tests put into a run's processes."""

import os
import signal

from lightning.pytorch import Callback


class SignalAt(Callback):
    """Signals its own process in the middle of a step, counted from 1."""

    def __init__(self, step: int, name: str = "SIGTERM", rank: int = 0):
        self.step, self.name, self.rank = step, name, rank

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step and trainer.global_rank == self.rank:
            os.kill(os.getpid(), signal.Signals[self.name])


def callback(kind, **arguments):
    return {"trainer.callbacks": [{"class_path": f"{kind.__module__}.{kind.__name__}", "init_args": arguments}]}
