"""The checkpoint that a user names: best, last, or a step."""

import re

from lit_dreambooth.errors import UserError
from lit_dreambooth.quality.history import History
from lit_dreambooth.run import Run, checkpoint
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.storage.tensorfile import Lazy


def split_choice(text: str) -> tuple[str, str]:
    """Reads RUN, RUN:STEP, RUN:best or RUN:last as the run and the checkpoint."""
    found = re.fullmatch(r"(.+):(\d+|best|last)", text)
    return (found[1], found[2]) if found else (text, "last")


def _find(run: Run, which: str) -> int:
    steps = checkpoint.steps(run)
    if not steps:
        raise UserError(f"{run.name} has no checkpoint yet. Wait for one, or lower checkpoint_every.")
    if which == "last":
        return steps[-1]
    if which == "best":
        history = History.read(run)
        history.steps = {step: values for step, values in history.steps.items() if step in steps}
        if history.best is None:
            raise UserError(
                f"{run.name} has no scored checkpoint. Train with validation.every, or use --checkpoint last."
            )
        return history.best
    if not which.isdigit() or int(which) not in steps:
        raise UserError(f"{run.name} has no checkpoint {which}. Choose from best, last, {', '.join(map(str, steps))}.")
    return int(which)


def _pin(run: Run, which: str, section: str) -> tuple[Checkpoint, dict[str, Lazy]]:
    """The files stay open, since a live run may prune them at any moment."""
    while True:
        step = _find(run, which)
        try:
            saved = Checkpoint.open(run, step)
            saved.verify(section)
            return saved, saved.section(section)
        except (ValueError, FileNotFoundError) as error:
            if step in checkpoint.steps(run):
                raise UserError(
                    f"The checkpoint of step {step} is damaged ({error}). Choose another with --checkpoint."
                ) from None


def open_checkpoint(run: Run, which: str, ema: bool) -> tuple[Checkpoint, dict[str, Lazy]]:
    """Gives the checkpoint that is called best, last or by its step, and its weights or their moving average."""
    if not run.is_run:
        raise UserError(f"{run.name} is no run: it has no checkpoints. Give the output_dir of a `fit`.")
    saved, weights = _pin(run, which, "ema" if ema else "weights")
    if not weights:
        raise UserError(f"{run.name} kept no moving average. Leave out --ema, or train with model.ema_decay.")
    return saved, weights
