"""An image's file with only what its pixels need: no place, camera, owner, thumbnail or second picture.

JPEG, PNG and WebP keep the listed parts, byte for byte. No library does that without encoding them again.
"""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator

from PIL import Image

from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.images.marks import FIELD
from lit_dreambooth.data.limits import MAX_FILE_BYTES, check_size

_JPEG_MARKER = re.compile(rb"\xff([^\x00\xd0-\xd7\xff])")
_JPEG_START, _JPEG_END, _JPEG_SCAN, _JPEG_COMMENT = b"\xd8", b"\xd9", b"\xda", b"\xfe"
_JPEG_EXTRAS = (b"ICC_PROFILE\0", b"Adobe")
_JFIF_BYTES = 12
"""A thumbnail may follow these."""
_PNG_START = 8
_PNG_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"tRNS", b"iCCP", b"cICP", b"sRGB", b"gAMA", b"cHRM", b"sBIT"}
_WEBP_START = 12
_WEBP_CHUNKS = {b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ICCP", b"ANIM", b"ANMF"}
_WEBP_HAS_EXIF, _WEBP_HAS_XMP = 0x08, 0x04
_EXIF_START = b"Exif\0\0"


def _exif(orientation: int) -> bytes:
    if orientation not in decoding.TURNS:
        return b""
    exif = Image.Exif()
    exif[decoding.ORIENTATION] = orientation
    return exif.tobytes().removeprefix(_EXIF_START)


def _jpeg_segment(marker: bytes, content: bytes) -> bytes:
    return b"\xff" + marker + struct.pack(">H", len(content) + 2) + content


def _jpeg_parts(data: bytes, exif: bytes) -> Iterator[bytes]:
    yield b"\xff" + _JPEG_START
    if exif:
        yield _jpeg_segment(b"\xe1", _EXIF_START + exif)
    found = _JPEG_MARKER.search(data, 2)
    while found and found[1] != _JPEG_END:
        marker = found[1]
        end = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        content = data[found.end() + 2 : end]
        found = _JPEG_MARKER.search(data, end)
        is_extra = b"\xe0" <= marker <= b"\xef" or marker == _JPEG_COMMENT
        if marker == b"\xe0" and content.startswith(b"JFIF\0"):
            yield _jpeg_segment(marker, content[:_JFIF_BYTES] + bytes(2))
        elif not is_extra or content.startswith(_JPEG_EXTRAS):
            yield _jpeg_segment(marker, content)
        if marker == _JPEG_SCAN:
            yield data[end : found.start() if found else None]
    yield b"\xff" + _JPEG_END


def _png_chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def _png_parts(data: bytes, exif: bytes) -> Iterator[bytes]:
    yield data[:_PNG_START]
    start = _PNG_START
    while (kind := data[start + 4 : start + 8]) not in (b"IEND", b""):
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if kind in _PNG_CHUNKS or (kind in (b"tEXt", b"iTXt") and data.startswith(FIELD.encode(), start + 8)):
            yield data[start:end]
        if kind == b"IHDR" and exif:
            yield _png_chunk(b"eXIf", exif)
        start = end
    yield _png_chunk(b"IEND", b"")


def _riff_chunk(kind: bytes, content: bytes) -> bytes:
    return kind + struct.pack("<I", len(content)) + content + bytes(len(content) % 2)


def _webp_parts(data: bytes, exif: bytes) -> Iterator[bytes]:
    yield b"WEBP"
    start = _WEBP_START
    while start < min(8 + int.from_bytes(data[4:8], "little"), len(data)):
        kind = data[start : start + 4]
        content = data[start + 8 : start + 8 + int.from_bytes(data[start + 4 : start + 8], "little")]
        start += 8 + len(content) + len(content) % 2
        if kind == b"VP8X":
            flags = content[0] & ~(_WEBP_HAS_EXIF | _WEBP_HAS_XMP) | (_WEBP_HAS_EXIF if exif else 0)
            content = bytes([flags]) + content[1:]
        if kind in _WEBP_CHUNKS:
            yield _riff_chunk(kind, content)
    if exif:
        yield _riff_chunk(b"EXIF", exif)


def stripped(data: bytes, facts: decoding.Facts, whole: Callable[[bytes], Image.Image]) -> tuple[bytes, str]:
    """Gives a file of the same pixels, and its suffix. Any other format becomes a PNG of what `whole` gives."""
    exif = _exif(facts.orientation)
    if facts.suffix == "jpg":
        return b"".join(_jpeg_parts(data, exif)), facts.suffix
    if facts.suffix == "png":
        return b"".join(_png_parts(data, exif)), facts.suffix
    if facts.suffix == "webp":
        return _riff_chunk(b"RIFF", b"".join(_webp_parts(data, exif))), facts.suffix
    whole(data).save(png := io.BytesIO(), "PNG")
    check_size(png.tell(), MAX_FILE_BYTES, "its copy as a PNG")
    return png.getvalue(), "png"
