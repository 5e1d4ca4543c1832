"""peft's LoKr layers, with the same weights and results for less work."""

from typing import Any

from peft.tuners.lokr import Conv2d, Linear, LoKrLayer
from torch import Tensor, nn
from torch.nn.functional import linear

from lit_dreambooth.adapters.lora_layer import ADAPTER


class LeanLokr(Linear):
    """peft's writes out the product, which is as large as the base's weight, and takes that one's gradient."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = self.base_layer(x, *args, **kwargs)
        small = self.lokr_w1[ADAPTER]
        if ADAPTER in self.lokr_w2:
            matrices = [self.lokr_w2[ADAPTER]]
        else:
            matrices = [self.lokr_w2_b[ADAPTER], self.lokr_w2_a[ADAPTER]]
        pieces = x.to(result.dtype).unflatten(-1, (small.shape[1], -1))
        for matrix in matrices:
            pieces = linear(pieces, matrix.to(result.dtype))
        mixed = linear(pieces.mT, (small * self.scaling[ADAPTER]).to(result.dtype))
        return result + mixed.mT.flatten(-2)


class LeanLokrConvolution(Conv2d):
    """peft's draws a number on the host in each pass, for a dropout that is off."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = self.base_layer(x, *args, **kwargs)
        return result + self._get_delta_activations(ADAPTER, x).to(result.dtype)


def make_lean(model: nn.Module) -> None:
    """A layer with a whole large matrix takes the strength 1, as in LyCORIS."""
    for layer in model.modules():
        if isinstance(layer, LoKrLayer) and ADAPTER in layer.lokr_w2:
            layer.scaling[ADAPTER] = 1.0
        if type(layer) is Linear:
            layer.__class__ = LeanLokr
        elif type(layer) is Conv2d:
            layer.__class__ = LeanLokrConvolution
