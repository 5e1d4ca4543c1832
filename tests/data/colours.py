"""Files that state their colours in each of the ways that cameras and editors do."""

import struct
import zlib

from PIL import Image, ImageCms

from tests.data.fakes import encoded

RED = (200, 30, 30)
RED_IN_P3 = (184, 50, 41)
RED_IN_REC_2020 = (163, 64, 41)
P3_COLORANTS = {b"r": (0.5151, 0.2412, -0.0011), b"g": (0.2920, 0.6922, 0.0419), b"b": (0.1571, 0.0666, 0.7841)}
"""These are the numbers in Apple's Display P3 profile."""


def flat(colour, mode="RGB"):
    return Image.new(mode, (32, 32), colour)


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def p3_profile_named_srgb():
    profile = bytearray(srgb_profile())
    for letter, numbers in P3_COLORANTS.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(letter + b"XYZ") + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(number * 65536) for number in numbers))
    return bytes(profile)


def png_with(image, kind, content):
    data = encoded(image)
    chunk = struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
    return data[:33] + chunk + data[33:]


def with_codes(image, kind, primaries, transfer):
    """The codes are H.273's."""
    if kind == "PNG":
        return png_with(image, b"cICP", bytes([primaries, transfer, 0, 1]))
    if kind == "HEIF":
        codes = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 6}
        return encoded(image, kind, quality=95, nclx_profile=codes | {"full_range_flag": 1})
    data = encoded(image, kind, quality=95)
    start = data.index(b"colrnclx") + 8
    return data[:start] + struct.pack(">HH", primaries, transfer) + data[start + 4 :]
