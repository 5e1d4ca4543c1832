"""Attention as one kernel each way, as flash attention is on a GPU. torch would split it into a dozen operators."""

from typing import Any

import torch
from torch import Tensor

from twin.kernels import LIBRARY

aten = torch.ops.aten


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None
    ) -> Tensor:
        context.options = {"dropout_p": 0.0, "is_causal": causal, "attn_mask": mask, "scale": scale}
        output, log_sums = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **context.options)
        context.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return *kernel(gradient, *context.saved_tensors, **context.options), None, None, None


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    # The CPU's kernel has no dropout, and no gradient for a mask, which a trained T5 needs for its position bias.
    if dropout_p or enable_gqa or (attn_mask is not None and attn_mask.requires_grad):
        return aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    inputs = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (query, key, value)]
    return _FlashAttention.apply(*inputs, attn_mask, is_causal, scale)


def install() -> None:
    LIBRARY.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
