"""Checks that need no weights, made before any rank is started."""

from lit_dreambooth.errors import UserError
from lit_dreambooth.job import Job
from lit_dreambooth.preflight.model import check_model
from lit_dreambooth.preflight.output import check_output
from lit_dreambooth.preflight.strategy import check_batch, check_strategy, check_tensor_parallel
from lit_dreambooth.preflight.values import (
    EVERY_STEP,
    HARMLESS,
    NO_VALIDATION,
    RANGES,
    REFUSED_TRAINER_KEYS,
    check_values,
)
from lit_dreambooth.run import checkpoint

__all__ = [
    "EVERY_STEP",
    "HARMLESS",
    "NO_VALIDATION",
    "RANGES",
    "REFUSED_TRAINER_KEYS",
    "check",
    "check_batch",
    "check_model",
    "check_output",
    "check_strategy",
    "check_tensor_parallel",
    "check_validation",
    "check_values",
]


def check_validation(job: Job) -> None:
    if job.settings.validation.every:
        job.scorer.check()
        if job.settings.validation.data:
            try:
                job.held_out().check()
            except UserError as error:
                raise UserError(str(error).replace("data.instance_data", "validation.data")) from error


def check(job: Job, devices: int, nodes: int, with_data: bool = True) -> None:
    if with_data:
        job.data.check()
    check_output(job)
    check_model(job)
    check_strategy(job, devices // nodes)
    check_validation(job)
    if with_data and not checkpoint.steps(job.run):  # A run that goes on keeps its batch, and idle devices do no harm.
        check_batch(job, devices, nodes)
