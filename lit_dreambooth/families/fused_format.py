"""The original format of a transformer in which one layer holds several of diffusers', such as q, k and v."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.original_format import Fused, OriginalFormat, WeightsOf
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights import original_names

if TYPE_CHECKING:
    from lit_dreambooth.families.flow import FlowFamily

QKV_LAYERS = 3


def swap_halves(tensor: Tensor) -> Tensor:
    return tensor.roll(len(tensor) // 2, dims=0)


def joined(parts: list[Lazy], swapped: bool) -> Lazy:
    """Joins the tensors along their first axis."""

    def load() -> Tensor:
        whole = torch.cat([part.load() for part in parts])
        return swap_halves(whole) if swapped else whole

    return Lazy((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), parts[0].dtype, load)


def rows(whole: Lazy, start: int, end: int) -> Lazy:
    count = len(range(whole.shape[0])[start:end])
    return Lazy((count, *whole.shape[1:]), whole.dtype, lambda: whole.load()[start:end].clone())


class FusedFormat(OriginalFormat):
    """It follows the family's `original_layers`, `swapped_layers`, `transformer_prefix` and `single_file_has_vae`."""

    family: "FlowFamily"

    def __init__(self, family: "FlowFamily") -> None:
        super().__init__(family, family.transformer_prefix)

    def fused_layers(self) -> Fused:
        return self.family.fused_layers()

    def is_swapped(self, layer: str) -> bool:
        return layer in self.family.swapped_layers

    def original_layers(self, layers: Collection[str]) -> Fused:
        found = {}
        for name, paths in self.fused_layers().items():
            if all(path in layers for path in paths):
                found[name] = paths
                if name.endswith(".linear1") and len(paths) > QKV_LAYERS:
                    # XLabs and ComfyUI can adapt its q, k and v without its MLP.
                    found[f"{name}_qkv"] = paths[:QKV_LAYERS]
        return found

    def read(self, stored: dict[str, Lazy]) -> dict[str, Lazy]:
        """A tensor that has no place in diffusers' model keeps its name, so that it is noticed as left over."""
        if "final_layer.linear.weight" not in stored:
            return stored
        fused = self.fused_layers()
        weights = {}
        for name, lazy in stored.items():
            layer, _, ending = name.rpartition(".")
            if name in fused:
                weights[fused[name][0]] = lazy
            elif layer in fused:
                ending = "weight" if ending == "scale" else ending
                weights |= {f"{ours}.{ending}": part for ours, part in self._split(lazy, fused[layer]).items()}
            else:
                weights[name] = lazy
        return weights

    def _split(self, whole: Lazy, layers: list[str]) -> dict[str, Lazy]:
        """q, k and v have the model's width, and the last layer takes the rest."""
        *first, last = layers
        if self.is_swapped(last):
            whole = joined([whole], swapped=True)
        if not first:
            return {last: whole}
        config = self.family.configs[self.family.denoiser]
        width = config["num_attention_heads"] * config["attention_head_dim"]
        parts = {layer: rows(whole, number * width, (number + 1) * width) for number, layer in enumerate(first)}
        return parts | {last: rows(whole, len(first) * width, whole.shape[0])}

    def denoiser_tensors(self, weights: Mapping[str, Lazy]) -> dict[str, Lazy]:
        tensors = {}
        nameless = set(weights)
        for theirs, layers in self.fused_layers().items():
            for ending in ("", ".weight", ".bias"):
                if layers[0] + ending in weights:
                    name = theirs + (".scale" if theirs.endswith("_norm") else ending)
                    parts = [weights[layer + ending] for layer in layers]
                    tensors[self.prefix + name] = joined(parts, self.is_swapped(layers[0]))
                    nameless -= {layer + ending for layer in layers}
        if nameless:
            raise UserError(f"A single file has no place for this model's {min(nameless)}. Use --format diffusers.")
        return tensors

    def single_file(self, weights_of: WeightsOf, trained: Collection[str]) -> dict[str, Lazy]:
        tensors = super().single_file(weights_of, trained)
        if self.family.single_file_has_vae:
            tensors |= original_names.to_original(original_names.VAE, self.family.configs["vae"], weights_of("vae"))
        return tensors
