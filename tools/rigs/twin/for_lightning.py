"""The twin as one of Lightning's accelerators."""

from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry

from twin.backend import NAME


class TwinAccelerator(Accelerator):
    """Chooses cards as `CUDAAccelerator` does."""

    @staticmethod
    def name() -> str:
        return NAME

    @staticmethod
    def is_available() -> bool:
        return torch.twin.is_available()

    @staticmethod
    def auto_device_count() -> int:
        return torch.twin.device_count()

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        present = list(range(torch.twin.device_count()))
        asked = devices if isinstance(devices, list) else list(range(int(devices)))
        if not set(asked) <= set(present):
            raise MisconfigurationException(f"You requested gpu: {asked}\n But your machine only has: {present}")
        return asked

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device(NAME, index) for index in devices]

    def setup_device(self, device: torch.device) -> None:
        torch.twin.set_device(device)

    def get_device_stats(self, device: object) -> dict[str, Any]:
        return {}

    def teardown(self) -> None:
        pass


def _copy_without_storage() -> None:
    """ModelCheckpoint deep-copies the metrics, for which torch would make a bare storage, and the twin has none."""
    deep_copy = torch.Tensor.__deepcopy__

    def copy(tensor: torch.Tensor, memo: dict[int, Any]) -> torch.Tensor:
        return tensor.detach().clone() if tensor.device.type == NAME else deep_copy(tensor, memo)

    torch.Tensor.__deepcopy__ = copy


def install() -> None:
    _copy_without_storage()
    AcceleratorRegistry.register(NAME, TwinAccelerator)
    # DDPStrategy wraps the model on a CUDA stream for every device but the CPU.
    torch.cuda.Stream = torch.twin.Stream
    torch.cuda.stream = torch.twin.stream
