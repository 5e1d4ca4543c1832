"""GGUF files, as ComfyUI-GGUF takes them. The gguf package reads them, and diffusers expands their blocks."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_dreambooth.errors import UserError
from lit_dreambooth.storage.tensorfile import Lazy

TRUE_SHAPE = "comfy.gguf.orig_shape."
"""A tensor that was reshaped to fit the format's blocks has a field of this prefix."""
LANGUAGE_MODELS = ("token_embd.weight",)
"""llama.cpp gives every text encoder this tensor, and names of its own to the rest."""


def _expanded(stored: Any, shape: tuple[int, ...]) -> Tensor:
    from diffusers.quantizers.gguf.utils import GGUFParameter, dequantize_gguf_tensor

    values = torch.from_numpy(stored.data.copy())
    if not values.is_floating_point():
        values = dequantize_gguf_tensor(GGUFParameter(values, quant_type=stored.tensor_type))
    return values.float().reshape(shape)


def read(path: Path, origin: str) -> dict[str, Lazy]:
    import gguf
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

    try:
        file = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise UserError(f"{origin} is cut off, or is no GGUF file ({error}). Download or copy it again.") from error
    readable = (*SUPPORTED_GGUF_QUANT_TYPES, gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16)
    tensors = {}
    for stored in file.tensors:
        if stored.name in LANGUAGE_MODELS:
            raise UserError(f"{origin} is a text encoder in llama.cpp's names. Use its .safetensors file.")
        if stored.tensor_type not in readable:
            raise UserError(f"{origin} holds {stored.tensor_type.name}, which cannot be read. Use its Q8_0 file.")
        field = file.get_field(TRUE_SHAPE + stored.name)
        shape = tuple(map(int, field.contents() if field else reversed(stored.shape)))
        tensors[stored.name] = Lazy(shape, torch.float32, partial(_expanded, stored, shape))
    return tensors
