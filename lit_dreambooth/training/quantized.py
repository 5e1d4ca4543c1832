"""A frozen linear layer in 8 bits: each output's weights are whole numbers times one scale."""

from typing import Any

import torch
from torch import Tensor, nn


class _Product(torch.autograd.Function):
    """Keeps the 8-bit weights for the backward pass, where autograd would keep their 16-bit copy."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, levels: Tensor, scale: Tensor) -> Tensor:
        context.save_for_backward(levels, scale)
        return nn.functional.linear(inputs, levels.to(inputs.dtype) * scale.to(inputs.dtype))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = gradients
        (levels, scale) = context.saved_tensors
        return gradient @ (levels.to(gradient.dtype) * scale.to(gradient.dtype)), None, None


class Int8Linear(nn.Module):
    """Its tensors are buffers, so every strategy leaves them whole on the device."""

    levels: Tensor
    scale: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        scale = (weight.float().abs().amax(dim=1, keepdim=True) / 127).to(dtype).clamp(min=torch.finfo(dtype).tiny)
        self.register_buffer("levels", (weight.float() / scale).round().clamp(-127, 127).to(torch.int8))
        self.register_buffer("scale", scale)
        self.register_buffer("bias", None if bias is None else bias.to(dtype))

    @property
    def weight(self) -> Tensor:
        """DoRA reads it."""
        return self.levels * self.scale

    def forward(self, inputs: Tensor) -> Tensor:
        output = _Product.apply(inputs.to(self.scale.dtype), self.levels, self.scale)
        return output if self.bias is None else output + self.bias
