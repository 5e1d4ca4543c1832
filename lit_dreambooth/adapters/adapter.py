"""What every kind of adapter has in common. A new kind is a subclass, and a value of `model.adapter`."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import nn

from lit_dreambooth.errors import UserError
from lit_dreambooth.export.card import Card
from lit_dreambooth.families.contract import Family
from lit_dreambooth.run import Run
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.loras.existing import ExistingLora, adaptable_layers
from lit_dreambooth.weights.loras.layers import Layer

Weights = Mapping[str, Lazy]


def _is_wide_convolution(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.kernel_size != (1, 1)


def generator_for(name: str, seed: int) -> np.random.Generator:
    """A first value depends on its parameter's name and the seed, so every rank finds the same."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


@dataclass(frozen=True)
class Adapter(ABC):
    """It wraps layers of the base in peft's, each of which keeps the base's own as `base_layer`."""

    rank: int
    alpha: float
    targets: tuple[str, ...] | None = None
    dropout: float = 0.0
    dora: bool = False
    existing: ExistingLora | None = None
    layers: frozenset[Layer] | None = None
    """Exactly the layers to adapt, where a checkpoint says which they are."""
    _: KW_ONLY
    conv_rank: int | None = None
    conv_alpha: float | None = None
    stored_layers: frozenset[Layer] = frozenset()
    """A stored run adapts these, which take the place of the family's default targets."""

    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def inject(self, model: nn.Module, options: dict[str, Any]) -> None:
        """Wraps the empty model's layers. `options` say which, and their ranks, in the words of peft's configs."""

    @abstractmethod
    def casts_itself(self, network: nn.Module) -> bool:
        """Says whether its layers compute in the base's type with no autocast around them."""

    @abstractmethod
    def initial(self, name: str, shapes: Mapping[str, torch.Size], base: Weights, seed: int) -> Lazy:
        """Gives a parameter's first value."""

    @abstractmethod
    def merged(self, family: Family, trained: Weights) -> dict[str, Lazy]:
        """Gives the adapted layers' whole weights, by the names that they have when all weights train."""

    @abstractmethod
    def write(self, run: Run, folder: str, family: Family, trained: Weights, card: Card) -> None:
        """Writes the files that a run's model/ holds."""

    @abstractmethod
    def write_file(self, run: Run, name: str, kind: str, family: Family, trained: Weights, card: Card) -> None:
        """Writes one file, whose `kind` is kohya or comfyui."""

    def rank_and_alpha(self, is_wide_convolution: bool) -> tuple[int, float]:
        if is_wide_convolution and self.conv_rank:
            return self.conv_rank, self.conv_alpha or self.conv_rank * self.alpha / self.rank
        return self.rank, self.alpha

    def _chosen(self, family: Family, component: str, model: nn.Module) -> set[Layer]:
        layers = adaptable_layers(component, model)
        if self.layers is not None:
            return set(layers) & self.layers
        is_denoiser = component == family.denoiser
        chosen = _named(layers, self.targets or ())
        chosen |= {layer for layer in layers if self.existing and layer in self.existing.keys}
        chosen = chosen or set(layers) & self.stored_layers
        chosen = chosen or _named(layers, family.lora_targets if is_denoiser else family.text_lora_targets)
        if self.conv_rank and is_denoiser:
            named = _named(layers, family.conv_lora_targets)
            chosen |= {layer for layer in named if _is_wide_convolution(model.get_submodule(layer.path))}
        return chosen

    def add_to(self, family: Family, models: Mapping[str, nn.Module]) -> None:
        everything = [layer for component, model in models.items() for layer in adaptable_layers(component, model)]
        unmatched = [target for target in self.targets or () if not _named(everything, (target,))]
        if unmatched:
            raise UserError(
                f"model.lora_targets: no linear or convolution layer is named {', '.join(sorted(unmatched))}. Give the "
                "ends of layers' names, such as to_q, to_out.0, ff.net.2, conv1, or q_proj for a trained text encoder."
            )
        for component, model in models.items():
            paths = sorted(layer.path for layer in self._chosen(family, component, model))
            wide = [path for path in paths if self.conv_rank and _is_wide_convolution(model.get_submodule(path))]
            if self.conv_rank and component == family.denoiser and not wide:
                raise UserError(f"model.lora_conv_rank is set, but {family.name} has no such convolutions. Remove it.")
            rank, alpha = self.rank_and_alpha(is_wide_convolution=True)
            patterns = {"rank_pattern": dict.fromkeys(wide, rank), "alpha_pattern": dict.fromkeys(wide, alpha)}
            if paths:
                self.inject(model, {"r": self.rank, "target_modules": paths, **patterns})


def _named(layers: list[Layer], targets: tuple[str, ...]) -> set[Layer]:
    """Gives the layers whose names end in one of those. A * in a target stands for any part of a name."""
    patterns = [f"*.{target}" for target in targets]
    return {layer for layer in layers if any(fnmatchcase(f".{layer.path}", pattern) for pattern in patterns)}
