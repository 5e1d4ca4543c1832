"""Wide 3 x 3 convolutions on a CPU, with the same weights and result for a quarter of the multiplications.

This is Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, arXiv 1509.09308). Kernels and 6 x 6 tiles of the image are taken
for polynomials and evaluated at 36 points, where convolving them is one matrix product for each point. cuDNN has such
kernels for a GPU, but oneDNN has none for x86.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

TILE = 4
"""The side of a tile of the output."""
WINDOW = TILE + 2
"""The side of the input that a tile sees."""
POINTS = WINDOW * WINDOW
NODES = (0, 1, -1, 0.5, -2)
"""With infinity, these are the points along one axis. They keep the error in fp32 near 2e-6."""
MIN_CHANNELS = 256
MIN_TILES = 60
"""With fewer channels or tiles than these, the transforms cost what the products save."""
CHUNK_VALUES = 2**23
"""Transformed kernels are four times the weight's size, so they are made in chunks of this size."""


def _evaluation(coefficients: int) -> np.ndarray:
    """Gives the matrix that takes a square of coefficients to its polynomial's values at all points."""
    at_infinity = np.eye(coefficients)[-1]
    along_one_axis = np.vstack([np.vander(NODES, coefficients, increasing=True), at_infinity])
    return np.kron(along_one_axis, along_one_axis)


KERNEL_TRANSFORM = torch.from_numpy(_evaluation(3)).float()
TILE_TRANSFORM = torch.from_numpy(_evaluation(TILE)).float()
WINDOW_TRANSFORM = torch.from_numpy(np.linalg.inv(_evaluation(WINDOW)).T.copy()).float()


def _tiles_along(pixels: int) -> int:
    return -(-pixels // TILE)


def _transformed(images: Tensor, transform: Tensor, border: int) -> Tensor:
    """Cuts the images into tiles with that border, and gives their values by point, tile and channel."""
    channels, height, width = images.shape[1:]
    side = TILE + 2 * border
    padding = (0, 0, border, border + -width % TILE, border, border + -height % TILE)
    padded = functional.pad(images.permute(0, 2, 3, 1), padding)
    tiles = padded.unfold(1, side, TILE).unfold(2, side, TILE).permute(4, 5, 0, 1, 2, 3)
    return (transform @ tiles.reshape(side * side, -1)).view(POINTS, -1, channels)


def _chunk_size(channels: int) -> int:
    return max(16, CHUNK_VALUES // (POINTS * channels) // 16 * 16)


@torch.library.custom_op("lit_dreambooth::winograd", mutates_args=())  # torch.compile leaves an operator whole.
def _convolve(images: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    count, channels, height, width = images.shape
    rows = _tiles_along(height)
    columns = _tiles_along(width)
    windows = _transformed(images, WINDOW_TRANSFORM, border=1)
    output_axis = 1 if transposed else 0
    kernel_transform = KERNEL_TRANSFORM.flip(1) if transposed else KERNEL_TRANSFORM
    output = images.new_empty(count, rows, TILE, columns, TILE, weight.shape[output_axis])
    size = _chunk_size(channels)
    for chunk, target in zip(weight.split(size, output_axis), output.split(size, -1), strict=True):
        kernels = (kernel_transform @ chunk.reshape(-1, 9).T).view(POINTS, *chunk.shape[:2])
        products = windows @ (kernels if transposed else kernels.mT)
        tiles = (TILE_TRANSFORM.T @ products.view(POINTS, -1)).view(TILE, TILE, count, rows, columns, -1)
        target.copy_(tiles.permute(2, 3, 0, 4, 1, 5))
    return output.view(count, rows * TILE, columns * TILE, -1)[:, :height, :width].permute(0, 3, 1, 2).contiguous()


@_convolve.register_fake
def _(images: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    return images.new_empty(images.shape[0], weight.shape[1 if transposed else 0], *images.shape[2:])


@torch.library.custom_op("lit_dreambooth::winograd_weight_gradient", mutates_args=())
def _weight_gradient(images: Tensor, gradient: Tensor) -> Tensor:
    windows = _transformed(images, WINDOW_TRANSFORM, border=1)
    tiles = _transformed(gradient, TILE_TRANSFORM, border=0)
    result = images.new_empty(gradient.shape[1], images.shape[1], 3, 3)
    size = _chunk_size(images.shape[1])
    for chunk, target in zip(tiles.split(size, -1), result.split(size), strict=True):
        torch.mm((chunk.mT @ windows).view(POINTS, -1).T, KERNEL_TRANSFORM, out=target.view(-1, 9))
    return result


@_weight_gradient.register_fake
def _(images: Tensor, gradient: Tensor) -> Tensor:
    return images.new_empty(gradient.shape[1], images.shape[1], 3, 3)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor) -> Tensor:
        # torch's own convolution keeps the images even for a frozen weight.
        context.save_for_backward(images if context.needs_input_grad[1] else None, weight)
        output: Tensor = _convolve(images, weight, transposed=False)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        images, weight = context.saved_tensors
        of_images = _convolve(gradient, weight, transposed=True) if context.needs_input_grad[0] else None
        of_weight = _weight_gradient(images, gradient) if context.needs_input_grad[1] else None
        return of_images, of_weight


class WinogradConv(nn.Conv2d):
    def _gains(self, images: Tensor) -> bool:
        """In 16 bits the transforms would lose too much precision."""
        if images.device.type != "cpu" or images.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return False
        count, _, height, width = images.shape
        return count * _tiles_along(height) * _tiles_along(width) >= MIN_TILES

    def forward(self, images: Tensor) -> Tensor:
        if not self._gains(images):
            return super().forward(images)
        output = _Convolution.apply(images, self.weight)
        return output if self.bias is None else output + self.bias[:, None, None]


def use_winograd(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is not nn.Conv2d or min(layer.in_channels, layer.out_channels) < MIN_CHANNELS:
            continue
        is_plain = layer.stride == layer.dilation == (1, 1) and layer.groups == 1 and layer.padding_mode == "zeros"
        if is_plain and layer.kernel_size == (3, 3) and layer.padding == (1, 1):
            layer.__class__ = WinogradConv
