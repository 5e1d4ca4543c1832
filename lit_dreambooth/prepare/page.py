"""index.html: each photo as it will train, with its mask, its caption and its flaws."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

from lit_dreambooth.data.sources.index import Skip
from lit_dreambooth.prepare.notes import CAPTION, IMAGE, MASK, Note
from lit_dreambooth.prepare.output import Output
from lit_dreambooth.quality import page

FILE = "index.html"
HEADING = "<h1>Prepared photos</h1>"
"""Only a page that has this near its start is replaced."""


class Result(NamedTuple):
    key: str
    flaws: list[str]
    original: str
    image: str | None
    """A photo that is left out has none. This and the pictures beside it are relative addresses."""
    mask: str | None
    caption: str
    edited: list[str]


def result_of(note: Note, flaws: list[str], out: Output) -> Result:
    def address(ending: str) -> str | None:
        return quote(note.stem + ending) if out.has(note, ending) else None

    caption = (out.folder.read(note.stem + CAPTION) or b"").decode("utf-8-sig", errors="replace")
    kinds = {"image": IMAGE, "caption": CAPTION, "mask": MASK}
    edited = [kind for kind, ending in kinds.items() if out.is_edited(note, ending)]
    flaws = [*flaws, "you deleted its image"] if note.is_whole and not out.has(note, IMAGE) else flaws
    return Result(note.key, flaws, note.place(IMAGE), address(IMAGE), address(MASK), caption, edited)


def build(results: Sequence[Result], skipped: Sequence[Skip], words: Mapping[str, str]) -> bytes:
    kept = sorted((one for one in results if one.image), key=lambda one: not one.flaws)
    left_out = [one for one in results if not one.image]
    return page.render("prepared.html", HEADING=HEADING, kept=kept, left_out=left_out, skipped=skipped, **words)
