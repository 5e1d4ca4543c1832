"""What an image says of its colours, as a transform to sRGB. LittleCMS converts."""

import functools
import io
import itertools
import re
import struct
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms

from lit_dreambooth.data.limits import BadSample

# The codes are those of ITU-T H.273, which HEIC and AVIF state in an nclx box, PNG in cICP, and ICC in a cicp tag.
_SRGB_PRIMARIES = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
_PRIMARIES = {
    1: _SRGB_PRIMARIES,
    2: _SRGB_PRIMARIES,  # Not specified.
    5: (0.64, 0.33, 0.29, 0.60, 0.15, 0.06),
    6: (0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    7: (0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    9: (0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    12: (0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    22: (0.63, 0.34, 0.295, 0.605, 0.155, 0.077),
}
"""These are x and y of red, green and blue. All have the white of daylight, D65."""
_D65 = (0.3127, 0.3290)
_GAMMAS = {**dict.fromkeys((1, 2, 6, 13, 14, 15)), 4: 2.2, 5: 2.8, 8: 1.0}
"""None is sRGB's curve, by which viewers also show video's."""
_HDR = {16: "PQ", 18: "HLG"}
_USUAL_GAMMAS = (2.1, 2.3)
_AVIF_CODES = re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL)
"""The first one is the main image's. A gain map's come later."""
_PNG_CODES = re.compile(rb"\0\0\0\x04cICP(.)(.)", re.DOTALL)
_ICC_CODES = re.compile(rb"cicp\0\0\0\0(.)(.)", re.DOTALL)
_ICC_TAGS_AT = 128
_FIXED_ONE = 2**16


class Codes(NamedTuple):
    primaries: int
    transfer: int


def _found(pattern: re.Pattern[bytes], data: bytes, before: bytes | None = None) -> Codes | None:
    end = data.find(before) if before else -1
    found = pattern.search(data, 0, end if end >= 0 else len(data))
    return Codes(ord(found[1]), ord(found[2])) if found else None


def _stated_codes(image: Image.Image, data: bytes) -> Codes | None:
    """Pillow passes on neither an AVIF's codes nor a PNG's."""
    if image.format == "AVIF":
        return _found(_AVIF_CODES, data, before=b"mdat")
    if image.format == "PNG":
        return _found(_PNG_CODES, data, before=b"IDAT")
    nclx = image.info.get("nclx_profile")
    return Codes(nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else None


def _xyz(x: float, y: float) -> np.ndarray:
    return np.array([x, y, 1 - x - y]) / y


@functools.cache
def _profile_with(primaries: tuple[float, ...], gamma: float | None) -> bytes:
    """Gives LittleCMS's sRGB profile with other primaries, and perhaps another curve. Pillow can build no other."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    profile = bytearray(srgb.tobytes())
    (count,) = struct.unpack_from(">I", profile, _ICC_TAGS_AT)
    table = profile[_ICC_TAGS_AT + 4 :][: 12 * count]
    places = {name: offset for name, offset, _ in struct.iter_unpack(">4sII", table)}
    colours = np.stack([_xyz(*primaries[start : start + 2]) for start in (0, 2, 4)], axis=1)
    assert srgb.profile.chromatic_adaptation
    to_xyz = np.array(srgb.profile.chromatic_adaptation[0]) @ (colours * np.linalg.solve(colours, _xyz(*_D65)))
    for letter, column in zip(b"rgb", to_xyz.T, strict=True):
        struct.pack_into(">3i", profile, places[b"%cXYZ" % letter] + 8, *(round(one * _FIXED_ONE) for one in column))
        if gamma:
            struct.pack_into(
                ">5i", profile, places[b"%cTRC" % letter] + 12, round(gamma * _FIXED_ONE), _FIXED_ONE, 0, 0, 0
            )
    return bytes(profile)


def profile_of(image: Image.Image, data: bytes) -> bytes | None:
    """Gives the ICC profile by which a viewer shows the image, or None for sRGB. `data` is its file."""
    embedded: bytes | None = image.info.get("icc_profile")
    codes = _stated_codes(image, data)
    for stated in filter(None, (codes, _found(_ICC_CODES, embedded or b""))):
        if stated.transfer in _HDR:
            raise BadSample(f"it is HDR ({_HDR[stated.transfer]}); export it as an SDR JPEG or PNG")
    if codes and (image.format == "PNG" or not embedded):
        if codes.primaries not in _PRIMARIES or codes.transfer not in _GAMMAS:
            raise BadSample(f"its colour space is a rare one (H.273 {tuple(codes)}); export it in sRGB")
        return _profile_with(_PRIMARIES[codes.primaries], _GAMMAS[codes.transfer])
    if embedded or "srgb" in image.info or not image.info.get("gamma"):
        return embedded
    gamma = min(1 / image.info["gamma"], 100)
    return None if _USUAL_GAMMAS[0] < gamma < _USUAL_GAMMAS[1] else _profile_with(_SRGB_PRIMARIES, gamma)


def _changes_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    """sRGB has many profiles, which differ by their rounding."""
    levels = np.array([list(itertools.product(range(0, 256, 15), repeat=3))], np.uint8)
    return bool(np.abs(np.asarray(transform.apply(Image.fromarray(levels)), int) - levels).max() > 1)


@functools.lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str, by_name: bool) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if by_name and ImageCms.getProfileDescription(source).startswith("sRGB"):
            return None
        # Without its one-pixel cache, a transform can serve several threads.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):  # Viewers ignore a profile that is broken or for another mode.
        return None
    return transform if by_name or mode != "RGB" or _changes_colours(transform) else None


def to_srgb(image: Image.Image, profile: bytes | None, by_name: bool = False) -> Image.Image:
    """Converts an L, RGB or CMYK image. `by_name` is for stored runs, which take a profile named sRGB for that."""
    if profile and image.mode == "L" and profile[16:20] == b"RGB " and not by_name:
        image = image.convert("RGB")
    transform = _transform(profile, image.mode, by_name) if profile else None
    if transform:
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")
