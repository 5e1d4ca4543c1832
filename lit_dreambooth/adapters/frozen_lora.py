"""`model.frozen_lora`: LoRAs that act while the model trains, and are neither trained, sampled with nor exported."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.contract import Family
from lit_dreambooth.storage import shipped
from lit_dreambooth.weights.components import build_empty
from lit_dreambooth.weights.loras.existing import ExistingLora, find_files
from lit_dreambooth.weights.loras.layers import DOWN, UP
from lit_dreambooth.weights.loras.refusals import MERGE_IT
from lit_dreambooth.weights.source import HUB_NAME, ModelSource, file_digest

KEY = "model.frozen_lora"
HUB_FILE = re.compile(rf"({HUB_NAME.pattern})/(.+\.safetensors)")


def _on_disk(location: str) -> str:
    """Downloads a file that is given as owner/name/file.safetensors, unless a folder here has the owner's name."""
    on_hub = HUB_FILE.fullmatch(location)
    if not on_hub or os.path.exists(shipped.resolve(location.partition("/")[0])):
        return location
    return str(ModelSource(on_hub[1], KEY).need(on_hub[2]))


class FrozenLoras:
    """All the files' LoRAs, read and checked against the base."""

    def __init__(self, locations: Sequence[str], family: Family) -> None:
        models = {name: build_empty(family, name) for name in (family.denoiser, *family.trainable_encoders)}
        self._locations = [_on_disk(location) for location in locations]
        self._loras = [ExistingLora(location, family, models, KEY) for location in self._locations]
        self.doubts = [doubt for lora in self._loras for doubt in lora.doubts]
        for location, lora in zip(locations, self._loras, strict=True):
            others = [
                layer
                for layer in lora.keys
                if layer.component != family.denoiser
                or not isinstance(models[layer.component].get_submodule(layer.path), nn.Linear)
            ]
            if lora.is_dora or others:
                what = "is a DoRA" if lora.is_dora else f"also adapts {others[0].component}.{others[0].path}"
                raise UserError(
                    f"{KEY}: {location} {what}, and only a plain LoRA on the {family.denoiser}'s linear layers can "
                    f"act frozen. {MERGE_IT}"
                )

    def digest(self) -> str:
        files: list[Path] = [file for location in self._locations for file in find_files(location)]
        return " ".join(map(file_digest, files))

    @property
    def paths(self) -> list[str]:
        """They adapt these layers of the denoiser."""
        return [layer.path for lora in self._loras for layer in lora.keys]

    @property
    def weight_count(self) -> int:
        return sum(torch.Size(lazy.shape).numel() for lora in self._loras for lazy in lora.tensors.values())

    def attach(self, denoiser: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        """Call it once no layer will be replaced any more. A layer's LoRAs are joined into one of a higher rank."""
        for layer in sorted({layer for lora in self._loras for layer in lora.keys}, key=lambda layer: layer.path):
            downs = []
            ups = []
            for lora in self._loras:
                down = lora.load(layer, DOWN)
                up = lora.load(layer, UP)
                if down is not None and up is not None:
                    downs.append(down)
                    ups.append(up * lora.strength(layer))
            adapted = denoiser.get_submodule(layer.path)
            added = _AddedOutput(torch.cat(downs).to(device, dtype), torch.cat(ups, dim=1).to(device, dtype))
            adapted.add_module("frozen_adapter", added)
            adapted.register_forward_hook(_add_output)


class _AddedOutput(nn.Module):
    """Its matrices are buffers that no state dict holds, so no strategy shards them and no checkpoint keeps them."""

    down: Tensor
    up: Tensor

    def __init__(self, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.acts = True
        self.register_buffer("down", down, persistent=False)
        self.register_buffer("up", up, persistent=False)


def _add_output(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    added = layer.frozen_adapter
    return output + linear(linear(inputs[0], added.down), added.up) if added.acts else output


@contextmanager
def without_frozen_loras(network: nn.Module) -> Iterator[None]:
    """Meanwhile, the network is the one that users of the export get."""
    parts = [part for part in network.modules() if isinstance(part, _AddedOutput)]
    for part in parts:
        part.acts = False
    try:
        yield
    finally:
        for part in parts:
            part.acts = True
