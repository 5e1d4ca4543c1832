"""The part of a family that names weights as its first code base did. Single files and kohya's LoRAs use those."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lit_dreambooth.families.pretrained import Pretrained
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights import original_names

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


def swap_halves(tensor: Tensor) -> Tensor:
    return tensor.roll(len(tensor) // 2, dims=0)


def joined(parts: list[Lazy], swapped: bool) -> Lazy:
    """Joins the tensors along their first axis."""

    def load() -> Tensor:
        whole = torch.cat([part.load() for part in parts])
        return swap_halves(whole) if swapped else whole

    return Lazy((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), parts[0].dtype, load)


class OriginalFormat(ABC):
    dotted_lora = False
    """If this holds, a LoRA file has ai-toolkit's form of the original names, and not kohya's."""

    def fused_layers(self) -> Fused:
        """Gives the table of a format in which one layer may hold several of diffusers'."""
        return {}

    def is_swapped(self, layer: str) -> bool:
        """Says whether the original has the two halves of this layer's outputs the other way round."""
        return False

    @abstractmethod
    def original_layers(self, layers: Collection[str]) -> Fused:
        """Gives the original's layers that are made of these layers of the denoiser."""

    def read(self, stored: dict[str, Lazy]) -> dict[str, Lazy]:
        """Gives the denoiser's tensors by diffusers' names, whether they were stored by those or by the original's."""
        return stored

    @abstractmethod
    def single_file(self, weights_of: WeightsOf, trained: Collection[str]) -> dict[str, Lazy]:
        """Gives all tensors of a single file. `trained` names the components that differ from the base's."""


class LdmFormat(OriginalFormat):
    """A single file holds a whole UNet pipeline, with each component under its prefix."""

    def __init__(self, family: Pretrained, prefixes: Mapping[str, str]) -> None:
        self.family = family
        self.prefixes = prefixes

    def original_layers(self, layers: Collection[str]) -> Fused:
        pairs = original_names.unet_pairs(self.family.configs[self.family.denoiser])
        renamed = {layer: original_names.rename(layer, pairs) for layer in layers}
        return {name: [layer] for layer, name in renamed.items() if name}

    def single_file(self, weights_of: WeightsOf, trained: Collection[str]) -> dict[str, Lazy]:
        family = self.family
        tensors: dict[str, Lazy] = {}
        for component, prefix in self.prefixes.items():
            tensors |= original_names.to_original(prefix, family.configs[component], weights_of(component))
        # Without these markers, other programs take any model for one that predicts the noise.
        if family.prediction_type == "v_prediction":
            tensors["v_pred"] = Lazy.of(torch.zeros(0))
        if family.scheduler_config.get("rescale_betas_zero_snr"):
            tensors["ztsnr"] = Lazy.of(torch.zeros(0))
        return tensors
