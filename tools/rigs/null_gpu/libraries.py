"""What stands in for cuDNN on the null GPU, and a count of the attention calls that take the math backend."""

import warnings
from typing import Any

import torch
from torch import Tensor

_KERNELS = torch.library.Library("aten", "IMPL")
math_attention: list[tuple[int, ...]] = []
"""The size of each attention matrix that was spelled out, as only the math backend does."""


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return value


def _empty_like(shaped: Tensor, operands: tuple[Tensor, Tensor]) -> Tensor:
    """cuDNN's results are channels-last if the image or the kernel is."""
    is_last = any(tensor.ndim == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous() for tensor in operands)
    layout = torch.channels_last if is_last and shaped.ndim == 4 else torch.contiguous_format
    return torch.empty(shaped.shape, dtype=shaped.dtype, device=operands[0].device, memory_format=layout)


def _convolution(image: Tensor, kernel: Tensor, *others: Any) -> Tensor:
    return _empty_like(torch.ops.aten.convolution(*map(_on_meta, (image, kernel, *others))), (image, kernel))


def _convolution_backward(gradient: Tensor, image: Tensor, kernel: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    shapes = (image, kernel, _on_meta(gradient).new_empty(gradient.shape[1]))
    wanted = others[-1]
    return tuple(
        _empty_like(shape, (image, kernel)) if is_wanted else None
        for shape, is_wanted in zip(shapes, wanted, strict=True)
    )


def _attention_softmax(scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    math_attention.append(tuple(scores.shape))
    return scores.softmax(dim, dtype)


def install() -> None:
    """Convolutions take memory for their results alone. cuDNN would take a workspace too."""
    from torch._inductor import config

    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    config.triton.autotune_pointwise = False  # There are no times to choose by, and each candidate must be compiled.
    with warnings.catch_warnings(action="ignore"):  # torch warns of any kernel that is replaced.
        _KERNELS.impl("convolution", _convolution, "CUDA")
        _KERNELS.impl("convolution_backward", _convolution_backward, "CUDA")
        _KERNELS.impl("_safe_softmax", _attention_softmax, "CUDA")
