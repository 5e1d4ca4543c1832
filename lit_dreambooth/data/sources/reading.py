"""The settings that change what is found in a source."""

from dataclasses import dataclass, field

from lit_dreambooth.run.migrations import CURRENT_RULES, Rules

READING_VERSION = CURRENT_RULES.version


@dataclass(frozen=True)
class Reading:
    caption_field: str | None = None
    mask_folder: str | None = None
    leave_out: frozenset[str] = field(default_factory=frozenset)
    """These folders may lie inside the source without being part of it."""
    caption_encoding: str | None = None
    rules: Rules = CURRENT_RULES
    subfolders: bool = True
    uses_masks: bool = True

    @property
    def other_folders(self) -> frozenset[str]:
        """Returns the folders whose images are not the source's own, which include the masks' folder."""
        return self.leave_out | {self.mask_folder} if self.mask_folder else self.leave_out

    @property
    def identity(self) -> tuple[object, ...]:
        """Returns what enters the name of a cached result, beside the files themselves."""
        identity = self.caption_field, self.caption_encoding, self.rules.cached_as
        return (*identity, self.uses_masks) if self.rules.checks_images else identity
