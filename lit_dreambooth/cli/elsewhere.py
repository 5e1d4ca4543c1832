"""Builds a job for hardware that need not be at hand."""

from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.doctor.speed import Hardware
from lit_dreambooth.job.run_trainer import RunTrainer


def build_for(parsed: DreamBoothCLI, meant: Hardware) -> RunTrainer:
    """Builds for a look at a job on that hardware. A recipe's base that is not on this machine is not downloaded."""
    trainer = parsed.build_elsewhere("bf16-mixed" if meant.has_bf16 else "16-mixed")
    trainer.module.spec.may_outline = True
    return trainer
