"""Checks of the `model` keys. They read the base's configs, and no weights."""

import logging
import math

import torch

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.objectives import FlowMatching, TimestepSettings
from lit_dreambooth.model import memory_rules
from lit_dreambooth.model.model import Model
from lit_dreambooth.optim.optimizers import UP_GROUP
from lit_dreambooth.weights import components, parts
from lit_dreambooth.weights.doubts import Doubt
from lit_dreambooth.weights.loras.existing import ExistingLora
from lit_dreambooth.weights.loras.layers import DOWN

log = logging.getLogger(__name__)

LOWEST_USUAL_MULTIPLIER = 0.1
TOO_FEW_BELOW_HALF_NOISE = 0.05


def check_keys(model: Model) -> None:
    model.keys.check_keys()
    model.settle_edit_model()
    family = model.family
    for component in filter(family.source.is_local, family.models):
        components.checked_weights(family, component)
    for tokenizer in family.text_encoders.values():
        family.source.tokenizer_files(tokenizer)
    family.check_settings(model.spec.timestep_settings)
    if model.keys.train_text_encoder:
        family.check_text_training()
    _check_lora(model)
    _check_rates(model)
    model.spec.optimizer_choice.load_class()
    model.spec.schedule_choice.check(model.spec.optimizer_choice, list(model.spec.rates().values()), total=1)


def check_layout(model: Model) -> None:
    memory_rules.check(model, model.trainer.world_size)
    if model.keys.cuda_graphs and not model.suits_cuda_graphs:
        raise UserError(
            "model.cuda_graphs is true, but graphs need a GPU that holds the whole model, as on one device or under "
            "ddp. Set it to null, which takes them where they work."
        )
    if model.keys.channels_last and not model.suits_channels_last:
        raise UserError(
            f"model.channels_last does not suit {model.parallel.label} with {model.spec.optimizer_choice.name}. "
            "Set it to null."
        )


def _highest_conv_rank(existing: ExistingLora) -> int:
    shapes = [existing.tensors[parts[DOWN]].shape for parts in existing.keys.values()]
    return max((shape[0] for shape in shapes if math.prod(shape[2:]) > 1), default=0)


def _check_lora(model: Model) -> None:
    if model.spec.lora and model.spec.lora.existing:
        existing = model.spec.lora.existing
        if existing.rank > model.spec.lora.rank:
            raise UserError(f"model.lora_init has rank {existing.rank}. Set model.lora_rank to that or more, or null.")
        if model.keys.lora_conv_rank and _highest_conv_rank(existing) > model.keys.lora_conv_rank:
            raise UserError(
                f"model.lora_init has convolutions of rank {_highest_conv_rank(existing)}. Set model.lora_conv_rank to "
                "that or more, or null."
            )
        if not model.keys.train_text_encoder and any(
            layer.component != model.family.denoiser for layer in existing.keys
        ):
            raise UserError("model.lora_init also adapts the text encoder. Set model.train_text_encoder to true.")
    if model.spec.lora and (model.spec.lora.targets or model.spec.lora.conv_rank):
        model.empty_network(torch.float32)


def _check_rates(model: Model) -> None:
    choice = model.spec.optimizer_choice
    rates = model.spec.rates().values()
    if choice.kind.finds_rate and any(name.endswith(UP_GROUP) for name in model.spec.rates()):
        raise UserError(f"{choice.name} finds one rate for all weights. Set model.lora_plus_ratio to 1.")
    if choice.is_named and choice.kind.finds_rate and len(set(rates)) > 1:
        raise UserError("prodigy takes one rate for all weights. Set model.text_encoder_learning_rate to null.")


def doubts_of(model: Model) -> list[Doubt]:
    """Finds what would train, but not what the user can have meant."""
    family = model.family
    doubts = [*family.doubts, *model.precision_doubts()]
    if family.is_distilled and not model.keys.frozen_lora and not model.keys.train_distilled:
        cause = (
            f"model.base is distilled to sample in {family.usual_steps} steps, and training wears that away, so its "
            "images blur."
        )
        fix = (
            "Train on the model that it was distilled from, with this one as samples.base. Or give a de-distilling "
            "adapter as model.frozen_lora. To train it all the same, set model.train_distilled to true."
        )
        if parts.is_file(model.keys.base) and not model.keys.base_config:
            fix += " If the file is no distilled model, set model.base_config to its pipeline."
        doubts.append(Doubt(cause, fix))

    choice = model.spec.optimizer_choice
    rate = max(model.spec.rates().values())
    if choice.kind.finds_rate and 0 < rate < LOWEST_USUAL_MULTIPLIER:
        cause = f"{choice.name} finds its own rate, and multiplies it by model.learning_rate, which is {rate:g}."
        doubts.append(Doubt(f"{cause} It will learn next to nothing.", "Set model.learning_rate to 1."))

    if model.spec.lora and model.spec.lora.existing:
        doubts += model.spec.lora.existing.doubts
    # A frozen LoRA may need a download, which a run that is refused anyway is spared.
    if not doubts and model.spec.frozen_loras:
        doubts += model.spec.frozen_loras.doubts
    return doubts


def refuse(doubts: list[Doubt]) -> None:
    if doubts:
        raise UserError("\n".join(map(str, doubts)))


def warn_stored_run(model: Model, how_to_fork: str) -> None:
    """Says where a run that goes on repeats what a new run would refuse, or would do otherwise."""
    for doubt in (*doubts_of(model), *_timestep_doubts(model)):
        if doubt.needs_new_run:
            log.warning(f"{doubt.cause} This run goes on as it began. For a new run: {doubt.fix} {how_to_fork}")
        else:
            log.warning(str(doubt))


def _timestep_doubts(model: Model) -> list[Doubt]:
    family = model.family
    settings = model.spec.timestep_settings._replace(flow_target=family.usual_timesteps.flow_target)
    own, usual = (family.objective(some, torch.device("cpu")) for some in (settings, family.usual_timesteps))
    is_plain_logit_normal = settings == TimestepSettings()
    if not (isinstance(own, FlowMatching) and isinstance(usual, FlowMatching) and is_plain_logit_normal):
        return []
    cells = (model.square[0] // family.downscale) ** 2
    share, usual_share = own.share_below_half_noise(cells), usual.share_below_half_noise(cells)
    # A saved config names the distribution just as a user who chose it does, so there only the harm tells.
    if settings == family.usual_timesteps or (model.keys.timestep_sampling and share >= TOO_FEW_BELOW_HALF_NOISE):
        return []
    cause = (
        f"With logit_normal timesteps, {share:.1%} of the steps lie below half noise, where detail is learned. "
        f"{family.name}'s default has {usual_share:.1%}."
    )
    return [Doubt(cause, "Leave model.timestep_sampling null.")]
