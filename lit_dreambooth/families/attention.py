"""Keeps a text encoder's attention in a fused kernel on GPUs from before Ampere, such as the T4."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from lit_dreambooth.system import gpu


def _in_fp32(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, enable_gqa: bool = False, **options: Any
) -> Tensor:
    key, value = (heads.float().repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in (key, value))
    mask = attn_mask.float() if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    return scaled_dot_product_attention(query.float(), key, value, mask, **options).to(query.dtype)


class _Fp32Attention(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return (_in_fp32 if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))


def kept_fused(device: torch.device) -> AbstractContextManager[object]:
    """Their only fused kernel takes neither bf16 nor shared key heads, so torch would spell the whole matrix out."""
    return _Fp32Attention() if gpu.is_gpu(device) and not gpu.has_bf16(device) else nullcontext()
