"""A UNet's upsamplers, with the same weights and result for 4/9 of the arithmetic.

An upsampler doubles each pixel and convolves with a 3 x 3 kernel, whose nine taps then see only four distinct pixels.
Adding the taps that share a pixel gives a transposed convolution of the small image.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

TAPS = ((0, 0, 1), (0, 1, 1), (1, 1, 0), (1, 0, 0))
"""Along one axis: the taps through which a pixel reaches each of the four outputs around it."""
CHANNELS_PER_PIXEL = 8
"""With more channels than this for each pixel, adding the taps costs what it saves."""


class ResizingConv(nn.Conv2d):
    """It does the resizing too, since ZeRO-3 gathers a weight only for its own module's call."""

    sums: Tensor
    is_constant = False
    """This says that the weight is frozen and whole, so that its taps are added only once."""
    _kernel: Tensor | None = None

    def set_constant(self, is_constant: bool) -> None:
        self.is_constant = is_constant
        self._kernel = None

    def _added_taps(self) -> Tensor:
        kernel = (self.weight.flatten(2) @ self.sums.to(self.weight.dtype)).unflatten(2, (4, 4))
        return kernel.transpose(0, 1)

    def _constant_kernel(self) -> Tensor:
        if self._kernel is None:
            layout = torch.contiguous_format if self.weight.is_contiguous() else torch.channels_last
            with torch.inference_mode(False):  # Training may use it after validation has made it.
                self._kernel = self._added_taps().contiguous(memory_format=layout)
        return self._kernel

    def forward(self, small: Tensor, size: Sequence[int] | None = None) -> Tensor:
        height, width = small.shape[2:]
        doubled = (2 * height, 2 * width)
        size = tuple(size or doubled)
        if size != doubled or self.in_channels > CHANNELS_PER_PIXEL * height * width:
            return super().forward(functional.interpolate(small, size))
        kernel = self._constant_kernel() if self.is_constant else self._added_taps()
        return functional.conv_transpose2d(small, kernel, self.bias, stride=2, padding=1)


class Upsample2D(nn.Module):
    """Named as diffusers' is, since the families list their blocks by name."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        taps = torch.tensor(TAPS, dtype=torch.float32)
        conv.__class__ = ResizingConv
        conv.register_buffer("sums", torch.kron(taps, taps).T.contiguous(), persistent=False)
        self.conv = conv

    def forward(self, small: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return self.conv(small, output_size)


def fold_upsamplers(denoiser: nn.Module) -> None:
    """One of another kind, or with a LoRA on it, stays as it is."""
    for path, block in list(denoiser.named_modules()):
        conv = getattr(block, "conv", None)
        if type(block).__name__ != Upsample2D.__name__ or type(conv) is not nn.Conv2d:
            continue
        if block.interpolate and block.norm is None and (conv.kernel_size, conv.padding) == ((3, 3), (1, 1)):
            denoiser.set_submodule(path, Upsample2D(conv))
