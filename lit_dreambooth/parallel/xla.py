"""TPUs. One process drives all of a machine's chips, and XLA's SPMD splits each pass's images over them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import XLAAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy, SingleDeviceXLAStrategy, Strategy
from torch import Tensor
from torch.optim import Optimizer

from lit_dreambooth.data.contract import MicroBatch, Step
from lit_dreambooth.parallel.strategy import Parallel


class SpmdAccelerator(XLAAccelerator):
    """Lightning's own accelerator counts TPUs on the PCI bus, and so refuses XLA's CPU device."""

    @staticmethod
    def is_available() -> bool:  # type: ignore[override]
        return True

    @staticmethod
    def parse_devices(devices: Any) -> int:
        return 1

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [torch.device("xla", 0)]


def padded(images: MicroBatch, count: int) -> MicroBatch:
    """Fills a micro-batch up to `count` with its first image at weight 0, so that a bucket has one shape."""
    rows = torch.arange(count)
    rows[len(images.keys) :] = 0

    def pad(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: pad(tensor) for name, tensor in value.items()}
        return value[rows] if isinstance(value, Tensor) else value

    full = replace(images, **{field.name: pad(getattr(images, field.name)) for field in fields(images)})
    full.weights[len(images.keys) :] = 0
    return full


class XLA(Parallel, SingleDeviceXLAStrategy):
    label = "xla"
    precision_plugin = Strategy.precision_plugin  # type: ignore[assignment]

    def __init__(self, chips: int) -> None:
        import torch_xla

        self._xla = torch_xla
        self.chips = chips
        self._mesh = None
        if chips > 1:
            from torch_xla.distributed.spmd import Mesh

            self._mesh = Mesh(np.arange(chips), (chips,), ("images",))
        SingleDeviceStrategy.__init__(self, torch_xla.device())
        self.debug = False

    def images_in_pass(self, on_each_device: int) -> int:
        return on_each_device * self.chips

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        for options in (self.optimizer.defaults, *self.optimizer.param_groups):
            if options.get("fused"):  # XLA fuses by itself.
                options["fused"] = False
            if "capturable" in options:  # Keeps Adam's step count on the device.
                options["capturable"] = True

    def batch_to_device(self, batch: Step, device: torch.device | None = None, dataloader_idx: int = 0) -> Step:
        assert self.lightning_module is not None
        most = self.lightning_module.trainer.datamodule.layout.micro_batch_size  # type: ignore[attr-defined]
        count = min(most, self.chips * math.ceil(batch.images / self.chips))
        batch.micro_batches = [padded(images, count) for images in batch.micro_batches]
        batch.to(self.root_device, non_blocking=False)
        if self._mesh:
            for images in batch.micro_batches:
                self._split_over_chips(images)
        return batch

    def _split_over_chips(self, images: MicroBatch) -> None:
        text = images.text or images.tokens or {}
        references = images.reference_moments or images.reference_pixels or {}
        for tensor in (images.noise, images.latent_draw, *text.values(), *references.values()):
            whole_axes = [None] * (tensor.ndim - 1)
            self._xla.distributed.spmd.mark_sharding(tensor, self._mesh, ("images", *whole_axes))

    @contextmanager
    def one_pass(self, last: bool) -> Iterator[None]:
        yield
        self._xla.sync()  # A graph for each pass, and not for each mixture of buckets in a step.

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        norm = super().optimizer_step(optimizer, closure, model, **kwargs)
        self._xla.sync()
        return norm

    def clear_gradients(self, optimizer: Optimizer) -> None:
        optimizer.zero_grad(set_to_none=False)  # Or a step's first pass would need a graph of its own.
