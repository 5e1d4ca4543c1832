"""bitsandbytes' optimizers and NF4 on the twin: their CPU kernels, and the wait that they make on CUDA."""

from importlib import import_module
from importlib.util import find_spec

import torch

from lit_dreambooth.system import libraries
from twin import kernels, ledger

LIBRARY = torch.library.Library("bitsandbytes", "IMPL")


def install() -> None:
    if find_spec("bitsandbytes") is None:
        return
    libraries.import_bitsandbytes()
    for name in ("optimizer_update_32bit", "optimizer_update_8bit_blockwise", "quantize_4bit", "dequantize_4bit"):
        LIBRARY.impl(name, kernels.kernel(name, "bitsandbytes"), kernels.KEY)
    # It synchronizes after each tensor, but only on devices that it knows by name.
    vars(import_module("bitsandbytes.optim.optimizer"))["sync_gpu"] = lambda tensor: ledger.count_wait()
