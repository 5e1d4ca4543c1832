"""Mixed precision, with a loss scale that lives on the device.

Lightning's plugin casts the backward pass and the optimizer too, cannot clip for a fused optimizer, and is refused
with fp16 under FSDP2. So the network enters autocast itself, and this plugin only scales.
"""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import Precision
from torch import Tensor

DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
INITIAL_SCALE = 2.0**16
STEPS_BEFORE_GROWTH = 2000
_BACKOFF_FACTOR = 0.5
_GROWTH_FACTOR = 2.0


class MixedPrecision(Precision):
    def __init__(self, precision: str) -> None:
        super().__init__()
        self.precision = precision  # type: ignore[assignment]
        self.dtype = DTYPES[precision]
        self.scaling: dict[str, Tensor] = {}
        """In fp16 this holds the loss scale and the steps since it changed. Otherwise it is empty."""

    def start_scaling(self, device: torch.device) -> None:
        if self.dtype == torch.float16:
            values = {"scale": INITIAL_SCALE, "good_steps": 0.0}
            self.scaling = {name: torch.tensor(value, device=device) for name, value in values.items()}

    @property
    def scale(self) -> Tensor | float:
        return self.scaling.get("scale", 1.0)

    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        return super().pre_backward(tensor * self.scale if self.scaling else tensor, module)

    def update_scale(self, overflow: Tensor) -> None:
        if self.scaling:
            # `torch.where` and not `if`, so that the host never waits for the device.
            good_steps = torch.where(overflow, 0.0, self.scaling["good_steps"] + 1)
            grows = good_steps >= STEPS_BEFORE_GROWTH
            factor = torch.where(overflow, _BACKOFF_FACTOR, torch.where(grows, _GROWTH_FACTOR, 1.0))
            # Both change in place, since a CUDA graph reads them where they were when it was recorded.
            self.scaling["scale"].mul_(factor).clamp_(min=1.0)
            self.scaling["good_steps"].copy_(torch.where(grows, 0.0, good_steps))
