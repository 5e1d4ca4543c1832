"""What would spoil a run, and needs no model to be seen: blank frames, blur, copies and near copies."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from PIL import Image, ImageFilter, ImageOps

JUDGED_SIDE = 512
"""Sharpness is judged with the longer side at this length. A smaller image is not judged."""
_TILE = 32
_SHARPEST_SHARE = 0.03
"""A portrait's background is blurred on purpose, so only this share of the tiles counts."""
LEAST_SHARPNESS = 0.3
LEAST_CONTRAST = 12
"""In a blank frame, the levels of 255 lie within about this of each other."""
_SKETCH_SIDE = 16
_ZOOMS = (1.0, 0.93, 0.86, 0.8)
NEAR_COPY = 0.88
"""Two sketches correlate at least this much."""

BLANK = "it is blank"
COPY = "it is a copy of"
BLURRED = "it is blurred"


def _levels(grey: Image.Image, radius: float = 0) -> np.ndarray:
    return np.asarray(grey.filter(ImageFilter.GaussianBlur(radius)), np.float32)


def _sharpness(grey: Image.Image) -> float:
    """Where the picture has most fine detail, this is its strength over that of the coarser detail."""
    plain, soft, softer = (_levels(grey, radius) for radius in (0, 1, 4))
    rows, columns = (side // _TILE for side in plain.shape)

    def strength(detail: np.ndarray) -> np.ndarray:
        tiles = detail[: rows * _TILE, : columns * _TILE].reshape(rows, _TILE, columns, _TILE)
        return np.sqrt(np.square(tiles).mean(axis=(1, 3))).ravel()

    fine, coarse = strength(plain - soft), strength(soft - softer)
    sharpest = np.argsort(fine)[-max(round(_SHARPEST_SHARE * len(fine)), 1) :]
    return float(fine[sharpest].sum() / max(coarse[sharpest].sum(), 1))


def _sketch(grey: Image.Image, zoom: float) -> np.ndarray:
    across, down = (side * (1 - zoom) / 2 for side in grey.size)
    box = (across, down, grey.width - across, grey.height - down)
    return np.asarray(grey.resize((_SKETCH_SIDE, _SKETCH_SIDE), Image.Resampling.BOX, box))


class Look(NamedTuple):
    """What is kept of a picture, which takes a kilobyte."""

    contrast: float
    sharpness: float | None
    sketches: bytes
    """These are tiny grey copies of the picture, and of its middle."""

    @classmethod
    def at(cls, image: Image.Image) -> Self:
        is_large = max(image.size) >= JUDGED_SIDE
        small = ImageOps.contain(image, (JUDGED_SIDE,) * 2, Image.Resampling.LANCZOS) if is_large else image
        grey = small.convert("L")
        sharpness = _sharpness(grey) if is_large and min(grey.size) >= _TILE else None
        without_noise = np.asarray(small.convert("RGB").resize((_TILE, _TILE), Image.Resampling.BOX))
        contrast = float(np.ptp(without_noise, axis=(0, 1)).max())
        return cls(contrast, sharpness, np.stack([_sketch(grey, zoom) for zoom in _ZOOMS]).tobytes())

    @property
    def flaw(self) -> str | None:
        if self.contrast <= LEAST_CONTRAST:
            return BLANK
        return BLURRED if self.sharpness is not None and self.sharpness < LEAST_SHARPNESS else None


def _unit_vectors(sketches: np.ndarray) -> np.ndarray:
    """Each row loses its mean, or any two pictures with a bright sky over dark ground would correlate."""
    values = sketches.astype(np.float32)
    values = (values - values.mean(axis=-1, keepdims=True)).reshape(*values.shape[:-2], -1)
    return values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), 1)


def _near_copies(looks: Sequence[Look]) -> Iterator[tuple[int, int]]:
    """Gives the place of each picture that an earlier one is nearly the same as, with that one's place.

    It may be scaled, compressed, brightened, mirrored, or cropped a little about its middle.
    """
    shape = (len(looks), len(_ZOOMS), _SKETCH_SIDE, _SKETCH_SIDE)
    sketches = np.frombuffer(b"".join(look.sketches for look in looks), np.uint8).reshape(shape)
    plain, mirrored = (_unit_vectors(some) if looks else some for some in (sketches, sketches[..., ::-1]))
    for place in range(1, len(looks)):
        own = np.concatenate([plain[place], mirrored[place]])
        likeness = (plain[:place].reshape(-1, own.shape[1]) @ own.T).reshape(place, -1).max(axis=1)
        if likeness.max() >= NEAR_COPY and looks[place].flaw != BLANK:
            yield place, int(likeness.argmax())


def find(names: Sequence[str], digests: Sequence[object], looks: Sequence[Look]) -> list[list[str]]:
    """Gives each picture's flaws in words. `digests` are equal for files that are."""
    found = [[look.flaw] if look.flaw else [] for look in looks]
    for place, earlier in _near_copies(looks):
        first = digests.index(digests[place])
        found[place].append(f"{COPY} {names[first]}" if first < place else f"it is nearly the same as {names[earlier]}")
    return found
