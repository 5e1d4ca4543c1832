"""Checks of the base, the LoRA and the optimizer."""

import torch

from lit_dreambooth.job import places
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model import checks
from lit_dreambooth.optim.optimizer_trial import Trial
from lit_dreambooth.run import checkpoint
from lit_dreambooth.system import gpu


def check_model(trainer: RunTrainer) -> None:
    checks.check_keys(trainer.module.model)
    trainer.module.sampling.check_sample_base(trainer.settings.samples)
    _try_optimizer(trainer)


def check_intent(trainer: RunTrainer) -> None:
    """Refuses a new run that would train what the user cannot have meant. One that has begun is only warned."""
    model = trainer.module
    run = trainer.run
    doubts = checks.doubts_of(model.model)
    if model.spec.trained_with or (doubts and checkpoint.steps(run)):
        checks.warn_stored_run(model.model, f"To start from these weights, add {places.fork_flags(run)}.")
    else:
        checks.refuse(doubts)


def _try_optimizer(trainer: RunTrainer) -> None:
    model = trainer.module
    choice = model.spec.optimizer_choice
    if choice.is_named and choice.arguments == choice.kind.arguments:
        return
    device = trainer.parallel.root_device
    if device.type == "cpu" and trainer.asked_for("accelerator") in ("gpu", gpu.TYPE):
        # This machine only submits the job, and some optimizers step on nothing but a GPU. The job makes the trial.
        choice.build([{"params": [torch.zeros(2, 2, requires_grad=True)], "lr": model.resolved()["learning_rate"]}])
        return
    Trial(
        choice,
        trainer.sizing.trained_shapes,
        model.spec.rates(),
        model.ema_decay,
        device if gpu.is_gpu(device) else torch.device("cpu"),
        must_resume_exactly=not checkpoint.steps(trainer.run),  # A run that has begun is not kept from going on.
    ).check()
