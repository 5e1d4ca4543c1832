"""What `prepare` has found of each photo, and which files it wrote. It is kept in a hidden folder of the output."""

import base64
import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from lit_dreambooth.data.images.flaws import Look
from lit_dreambooth.errors import UserError
from lit_dreambooth.run.folder import Folder

FOLDER = ".prepare"
VERSION = 1
IMAGE, CAPTION, MASK = ".jpg", ".txt", ".mask.png"


@dataclass
class Note:
    key: str
    """This is the photo's path within the folder of originals."""
    stem: str
    """Its files in the output have this path, before their endings."""
    digest: str = ""
    look: tuple[float, float | None, str] | None = None
    found_by: list[str] | None = None
    """The next four came from this photo, class and these models."""
    count: int = 0
    box: list[int] | None = None
    crop: list[int] | None = None
    embedding: str | None = None
    made_by: dict[str, list[object]] = field(default_factory=dict)
    """By its ending, each file was made from these."""
    written: dict[str, list[str]] = field(default_factory=dict)
    """By its ending, each file has one of these digests while the user has not edited it."""
    is_whole: bool = False
    """All its files were written, so an image that is missing was deleted by the user."""

    @property
    def seen(self) -> Look:
        assert self.look is not None
        contrast, sharpness, sketches = self.look
        return Look(contrast, sharpness, base64.b64decode(sketches))

    def see(self, look: Look) -> None:
        self.look = look.contrast, look.sharpness, base64.b64encode(look.sketches).decode()

    def place(self, ending: str) -> str:
        """Gives the name of a file of ours about this photo."""
        return f"{FOLDER}/{digest_of(self.key.encode())}{ending}"

    def save(self, out: Folder) -> None:
        out.write(self.place(".json"), json.dumps({"version": VERSION, **asdict(self)}).encode())


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def read_all(out: Folder) -> Iterator[Note]:
    """A damaged note is passed over. Its photo's files then count as the user's."""
    for name in out.names(FOLDER):
        try:
            stored = json.loads(out.read(f"{FOLDER}/{name}") or b"") if name.endswith(".json") else {}
            if stored.pop("version") > VERSION:
                raise UserError(f"{out.name} was prepared by a later release. Upgrade lit-dreambooth.")
            note = Note(**stored)
        except (ValueError, KeyError, TypeError, AttributeError):
            continue
        if not note.stem.startswith("/") and ".." not in note.stem.split("/"):
            yield note
