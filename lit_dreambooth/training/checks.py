"""Checks of the `model` keys. They read the base's configs, and no weights."""

import logging
import math

import torch

from lit_dreambooth.errors import UserError
from lit_dreambooth.families import components
from lit_dreambooth.families.existing_lora import ExistingLora
from lit_dreambooth.families.lora_files import DOWN
from lit_dreambooth.training import memory_plan
from lit_dreambooth.training.model import Model
from lit_dreambooth.training.optimizers import UP_GROUP

log = logging.getLogger(__name__)

LOWEST_USUAL_MULTIPLIER = 0.1


def check_keys(model: Model) -> None:
    model.check_keys()
    family = model.family
    for component in filter(family.source.is_local, family.models):
        components.checked_weights(family, component)
    for tokenizer in family.text_encoders.values():
        family.source.tokenizer_files(tokenizer)
    family.check_settings(model.timestep_settings)
    if model.train_text_encoder:
        family.check_text_training()
    _check_lora(model)
    _check_distillation(model)
    _check_rates(model)
    model.optimizer_choice.load_class()
    model.schedule_choice.check(model.optimizer_choice, list(model.rates().values()), total=1)


def check_layout(model: Model) -> None:
    if model.family.overflows_fp16 and model.parallel.mixed.dtype == torch.float16:
        log.warning(
            f"{model.family.name} is known to overflow fp16, and its loss may be NaN. Set trainer.precision to "
            "bf16-mixed, or to 32-true on a card that has no bf16."
        )
    memory_plan.check(model, model.trainer.world_size)
    if model.cuda_graphs and not model.suits_cuda_graphs:
        raise UserError(
            "model.cuda_graphs is true, but graphs need a GPU that holds the whole model, as on one device or under "
            "ddp. Set it to null, which takes them where they work."
        )
    if model.channels_last and not model.suits_channels_last:
        raise UserError(
            f"model.channels_last does not suit {model.parallel.label} with {model.optimizer_choice.name}. "
            "Set it to null."
        )


def _highest_conv_rank(existing: ExistingLora) -> int:
    shapes = [existing.tensors[parts[DOWN]].shape for parts in existing.keys.values()]
    return max((shape[0] for shape in shapes if math.prod(shape[2:]) > 1), default=0)


def _check_lora(model: Model) -> None:
    if model.lora and model.lora.existing:
        existing = model.lora.existing
        if existing.rank > model.lora.rank:
            raise UserError(f"model.lora_init has rank {existing.rank}. Set model.lora_rank to that or more, or null.")
        if model.lora_conv_rank and _highest_conv_rank(existing) > model.lora_conv_rank:
            raise UserError(
                f"model.lora_init has convolutions of rank {_highest_conv_rank(existing)}. Set model.lora_conv_rank to "
                "that or more, or null."
            )
        if not model.train_text_encoder and any(layer.component != model.family.denoiser for layer in existing.keys):
            raise UserError("model.lora_init also adapts the text encoder. Set model.train_text_encoder to true.")
    if model.lora and (model.lora.targets or model.lora.conv_rank):
        model.empty_network(torch.float32)


def _check_distillation(model: Model) -> None:
    if not model.frozen_lora and model.family.is_distilled:
        log.warning(
            f"model.base is distilled to sample in {model.family.usual_steps} steps, and training wears that away, so "
            "its images blur. Train on the model that it was distilled from, with this one as samples.base. Or give a "
            "de-distilling adapter as model.frozen_lora."
        )


def _check_rates(model: Model) -> None:
    choice = model.optimizer_choice
    rates = model.rates().values()
    if choice.kind.finds_rate and any(name.endswith(UP_GROUP) for name in model.rates()):
        raise UserError(f"{choice.name} finds one rate for all weights. Set model.lora_plus_ratio to 1.")
    if choice.is_named and choice.kind.finds_rate and len(set(rates)) > 1:
        raise UserError("prodigy takes one rate for all weights. Set model.text_encoder_learning_rate to null.")
    if choice.kind.finds_rate and max(rates) < LOWEST_USUAL_MULTIPLIER:
        log.warning(
            f"{choice.name} finds its own rate, and multiplies it by model.learning_rate, which is {max(rates):g}. "
            "It will learn next to nothing. Set model.learning_rate to 1."
        )
