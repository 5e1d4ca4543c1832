"""Sample grids: a row of images under each prompt."""

import io
import json
import math
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont

from lit_dreambooth.data.images import marks

SMALLEST_SIDE = 96
GAP = 4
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


def grid(title: str, rows: Mapping[str, Sequence[Image.Image]]) -> bytes:
    """Returns a PNG that notes where each prompt's row lies, and how wide an image is."""
    first = next(iter(rows.values()))[0]
    zoom = math.ceil(SMALLEST_SIDE / min(first.size))
    font_size = max(_SMALLEST_FONT, zoom * first.height // _LINES_PER_IMAGE)
    boxes = {}
    parts: list[Image.Image] = []
    for prompt, images in rows.items():
        zoomed = [image.resize((image.width * zoom, image.height * zoom), Image.Resampling.BICUBIC) for image in images]
        strip = _join_across(zoomed, GAP)
        if not parts:
            parts.append(_label(title, strip.width, font_size + _TITLE_FONT_EXTRA))
        parts += [_label(prompt, strip.width, font_size), strip]
        bottom = sum(part.height for part in parts)
        boxes[prompt] = (0, bottom - strip.height, strip.width, bottom)
    return _png(_join_down(parts), rows=json.dumps(boxes), width=str(zoom * first.width))


def is_whole(png: bytes) -> bool:
    """Checks each chunk's checksum, and decodes nothing."""
    try:
        Image.open(io.BytesIO(png), formats=["PNG"]).verify()
    except (OSError, SyntaxError, ValueError):
        return False
    return True


def strips(png: bytes) -> dict[str, Image.Image]:
    """Returns a grid's rows, by prompt."""
    image = Image.open(io.BytesIO(png))
    return {prompt: image.crop(box) for prompt, box in json.loads(image.info.get("rows", "{}")).items()}


def images_of(png: bytes) -> dict[str, list[Image.Image]]:
    """Returns a grid's images, by prompt. Those of a grid that notes no width are square."""
    noted = int(Image.open(io.BytesIO(png)).info.get("width", 0))
    found = {}
    for prompt, strip in strips(png).items():
        width = noted or strip.height
        lefts = range(0, strip.width, width + GAP)
        found[prompt] = [strip.crop((left, 0, left + width, strip.height)) for left in lefts]
    return found


def side_by_side(*pngs: bytes) -> bytes:
    return _png(_join_across([Image.open(io.BytesIO(png)) for png in pngs], gap=6 * GAP))
