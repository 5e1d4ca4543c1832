"""A transformer's weights, or its LoRA, under the original names, where one layer holds several of diffusers'."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from lit_dreambooth.families.components import base_weights, build_empty, shapes_of
from lit_dreambooth.families.flow import FlowFamily
from lit_dreambooth.families.lora_files import DOWN, KOHYA_PARTS, MAGNITUDE, UP, swap_halves
from lit_dreambooth.storage.tensorfile import Lazy


def _joined(parts: list[Lazy], swapped: bool) -> Lazy:
    def load() -> Tensor:
        whole = torch.cat([part.load() for part in parts])
        return swap_halves(whole) if swapped else whole

    return Lazy((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), parts[0].dtype, load)


def weights(family: FlowFamily, ours: Mapping[str, Lazy]) -> dict[str, Lazy]:
    found = {}
    for theirs, layers in family.fused_layers().items():
        for end in ("", ".weight", ".bias"):
            if layers[0] + end in ours:
                name = theirs + (".scale" if theirs.endswith("_norm") else end)
                parts = [ours[layer + end] for layer in layers]
                found[family.transformer_prefix + name] = _joined(parts, layers[0] in family.swapped_layers)
    return found


def _spread(ups: list[Lazy | int], swapped: bool) -> Tensor:
    """Each up matrix in rows and columns of its own. A number is the rows of a layer that has none."""
    whole = torch.block_diag(
        *(torch.zeros(up, 0) if isinstance(up, int) else up.load().flatten(1).float() for up in ups)
    )
    return swap_halves(whole) if swapped else whole


def _magnitudes(trained: Lazy | None, base: Lazy, dtype: torch.dtype) -> Lazy:
    """A layer that has no DoRA stays as it is if its magnitudes are its own norms."""

    def load() -> Tensor:
        values = trained.load() if trained else base.load().float().flatten(1).norm(dim=1)
        return values.flatten().to(dtype)

    return Lazy((base.shape[0], *[1] * (len(base.shape) - 1)), dtype, load)


def lora(family: FlowFamily, trained: Mapping[str, Lazy], alpha: float) -> dict[str, Lazy]:
    """A fused layer's rank is the sum of its parts' ranks, and its alpha grows with it."""
    model = build_empty(family, family.denoiser)
    is_dora = any(name.endswith(MAGNITUDE) for name in trained)
    base = base_weights(family, family.denoiser, shapes_of(model)) if is_dora else {}
    found = {}
    for theirs, layers in family.fused_layers().items():
        stems = [f"{family.denoiser}.{layer}." for layer in layers]
        if not (downs := [trained[stem + DOWN] for stem in stems if stem + DOWN in trained]):
            continue
        ups: list[Lazy | int] = [
            trained.get(stem + UP) or len(model.get_parameter(f"{layer}.weight"))
            for stem, layer in zip(stems, layers, strict=True)
        ]
        down, rows = _joined(downs, swapped=False), sum(up if isinstance(up, int) else up.shape[0] for up in ups)
        name, swapped = f"lora_unet_{theirs.replace('.', '_')}", layers[0] in family.swapped_layers
        found[f"{name}.{KOHYA_PARTS[DOWN]}"] = down
        shape = (rows, down.shape[0], *[1] * (len(down.shape) - 2))
        found[f"{name}.{KOHYA_PARTS[UP]}"] = Lazy(shape, down.dtype, partial(_spread, ups, swapped))
        found[f"{name}.alpha"] = Lazy.of(torch.tensor(float(alpha) * len(downs)))
        if is_dora:
            magnitudes = [
                _magnitudes(trained.get(stem + MAGNITUDE), base[f"{layer}.weight"], down.dtype)
                for stem, layer in zip(stems, layers, strict=True)
            ]
            found[f"{name}.{KOHYA_PARTS[MAGNITUDE]}"] = _joined(magnitudes, swapped)
    return found
