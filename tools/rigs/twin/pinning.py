"""Pinned host memory. The CPU build has none, so a mark on the storage stands for it."""

from typing import Any

import torch
from torch import Tensor


def mark(tensor: Tensor) -> Tensor:
    tensor.untyped_storage().pinned_for_twin = True
    return tensor


def is_pinned(tensor: Tensor, device: object = None) -> bool:
    return hasattr(tensor.untyped_storage(), "pinned_for_twin")


def _pin_memory(tensor: Tensor, device: object = None) -> Tensor:
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin a tensor on {tensor.device}: only dense CPU tensors can be pinned")
    return tensor if is_pinned(tensor) else mark(tensor.clone())


def _new_empty(tensor: Tensor, *size: Any, pin_memory: bool = False, **options: Any) -> Tensor:
    empty = torch._C.TensorBase.new_empty(tensor, *size, **options)
    return mark(empty) if pin_memory else empty


def install() -> None:
    torch.Tensor.new_empty = _new_empty
    torch.Tensor.pin_memory = _pin_memory
    torch.Tensor.is_pinned = is_pinned
