"""Sample grids: a row of images under each prompt."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import Literal

from PIL import Image, ImageDraw, ImageFont

from lit_dreambooth.data.images import marks

SMALLEST_SIDE = 96
GAP = 4
Rows = Mapping[str, Sequence[Image.Image]]
"""A row is named by its prompt, or by its edit."""
_GROUP_GAP = 4 * GAP
_SMALLEST_FONT = 13
_LINES_PER_IMAGE = 24
"""The font grows with the images, so that one is about this many times as high as the text."""
_TITLE_FONT_EXTRA = 4
_LINE_SPACING = 1.6
_MOST_CHARACTERS = 300


def _label(text: str, width: int, size: int) -> Image.Image:
    label = Image.new("RGB", (width, round(_LINE_SPACING * size)), "white")
    font = ImageFont.load_default(size)
    text = " ".join(text.split())[:_MOST_CHARACTERS]
    while font.getlength(text) > width - 2 * GAP and len(text) > 4:
        text = text[:-4] + "..."
    ImageDraw.Draw(label).text((GAP, size // 4), text, fill="black", font=font)
    return label


def _join_across(parts: Sequence[Image.Image], gap: int) -> Image.Image:
    width = sum(part.width for part in parts) + gap * (len(parts) - 1)
    sheet = Image.new("RGB", (width, max(part.height for part in parts)), "white")
    left = 0
    for part in parts:
        sheet.paste(part, (left, 0))
        left += part.width + gap
    return sheet


def _join_down(parts: Sequence[Image.Image]) -> Image.Image:
    sheet = Image.new("RGB", (max(part.width for part in parts), sum(part.height for part in parts)), "white")
    top = 0
    for part in parts:
        sheet.paste(part, (0, top))
        top += part.height
    return sheet


def _png(image: Image.Image, **notes: str) -> bytes:
    png = io.BytesIO()
    image.save(png, "PNG", pnginfo=marks.marked("sheet", **notes))
    return png.getvalue()


def _at_height(images: Sequence[Image.Image], height: int) -> list[Image.Image]:
    sizes = [(max(round(image.width * height / image.height), 1), height) for image in images]
    return [image.resize(size, Image.Resampling.BICUBIC) for image, size in zip(images, sizes, strict=True)]


def grid(title: str, rows: Rows, references: Rows | None = None, before: Rows | None = None) -> bytes:
    """Returns a PNG that notes where each row lies, and how wide its images are.

    An edit's row starts with its `references`, and with the images from `before` training.
    """
    first = next(iter(rows.values()))[0]
    zoom = math.ceil(SMALLEST_SIDE / min(first.size))
    font_size = max(_SMALLEST_FONT, zoom * first.height // _LINES_PER_IMAGE)
    boxes, reference_boxes, widths = {}, {}, {}
    parts: list[Image.Image] = []
    for name, images in rows.items():
        height = zoom * images[0].height
        groups = {}
        if name in (references or {}):
            groups = {"Reference": (references or {})[name], "Before": (before or {}).get(name, ())}
        leading = {heading: _join_across(_at_height(some, height), GAP) for heading, some in groups.items() if some}
        own = _join_across(_at_height(images, height), GAP)
        strip = _join_across([*leading.values(), own], _GROUP_GAP)
        if not parts:
            parts.append(_label(title, strip.width, font_size + _TITLE_FONT_EXTRA))
        parts += [_label(name, strip.width, font_size), strip]
        bottom = sum(part.height for part in parts)
        boxes[name] = (strip.width - own.width, bottom - height, strip.width, bottom)
        widths[name] = zoom * images[0].width
        if leading:
            reference_boxes[name] = (0, bottom - height, leading["Reference"].width, bottom)
            headings = [_label(heading, some.width, font_size) for heading, some in [*leading.items(), (title, own)]]
            parts.append(_join_across(headings, _GROUP_GAP))
    notes = {"rows": boxes, "widths": widths, "references": reference_boxes}
    return _png(_join_down(parts), **{name: json.dumps(note) for name, note in notes.items()})


def is_whole(png: bytes) -> bool:
    """Checks each chunk's checksum, and decodes nothing."""
    try:
        Image.open(io.BytesIO(png), formats=["PNG"]).verify()
    except (OSError, SyntaxError, ValueError):
        return False
    return True


def strips(png: bytes, kind: Literal["rows", "references"] = "rows") -> dict[str, Image.Image]:
    """Returns a grid's rows, or its edits' references, by name."""
    image = Image.open(io.BytesIO(png))
    return {prompt: image.crop(box) for prompt, box in json.loads(image.info.get(kind, "{}")).items()}


def images_of(png: bytes) -> dict[str, list[Image.Image]]:
    """Returns a grid's images, by prompt. An older grid notes one width for all rows, or none if they are square."""
    notes = Image.open(io.BytesIO(png)).info
    widths = json.loads(notes.get("widths", "{}"))
    found = {}
    for prompt, strip in strips(png).items():
        width = widths.get(prompt) or int(notes.get("width", 0)) or strip.height
        lefts = range(0, strip.width, width + GAP)
        found[prompt] = [strip.crop((left, 0, left + width, strip.height)) for left in lefts]
    return found


def side_by_side(*pngs: bytes) -> bytes:
    return _png(_join_across([Image.open(io.BytesIO(png)) for png in pngs], gap=6 * GAP))
