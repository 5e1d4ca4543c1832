"""A LoRA as diffusers' file, and as the kohya-style file that ComfyUI and A1111 load."""

from collections.abc import Mapping
from functools import partial

import torch

from lit_dreambooth.export import dora, fused
from lit_dreambooth.export.card import Card
from lit_dreambooth.families.contract import Family
from lit_dreambooth.run import Run
from lit_dreambooth.run.names import COMFYUI_FILE, KOHYA_FILE
from lit_dreambooth.storage import tensorfile
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.loras.layers import (
    DIFFUSERS_FILE,
    DIFFUSERS_PARTS,
    DORA_NORM,
    KOHYA_PARTS,
    MAGNITUDE,
    UP,
    Layer,
)


def diffusers_tensors(trained: Mapping[str, Lazy], alpha: float) -> dict[str, Lazy]:
    """alpha / rank goes into the up matrices, so that the file has the trained strength with any loader."""
    tensors = {}
    for name, lazy in trained.items():
        layer, part = Layer.of(name)
        if part == UP:
            lazy = Lazy(lazy.shape, lazy.dtype, partial(lambda up: up.load() * (alpha / up.shape[1]), lazy))
        tensors[f"{layer.diffusers_name}.{DIFFUSERS_PARTS[part]}"] = lazy
    return tensors


def kohya_tensors(family: Family, trained: Mapping[str, Lazy], alpha: float) -> dict[str, Lazy]:
    tensors = {}
    if family.need_original_format().fused_layers():
        tensors = fused.lora(family, trained, alpha)
        trained = {name: lazy for name, lazy in trained.items() if not name.startswith(family.denoiser)}
    for name, lazy in trained.items():
        layer, part = Layer.of(name)
        if part == MAGNITUDE:  # There is one for each output, with the weight's number of axes.
            axes = len(trained[name.replace(MAGNITUDE, UP)].shape)
            lazy = Lazy(fused.with_unit_axes((max(lazy.shape),), axes), lazy.dtype, lazy.load)
        stem = layer.kohya_name(family)
        tensors[f"{stem}.{KOHYA_PARTS[part]}"] = lazy
        tensors[f"{stem}.alpha"] = Lazy.of(torch.tensor(float(alpha)))
    return tensors


def _kohya_metadata(family: Family, alpha: float, card: Card) -> dict[str, str]:
    return {
        "ss_network_module": "networks.lora",
        "ss_network_dim": str(card.settings["model.lora_rank"]),
        "ss_network_alpha": str(float(alpha)),
        **card.metadata(family, is_lora=True, original_names=family.kohya_uses_original_names),
    }


def write_kohya(run: Run, name: str, family: Family, trained: Mapping[str, Lazy], alpha: float, card: Card) -> None:
    tensors = kohya_tensors(family, trained, alpha)
    with run.create(name) as file:
        tensorfile.write(file, tensors, _kohya_metadata(family, alpha, card))


def write_comfyui(run: Run, name: str, family: Family, trained: Mapping[str, Lazy], alpha: float, card: Card) -> None:
    """Writes the kohya file, with a DoRA's magnitudes as ComfyUI reads them."""
    tensors = kohya_tensors(family, dora.for_comfyui(family, trained, alpha), alpha)
    with run.create(name) as file:
        tensorfile.write(file, tensors, _kohya_metadata(family, alpha, card) | {DORA_NORM: "base"})


def write(run: Run, folder: str, family: Family, trained: Mapping[str, Lazy], alpha: float, card: Card) -> None:
    """Writes diffusers' file, and the other programs' if the family has their names."""
    metadata = card.metadata(family, is_lora=True, original_names=False)
    with run.create(f"{folder}/{DIFFUSERS_FILE}") as file:
        tensorfile.write(file, diffusers_tensors(trained, alpha), metadata)
    if family.original_format is None:
        return
    write_kohya(run, f"{folder}/{KOHYA_FILE}", family, trained, alpha, card)
    if card.is_dora:
        write_comfyui(run, f"{folder}/{COMFYUI_FILE}", family, trained, alpha, card)
