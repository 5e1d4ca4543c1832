"""The part of a family that names weights as its first code base did. Single files and kohya's LoRAs use those."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch

from lit_dreambooth.errors import UserError
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights import original_names

if TYPE_CHECKING:
    from lit_dreambooth.families.contract import Family

Fused = dict[str, list[str]]
"""It holds each layer of the original model, with diffusers' layers whose outputs that layer joins."""
WeightsOf = Callable[[str], dict[str, Lazy]]
"""It gives a component's weights, by their names in a diffusers folder."""

STABILITY = "https://github.com/Stability-AI/generative-models"


class ModelSpec(NamedTuple):
    """What an exported file says of its base, in the words of Stability AI's ModelSpec and of kohya's `ss_` keys."""

    architecture: str
    kohya_version: str
    implementation: str = "diffusers"
    """This is the code base that the original names come from."""
    is_sd2: bool = False


class OriginalFormat:
    """A single file holds the denoiser alone. Its layers have diffusers' names, unless a subclass renames them.

    Args:
        family: The family that this is a part of.
        prefix: This goes before each of the denoiser's names in a single file.
    """

    dotted_lora = False
    """If this holds, a LoRA file has ai-toolkit's form of the original names, and not kohya's."""

    def __init__(self, family: "Family", prefix: str = "") -> None:
        self.family = family
        self.prefix = prefix

    def fused_layers(self) -> Fused:
        """Gives the table of a format in which one layer may hold several of diffusers'."""
        return {}

    def is_swapped(self, layer: str) -> bool:
        """Says whether the original has the two halves of this layer's outputs the other way round."""
        return False

    def original_layers(self, layers: Collection[str]) -> Fused:
        """Gives the original's layers that are made of these layers of the denoiser."""
        return {layer: [layer] for layer in layers}

    def read(self, stored: dict[str, Lazy]) -> dict[str, Lazy]:
        """Gives the denoiser's tensors by diffusers' names, whether they were stored by those or by the original's."""
        return stored

    def denoiser_tensors(self, weights: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """Gives the denoiser's tensors as a single file holds them."""
        return {self.prefix + name: lazy for name, lazy in weights.items()}

    def single_file(self, weights_of: WeightsOf, trained: Collection[str]) -> dict[str, Lazy]:
        """Gives all tensors of a single file. `trained` names the components that differ from the base's."""
        if set(trained) - {self.family.denoiser}:
            raise UserError(
                f"A single file of {self.family.name} holds no text encoders, and they were trained. "
                "Use --format diffusers."
            )
        return self.denoiser_tensors(weights_of(self.family.denoiser))


class LdmFormat(OriginalFormat):
    """A single file holds a whole UNet pipeline, under the family's `original_prefixes`."""

    def original_layers(self, layers: Collection[str]) -> Fused:
        pairs = original_names.unet_pairs(self.family.configs[self.family.denoiser])
        renamed = {layer: original_names.rename(layer, pairs) for layer in layers}
        return {name: [layer] for layer, name in renamed.items() if name}

    def single_file(self, weights_of: WeightsOf, trained: Collection[str]) -> dict[str, Lazy]:
        family = self.family
        tensors: dict[str, Lazy] = {}
        for component, prefix in family.original_prefixes.items():
            tensors |= original_names.to_original(prefix, family.configs[component], weights_of(component))
        # Without these markers, other programs take any model for one that predicts the noise.
        if family.prediction_type == "v_prediction":
            tensors["v_pred"] = Lazy.of(torch.zeros(0))
        if family.scheduler_config.get("rescale_betas_zero_snr"):
            tensors["ztsnr"] = Lazy.of(torch.zeros(0))
        return tensors
