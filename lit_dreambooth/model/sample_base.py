"""`samples.base`: the model that a LoRA is sampled on in place of its own base, such as that base's distilled twin."""

import torch

from lit_dreambooth.adapters.adapter import Adapter
from lit_dreambooth.errors import UserError
from lit_dreambooth.families.contract import Family
from lit_dreambooth.model.network import Network
from lit_dreambooth.settings import SampleSettings
from lit_dreambooth.settings.model import ModelKeys
from lit_dreambooth.weights import parts
from lit_dreambooth.weights.components import checked_weights, shapes_of
from lit_dreambooth.weights.opening import open_family


def _in_its_own_keys(error: UserError) -> UserError:
    return type(error)(str(error).replace("model.base", "samples.base"))


def open_sample_base(samples: SampleSettings, model: ModelKeys, base: Family, may_outline: bool) -> Family:
    """Only its denoiser and its sampler are used. The text and the latents stay those of the base."""
    assert samples.base is not None
    vae, encoders = (model.vae, model.text_encoders) if parts.is_file(samples.base) else (None, None)
    try:
        family = open_family(
            samples.base,
            samples.base_config,
            None,
            model.max_caption_tokens,
            vae,
            encoders,
            model.clip_skip,
            may_outline,
        )
    except UserError as error:
        raise _in_its_own_keys(error) from error
    reads_the_same = type(family) is type(base) and family.embedding_shapes(1) == base.embedding_shapes(1)
    if not reads_the_same or (family.latent_channels, family.downscale) != (base.latent_channels, base.downscale):
        raise UserError(
            f"samples.base is {family.name}, which does not read the text and the latents of model.base, which is "
            f"{base.name}. Use a model that was made from that base, or set it to null."
        )
    return family


def check(family: Family, base: Family, lora: Adapter | None, train_text: bool) -> None:
    """Refuses a model that the trained weights would not fit. It reads no weights."""
    if lora is None:
        raise UserError(
            "samples.base is for a LoRA, since a run that trains all weights has nothing to put on another model. "
            "Set it to null, or set model.lora_rank."
        )
    try:
        if family.source.is_local(family.denoiser):
            checked_weights(family, family.denoiser)
        theirs = shapes_of(Network(family, train_text, lora, torch.float32))
    except UserError as error:
        raise _in_its_own_keys(error) from error
    for name, weight in Network(base, train_text, lora, torch.float32).trained().items():
        if theirs.get(name) != weight.shape:
            raise UserError(
                f"samples.base has no place for the LoRA's {name}. Use a model of the size of model.base, or set it "
                "to null."
            )
