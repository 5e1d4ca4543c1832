"""A LoRA as diffusers' file, and as the kohya-style file that ComfyUI and A1111 load."""

from collections.abc import Mapping
from functools import partial

import torch

from lit_dreambooth import tensorfile
from lit_dreambooth.export import fused
from lit_dreambooth.export.card import Card
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.flow import FlowFamily
from lit_dreambooth.families.lora_files import DIFFUSERS_FILE, DIFFUSERS_PARTS, KOHYA_PARTS, MAGNITUDE, UP, Layer
from lit_dreambooth.run import Run
from lit_dreambooth.tensorfile import Lazy

# In a folder of its own, because `load_lora_weights` refuses to choose among several files.
KOHYA_FILE = "kohya/lora.safetensors"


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
    if isinstance(family, FlowFamily):
        tensors = fused.lora(family, trained, alpha)
        trained = {name: lazy for name, lazy in trained.items() if not name.startswith(family.denoiser)}
    for name, lazy in trained.items():
        layer, part = Layer.of(name)
        if part == MAGNITUDE:  # One for each output, with the weight's number of axes.
            axes = len(trained[name.replace(MAGNITUDE, UP)].shape)
            lazy = Lazy((max(lazy.shape), *[1] * (axes - 1)), lazy.dtype, lazy.load)
        stem = layer.kohya_name(family)
        tensors[f"{stem}.{KOHYA_PARTS[part]}"] = lazy
        tensors[f"{stem}.alpha"] = Lazy.of(torch.tensor(float(alpha)))
    return tensors


def write_kohya(run: Run, name: str, family: Family, trained: Mapping[str, Lazy], alpha: float, card: Card) -> None:
    rank = card.settings["model.lora_rank"]
    metadata = {"ss_network_module": "networks.lora", "ss_network_dim": str(rank), "ss_network_alpha": str(alpha)}
    with run.create(name) as file:
        tensorfile.write(file, kohya_tensors(family, trained, alpha), metadata | card.metadata())


def write(run: Run, folder: str, family: Family, trained: Mapping[str, Lazy], alpha: float, card: Card) -> None:
    with run.create(f"{folder}/{DIFFUSERS_FILE}") as file:
        tensorfile.write(file, diffusers_tensors(trained, alpha))
    if not (isinstance(family, FlowFamily) and card.settings["model.lora_dora"]):
        write_kohya(run, f"{folder}/{KOHYA_FILE}", family, trained, alpha, card)
