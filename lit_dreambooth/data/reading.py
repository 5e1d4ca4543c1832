"""The settings that change what is found in a source."""

from dataclasses import dataclass, field

READING_VERSION = 3
"""Raise it when the same files would give other images, captions or steps. A run keeps the one that it began with.

Version 1 trains on other trainers' control images, leaves `[trigger]` as it is, joins a caption's lines with a
space, and reads no metadata.json or metadata.parquet. Versions 1 and 2 generate square class images, and take class
images in an order of their own.
"""
FIRST_WITH_PAIRS = 3
_NEWEST_FOR_SOURCES = 2
"""Later versions find the same in a source, and so share its cached shards and its packs."""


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
        return self.caption_field, self.caption_encoding, min(self.version, _NEWEST_FOR_SOURCES)
