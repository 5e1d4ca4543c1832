"""The note inside each picture that lit-dreambooth draws, by which it is never taken for a photo."""

from typing import Literal

from PIL import Image
from PIL.PngImagePlugin import PngInfo

FIELD = "lit_dreambooth"
"""The names of all our texts in a PNG begin so."""
Kind = Literal["sheet", "sample"]
"""A sheet is any arrangement of pictures with labels, and a sample is one generated image."""

CELL = 240
MARGIN = 10
CELL_WIDTH = 250
CELL_HEIGHT = 329
PAPER = (238, 238, 238)
"""A contact sheet has this grid and this colour."""


def marked(kind: Kind, **texts: str) -> PngInfo:
    """The other texts come first, since a grid is known by its first one."""
    notes = PngInfo()
    for name, text in texts.items():
        notes.add_text(name, text)
    notes.add_text(FIELD, kind)
    return notes


def is_contact_sheet(image: Image.Image) -> bool:
    """Tells a sheet by its grid and its blank upper margin, which those of every release have."""
    if image.format != "PNG" or image.width % CELL_WIDTH != MARGIN or image.height % CELL_HEIGHT != MARGIN:
        return False
    return image.crop((0, 0, image.width, MARGIN)).getcolors() == [(image.width * MARGIN, PAPER)]
