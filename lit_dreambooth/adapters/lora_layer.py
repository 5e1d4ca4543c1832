"""peft's linear LoRA layer, with the same weights and result for fewer passes over the activations."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn

ADAPTER = "default"


class LeanLinear(Linear):
    """peft's scales the wide output, and copies its input to fp32, which autocast then copies back and keeps."""

    shortcut: Callable[[Tensor], Tensor] | None = None
    """During a pass of a `JoinedLora`, this gives the layer's output."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.shortcut is not None:
            return self.shortcut(x)
        result = self.base_layer(x, *args, **kwargs)
        down = self.lora_A[ADAPTER]
        # Sharded weights are gathered by their modules' calls, so only autocast can cast them.
        is_mixed = result.dtype != down.weight.dtype
        with torch.autocast(x.device.type, result.dtype, cache_enabled=False) if is_mixed else nullcontext():
            narrow = down(self.lora_dropout[ADAPTER](x))
            return result + self.lora_B[ADAPTER](narrow * self.scaling[ADAPTER])


def make_lean(model: nn.Module) -> None:
    """DoRA's layers stay peft's."""
    for layer in model.modules():
        if type(layer) is Linear and not layer.lora_variant:
            layer.__class__ = LeanLinear
