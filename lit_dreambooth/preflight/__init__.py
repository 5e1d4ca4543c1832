"""Checks that need no weights, made before any rank is started."""

from lit_dreambooth.errors import UserError
from lit_dreambooth.job import monitors
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model.evaluation import in_validation_keys
from lit_dreambooth.preflight.base_model import check_model
from lit_dreambooth.preflight.output import check_output
from lit_dreambooth.preflight.strategy import check_batch, check_split, check_strategy, check_tensor_parallel
from lit_dreambooth.run import checkpoint

__all__ = [
    "check",
    "check_batch",
    "check_model",
    "check_output",
    "check_split",
    "check_strategy",
    "check_tensor_parallel",
    "check_validation",
]


def check_validation(trainer: RunTrainer) -> None:
    evaluation = trainer.evaluation()
    evaluation.samples.check()
    if trainer.settings.validation.reference_data and not trainer.settings.validation.data:
        raise UserError("validation.reference_data is set, but validation.data is not. Set it to those edits' results.")
    if trainer.settings.validation.every:
        evaluation.scorer.check()
        if trainer.settings.validation.data:
            with in_validation_keys():
                evaluation.held_out().check()


def check(trainer: RunTrainer, devices: int, nodes: int) -> None:
    check_output(trainer)
    trainer.data.check()
    check_model(trainer)
    check_strategy(trainer, devices // nodes)
    check_split(trainer, devices, nodes)
    check_validation(trainer)
    monitors.check(trainer)
    # A run that goes on keeps its batch, and idle devices do no harm.
    if not checkpoint.steps(trainer.run):
        check_batch(trainer, devices, nodes)
