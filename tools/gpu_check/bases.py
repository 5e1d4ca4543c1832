"""The base models that the training parts start from: published layouts with random weights."""

import shutil
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import language_layouts
import published_layouts
import true_size
from gpu_check.results import record, skip
from lit_dreambooth.system import console, gpu

SPARE_DISK_BYTES = 1e9


@dataclass(frozen=True)
class Base:
    scratch: Path
    name: str
    small: bool
    denoiser: dict[str, Any]
    """Keys of the denoiser's config that differ from the published one."""

    @property
    def stays_holes(self) -> bool:
        """These bases take up to 110 GB, so `true_size.leave_holes_unread` stands in for their weights."""
        return self.name in language_layouts.LAYOUTS

    def without_weights(self) -> Path:
        """Returns a folder whose weights are holes in their files. It takes no room, and suits `doctor`."""
        folder = self.scratch / "holes"
        shutil.rmtree(folder, ignore_errors=True)
        return true_size.write(self.name, folder, self.small, **self.denoiser)

    def with_weights(self) -> Path:
        """Returns a folder with random weights. Only the latest is kept, since FLUX's alone takes 34 GB."""
        if self.stays_holes:
            return self.without_weights()
        bases = self.scratch / "bases"
        folder = bases / f"{self.name}-{zlib.crc32(repr(self).encode()):x}"
        if folder.exists():
            return folder
        shutil.rmtree(bases, ignore_errors=True)
        size = sum(file.stat().st_size for file in self.without_weights().rglob("*.safetensors"))
        if shutil.disk_usage(self.scratch).free < size + SPARE_DISK_BYTES:
            skip(f"the disk has no room for a base of {console.gigabytes(size)}")
        started = time.monotonic()
        self._write(bases / "unfinished", _device_with_room(size)).rename(folder)
        record(writing_seconds=time.monotonic() - started)
        return folder

    def _write(self, folder: Path, device: str) -> Path:
        torch.set_default_dtype(torch.bfloat16)
        try:
            with torch.device(device):
                return published_layouts.write(self.name, folder, self.small, torch.bfloat16, **self.denoiser)
        finally:
            torch.set_default_dtype(torch.float32)


def _device_with_room(size: int) -> str:
    """A GPU draws FLUX's random weights at once, where the CPU takes minutes."""
    if gpu.visible() and gpu.backend().get_device_properties(0).total_memory > 2 * size:
        return gpu.TYPE
    return "cpu"
