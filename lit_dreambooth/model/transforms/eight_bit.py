"""A frozen linear layer that multiplies in 8 bits, forward and backward, with torch's own kernels.

Each token has a scale of its own, so no result depends on the batch or on how the tokens are split. The weights are
stored rotated and the inputs are rotated to match, since one outlier would else take all of its token's range.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_dreambooth.model.transforms.quantized import FP8, TOP_LEVELS, QuantizedLinear, levels_of_rows
from lit_dreambooth.system import gpu
from lit_dreambooth.weights.rotation import group_for, hadamard, rotated

FIRST_WITH = {"int8": (8, 0), "fp8": (8, 9)}
"""A GPU multiplies that format from this compute capability on."""
FEWEST_ROWS = 17
WIDTH_MULTIPLE = 16
"""cuBLAS takes no fewer rows in int8, and no other widths in fp8."""
ROWS_AT_ONCE = 512
"""An eager product goes in pieces, since its temporaries have 32 bits."""


def can_multiply(kind: str | None, device: torch.device) -> bool:
    if kind not in FIRST_WITH:
        return False
    if not gpu.is_gpu(device):
        return device.type == "cpu"
    return not torch.version.hip and gpu.backend().get_device_capability(device) >= FIRST_WITH[kind]


def _product(rows: Tensor, levels: Tensor) -> Tensor:
    """Gives `rows @ levels.T` in fp32. Tensor cores want the summed axis contiguous in both."""
    kind = "int8" if levels.dtype == torch.int8 else "fp8"
    rows = rows.float()
    scale = (rows.abs().amax(dim=1, keepdim=True) / TOP_LEVELS[kind]).clamp(min=torch.finfo(torch.float32).tiny)
    small = levels_of_rows(rows, scale, kind)
    if kind == "fp8":
        one = scale.new_ones(())
        return torch._scaled_mm(small, levels.view(FP8).T, one, one, out_dtype=torch.bfloat16) * scale
    count = small.shape[0]
    if count < FEWEST_ROWS:
        return torch._int_mm(pad(small, (0, 0, 0, FEWEST_ROWS)), levels.T)[:count] * scale
    return torch._int_mm(small, levels.T) * scale


def _in_pieces(compute: Callable[[Tensor], Tensor], tokens: Tensor, width: int) -> Tensor:
    rows = tokens.reshape(-1, tokens.shape[-1])
    if torch.compiler.is_compiling():
        result = compute(rows).to(tokens.dtype)
        return result if tokens.ndim == 2 else result.view(*tokens.shape[:-1], width)
    result = tokens.new_empty(*tokens.shape[:-1], width)
    for piece, target in zip(rows.split(ROWS_AT_ONCE), result.view(-1, width).split(ROWS_AT_ONCE), strict=True):
        target.copy_(compute(piece))
    return result


def _outputs(levels: Tensor, scale: Tensor, rotation: Tensor, rows: Tensor) -> Tensor:
    return _product(rotated(rows, rotation), levels) * scale.T


def _input_gradients(transposed: Tensor, scale: Tensor, rotation: Tensor, rows: Tensor) -> Tensor:
    return rotated(_product(rows * scale.T, transposed).to(rows.dtype), rotation)


def forward_product(inputs: Tensor, levels: Tensor, scale: Tensor, rotation: Tensor) -> Tensor:
    return _in_pieces(partial(_outputs, levels, scale, rotation), inputs, levels.shape[0])


def backward_product(gradient: Tensor, levels: Tensor, scale: Tensor, rotation: Tensor) -> Tensor:
    return _in_pieces(partial(_input_gradients, levels.T.contiguous(), scale, rotation), gradient, levels.shape[1])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, levels: Tensor, scale: Tensor, rotation: Tensor) -> Tensor:
        context.save_for_backward(levels, scale, rotation)
        return forward_product(inputs, levels, scale, rotation)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return backward_product(gradients[0], *context.saved_tensors), None, None, None


class RotatedLinear(QuantizedLinear):
    """It holds the levels and scales of ComfyUI's int8 files with ConvRot. Sampling multiplies in 16 bits."""

    rotation: Tensor
    in_8_bits = False
    """step/eight_bit_trial.py sets this, where the products are near enough to the plain ones."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, kind: str) -> None:
        group = group_for(weight.shape[1])
        turned = rotated(weight.float(), hadamard(group, torch.float32, weight.device))
        scale = (turned.abs().amax(dim=1, keepdim=True) / TOP_LEVELS[kind]).clamp(min=torch.finfo(torch.float32).tiny)
        levels = levels_of_rows(turned, scale, kind)
        stored = levels.view(torch.uint8) if kind == "fp8" else levels
        super().__init__(stored, scale.view(torch.int32), bias, dtype, weight.shape)
        self.kind = kind
        self.register_buffer("rotation", hadamard(group, dtype, weight.device), persistent=False)

    @property
    def has_fitting_shape(self) -> bool:
        return not any(width % WIDTH_MULTIPLE for width in self._shape)

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.levels, self.scale.view(torch.float32), self.rotation

    @property
    def rotated_weight(self) -> Tensor:
        return super().weight

    @property
    def weight(self) -> Tensor:
        return rotated(self.rotated_weight, self.rotation)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.dtype)
        if not (self.in_8_bits and torch.is_grad_enabled()):
            return super().forward(rotated(inputs, self.rotation))
        output = _Product.apply(inputs, *self.operands)
        return output if self.bias is None else output + self.bias
