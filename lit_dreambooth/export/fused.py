"""A transformer's LoRA under the original names, where one layer holds several of diffusers'."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.original_format import joined, swap_halves
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.components import base_weights, build_empty, shapes_of
from lit_dreambooth.weights.loras.layers import DIFFUSERS_PARTS, DOWN, KOHYA_PARTS, MAGNITUDE, UP


def with_unit_axes(shape: tuple[int, ...], axes: int) -> tuple[int, ...]:
    """Gives the shape with so many axes, as a convolution's tensors have them."""
    return shape + (1,) * (axes - len(shape))


def _spread(ups: list[Lazy | int], swapped: bool) -> Tensor:
    """Gives each up matrix rows and columns of its own. A number is the rows of a layer that has none."""
    blocks = [torch.zeros(up, 0) if isinstance(up, int) else up.load().flatten(1).float() for up in ups]
    whole = torch.block_diag(*blocks)
    return swap_halves(whole) if swapped else whole


def _times(matrix: Lazy, factor: float) -> Lazy:
    return Lazy(matrix.shape, matrix.dtype, lambda: matrix.load() * factor)


def _magnitudes(trained: Lazy | None, base: Lazy, dtype: torch.dtype) -> Lazy:
    """A layer that has no DoRA stays as it is if its magnitudes are its own norms."""

    def load() -> Tensor:
        values = trained.load() if trained else base.load().float().flatten(1).norm(dim=1)
        return values.flatten().to(dtype)

    return Lazy(with_unit_axes(base.shape[:1], len(base.shape)), dtype, load)


def lora(family: Family, trained: Mapping[str, Lazy], alpha: float) -> dict[str, Lazy]:
    """A fused layer's rank is the sum of its parts' ranks, and its alpha grows with it."""
    original = family.need_original_format()
    model = build_empty(family, family.denoiser)
    is_dora = any(name.endswith(MAGNITUDE) for name in trained)
    base = base_weights(family, family.denoiser, shapes_of(model)) if is_dora else {}
    found = {}
    for theirs, layers in original.fused_layers().items():
        stems = [f"{family.denoiser}.{layer}." for layer in layers]
        downs = [trained[stem + DOWN] for stem in stems if stem + DOWN in trained]
        if not downs:
            continue
        ups: list[Lazy | int] = [
            trained.get(stem + UP) or len(model.get_parameter(f"{layer}.weight"))
            for stem, layer in zip(stems, layers, strict=True)
        ]
        down = joined(downs, swapped=False)
        rows = sum(up if isinstance(up, int) else up.shape[0] for up in ups)
        swapped = original.is_swapped(layers[0])
        up = Lazy(with_unit_axes((rows, down.shape[0]), len(down.shape)), down.dtype, partial(_spread, ups, swapped))
        if original.dotted_lora:
            name = f"diffusion_model.{theirs}"
            found[f"{name}.{DIFFUSERS_PARTS[DOWN]}"] = down
            found[f"{name}.{DIFFUSERS_PARTS[UP]}"] = _times(up, alpha * len(downs) / down.shape[0])
        else:
            name = f"{family.kohya_prefixes[family.denoiser]}_{theirs.replace('.', '_')}"
            found[f"{name}.{KOHYA_PARTS[DOWN]}"] = down
            found[f"{name}.{KOHYA_PARTS[UP]}"] = up
            found[f"{name}.alpha"] = Lazy.of(torch.tensor(float(alpha) * len(downs)))
        if is_dora:
            magnitudes = [
                _magnitudes(trained.get(stem + MAGNITUDE), base[f"{layer}.weight"], down.dtype)
                for stem, layer in zip(stems, layers, strict=True)
            ]
            found[f"{name}.{KOHYA_PARTS[MAGNITUDE]}"] = joined(magnitudes, swapped)
    return found
