"""The settings that change what is found in a source."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lit_dreambooth.data.sources.attachments import KINDS
from lit_dreambooth.run.migrations import CURRENT_RULES, Rules


@dataclass(frozen=True)
class Reading:
    caption_field: str | None = None
    attachment_folders: Mapping[str, str] = field(default_factory=dict)
    """By kind, these hold attachments that are named like their images."""
    leave_out: frozenset[str] = frozenset()
    """These folders may lie inside the source without being part of it."""
    caption_encoding: str | None = None
    rules: Rules = CURRENT_RULES
    subfolders: bool = True
    unused_attachments: frozenset[str] = frozenset()
    """These kinds are indexed, but do not train."""
    reference_folders: tuple[str, ...] = ()

    def checks(self, kind: str) -> bool:
        """Says whether an attachment of that kind is a bad file if it cannot train."""
        return self.rules.checks_images and kind not in self.unused_attachments

    @property
    def other_folders(self) -> frozenset[str]:
        """Returns the folders whose images are not the source's own, which include those of its attachments."""
        return self.leave_out.union(self.attachment_folders.values(), self.reference_folders)

    @property
    def identity(self) -> tuple[object, ...]:
        """Returns what enters the name of a cached result, beside the files themselves."""
        identity = self.caption_field, self.caption_encoding, self.rules.cached_as
        return (*identity, *map(self.checks, KINDS)) if self.rules.checks_images else identity
