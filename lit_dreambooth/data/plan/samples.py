"""The instance images or the class images of a run: sources joined, with their prompts, repeats and buckets."""

import hashlib
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lit_dreambooth.data.cache.folder import Cache
from lit_dreambooth.data.images.decoding import View
from lit_dreambooth.data.plan.buckets import Buckets, Size, Views
from lit_dreambooth.data.plan.order import GROUP_SAMPLES, WINDOW
from lit_dreambooth.data.plan.reference_views import Editing, reference_view
from lit_dreambooth.data.sources import captions
from lit_dreambooth.data.sources.attachments import KINDS, MASK
from lit_dreambooth.data.sources.index import IMAGE, Index, Member
from lit_dreambooth.data.sources.naming import GENERATED, kohya_name
from lit_dreambooth.data.sources.opening import Source
from lit_dreambooth.data.sources.remarks import Remarks
from lit_dreambooth.run.migrations import Rules


@dataclass
class Part:
    """A part is a source with the settings of its subject."""

    source: Source
    label: str
    """The label goes before the part's keys, where several sources would give the same ones."""
    prompt: str | None
    repeats: int | None = None
    trigger: str | None = None
    class_prompt: str | None = None
    resolution: int | None = None
    """The part trains at this resolution, and with None at the buckets' own."""


class Caption(NamedTuple):
    prefix: str
    """The prefix is a trigger that the text lacks. It stays first when tags are shuffled."""
    text: str

    def __str__(self) -> str:
        if self.prefix and self.text:
            return f"{self.prefix}, {self.text}"
        return self.prefix or self.text


def mentions(caption: str, words: str) -> bool:
    if words.lower() not in caption.lower():
        return False
    # Only Latin letters count as part of a word, since Chinese and Japanese put no spaces around one.
    return re.search(rf"(?<![a-z0-9]){re.escape(words.lower())}(?![a-z0-9])", caption.lower()) is not None


class Samples:
    def __init__(
        self,
        parts: Sequence[Part],
        buckets: Buckets,
        views: Views,
        folder_names: bool,
        caption_lines: captions.Lines | None,
        rules: Rules,
        editing: Editing,
    ) -> None:
        self.editing = editing
        self.parts = parts
        self.buckets = buckets
        self.views = views
        self._folder_names = folder_names
        self.caption_lines = caption_lines
        """This is what the user set, and `lines` is what holds."""
        self.lines: captions.Lines = caption_lines or ("comma" if rules.joins_lines_with_comma else "space")
        self.rules = rules
        self.remarks = Remarks()
        for part in parts:
            self.remarks.update(part.source.index.remarks, part.label)
        indexes = [part.source.index for part in parts]
        self.index = indexes[0] if len(parts) == 1 else Index.join(indexes)
        self.shards = [shard for part in parts for shard in part.source.shards]
        self.skipped = [s._replace(key=part.label + s.key) for part in parts for s in part.source.index.skipped]
        self.part_of = np.repeat(np.arange(len(parts), dtype=np.int32), list(map(len, indexes)))
        self.sizes, self.bucket_of = self._assign()
        self._fallbacks: list[str] = []
        repeats = [np.empty(0, np.int32)]
        groups = [np.empty(0, np.int32)]
        first_group = 0
        for part, index in zip(parts, indexes, strict=True):
            # The source may itself be a kohya folder. A prompt given for that very folder then comes first.
            from_name = kohya_name(index.notes.get("folder", "")) if folder_names else None
            count, prompt = from_name or (1, "")
            self._fallbacks.append(prompt if part.prompt is None else part.prompt)
            own = index.rows["repeats"] if folder_names and part.repeats is None else np.ones(len(index), np.int32)
            repeats.append(np.where(own > 1, own, part.repeats or count))
            groups.append(part.source.groups + first_group)
            first_group += int(part.source.groups.max(initial=-1)) + 1
        self.repeats = np.concatenate(repeats)
        self.groups = np.concatenate(groups)
        if len(self) <= WINDOW * GROUP_SAMPLES and not any(shard.compressed for shard in self.shards):
            # So few are shuffled as one, and how they are split over sources and shards has no effect.
            self.groups = np.zeros_like(self.groups)

    def _buckets_at(self, resolution: int | None) -> Buckets:
        return self.buckets.at(resolution) if resolution else self.buckets

    def _assign(self) -> tuple[list[Size], np.ndarray]:
        """Returns the buckets in use, and each sample's place in that list."""
        rows = self.index.rows
        resolution_of = np.array([part.resolution or 0 for part in self.parts], np.int32)[self.part_of]
        assigned = []
        for resolution in {part.resolution or 0 for part in self.parts}:
            chosen = resolution_of == resolution
            sizes, places = self._buckets_at(resolution).assign(rows["width"][chosen], rows["height"][chosen])
            assigned.append((chosen, sizes, places))
        used = sorted({size for _, sizes, _ in assigned for size in sizes})
        bucket_of = np.zeros(len(rows), np.int32)
        for chosen, sizes, places in assigned:
            bucket_of[chosen] = np.array([used.index(size) for size in sizes], np.int32)[places]
        return used, bucket_of

    def also_at(self, resolutions: Sequence[int]) -> "Samples":
        """Returns these samples, and each of them once more at each of those resolutions."""
        if not resolutions or not len(self):
            return self
        parts = [*self.parts, *(replace(part, resolution=one) for one in resolutions for part in self.parts)]
        return Samples(
            parts, self.buckets, self.views, self._folder_names, self.caption_lines, self.rules, self.editing
        )

    def __len__(self) -> int:
        return len(self.index)

    def key(self, sample: int) -> str:
        return self.parts[self.part_of[sample]].label + self.index.texts(sample)[0]

    def prompt(self, part: int, from_folder: str) -> str:
        """Returns the prompt for an image with no caption of its own."""
        return from_folder if from_folder and self._folder_names else self._fallbacks[part]

    def variants(self, part: int, own: str, from_folder: str) -> list[Caption]:
        """Returns the captions that an image may train with.

        There are several only where a step draws one of its lines.
        """
        trigger = self.parts[part].trigger
        prompt = self.prompt(part, from_folder)
        if self.rules.fills_subject:
            prompt, own = (text.replace(captions.SUBJECT, "[trigger]") for text in (prompt, own))
        if self.rules.fills_placeholders:
            prompt = captions.fill(prompt, trigger or "")
        if self.rules.keeps_json_captions and captions.is_json(own):
            texts = [captions.PLACEHOLDER.sub(lambda _: trigger or prompt, own)]
        else:
            own = captions.tidy(own) if own.startswith("{") else own  # A new pack keeps JSON's indentation.
            own = captions.fill(own, trigger or prompt) if self.rules.fills_placeholders else own
            texts = captions.arrange(own or prompt, self.lines)
        return [Caption(trigger if trigger and not mentions(one, trigger) else "", one) for one in texts]

    def compose(self, part: int, own: str, from_folder: str) -> Caption:
        return self.variants(part, own, from_folder)[0]

    def captions_of(self, sample: int) -> list[Caption]:
        return self.variants(self.part_of[sample], *self.index.texts(sample)[1:])

    def caption(self, sample: int) -> Caption:
        return self.captions_of(sample)[0]

    def size(self, sample: int) -> Size:
        return int(self.index.rows["width"][sample]), int(self.index.rows["height"][sample])

    def bucket(self, sample: int) -> Size:
        return self.sizes[self.bucket_of[sample]]

    def bucket_counts(self) -> dict[Size, int]:
        """Returns how many images of each bucket an epoch has, in the order of `sizes`."""
        counts = np.bincount(self.bucket_of, weights=self.repeats)
        return dict(zip(self.sizes, map(int, counts), strict=True))

    def view(self, sample: int, number: int) -> View:
        bucket = self.bucket(sample)
        buckets = self._buckets_at(self.parts[self.part_of[sample]].resolution)
        return self.views.view(number, buckets.scaled(self.size(sample), bucket), bucket)

    def reference_views(self, sample: int, view: View) -> list[View]:
        """Gives the views of a sample's references that go with that view of it."""
        buckets = self._buckets_at(self.parts[self.part_of[sample]].resolution)
        enlarges = self.editing.enlarges and buckets.upscale
        return [
            reference_view(size, self.size(sample), view, buckets.resolution, buckets.multiple, enlarges)
            for size, _ in self.index.references(sample)
        ]

    def reference_sizes(self, sample: int) -> tuple[Size, ...]:
        if not self.index.reference_counts[sample]:
            return ()
        return tuple(view.size for view in self.reference_views(sample, self.view(sample, 0)))

    @cached_property
    def reference_areas(self) -> np.ndarray:
        """Each sample's references train with so many pixels in all."""
        areas = np.zeros(len(self), np.int64)
        for sample in np.flatnonzero(self.index.reference_counts).tolist():
            areas[sample] = sum(map(math.prod, self.reference_sizes(sample)))
        return areas

    def read(self, sample: int, cache: Cache, name: str = IMAGE) -> bytes:
        """Returns the file of a sample's image, or of one of its attachments. That is empty if it has none."""
        return self.read_member(sample, self.index.member(sample, name), cache)

    def read_member(self, sample: int, member: Member, cache: Cache) -> bytes:
        return self.shards[self.index.rows["shard"][sample]].read(member, cache) if member.length else b""

    def window_bytes(self) -> int:
        """Estimates the most bytes that the plan uses at a time, of the shards that can only be read whole."""
        shard_of = self.index.rows["shard"]
        read_whole = np.array([shard.whole for shard in self.shards], bool)[shard_of]
        shard_bytes = np.array([shard.end for shard in self.shards])[shard_of]
        sample_bytes = shard_bytes / np.bincount(shard_of)[shard_of]
        group_bytes = np.bincount(self.groups, weights=np.where(read_whole, sample_bytes, 0))
        return int(np.sort(group_bytes)[-WINDOW:].sum())

    def marks(self) -> dict[str, list[int]]:
        """Gives checksums of each image and of its captions, by its name. So a change of `fingerprint` can be named."""
        marks = {}
        for sample, (key, own, from_folder) in enumerate(self.index.all_texts()):
            part = self.part_of[sample]
            row = self.index.rows[sample]
            texts = "\n".join(map(str, self.variants(part, own, from_folder)))
            name = f"{key} of subject {part + 1}" if len(self.parts) > 1 else key
            origins = [row["origin"].tobytes(), *(member.origin for _, member in self.index.references(sample))]
            marks[name] = [zlib.crc32(b"".join(filter(None, origins))), zlib.crc32(texts.encode())]
        return marks

    def fingerprint(self) -> str:
        total = hashlib.sha256()
        digests = self.index.rows["origin"].copy()
        for sample, (key, own, from_folder) in enumerate(self.index.all_texts()):
            texts = "\n".join(map(str, self.variants(self.part_of[sample], own, from_folder)))
            total.update(f"{texts}\0".encode())
            # Another GPU draws the same class image with other rounding, and a resume there must go on.
            if GENERATED.fullmatch(key):
                digests[sample] = np.frombuffer(hashlib.sha256(key.encode()).digest()[:16], np.uint8)
        # Stored fingerprints cover the masks' column even where it is empty, and no other empty one.
        attached = [self.index.column(kind, "origin") for kind in KINDS if kind == MASK or self.index.has(kind).any()]
        if self.index.reference_counts.any():
            attached += [self.index.reference_counts, self.index.reference_column("origin")]
        for column in (digests, *attached, self.repeats, self.groups):
            total.update(column.astype("u1" if column.ndim == 2 else "<i4").tobytes())
        return total.hexdigest()
