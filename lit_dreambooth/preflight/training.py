"""Checks of the LoRA and the optimizer."""

import logging

import torch

from lit_dreambooth.errors import UserError
from lit_dreambooth.job import Job
from lit_dreambooth.process import gpu
from lit_dreambooth.run import checkpoint
from lit_dreambooth.training.optimizer_trial import Trial

log = logging.getLogger(__name__)

LOWEST_USUAL_MULTIPLIER = 0.1


def check_training(job: Job) -> None:
    _check_lora(job)
    _check_rates(job)
    _try_optimizer(job)


def _check_lora(job: Job) -> None:
    model = job.model
    if model.quantize and not model.lora:
        raise UserError("model.quantize is for the frozen base of a LoRA. Set model.lora_rank, such as 16.")
    if model.lora and (existing := model.lora.existing):
        if existing.rank > model.lora.rank:
            raise UserError(f"model.lora_init has rank {existing.rank}. Set model.lora_rank to that or more, or null.")
        if not model.train_text_encoder and any(layer.component != model.family.denoiser for layer in existing.keys):
            raise UserError("model.lora_init also adapts the text encoder. Set model.train_text_encoder to true.")
    if model.lora and model.lora.targets:
        model.empty_network(torch.float32)


def _check_rates(job: Job) -> None:
    choice = job.model.optimizer_choice
    rates = job.model.rates().values()
    if choice.is_named and choice.kind.finds_rate and len(set(rates)) > 1:
        raise UserError("prodigy takes one rate for all weights. Set model.text_encoder_learning_rate to null.")
    if choice.kind.finds_rate and max(rates) < LOWEST_USUAL_MULTIPLIER:
        log.warning(
            f"{choice.name} finds its own rate, and multiplies it by model.learning_rate, which is {max(rates):g}. "
            "It will learn next to nothing. Set model.learning_rate to 1."
        )


def _try_optimizer(job: Job) -> None:
    model = job.model
    choice = model.optimizer_choice
    choice.load_class()
    if choice.is_named and choice.arguments == choice.kind.arguments:
        return
    device = job.strategy.root_device
    if device.type == "cpu" and job.config.trainer.accelerator in ("gpu", gpu.TYPE):
        # This machine only submits the job, and some optimizers step on nothing but a GPU. The job makes the trial.
        choice.build([{"params": [torch.zeros(2, 2, requires_grad=True)], "lr": model.resolved()["learning_rate"]}])
        return
    Trial(
        choice,
        job.sizing.trained_shapes,
        model.rates(),
        model.ema_decay,
        device if gpu.is_gpu(device) else torch.device("cpu"),
        must_resume_exactly=not checkpoint.steps(job.run),  # A run that has begun is not kept from going on.
    ).check()
