"""A mask file or an alpha channel to the weights of the loss. `strict` is a run's rule `checks_images`."""

import numpy as np
from PIL import Image

from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.images.decoding import Facts, View
from lit_dreambooth.data.limits import BadSample

_ASPECT_TOLERANCE = 0.02
_DARKEST_WHITE = 16
"""A mask that stays below this is black to the eye. Segmenters write such labels, with 1 for the subject."""


def _weights(stored: Image.Image, view: View | None, alpha_only: bool = False, strict: bool = True) -> Image.Image:
    """A mask file counts where it is white and opaque."""
    image = decoding.eight_bits(decoding.upright(stored, view), strict)
    if image.has_transparency_data:
        grey, alpha = image.convert("RGBA").convert("LA").split()
        # Editors also save a mask as black paint on a clear layer.
        only_alpha = alpha_only or (grey.getbbox() is None and alpha.getextrema() != (255, 255))
        image = alpha if only_alpha else Image.composite(grey, Image.new("L", image.size), alpha)
    return image.convert("L")


def _refuse_blank(weights: Image.Image) -> None:
    brightest = int(np.asarray(weights).max())
    if brightest < _DARKEST_WHITE:
        what = f"its white is {brightest} of 255" if brightest else "it is black all over"
        raise BadSample(f"its mask leaves nothing to learn, since {what}; paint the subject white, or remove the mask")


def examine(data: bytes, strict: bool) -> Facts:
    try:
        facts = decoding.examine(data, strict=False)
    except BadSample as error:
        raise BadSample(f"its mask cannot be used: {error}") from None
    if strict:
        with decoding.opened(data) as stored:
            _refuse_blank(_weights(stored, None))
    return facts


def check_shape(mask_size: tuple[int, int], size: tuple[int, int]) -> None:
    width, height = size
    mask_width, mask_height = mask_size
    if abs(mask_width * height / (mask_height * width) - 1) > _ASPECT_TOLERANCE:
        raise BadSample(f"its mask is {mask_width}x{mask_height}, another shape than the image's {width}x{height}")


def whole(data: bytes) -> Image.Image:
    with decoding.opened(data) as stored:
        return Image.fromarray(np.array(_weights(stored, None)))


def render(data: bytes, view: View, downscale: int, strict: bool, alpha_only: bool = False) -> np.ndarray | None:
    """Returns a mask's mean in each latent cell, as fp32 of shape (1, h, w)."""
    with decoding.opened(data) as stored:
        if alpha_only and not stored.has_transparency_data:
            return None
        weights = _weights(stored, view, alpha_only, strict)
        if strict:
            _refuse_blank(weights)
        cells = (view.size[0] // downscale, view.size[1] // downscale)
        return decoding.cut(weights, view, cells, Image.Resampling.BOX)[None].astype(np.float32) / 255
