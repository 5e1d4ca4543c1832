"""Aspect buckets, of the same sizes as in kohya's trainer, and the views of an image within its bucket."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lit_dreambooth.data.images.decoding import View
from lit_dreambooth.errors import UserError

Size = tuple[int, int]
CROP_PLACES = 8
_DEFAULT_STEP = 64
_DEFAULT_MINIMUM = 256
"""These two are kohya's defaults. At a small resolution they shrink with it."""
_VERTICAL_STRIDE = 3
"""It shares no factor with CROP_PLACES, so the crops still take every vertical place."""


def _nearest(length: float) -> int:
    """Rounds halves up, as kohya does. Python's `round` takes them to the even number."""
    return int(length + 0.5)


@dataclass(frozen=True)
class Buckets:
    resolution: int
    step: int
    minimum: int
    maximum: int
    upscale: bool = True
    enabled: bool = True
    multiple: int = 8
    """The model needs sides that divide by this."""

    @classmethod
    def choose(
        cls,
        resolution: int,
        multiple: int,
        step: int | None,
        minimum: int | None,
        maximum: int | None,
        upscale: bool,
        enabled: bool,
    ) -> Self:
        """Fills in the defaults, for a model whose image sides must divide by `multiple`."""
        for key, value in {"resolution": resolution, "bucket_step": step or multiple}.items():
            if value % multiple:
                near = max(round(value / multiple), 1) * multiple
                raise UserError(f"data.{key} is {value}, but this model needs a multiple of {multiple}. Use {near}.")
        default_step = min(_DEFAULT_STEP, resolution // 8)
        step = step or max(default_step // multiple, 1) * multiple
        minimum = minimum or min(_DEFAULT_MINIMUM, resolution // 2)
        maximum = maximum or 2 * resolution
        if max(step, minimum) > resolution or maximum < resolution:
            raise UserError(
                f"data.bucket_step ({step}) and data.min_bucket_size ({minimum}) must be at most the resolution "
                f"({resolution}), and data.max_bucket_size ({maximum}) at least that."
            )
        return cls(
            resolution=resolution,
            step=step,
            minimum=max(minimum // step, 1) * step,
            maximum=math.ceil(maximum / step) * step,
            upscale=upscale,
            enabled=enabled,
            multiple=multiple,
        )

    def at(self, resolution: int) -> Self:
        """Gives the buckets of a lower resolution. Their shortest side shrinks with it."""
        minimum = self._down(self.minimum * resolution / self.resolution)
        return replace(self, resolution=resolution, minimum=minimum)

    def roundings(self, minimum: int | None, maximum: int | None) -> list[str]:
        """Says where the step wins over a size that the user set."""
        asked: dict[str, tuple[int | None, int]] = {"resolution": (self.resolution, self.square[0])}
        if self.enabled:
            asked |= {"min_bucket_size": (minimum, self.minimum), "max_bucket_size": (maximum, self.maximum)}
        return [
            f"data.{key} is {wanted}, but bucket sides are multiples of {self.step}, so it acts as {used}"
            f"{' for square images' if key == 'resolution' else ''}. Set data.bucket_step to a number that divides it."
            for key, (wanted, used) in asked.items()
            if wanted not in (None, used)
        ]

    def _down(self, length: float) -> int:
        return max(int(length) // self.step, 1) * self.step

    @property
    def square(self) -> Size:
        side = self._down(self.resolution) if self.enabled else self.resolution
        return side, side

    def sizes(self) -> list[Size]:
        if not self.enabled:
            return [self.square]
        pairs = []
        for width in range(self.minimum, self.maximum + 1, self.step):
            tallest = self.resolution**2 // width
            height = min(self.maximum, tallest // self.step * self.step)
            if height >= self.minimum:
                pairs.append((width, height))
        return sorted({self.square, *pairs, *((height, width) for width, height in pairs)})

    def _shrunk(self, width: int, height: int) -> Size:
        """Shrinks a size into the buckets' area, with whichever side on the step keeps the shape better."""
        if width * height <= self.resolution**2:
            return width, height
        aspect = width / height
        ideal_width = math.sqrt(self.resolution**2 * aspect)
        stepped_width = self._down(_nearest(ideal_width))
        stepped_height = self._down(_nearest(self.resolution**2 / ideal_width))
        by_width = (stepped_width, _nearest(stepped_width / aspect))
        by_height = (_nearest(stepped_height * aspect), stepped_height)

        def error(size: Size) -> float:
            return abs(self._down(size[0]) / self._down(size[1]) - aspect)

        return by_width if error(by_width) < error(by_height) else by_height

    def assign(self, widths: np.ndarray, heights: np.ndarray) -> tuple[list[Size], np.ndarray]:
        """Returns the buckets in use, and each image's place in that list."""
        # Both sides go into one integer, since numpy is far slower at finding the distinct rows of a matrix.
        distinct, inverse = np.unique(widths.astype(np.int64) << 32 | heights, return_inverse=True)
        sizes = list(zip((distinct >> 32).tolist(), (distinct & 0xFFFFFFFF).tolist(), strict=True))
        if self.upscale or not self.enabled:
            options = self.sizes()
            aspects = np.array([width / height for width, height in options])
            exact = set(options)

            def closest(size: Size) -> Size:
                return size if size in exact else options[np.abs(aspects - size[0] / size[1]).argmin()]

            chosen = [closest(size) for size in sizes]
        else:
            chosen = [self._unscaled(size) for size in sizes]
        used = sorted(set(chosen))
        places = {bucket: place for place, bucket in enumerate(used)}
        return used, np.array([places[bucket] for bucket in chosen], np.int32)[inverse]

    def _unscaled(self, size: Size) -> Size:
        width, height = self._shrunk(*size)
        # A strip thinner than one step is scaled up after all, and must then stay within the area.
        longest = self._down(self.resolution**2 // self.step)
        return min(self._down(width), longest), min(self._down(height), longest)

    def scaled(self, size: Size, bucket: Size) -> Size:
        """Returns an image's size before it is cropped. It covers the bucket, and keeps its shape to within a pixel."""
        if self.enabled and not self.upscale:
            width, height = self._shrunk(*size)
            if width >= bucket[0] and height >= bucket[1]:
                return width, height
        scale = max(bucket[0] / size[0], bucket[1] / size[1])
        return _nearest(size[0] * scale), _nearest(size[1] * scale)


@dataclass(frozen=True)
class Views:
    """An image has a few fixed views, so that all of them can be cached."""

    flip: bool = False
    crop: bool = False

    @property
    def count(self) -> int:
        return (2 if self.flip else 1) * (CROP_PLACES if self.crop else 1)

    def view(self, number: int, scaled: Size, bucket: Size) -> View:
        place, flipped = divmod(number, 2) if self.flip else (number, 0)
        spare_width = scaled[0] - bucket[0]
        spare_height = scaled[1] - bucket[1]
        if self.crop:
            # Without upscaling both sides have pixels to spare, and the places should not lie on one diagonal.
            vertical_place = _VERTICAL_STRIDE * place % CROP_PLACES
            left = spare_width * place // (CROP_PLACES - 1)
            top = spare_height * vertical_place // (CROP_PLACES - 1)
        else:
            left = spare_width // 2
            top = spare_height // 2
        return View(scaled=scaled, left=left, top=top, size=bucket, flip=bool(flipped))
