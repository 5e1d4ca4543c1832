"""Sample grids: a row of images under each prompt."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

SMALLEST_SIDE = 96
GAP = 4


def _label(text: str, width: int, size: int) -> Image.Image:
    label = Image.new("RGB", (width, round(1.6 * size)), "white")
    font = ImageFont.load_default(size)
    text = " ".join(text.split())[:300]
    while font.getlength(text) > width - 2 * GAP and len(text) > 4:
        text = text[:-4] + "..."
    ImageDraw.Draw(label).text((GAP, size // 4), text, fill="black", font=font)
    return label


def _join(parts: Sequence[Image.Image], across: bool, gap: int) -> Image.Image:
    along = sum(part.size[not across] + gap for part in parts) - gap
    other = max(part.size[across] for part in parts)
    sheet, place = Image.new("RGB", (along, other) if across else (other, along), "white"), 0
    for part in parts:
        sheet.paste(part, (place, 0) if across else (0, place))
        place += part.size[not across] + gap
    return sheet


def grid(title: str, rows: Sequence[tuple[str, Sequence[Image.Image]]]) -> Image.Image:
    strips = []
    for prompt, images in rows:
        zoom = -(-SMALLEST_SIDE // min(images[0].size))
        zoomed = [image.resize((image.width * zoom, image.height * zoom), Image.Resampling.BICUBIC) for image in images]
        strip = _join(zoomed, across=True, gap=GAP)
        size = max(13, zoomed[0].height // 24)
        strips += [_label(prompt, strip.width, size), strip]
    return _join([_label(title, strips[0].width, size + 4), *strips], across=False, gap=0)


def side_by_side(*pngs: bytes) -> Image.Image:
    return _join([Image.open(io.BytesIO(png)) for png in pngs], across=True, gap=6 * GAP)


def to_png(image: Image.Image) -> bytes:
    image.save(png := io.BytesIO(), "PNG")
    return png.getvalue()
