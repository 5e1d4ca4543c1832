"""peft's linear LoRA layer, with the same weights and result for fewer passes over the activations."""

from typing import Any

from peft.tuners.lora import Linear
from torch import Tensor, nn

ADAPTER = "default"


class LeanLinear(Linear):
    """peft's scales the wide output, and copies its input to fp32, which autocast then copies back and keeps."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = self.base_layer(x, *args, **kwargs)
        narrow = self.lora_A[ADAPTER](self.lora_dropout[ADAPTER](x))
        return result + self.lora_B[ADAPTER](narrow * self.scaling[ADAPTER])


def make_lean(model: nn.Module) -> None:
    """DoRA's layers stay peft's."""
    for layer in model.modules():
        if type(layer) is Linear and not layer.lora_variant:
            layer.__class__ = LeanLinear
