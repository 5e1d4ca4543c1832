"""The original format of a transformer whose names follow from diffusers' by a few rules."""

import math
import re
from collections.abc import Collection, Mapping
from functools import cached_property

import torch

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.original_format import Fused, OriginalFormat, WeightsOf, joined
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.components import build_empty, shapes_of, stored_buffers

QKV_LAYERS = 3


def _rows(whole: Lazy, start: int, end: int) -> Lazy:
    count = len(range(whole.shape[0])[start:end])
    return Lazy((count, *whole.shape[1:]), whole.dtype, lambda: whole.load()[start:end].clone())


def _reshaped(whole: Lazy, shape: tuple[int, ...]) -> Lazy:
    return Lazy(shape, whole.dtype, lambda: whole.load().reshape(shape))


class RenamedFormat(OriginalFormat):
    """A single file holds the transformer alone.

    Args:
        family: The family that this is a part of.
        rules: Each pattern is replaced in a tensor's name, in turn. Tensors that get one name are joined, in the
            order of their rules.
        swapped: The original has the two halves of these layers' outputs the other way round.
        flat: The original stores the tensors whose names match this pattern with one axis.
        ignored: Published files hold tensors with these prefixes, which the model does not read.
        dotted_lora: A LoRA file has ai-toolkit's form of the original names, since diffusers reads no other.
        markers: A single file holds empty tensors of these names, by which other programs know the model.
    """

    def __init__(
        self,
        family: Family,
        rules: Mapping[str, str],
        swapped: Collection[str] = (),
        flat: str | None = None,
        ignored: tuple[str, ...] = (),
        dotted_lora: bool = False,
        markers: tuple[str, ...] = (),
    ) -> None:
        self.markers = markers
        self.family = family
        self.rules = rules
        self.swapped = swapped
        self.flat = flat
        self.ignored = ignored
        self.dotted_lora = dotted_lora

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        model = build_empty(self.family, self.family.denoiser)
        return {name: tuple(shape) for name, shape in (shapes_of(model) | stored_buffers(model)).items()}

    def _renamed(self, name: str) -> tuple[list[int], str]:
        """Gives the numbers of the rules that apply, and the original name."""
        applied = []
        for number, (pattern, replacement) in enumerate(self.rules.items()):
            name, count = re.subn(pattern, replacement, name)
            if count:
                applied.append(number)
        return applied, name

    @cached_property
    def _tensors(self) -> Fused:
        """It holds each of the original's tensors, with diffusers' tensors that it joins."""
        table: Fused = {}
        for (_, original), name in sorted((self._renamed(name), name) for name in self._shapes):
            table.setdefault(original, []).append(name)
        return table

    def fused_layers(self) -> Fused:
        return {
            original.removesuffix(".weight"): [name.removesuffix(".weight") for name in names]
            for original, names in self._tensors.items()
            if original.endswith(".weight")
        }

    def is_swapped(self, layer: str) -> bool:
        return layer in self.swapped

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
        others = (*self.ignored, *self.family.in_denoisers_file.values())
        stored = {name: lazy for name, lazy in stored.items() if not name.startswith(others)}
        if stored.keys() <= self._shapes.keys():
            return stored
        weights: dict[str, Lazy] = {}
        for name, lazy in stored.items():
            # ComfyUI saves a norm's `scale` as its `weight`.
            ours = self._tensors.get(name) or self._tensors.get(name.removesuffix(".weight") + ".scale")
            if ours:
                weights |= self._split(lazy, ours)
            else:
                weights[name] = lazy
        return weights

    def _split(self, whole: Lazy, names: list[str]) -> dict[str, Lazy]:
        """The last part takes the rest, so that a tensor of another size is noticed."""
        *first, last = names
        if self.is_swapped(last.rpartition(".")[0]):
            whole = joined([whole], swapped=True)
        if self._is_flat(last) and whole.shape == (math.prod(self._shapes[last]),):
            whole = _reshaped(whole, self._shapes[last])
        if not first:
            return {last: whole}
        parts = {}
        start = 0
        for name in first:
            parts[name] = _rows(whole, start, start + self._shapes[name][0])
            start += self._shapes[name][0]
        return parts | {last: _rows(whole, start, whole.shape[0])}

    def _is_flat(self, name: str) -> bool:
        return bool(self.flat and re.search(self.flat, name))

    def single_file(self, weights_of: WeightsOf, trained: Collection[str]) -> dict[str, Lazy]:
        if set(trained) - {self.family.denoiser}:
            raise UserError(
                f"A single file of {self.family.name} holds no text encoders, and they were trained. "
                "Use --format diffusers."
            )
        weights = weights_of(self.family.denoiser)
        tensors = dict.fromkeys(self.markers, Lazy.of(torch.zeros(0)))
        for original, names in self._tensors.items():
            whole = joined([weights[name] for name in names], self.is_swapped(names[0].rpartition(".")[0]))
            tensors[original] = _reshaped(whole, (math.prod(whole.shape),)) if self._is_flat(names[0]) else whole
        for encoder, prefix in self.family.in_denoisers_file.items():
            tensors |= {prefix + name: lazy for name, lazy in weights_of(encoder).items()}
        return tensors
