"""The training folder. A file in it is replaced or removed only while it is as we wrote it."""

import io
from collections.abc import Callable

from PIL import Image

from lit_dreambooth.prepare.notes import CAPTION, IMAGE, MASK, Note, digest_of
from lit_dreambooth.run.folder import Folder

JPEG_QUALITY = 95


def encoded(image: Image.Image) -> bytes:
    """A mask is a PNG, and a photo a JPEG with no metadata."""
    if image.mode == "L":
        image.save(data := io.BytesIO(), "PNG")
    else:
        image.save(data := io.BytesIO(), "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return data.getvalue()


class Output:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def has(self, note: Note, ending: str) -> bool:
        return self.folder.exists(note.stem + ending)

    def is_edited(self, note: Note, ending: str) -> bool:
        content = self.folder.read(note.stem + ending)
        return content is not None and digest_of(content) not in note.written.get(ending, ())

    def update(self, note: Note, ending: str, made_by: list[object], make: Callable[[], bytes]) -> None:
        """Makes a file unless it is up to date, or the user's. The note knows it first, so a kill leaves it ours."""
        if (self.has(note, ending) and note.made_by.get(ending) == made_by) or self.is_edited(note, ending):
            return
        content = make()
        note.written[ending] = [*note.written.get(ending, ())[-1:], digest_of(content)]
        note.save(self.folder)
        if self.is_edited(note, ending):  # The user was quicker than the model.
            return
        self.folder.write(note.stem + ending, content)
        note.written[ending] = [digest_of(content)]
        note.made_by[ending] = made_by
        note.save(self.folder)

    def take_out(self, note: Note) -> None:
        """Removes a photo's files, but for those that the user has edited."""
        for ending in (IMAGE, CAPTION, MASK):
            if self.has(note, ending) and not self.is_edited(note, ending):
                self.folder.remove(note.stem + ending)
