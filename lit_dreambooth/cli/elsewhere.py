"""Builds a job for hardware that need not be at hand."""

from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.doctor.speed import Hardware
from lit_dreambooth.job.run_trainer import RunTrainer


def build_for(parsed: DreamBoothCLI, meant: Hardware, may_outline: bool = True) -> RunTrainer:
    """Builds for a look at a job on that hardware. With `may_outline`, a recipe's base is not downloaded for it."""
    trainer = parsed.build_elsewhere("bf16-mixed" if meant.has_bf16 else "16-mixed")
    trainer.module.spec.may_outline = may_outline
    return trainer
