"""What is said about files that stop no run: those that are not used, and those that may be misread."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

NAMES_KEPT = 100_000
"""Each remark keeps this many names.

Shards with one more member for each of their millions of images must not fill the memory.
"""
NAMES_IN_A_WARNING = 3


class Remark(NamedTuple):
    what: str
    advice: str
    is_unused_file: bool = True
    """This is false for a remark about a file that is used, or about a row in one."""


NO_IMAGE = Remark("Caption or mask files that go with no image are not used", "Name each like its image.")
OUTRANKED = Remark(
    "Files whose image takes its caption or mask from elsewhere are not used",
    "data.caption_field chooses where captions come from.",
)
UNKNOWN = Remark(
    "Files that are no image, caption or mask by their name are not used",
    "Rename or export images as .jpg or .png. For captions, set data.caption_field to their extension.",
)
DANGLING = Remark("Links to nothing are not used", "Mount or restore what they point to.")
SHARD_AMONG_IMAGES = Remark("Tar files among images are not used", "Unpack them, or make them a subject of their own.")
BESIDE_SHARDS = Remark(
    "Files and folders beside the shards are not used", "Put images and captions into a shard or a folder of their own."
)
DEFAULT_CAPTION = Remark(
    "ai-toolkit's captions for a whole folder are not used", "Set data.instance_prompt to their text."
)
JSON_WITH_NO_CAPTION = Remark(
    "JSON files with no caption in them are not used", "If they hold one, set data.caption_field to its key."
)
METADATA_WITH_NO_CAPTION = Remark(
    "Metadata files that give no caption are not used", "Check their rows, and data.caption_field."
)
RUN_FOLDER = Remark(
    "Folders that look like a run, with config.yaml and samples/ or checkpoints/, are not used",
    "To train on one, make it a subject of its own.",
)
SUBFOLDER = Remark("Subfolders are not used", "To train on them, set data.subfolders to true.")
OUR_SHEET = Remark("Contact sheets and grids that lit-dreambooth drew are not used", "They may stay where they are.")
OUR_SAMPLE = Remark(
    "Pictures that `generate` made are not used beside other images",
    "To train on them, make them a subject of their own.",
)
BY_MARK: dict[str | None, Remark] = {"sheet": OUR_SHEET, "sample": OUR_SAMPLE}
PACKED_SIDE_IMAGE = Remark("Another trainer's control images in a pack are not used", "`pack` now leaves them out.")
NO_RESULT = Remark("References that go with no image are not used", "Name each like its result, or remove it.")
AMONG_REFERENCES = Remark(
    "Other files in a folder of references are not used", "Captions and masks belong beside the results."
)
MASKS_ARE_OFF = Remark("The mask files of these images are not used", "Set data.masks to files.")
SURPLUS = Remark("Generated class images beyond the number asked for are not used", "data.num_class_images sets it.")
SURPLUS_SHAPE = Remark(
    "Generated class images beyond their shape's share of the photos are not used",
    "To use all that are in the folder and generate none, set data.num_class_images to 0.",
)
GENERATED_LATER = Remark(
    "Class images that were generated for another run's buckets are not used", "A new run takes those that it needs."
)
NOT_READ_WHEN_BEGUN = Remark("Metadata files that this run began without are not used", "A new run reads them.")
OUTRANKED_ROW = Remark(
    "Metadata rows whose image has another caption are not used",
    "data.caption_field chooses where captions come from.",
    is_unused_file=False,
)
ROW_WITH_NO_IMAGE = Remark(
    "Metadata rows that name no image are not used",
    "Give each path from the metadata file's own folder.",
    is_unused_file=False,
)
NOT_UNICODE = Remark(
    "Caption files that are not Unicode are read as Windows-1252, which garbles any other encoding",
    "This run began so. For a new one, save them as UTF-8, or set data.caption_encoding.",
    is_unused_file=False,
)
SIDE_IMAGES = Remark(
    "Another trainer's control images are trained on, as when this run began", "A new run leaves them out."
)
PLACEHOLDER_KEPT = Remark(
    "[trigger] and [name] stay in captions as they are, as when this run began", "A new run puts data.trigger there."
)
STORED_FAULTS = (NOT_UNICODE, NOT_READ_WHEN_BEGUN, SIDE_IMAGES, PLACEHOLDER_KEPT)
"""Only a stored run with earlier rules meets these."""


def among_attachments(kind: str) -> Remark:
    return Remark(
        f"Other files in the {kind} folder are not used", f"Keep one {kind} for each image, as a PNG or JPEG."
    )


def unmatched(kind: str) -> Remark:
    advice = f"Name each like its image. A {kind} beside the image comes first."
    return Remark(f"{kind.capitalize()}s that no image takes are not used", advice)


@dataclass
class Remarks:
    """This holds how many files each remark is about, and the names of the first ones."""

    counts: dict[Remark, int] = field(default_factory=dict)
    names: dict[Remark, list[str]] = field(default_factory=dict)

    def _extend(self, remark: Remark, count: int, names: list[str]) -> None:
        self.counts[remark] = self.counts.get(remark, 0) + count
        kept = self.names.setdefault(remark, [])
        kept += names[: NAMES_KEPT - len(kept)]

    def add(self, name: str, remark: Remark) -> None:
        self._extend(remark, 1, [name])

    def update(self, other: "Remarks", prefix: str = "") -> None:
        for remark, count in other.counts.items():
            self._extend(remark, count, [prefix + name for name in other.names[remark]])

    @property
    def unused_count(self) -> int:
        return sum(count for remark, count in self.counts.items() if remark.is_unused_file)

    def unused(self) -> Iterator[tuple[str, Remark]]:
        return ((name, remark) for remark, names in self.names.items() if remark.is_unused_file for name in names)

    def warnings(self, most_names: int = NAMES_IN_A_WARNING) -> list[str]:
        lines = []
        for remark, count in self.counts.items():
            names = self.names[remark][:most_names]
            more = f" and {count - len(names):,} more" if count > len(names) else ""
            lines.append(f"{remark.what} ({count:,}): {', '.join(names)}{more}. {remark.advice}")
        return lines

    def to_json(self) -> list[dict[str, Any]]:
        return [one._asdict() | {"count": count, "names": self.names[one]} for one, count in self.counts.items()]

    @classmethod
    def from_json(cls, stored: list[dict[str, Any]]) -> Self:
        found = cls()
        for one in stored:
            found._extend(Remark(one["what"], one["advice"], one["is_unused_file"]), one["count"], one["names"])
        return found
