"""Computes a frozen transformer's modulations ahead, so that their weights need not be on the device.

A block's shifts, scales and gates follow from the timestep, the guidance and the pooled caption alone, yet they take a
third of Qwen-Image's weights. Those wait on the host, and pass through the device once for many steps. In a pass the
time's embedding is replaced by a row with all modulations, of which each block is handed its own part.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from lit_dreambooth.families.blocks import find_blocks
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.inputs import CONDITIONS, Inputs
from lit_dreambooth.model.transforms.offloading import Offloader

EMBEDDER = "time_text_embed"
LAST = {"norm_out.linear": "norm_out.silu"}
ARGUMENT = "temb"
"""diffusers' transformers have these names for the time's embedder, its last reader, and a block's argument."""
MOST_ROWS = 256
"""The host keeps so many rows: 1.1 GB for Qwen-Image."""
ROWS_AT_ONCE = 32
"""Every product has this many rows, so that a row's rounding does not depend on the others."""


def block_layers(family: Family, block: nn.Module) -> dict[str, str]:
    """Gives the block's modulation layers, each with the activation in front of it."""
    names = {name for name, _ in block.named_modules()}
    return {layer: activation for layer, activation in family.modulations.items() if layer in names}


def layer_paths(family: Family, denoiser: nn.Module) -> list[str]:
    blocks = find_blocks(denoiser, family.repeated_blocks)
    return [*LAST, *(f"{path}.{name}" for path, block in blocks.items() for name in block_layers(family, block))]


class _Part(nn.Module):
    """Stands where a modulation layer stood."""

    def __init__(self, start: int, width: int) -> None:
        super().__init__()
        self.start = start
        self.width = width

    def forward(self, rows: Tensor) -> Tensor:
        return rows.narrow(1, self.start, self.width)


def _hand_part(part: _Part, place: int, _: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    if ARGUMENT in kwargs:
        return args, kwargs | {ARGUMENT: part(kwargs[ARGUMENT])}
    return (*args[:place], part(args[place]), *args[place + 1 :]), kwargs


def _keys(cues: Tensor) -> list[bytes]:
    return [row.tobytes() for row in cues.detach().cpu().numpy()]


class Modulations:
    """Its layers are no longer the denoiser's, so nothing moves, saves or counts them."""

    def __init__(self, family: Family, denoiser: nn.Module, dtype: torch.dtype) -> None:
        self.chunks = 0
        """The weights have gone through the device so many times."""
        self._family = family
        self._denoiser = denoiser
        self._dtype = dtype
        self._layers: list[nn.Module] = []
        self._offloader = Offloader()
        self._width = 0
        self._table: OrderedDict[bytes, Tensor] = OrderedDict()
        self._rows: Tensor | None = None
        self._replace(denoiser, LAST)
        for block in find_blocks(denoiser, family.repeated_blocks).values():
            start = self._width
            self._replace(block, block_layers(family, block))
            place = list(inspect.signature(block.forward).parameters).index(ARGUMENT)
            hook = partial(_hand_part, _Part(start, self._width - start), place)
            block.register_forward_pre_hook(hook, with_kwargs=True)
        denoiser.get_submodule(EMBEDDER).register_forward_hook(self._in_place_of_embedding)

    def _replace(self, owner: nn.Module, layers: dict[str, str]) -> None:
        start = 0
        for layer, activation in layers.items():
            width = len(owner.get_parameter(f"{layer}.weight"))
            owner.set_submodule(layer, _Part(start, width))
            owner.set_submodule(activation, nn.Identity())
            start += width
        self._width += start

    def take(self, layer: nn.Module, device: torch.device) -> None:
        """Call it with each loaded layer, in the order of `layer_paths`."""
        self._layers.append(holder := nn.Sequential(layer))
        self._offloader.take(holder, len(self._layers), device)

    def _in_place_of_embedding(self, *_: Any) -> Tensor | None:
        return self._rows

    @contextmanager
    def given_to(self, inputs: Inputs) -> Iterator[None]:
        """Holds a forward pass. The host waits for the device here, to read what the pass is really told."""
        cues = inputs.cues()
        if self._family.references_are_at_time_zero:
            cues = torch.cat([cues, pad(cues[:, 1:], (1, 0))])
        if cues.is_meta:
            self._rows = cues.new_empty(len(cues), self._width, dtype=self._dtype)
        else:
            keys = _keys(cues)
            if not all(key in self._table for key in keys):
                self._fill(keys, inputs.later() if inputs.later else (), cues.device)
            self._rows = torch.stack([self._table[key] for key in keys]).to(cues.device)
        try:
            yield
        finally:
            self._rows = None

    def _fill(self, keys: list[bytes], later: Iterable[Tensor], device: torch.device) -> None:
        """`later` begins with the present step. If that is not as foreseen, the others will not be either."""
        wanted = dict.fromkeys(keys)
        for number, cues in enumerate(later):
            foreseen = _keys(cues)
            if len(wanted) + len(foreseen) > MOST_ROWS or number >= MOST_ROWS:
                break
            if not number and wanted.keys().isdisjoint(foreseen):
                break
            wanted |= dict.fromkeys(foreseen)
        missing = [key for key in wanted if key not in self._table]
        unwanted = [key for key in self._table if key not in wanted]
        for key in unwanted[: max(len(self._table) + len(missing) - MOST_ROWS, 0)]:
            del self._table[key]
        with torch.inference_mode(False), torch.no_grad():
            cues = torch.frombuffer(bytearray(b"".join(missing)), dtype=torch.float32).view(len(missing), -1)
            self._table.update(zip(missing, self._compute(cues.to(device)), strict=True))

    def _embedded(self, cues: Tensor) -> Tensor:
        timesteps, conditions, pooled = cues.split([1, CONDITIONS, cues.shape[1] - 1 - CONDITIONS], dim=1)
        return silu(self._family.embed_time(self._denoiser, timesteps[:, 0], pooled.to(self._dtype), conditions))

    def _compute(self, cues: Tensor) -> list[Tensor]:
        count = len(cues)
        groups = [self._embedded(group) for group in pad(cues, (0, 0, 0, -count % ROWS_AT_ONCE)).split(ROWS_AT_ONCE)]
        rows = [torch.empty(self._width, dtype=self._dtype, device="cpu") for _ in range(count)]
        self.chunks += 1
        start = 0
        try:
            for layer in self._layers:
                layer.to(cues.device)
            self._offloader.place(cues.device)
            for layer in self._layers:
                outputs = torch.cat([layer(group) for group in groups])[:count].cpu()
                torch._foreach_copy_([row.narrow(0, start, outputs.shape[1]) for row in rows], outputs.unbind())
                start += outputs.shape[1]
        finally:
            self._offloader.release()
        return rows
