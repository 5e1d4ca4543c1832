"""Frozen linear layers in 8 or 4 bits. Each pass expands a layer's weights to the type that it computes in."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_dreambooth.system import libraries

FP8 = torch.float8_e4m3fn
TOP_LEVELS = {"int8": torch.iinfo(torch.int8).max, "fp8": torch.finfo(FP8).max}
NF4_GROUP = 64
"""So many neighbouring weights share a scale in NF4, as in QLoRA."""


def _expand(levels: Tensor, scale: Tensor, kind: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Makes the weights of that shape and type out of the levels and their scale."""
    if kind == "nf4":
        return torch.ops.bitsandbytes.dequantize_4bit(levels, scale.view(torch.float32), NF4_GROUP, kind, shape, dtype)
    numbers = levels.view(FP8) if kind == "fp8" else levels
    if scale.is_floating_point():
        return numbers.to(dtype).mul_(scale.to(dtype))
    return numbers.to(dtype).mul_(scale.view(torch.float32))


def _input_gradient(gradient: Tensor, levels: Tensor, scale: Tensor, kind: str, shape: Sequence[int]) -> Tensor:
    return gradient @ _expand(levels, scale, kind, shape, gradient.dtype)


# The compiler cannot look into it. Otherwise it would keep the forward pass's expanded weights for the backward pass.
_opaque_input_gradient = torch.library.custom_op("lit_dreambooth::input_gradient", _input_gradient, mutates_args=())


@_opaque_input_gradient.register_fake
def _(gradient: Tensor, levels: Tensor, scale: Tensor, kind: str, shape: Sequence[int]) -> Tensor:
    return gradient.new_empty(*gradient.shape[:-1], shape[1])


class _Product(torch.autograd.Function):
    """Keeps the small weights for the backward pass, where autograd would keep their 16-bit copy."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, levels: Tensor, scale: Tensor, kind: str, shape: Sequence[int]) -> Tensor:
        context.save_for_backward(levels, scale)
        context.kind = kind
        context.shape = shape
        return nn.functional.linear(inputs, _expand(levels, scale, kind, shape, inputs.dtype))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None, None]:
        (gradient,) = gradients
        levels, scale = context.saved_tensors
        product = _opaque_input_gradient if torch.compiler.is_compiling() else _input_gradient
        return product(gradient, levels, scale, context.kind, context.shape), None, None, None, None


class QuantizedLinear(nn.Module):
    """Its tensors are buffers, so every strategy leaves them whole on the device.

    What must keep its type is stored as integers, since `to` and the strategies cast all floating-point buffers.
    """

    kind: str
    levels: Tensor
    scale: Tensor
    bias: Tensor | None

    def __init__(
        self, levels: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype, shape: torch.Size
    ) -> None:
        super().__init__()
        self.register_buffer("levels", levels)
        self.register_buffer("scale", scale)
        self.register_buffer("bias", None if bias is None else bias.to(dtype))
        self._dtype = dtype
        self._shape = tuple(shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.scale.dtype if self.scale.is_floating_point() else self._dtype

    @property
    def weight(self) -> Tensor:
        """DoRA reads it."""
        return _expand(self.levels, self.scale, self.kind, self._shape, self.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        output = _Product.apply(inputs.to(self.dtype), self.levels, self.scale, self.kind, self._shape)
        return output if self.bias is None else output + self.bias


def _scale_of_rows(weight: Tensor, top_level: float, dtype: torch.dtype) -> Tensor:
    return (weight.float().abs().amax(dim=1, keepdim=True) / top_level).to(dtype).clamp(min=torch.finfo(dtype).tiny)


def levels_of_rows(rows: Tensor, scale: Tensor, kind: str) -> Tensor:
    top = TOP_LEVELS[kind]
    levels = (rows.float() / scale).clamp(-top, top)
    return levels.round().to(torch.int8) if kind == "int8" else levels.to(FP8)


class Int8Linear(QuantizedLinear):
    """Each output's weights are whole numbers times one scale."""

    kind = "int8"

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        scale = _scale_of_rows(weight, TOP_LEVELS[self.kind], dtype)
        super().__init__(levels_of_rows(weight, scale, self.kind), scale, bias, dtype, weight.shape)


class Fp8Linear(QuantizedLinear):
    """Each output's weights are 8-bit floats times one scale. It needs no card that computes in fp8."""

    kind = "fp8"

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        scale = _scale_of_rows(weight, TOP_LEVELS[self.kind], dtype)
        super().__init__(levels_of_rows(weight, scale, self.kind).view(torch.uint8), scale, bias, dtype, weight.shape)


class Nf4Linear(QuantizedLinear):
    """Its weights are bitsandbytes' 4-bit normal floats. With their scales they take 4.5 bits each."""

    kind = "nf4"

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        libraries.import_bitsandbytes()
        levels, scale = torch.ops.bitsandbytes.quantize_4bit(weight.float().contiguous(), NF4_GROUP, "nf4", torch.uint8)
        super().__init__(levels, scale.view(torch.int32), bias, dtype, weight.shape)


LAYERS: dict[str, Callable[[Tensor, Tensor | None, torch.dtype], QuantizedLinear]] = {
    "int8": Int8Linear,
    "fp8": Fp8Linear,
    "nf4": Nf4Linear,
}
"""The layer for each value of `model.quantize`."""


def format_of(quantized: bool | str | None) -> str | None:
    """Reads an argument that names a format, or that is True for int8."""
    return "int8" if quantized is True else quantized or None
