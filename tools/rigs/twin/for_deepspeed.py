"""The twin as one of DeepSpeed's accelerators."""

import os
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from twin.backend import NAME
from twin.collectives import BACKEND


def _constructor(dtype: torch.dtype) -> staticmethod:
    """Stands in for the likes of `torch.cuda.FloatTensor`."""
    return staticmethod(lambda values: torch.tensor(values, dtype=dtype).to(f"{NAME}:{torch.twin.current_device()}"))


def install() -> None:
    if find_spec("deepspeed") is None:
        return
    os.environ["DS_ACCELERATOR"] = "cpu"  # For the import, which knows only DeepSpeed's own accelerators.
    from deepspeed.accelerator import set_accelerator
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    class TwinAccelerator(CPU_Accelerator):
        """It keeps the CPU's answers about streams, so DeepSpeed overlaps nothing."""

        ByteTensor = _constructor(torch.uint8)
        IntTensor = _constructor(torch.int32)
        LongTensor = _constructor(torch.int64)
        FloatTensor = _constructor(torch.float32)
        DoubleTensor = _constructor(torch.float64)

        def device_name(self, device_index: int | str | None = None) -> str:
            # CUDA reads a name with no index as the current card, but torch reads the twin's as card 0.
            return f"{NAME}:{self.current_device() if device_index is None else device_index}"

        def set_device(self, device_index: int) -> None:
            torch.twin.set_device(device_index)

        def current_device(self) -> int:
            return torch.twin.current_device()

        def current_device_name(self) -> str:
            return self.device_name()

        def device_count(self) -> int:
            return torch.twin.device_count()

        def communication_backend_name(self) -> str:
            return BACKEND

        def on_accelerator(self, tensor: Tensor) -> bool:
            return tensor.device.type == NAME

        def is_fp16_supported(self) -> bool:
            return True

        def supported_dtypes(self) -> list[torch.dtype]:
            return [torch.float32, torch.float16, torch.bfloat16]

    set_accelerator(TwinAccelerator())
    # It would compile shared-memory collectives for the CPU.
    vars(import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
