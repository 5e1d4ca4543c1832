"""The list of the files that we wrote in a folder."""

import json
import zlib
from dataclasses import asdict, dataclass, field

from lit_dreambooth.errors import UserError
from lit_dreambooth.run.folder import Folder

RECORD = ".lit-dreambooth-files.json"
VERSION = 1
UNKNOWN = "unknown"
"""This stands for what a run trains on, where it was started with no record."""
OPENING = b'{\n "written_by": "lit-dreambooth",\n'


@dataclass
class RunRecord:
    files: dict[str, list[str]] = field(default_factory=dict)
    """Each file has the checksums that it may have: two while it is replaced, and none if it keeps changing."""
    training: str | None = None
    """This identifies the images, the base and the first LoRA of the run in the folder. An export has none."""
    location: str | None = None
    """This is where the run was when it last saved its config."""

    @classmethod
    def read(cls, folder: Folder) -> "RunRecord":
        """A missing or damaged record reads as empty. The files are then known by their content."""
        try:
            stored = json.loads(folder.read(RECORD) or b"")
            if stored["version"] > VERSION:
                raise UserError(f"{folder.name}/{RECORD} is from a later release. Upgrade lit-dreambooth.")
            record = cls(files=stored["files"], training=stored["training"], location=stored["location"])
            return record if record._crc32() == stored["crc32"] else cls()
        except (ValueError, KeyError, TypeError):
            return cls()

    def _crc32(self) -> int:
        return zlib.crc32(json.dumps(asdict(self)).encode())

    def write(self, folder: Folder) -> None:
        stored = {"written_by": "lit-dreambooth", "version": VERSION, **asdict(self), "crc32": self._crc32()}
        folder.write(RECORD, json.dumps(stored, indent=1).encode())
