"""Image files of any kind to upright 8-bit sRGB pixels.

`strict` is a run's rule `checks_images`.
"""

import hashlib
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import Image, UnidentifiedImageError

from lit_dreambooth.data.images import colour, marks
from lit_dreambooth.data.limits import MAX_PIXELS, BadSample
from lit_dreambooth.data.threads import cores

DECODER_VERSIONS = {False: 1, True: 2}
"""One is part of every latent's cache key, by `strict`. It differs where the same file could give other pixels."""
SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "avif", "heic", "heif", "hif", "bmp", "gif", "tif", "tiff"}
    | {"jp2", "ppm", "pgm"}
)
UNREADABLE_SUFFIXES = frozenset({"dng", "cr2", "cr3", "nef", "arw", "raf", "orf", "rw2", "jxl", "psd"})
# Only these decoders see a file's bytes. Pillow has others that start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "TIFF", "JPEG2000", "PPM")
_SUFFIX_OF = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic", "JPEG2000": "jp2"}
ORIENTATION = 0x0112
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
"""These orientations swap the width and the height."""
_WHITE_16_BIT = 65535
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
"""The other formats' further pictures are thumbnails, gain maps or second views."""

# Many threads may wait for a server, but each one that decodes holds a whole photo in memory.
_decoders = threading.BoundedSemaphore(min(cores() + 1, 16))

pillow_heif.register_heif_opener()
# Pillow's own guard refuses the photos of a 200-megapixel phone.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class Facts(NamedTuple):
    size: tuple[int, int]
    """This is the width and the height of the upright image."""
    suffix: str
    """This is the usual suffix for what the file holds, whatever its name says."""
    orientation: int
    mark: str | None
    """This is the `marks.Kind` of a picture that we drew."""


class View(NamedTuple):
    """The model sees an image scaled, cropped to `size` at (left, top), and then perhaps mirrored."""

    scaled: tuple[int, int]
    left: int
    top: int
    size: tuple[int, int]
    flip: bool


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


@contextmanager
def opened(data: bytes) -> Iterator[Image.Image]:
    """Whatever goes wrong while the image is open is raised as a BadSample."""
    too_large = f"above the limit of {MAX_PIXELS:,} pixels"
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise BadSample(f"it is {image.width}x{image.height}, {too_large}")
        with _decoders:
            yield image
    except (BadSample, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadSample(f"it is {too_large}") from None
    except UnidentifiedImageError:
        if data.startswith(b"version https://git-lfs"):
            raise BadSample("it is a Git LFS pointer, not the image; run `git lfs pull`") from None
        raise BadSample("it is not an image, or its start is damaged" if data else "the file is empty") from None
    except Exception as error:  # Decoders raise errors of every type on damaged files.
        raise BadSample(f"the image is damaged or cut off ({error})") from None


def _orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation.

    Ask after `load`: the TIFF decoder turns the image itself, and a PNG may keep its EXIF at the end.
    """
    try:
        return int(image.getexif().get(ORIENTATION, 1))
    except Exception:  # Viewers show an image with broken EXIF as it is stored.
        return 1


def _refuse_animation(image: Image.Image) -> None:
    if image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False):
        raise BadSample("it is an animation; save the frames that should train as images")


def examine(data: bytes, strict: bool = True) -> Facts:
    """Decodes the whole file, as only that finds one that is cut off."""
    with opened(data) as image:
        size = image.size
        reduced = image.format in ("JPEG", "MPO") and image.draft(None, (1, 1))
        image.load()
        mark = image.info.get(marks.FIELD)
        if strict:
            _refuse_animation(image)
            colour.profile_of(image, data)
            if image.has_transparency_data and not eight_bits(image).convert("RGBA").getbbox():
                raise BadSample("it is transparent all over")
            mark = "sheet" if marks.is_contact_sheet(image) else mark
        width, height = size if reduced else image.size
        suffix = _SUFFIX_OF.get(str(image.format), str(image.format).lower())
        orientation = _orientation(image)
        return Facts((height, width) if orientation in _SIDEWAYS else (width, height), suffix, orientation, mark)


def png_text(data: bytes, name: str) -> str | None:
    """Returns the text that a PNG keeps under `name`, ahead of its pixels."""
    with opened(data) as image:
        return image.info.get(name)


def is_sound_png(data: bytes) -> bool:
    """Says whether all of a PNG's checksums hold. Decoding does not look at them."""
    try:
        with opened(data) as image:
            image.verify()
    except BadSample:
        return False
    return True


def upright(image: Image.Image, view: View | None) -> Image.Image:
    if view and image.format in ("JPEG", "MPO"):
        # JPEG decodes much faster at 1/2 to 1/8 of its size. Twice what is needed keeps the resize sharp.
        width, height = view.scaled[::-1] if _orientation(image) in _SIDEWAYS else view.scaled
        image.draft(None, (2 * width, 2 * height))
    image.load()
    turn = TURNS.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


def _float_white(values: np.ndarray) -> int:
    """Guesses the value of white in a floating-point image, which does not state it and may overshoot it."""
    for white in (1, 255):
        if values.max() <= 1.5 * white:
            return white
    return _WHITE_16_BIT


def eight_bits(image: Image.Image, strict: bool = True) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    white = _float_white(values) if image.mode == "F" else _WHITE_16_BIT
    grey = Image.fromarray(np.rint(np.clip(values / white, 0, 1) * 255).astype(np.uint8))
    if strict and "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _seen(stored: Image.Image, data: bytes, view: View | None, strict: bool) -> tuple[Image.Image, Image.Image | None]:
    """Gives the upright image in sRGB, and its alpha if it has one."""
    if strict:
        _refuse_animation(stored)
    image = eight_bits(upright(stored, view), strict)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    profile = colour.profile_of(stored, data) if strict else stored.info.get("icc_profile")
    return colour.to_srgb(image, profile, by_name=not strict), alpha


def whole(data: bytes) -> Image.Image:
    """Gives the image as it trains, at its own size, and with nothing else that its file holds."""
    with opened(data) as stored:
        image, alpha = _seen(stored, data, None, strict=True)
        bare = Image.fromarray(np.array(image))
        if alpha is not None:
            bare.putalpha(alpha)
        return bare


def cut(image: Image.Image, view: View, size: tuple[int, int], resample: Image.Resampling) -> np.ndarray:
    across = image.width / view.scaled[0]
    down = image.height / view.scaled[1]
    right = (view.left + view.size[0]) * across
    bottom = (view.top + view.size[1]) * down
    box = (view.left * across, view.top * down, min(right, image.width), min(bottom, image.height))
    values = np.asarray(image.resize(size, resample, box))
    return np.array(values[:, ::-1] if view.flip else values, order="C")


def render(data: bytes, view: View, background: tuple[int, ...], strict: bool = True) -> np.ndarray:
    """Returns the view's pixels, as uint8 of shape (height, width, 3)."""
    with opened(data) as stored:
        image, alpha = _seen(stored, data, view, strict)
        if alpha is not None:
            image = Image.composite(image, Image.new("RGB", image.size, background), alpha)
        return cut(image, view, view.size, Image.Resampling.LANCZOS)
