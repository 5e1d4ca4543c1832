"""The settings that change what is found in a source."""

from dataclasses import dataclass, field

READING_VERSION = 4
"""Raise it when the same files would give other images, captions or steps. A run keeps the one that it began with.

Version 1 trains on other trainers' control images, leaves `[trigger]` as it is, joins a caption's lines with a
space, and reads no metadata.json or metadata.parquet. Versions 1 and 2 generate square class images, and take class
images in an order of their own. Versions 1 to 3 train on what later ones refuse or read more closely, which
docs/data.md lists.
"""
FIRST_WITH_PAIRS = 3
FIRST_STRICT = 4
_SAME_FOR_SOURCES = {3: 2}
"""A version that finds the same in a source as an earlier one shares its cached shards."""


@dataclass(frozen=True)
class Reading:
    """The settings that change what is found in a source."""

    caption_field: str | None = None
    mask_folder: str | None = None
    leave_out: frozenset[str] = field(default_factory=frozenset)
    """These folders may lie inside the source without being part of it."""
    caption_encoding: str | None = None
    version: int = READING_VERSION
    subfolders: bool = True
    uses_masks: bool = True

    @property
    def is_strict(self) -> bool:
        return self.version >= FIRST_STRICT

    @property
    def other_folders(self) -> frozenset[str]:
        """Returns the folders whose images are not the source's own, which include the masks' folder."""
        return self.leave_out | {self.mask_folder} if self.mask_folder else self.leave_out

    @property
    def identity(self) -> tuple[object, ...]:
        """Returns what enters the name of a cached result, beside the files themselves."""
        identity = self.caption_field, self.caption_encoding, _SAME_FOR_SOURCES.get(self.version, self.version)
        return (*identity, self.uses_masks) if self.is_strict else identity
