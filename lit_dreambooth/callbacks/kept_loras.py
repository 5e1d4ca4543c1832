"""loras/: the adapter of each step that has a grid or a score."""

from collections.abc import Collection
from contextlib import suppress

from lit_dreambooth.export.card import Card
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.run import checkpoint
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.run.names import KOHYA_FILE, lora_folder


def write(trainer: RunTrainer, step: int) -> None:
    """Writes it from that step's checkpoint, unless all weights train."""
    run = trainer.run
    model = trainer.module
    if model.spec.lora:
        saved = Checkpoint.open(run, step)
        with run.replace_folder(lora_folder(step)) as folder:
            model.spec.lora.write(run, folder, model.family, saved.section("weights"), Card.of(model.base, saved))


def mend(trainer: RunTrainer, steps: Collection[int]) -> None:
    """A kill may have come after a step's checkpoint, and before its LoRA."""
    run = trainer.run
    for step in sorted(set(steps) & set(checkpoint.steps(run))) if trainer.module.spec.lora else ():
        folder = lora_folder(step)
        if not all(map(run.exists, run.listed_model_files(folder) or [f"{folder}/{KOHYA_FILE}"])):
            with suppress(ValueError):  # A damaged checkpoint is named when somebody asks for it.
                Checkpoint.open(run, step).verify("weights")
                write(trainer, step)
