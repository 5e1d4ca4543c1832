"""The settings that change what is found in a source."""

from dataclasses import dataclass, field

READING_VERSION = 2
"""Raise it when the same files would give other images or captions. A run that resumes keeps the one it began with.

Version 1 trains on other trainers' control images, leaves `[trigger]` as it is, joins a caption's lines with a
space, and reads no metadata.json or metadata.parquet.
"""


@dataclass(frozen=True)
class Reading:
    """The settings that change what is found in a source."""

    caption_field: str | None = None
    mask_folder: str | None = None
    leave_out: frozenset[str] = field(default_factory=frozenset)
    """These folders may lie inside the source without being part of it."""
    caption_encoding: str | None = None
    version: int = READING_VERSION

    @property
    def other_folders(self) -> frozenset[str]:
        """Returns the folders whose images are not the source's own, which include the masks' folder."""
        return self.leave_out | {self.mask_folder} if self.mask_folder else self.leave_out

    @property
    def identity(self) -> tuple[object, ...]:
        """Returns what enters the name of a cached result, beside the files themselves."""
        return self.caption_field, self.caption_encoding, self.version
