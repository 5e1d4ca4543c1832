"""CUDA's autocast, whose lists differ from the CPU's: above all, it runs norms in fp32.

The lists are those of ATen/autocast_mode.h, as far as diffusion models and their scorers use them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from twin.backend import NAME
from twin.kernels import LIBRARY, map_tensors, operator_named

KEY = "AutocastPrivateUse1"
EVERY_OPERATOR = torch.library.Library("_", "IMPL")
AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

IN_16_BITS = (
    *("conv1d", "conv2d", "conv3d", "conv_transpose2d.input", "convolution"),
    *("linear", "matmul", "mm", "mv", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention"),
)
IN_FP32 = (
    *("exp", "expm1", "log", "log1p", "log2", "reciprocal", "rsqrt", "softplus", "logsumexp"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar"),
    *("layer_norm", "rms_norm", "group_norm", "cosine_similarity", "mse_loss", "l1_loss"),
    *("upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d"),
    *("softmax.int", "log_softmax.int", "cumsum", "cumprod", "sum", "sum.dim_IntList", "linalg_vector_norm"),
)


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    is_eligible = tensor.device.type == NAME and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if is_eligible else tensor


def _casting(name: str) -> Callable:
    operator = operator_named(name)

    def run(*args: Any, **kwargs: Any) -> Any:
        cast = partial(_cast, torch.float32 if name in IN_FP32 else torch.get_autocast_dtype(NAME))
        with torch._C._ExcludeDispatchKeyGuard(AUTOCAST_KEYS):
            return operator(*map_tensors(cast, args), **map_tensors(cast, kwargs))

    return run


def install() -> None:
    EVERY_OPERATOR.fallback(torch.library.fallthrough_kernel, KEY)
    for name in (*IN_16_BITS, *IN_FP32):
        LIBRARY.impl(name, _casting(name), KEY)
