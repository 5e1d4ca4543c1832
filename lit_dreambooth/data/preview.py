"""Samples as people want to see them: a table of buckets, and a sheet of the crops that train."""

import io
import math
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lit_dreambooth.data.cache.folder import Cache
from lit_dreambooth.data.images import decoding, flaws, marks
from lit_dreambooth.data.images.marks import CELL, CELL_HEIGHT, CELL_WIDTH, MARGIN, PAPER
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.plan.reference_views import is_aligned
from lit_dreambooth.data.plan.samples import Samples
from lit_dreambooth.data.sources.attachments import KINDS
from lit_dreambooth.data.steps import Options, read_references, read_view
from lit_dreambooth.data.threads import REQUESTS_AT_ONCE, Pool

LINE = 15
_LINES = 5
_COLUMNS = 6
_TEXT_GAP = 4
_KEY_CHARACTERS = 26
_LINE_CHARACTERS = 38
_MASKED_BRIGHTNESS = 0.25
MOST_CHECKED = 1000


class _Tile(NamedTuple):
    image: Image.Image | None
    title: str
    caption: str


def describe(samples: Samples) -> Iterator[dict[str, Any]]:
    for number in range(len(samples)):
        width, height = samples.size(number)
        view = samples.view(number, 0)
        yield {
            "key": samples.key(number),
            "caption": "\n".join(map(str, samples.captions_of(number))),
            "repeats": int(samples.repeats[number]),
            "size": [width, height],
            "bucket": list(view.size),
            "cropped": round(1 - math.prod(view.size) / math.prod(view.scaled), 4),
            "scale": round(max(view.scaled) / max(width, height), 4),
            **{kind: samples.index.member(number, kind).length > 0 for kind in KINDS},
            "references": [
                {
                    "size": list(reference.size),
                    "bucket": list(size),
                    "aligned": is_aligned(reference.size, (width, height)),
                }
                for reference, size in zip(
                    samples.index.references(number), samples.reference_sizes(number), strict=True
                )
            ],
        }


def find_flaws(samples: Samples, cache: Cache, options: Options) -> dict[str, list[str]]:
    """Gives what would spoil the run, by image. It looks at the first MOST_CHECKED images."""

    def look(number: int) -> tuple[str, bytes, flaws.Look] | None:
        width, height = samples.size(number)
        scale = min(flaws.JUDGED_SIDE / max(width, height), 1)
        size = (max(round(width * scale), 1), max(round(height * scale), 1))
        try:
            data = samples.read(number, cache)
            pixels = decoding.render(data, decoding.View(size, 0, 0, size, False), options.background)
        except BadSample:  # The contact sheet and `fit` name it.
            return None
        return samples.key(number), decoding.digest(data), flaws.Look.at(Image.fromarray(pixels))

    plain = np.flatnonzero(samples.index.reference_counts == 0)  # Edits of one picture are alike on purpose.
    first_of_each = {samples.key(number): number for number in plain[:MOST_CHECKED][::-1].tolist()}
    with Pool(REQUESTS_AT_ONCE // 4) as pool:
        seen = list(filter(None, pool.map(look, sorted(first_of_each.values()))))
    if not seen:
        return {}
    names, digests, looks = zip(*seen, strict=True)
    return {name: some for name, some in zip(names, flaws.find(names, digests, looks), strict=True) if some}


def bucket_table(samples: Samples) -> list[str]:
    totals = np.zeros((len(samples.sizes), 4))
    most_cropped = most_scaled = (0.0, "")
    for bucket, one in zip(samples.bucket_of.tolist(), describe(samples), strict=True):
        upscaled = 1 if one["scale"] > 1 else 0
        totals[bucket] += (1, one["repeats"], one["cropped"], upscaled)
        most_cropped = max(most_cropped, (one["cropped"], one["key"]))
        most_scaled = max(most_scaled, (one["scale"], one["key"]))
    lines = [f"{'bucket':<11}{'images':>9}{'with repeats':>14}{'cropped away':>14}{'upscaled':>10}"]
    names = [f"{width}x{height}" for width, height in samples.sizes]
    for name, (count, repeated, cropped, upscaled) in zip([*names, "all"], [*totals, totals.sum(axis=0)], strict=True):
        lines.append(f"{name:<11}{count:>9,.0f}{repeated:>14,.0f}{cropped / count:>14.1%}{upscaled:>10,.0f}")
    if most_cropped[0] > 0:
        lines.append(f"Most cropped: {most_cropped[1]} loses {most_cropped[0]:.0%}.")
    if most_scaled[0] > 1:
        lines.append(f"Most upscaled: {most_scaled[1]}, {most_scaled[0]:.2f} times.")
    return lines


def count_table(counts: Mapping[tuple[int, int], int]) -> list[str]:
    rows = [f"{f'{width}x{height}':<11}{count:>9,}" for (width, height), count in counts.items()]
    return [f"{'bucket':<11}{'images':>9}", *rows]


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font has Latin letters only."""
    for name in ("Arial Unicode.ttf", "NotoSansCJK-Regular.ttc", "DejaVuSans.ttf"):
        try:
            return ImageFont.truetype(name, 11)
        except OSError:
            continue
    return ImageFont.load_default(12)


def _thumbnail(pixels: np.ndarray) -> Image.Image:
    image = Image.fromarray(pixels)
    width, height = (max(side * CELL // max(image.size), 1) for side in image.size)
    return image.resize((width, height))


def contact_sheet(samples: Samples, cache: Cache, options: Options, most: int) -> Image.Image:
    """Draws up to `most` images, spread over all buckets. What a mask leaves out is dimmed.

    An edit's references stand to the left of its result, in the same row.
    """
    by_bucket = np.argsort(samples.bucket_of, kind="stable")
    # An image's turn is its place within its bucket, so every bucket shows one before any shows two.
    turn = np.arange(len(samples)) - np.searchsorted(samples.bucket_of[by_bucket], samples.bucket_of[by_bucket])
    chosen = sorted(by_bucket[np.argsort(turn, kind="stable")[:most]].tolist())

    def tiles(place: int) -> list[_Tile]:
        number = chosen[place]
        view = samples.view(number, place % samples.views.count)
        title = f"{samples.key(number)[-_KEY_CHARACTERS:]}  {view.size[0]}x{view.size[1]}"
        try:
            pixels, mask = read_view(samples, number, view, cache, options, downscale=1)
            references = read_references(samples, number, view, cache, options)
        except BadSample as error:
            return [_Tile(None, title, f"UNREADABLE: {error}")]
        if mask is not None:
            brightness = _MASKED_BRIGHTNESS + (1 - _MASKED_BRIGHTNESS) * mask[0, :, :, None]
            pixels = (pixels * brightness).astype(np.uint8)
        before = [
            _Tile(_thumbnail(reference), f"reference {count}  {reference.shape[1]}x{reference.shape[0]}", "")
            for count, reference in enumerate(references, start=1)
        ]
        return [*before, _Tile(_thumbnail(pixels), title, str(samples.caption(number)) or "(no caption)")]

    with Pool(REQUESTS_AT_ONCE // 4) as pool:
        groups = list(pool.map(tiles, range(len(chosen))))
    rows: list[list[_Tile]] = [[]]
    for group in groups:
        if rows[-1] and len(rows[-1]) + len(group) > _COLUMNS:
            rows.append([])
        rows[-1] += group

    sheet = Image.new("RGB", (max(map(len, rows)) * CELL_WIDTH + MARGIN, len(rows) * CELL_HEIGHT + MARGIN), PAPER)
    draw = ImageDraw.Draw(sheet)
    font = _font()
    for row, row_tiles in enumerate(rows):
        for column, (image, title, caption) in enumerate(row_tiles):
            left = MARGIN + column * CELL_WIDTH
            top = MARGIN + row * CELL_HEIGHT
            if image is not None:
                sheet.paste(image, (left + (CELL - image.width) // 2, top + CELL - image.height))
            lines = [title, *textwrap.wrap(caption, _LINE_CHARACTERS, max_lines=_LINES - 1, placeholder=" ...")]
            for number, line in enumerate(lines):
                draw.text((left, top + CELL + _TEXT_GAP + number * LINE), line, "black" if number else "#666666", font)
    return sheet


def is_contact_sheet(data: bytes) -> bool:
    try:
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            return marks.is_contact_sheet(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False
