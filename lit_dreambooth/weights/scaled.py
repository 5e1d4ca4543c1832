"""Weights that are stored in 8 bits, as ComfyUI's files have them: floats or integers, with scales, perhaps rotated."""

import json
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_dreambooth.errors import UserError
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights import rotation

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALES = ("scale_weight", "weight_scale")
"""The older and the newer name of the factor that a layer's stored weight is multiplied by."""
DESCRIPTION = "comfy_quant"
"""This tensor holds the JSON that describes its layer. The header's `DESCRIPTIONS` may hold that in its place."""
DESCRIPTIONS = "_quantization_metadata"
FOR_INFERENCE = ("scale_input", "input_scale", "scaled_fp8", DESCRIPTION)
"""These are no weights."""
INT8_FORMAT = "int8_tensorwise"
USE_ANOTHER = "Use the model's bf16, fp16, fp8, int8 or GGUF file. To save memory, set model.quantize."


def _scaled(weight: Lazy, scale: Lazy, group: int) -> Tensor:
    values = weight.load().float() * scale.load().float().reshape(-1, *[1] * (len(weight.shape) - 1))
    return rotation.rotated(values, rotation.hadamard(group, values.dtype, values.device)) if group > 1 else values


def _unreadable(origin: str, name: str, how: str) -> UserError:
    return UserError(f"{origin} is quantized in a way that cannot be trained from: {name} {how}. {USE_ANOTHER}")


def _descriptions(tensors: Mapping[str, Lazy], metadata: Mapping[str, str], origin: str) -> dict[str, dict[str, Any]]:
    try:
        found = dict(json.loads(metadata.get(DESCRIPTIONS, "{}")).get("layers", {}))
        for name, lazy in tensors.items():
            layer, _, ending = name.rpartition(".")
            weight = tensors.get(f"{layer}.weight")
            if ending == DESCRIPTION and weight and weight.dtype == torch.int8:
                found[layer] = json.loads(lazy.load().numpy().tobytes())
        return {layer: one.get("params", {}) | one for layer, one in found.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{origin} has a damaged description of its layers. Download or copy it again.") from error


def _group_of(name: str, weight: Lazy, descriptions: Mapping[str, dict[str, Any]], origin: str) -> int:
    """So many of an int8 layer's inputs were rotated together. The header names layers without the file's prefix."""
    parts = name.split(".")[:-1]
    tails = (".".join(parts[start:]) for start in range(len(parts)))
    description = next((descriptions[tail] for tail in tails if tail in descriptions), {})
    if description.get("format") != INT8_FORMAT:
        raise _unreadable(origin, name, "holds int8, and the file does not say whether that was rotated")
    if not description.get("convrot"):
        return 1
    group = description.get("convrot_groupsize", rotation.LARGEST_GROUP)
    if not rotation.is_group(group) or len(weight.shape) != 2 or weight.shape[1] % group:
        raise _unreadable(origin, name, f"was rotated in groups of {group}")
    return int(group)


def widened(tensors: Mapping[str, Lazy], metadata: Mapping[str, str], origin: str) -> dict[str, Lazy]:
    """The weights that the tensors stand for. bf16 holds each fp8 value exactly, and fp32 holds a scaled one."""
    weights = {}
    scales = {}
    for name, lazy in tensors.items():
        layer, _, ending = name.rpartition(".")
        if ending in SCALES and f"{layer}.weight" in tensors:
            scales[f"{layer}.weight"] = lazy
        elif ending not in FOR_INFERENCE:
            weights[name] = lazy.to(torch.bfloat16) if lazy.dtype in FP8 else lazy
    integers = {name for name, lazy in weights.items() if name.endswith(".weight") and not lazy.dtype.is_floating_point}
    for name in sorted(integers):
        if weights[name].dtype != torch.int8 or name not in scales:
            raise _unreadable(origin, name, "holds packed integers, as in an NF4 or FP4 file")
    descriptions = _descriptions(tensors, metadata, origin) if integers else {}
    for name, scale in scales.items():
        weight = weights[name]
        is_for_each_output = scale.shape[:1] == weight.shape[:1] and math.prod(scale.shape[1:]) == 1
        if not scale.dtype.is_floating_point or not (math.prod(scale.shape) == 1 or is_for_each_output):
            raise _unreadable(origin, name, "has a scale for each block")
        group = _group_of(name, weight, descriptions, origin) if name in integers else 1
        weights[name] = Lazy(weight.shape, torch.float32, partial(_scaled, weight, scale, group))
    return weights
