"""Weights that are stored in 8-bit floats, plainly or with a scale for each layer, as ComfyUI's files have them."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from lit_dreambooth.errors import UserError
from lit_dreambooth.storage.tensorfile import Lazy

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALES = ("scale_weight", "weight_scale")
"""The older and the newer name of the factor that a layer's stored weight is multiplied by."""
FOR_INFERENCE = ("scale_input", "input_scale", "scaled_fp8", "comfy_quant")
"""These tell ComfyUI how to compute in 8 bits, and say nothing of the weights."""


def _scaled(weight: Lazy, scale: Lazy) -> Tensor:
    return weight.load().float() * scale.load().float().reshape(-1, *[1] * (len(weight.shape) - 1))


def _unreadable(origin: str, name: str, how: str) -> UserError:
    return UserError(
        f"{origin} is quantized in a way that cannot be trained from: {name} {how}. Use the model's fp8, fp16 or "
        "bf16 file. To save memory, set model.quantize."
    )


def widened(tensors: Mapping[str, Lazy], origin: str) -> dict[str, Lazy]:
    """The weights that the tensors stand for. bf16 holds each fp8 value exactly, and fp32 holds a scaled one."""
    weights = {}
    scales = {}
    for name, lazy in tensors.items():
        layer, _, ending = name.rpartition(".")
        if ending in SCALES and f"{layer}.weight" in tensors:
            scales[f"{layer}.weight"] = lazy
        elif ending == "weight" and not lazy.dtype.is_floating_point:
            raise _unreadable(origin, name, "holds integers, as in an NF4, FP4 or int8 file")
        elif ending not in FOR_INFERENCE:
            weights[name] = lazy.to(torch.bfloat16) if lazy.dtype in FP8 else lazy
    for name, scale in scales.items():
        weight = weights[name]
        is_for_each_output = scale.shape[:1] == weight.shape[:1] and math.prod(scale.shape[1:]) == 1
        if not scale.dtype.is_floating_point or not (math.prod(scale.shape) == 1 or is_for_each_output):
            raise _unreadable(origin, name, "has a scale for each block")
        weights[name] = Lazy(weight.shape, torch.float32, partial(_scaled, weight, scale))
    return weights
