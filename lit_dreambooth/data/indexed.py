"""The images that the `data` keys name: found, put into buckets, judged and counted."""

import logging
import math
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
from PIL import ImageColor

from lit_dreambooth.data import stored_faults
from lit_dreambooth.data.cache.folder import Cache
from lit_dreambooth.data.checked_keys import CheckedKeys, attachment_folders
from lit_dreambooth.data.contract import Base
from lit_dreambooth.data.limits import MAX_EPOCH_IMAGES
from lit_dreambooth.data.pixels import PixelsOnly
from lit_dreambooth.data.plan.buckets import Buckets, Size, Views
from lit_dreambooth.data.plan.classes import follow_photos
from lit_dreambooth.data.plan.reference_views import Editing
from lit_dreambooth.data.plan.samples import Part, Samples
from lit_dreambooth.data.ranks import RankGroup, run_on_all
from lit_dreambooth.data.sources import opening
from lit_dreambooth.data.sources.attachments import KINDS, MASK
from lit_dreambooth.data.sources.index import Skip, name_of
from lit_dreambooth.data.sources.remarks import MASKS_ARE_OFF, NAMES_IN_A_WARNING, STORED_FAULTS, Remarks
from lit_dreambooth.data.steps import Options
from lit_dreambooth.data.survey import Survey
from lit_dreambooth.data.words import counted
from lit_dreambooth.errors import UserError
from lit_dreambooth.run import migrations
from lit_dreambooth.storage import cache_root, redact
from lit_dreambooth.system.console import gigabytes

log = logging.getLogger(__name__)

_FAULTS_SHOWN = 8


class IndexedData(CheckedKeys):
    """The keys, with all that follows from their images. It knows nothing of steps or of Lightning."""

    _chose_resolution = False

    def _index_images(self, resolution: int, size_multiple: int, ranks: RankGroup, editing: Editing) -> None:
        self._editing = editing
        if self.resolution is None or self._chose_resolution:
            self.resolution = resolution
            self._chose_resolution = True
        self._choose_buckets(size_multiple)
        self.store = Cache(cache_root(self.cache_dir), int(self.cache_limit_gb * 1e9))
        run_on_all(ranks, self.store.create)
        subjects = self._subjects()
        parts = []
        for key, one in subjects.items():
            reading = self._reading(one)
            source = opening.open_source(one.instance_data, f"{key}instance_data", reading, self.store, ranks)
            label = f"{redact(one.instance_data).rstrip('/')}/" if len(subjects) > 1 else ""
            class_prompt = one.class_prompt or self.class_prompt
            parts.append(Part(source, label, one.instance_prompt, one.repeats, one.trigger, class_prompt))
        self.instances = self._samples(parts)
        self.trained_instances = self.instances.also_at(self._lower_resolutions)
        """Each instance image is here once for each resolution."""
        self._survey = Survey(self.instances)
        self._classes = self._class_sets()
        for group in self._classes:
            group.open(self._reading(), self.store, ranks)
        self.instances_fingerprint = self.instances.fingerprint()
        if len(set(ranks.gather(self.instances_fingerprint))) > 1:
            raise UserError("The ranks see different images or captions. Give every node the same data.")
        self._select_class_images(ranks, by_shape=self.rules.pairs_class_images and len(self.instances) > 0)
        self.problems = self._problems()

    def _choose_buckets(self, multiple: int) -> None:
        largest = self.largest_resolution
        assert largest is not None
        self._lower_resolutions = sorted(set(self.resolutions or ()) - {largest})
        for resolution in self.resolutions or ():
            if resolution % multiple:
                raise UserError(
                    f"data.resolutions has {resolution}, but this model needs multiples of {multiple}. "
                    f"Use {max(round(resolution / multiple), 1) * multiple}."
                )
        self._buckets = Buckets.choose(
            largest, multiple, self.bucket_step, self.min_bucket_size, self.max_bucket_size, self.upscale, self.buckets
        )
        if min(self._lower_resolutions, default=largest) < self._buckets.step:
            raise UserError(
                f"data.resolutions has {self._lower_resolutions[0]}, which is below the buckets' step of "
                f"{self._buckets.step}. Lower data.bucket_step."
            )

    def _samples(self, parts: list[Part]) -> Samples:
        views = Views(self.random_flip, self.random_crop)
        samples = Samples(
            parts, self._buckets, views, self.reads_folder_names, self.caption_lines, self.rules, self._editing
        )
        if self.masks != "files":
            for number in np.flatnonzero(samples.index.has(MASK)).tolist():
                samples.remarks.add(samples.key(number), MASKS_ARE_OFF)
        return samples

    def _select_class_images(self, ranks: RankGroup, by_shape: bool) -> None:
        self._selected_by_shape = by_shape
        if by_shape:
            follow_photos(self._classes, self.instances, self.store, ranks)
        else:
            for group in self._classes:
                group.select(None, self._buckets.square, self.store, ranks)
        self.classes = self._given_class_samples()
        self._class_survey = Survey(self.classes, of_class=True)

    def _given_class_samples(self) -> Samples:
        return self._class_samples([[one.given] if one.given else [] for one in self._classes])

    def _complete_class_images(self, base: Base, ranks: RankGroup) -> None:
        """Generates the class images that are missing."""
        if not isinstance(base, PixelsOnly):
            if self.rules.pairs_class_images and not self._selected_by_shape:
                self._select_class_images(ranks, by_shape=True)
            for group in self._classes:
                run_on_all(ranks, partial(group.compare_with, base, self._buckets.square))
        elif self.class_images_lacking:  # Nothing can generate them, so those of other shapes have to do.
            self._select_class_images(ranks, by_shape=False)
        if self.class_images_lacking:
            size = self._buckets.square
            reading = self._reading()
            self.classes = self._class_samples(
                [c.complete(base, size, reading, self.store, ranks) for c in self._classes]
            )
            self._class_survey = Survey(self.classes, of_class=True)
            opening.check_skips(self.skipped, len(self.instances) + len(self.classes), self.max_skipped_share)
        self.fingerprint = name_of(self.instances_fingerprint, self.classes.fingerprint())
        if len(set(ranks.gather(self.fingerprint))) > 1:
            raise UserError("The ranks see different class images. Give every node the same data.class_data.")

    def _class_samples(self, found: list[list[opening.Source]]) -> Samples:
        labels = ["class/" if len(found) == 1 else f"class {number + 1}/" for number in range(len(found))]
        groups = zip(self._classes, labels, found, strict=True)
        return self._samples([Part(source, label, one.prompt) for one, label, theirs in groups for source in theirs])

    # What is wrong with them

    @property
    def skipped(self) -> list[Skip]:
        return self.instances.skipped + self.classes.skipped

    @property
    def remarks(self) -> Remarks:
        """The files that are not used, or that may be misread."""
        found = Remarks()
        found.update(self.instances.remarks)
        found.update(self.classes.remarks)
        return found

    def _problems(self) -> list[str]:
        problems = []
        try:
            usable = len(self.instances) + len(self.classes) if len(self.instances) else 0
            opening.check_skips(self.skipped, usable, self.max_skipped_share)
        except UserError as error:
            problems.append(str(error))
        for (key, subject), part in zip(self._subjects().items(), self.instances.parts, strict=True):
            if not len(part.source.index):
                problems.append(f"{key}instance_data: {redact(subject.instance_data)} holds no image that can be used.")
                continue
            for kind in attachment_folders(subject):
                if not part.source.index.has(kind).any():
                    problems.append(
                        f"{key}{kind}_data: no {kind} is named like an image. Name the {kind} of a.jpg a.png."
                    )
            if unpaired := opening.unpaired(part.source.index, bool(subject.reference_data)):
                problems.append(f"{key}{'reference_data' if subject.reference_data else 'instance_data'}: {unpaired}")
        for samples in (self.instances, self.classes):
            counts = samples.index.reference_counts
            if counts.any() and (refusal := self._editing.refusal(samples.key(int(counts.argmax())), counts.max())):
                problems.append(refusal)
        if self._classes and not len(self.classes) and not self.class_images_lacking:
            problems.append("data.class_data holds no image that can be used. Raise data.num_class_images.")
        for samples in (self.trained_instances, self.classes):
            epoch = int(samples.repeats.sum())
            if epoch > MAX_EPOCH_IMAGES:
                problems.append(
                    f"With their repeats, the images are {epoch:,}, above the limit of {MAX_EPOCH_IMAGES:,}. "
                    "Lower data.repeats, or the numbers in the folders' names."
                )
        is_uncaptioned = len(self.instances) == self._survey.uncaptioned > 0
        if self.caption_field and is_uncaptioned and self.kohya_folders != "strict":
            problems.append(f"No image has a caption under data.caption_field {self.caption_field!r}. Check the name.")
        if self._survey.wordless:
            problems.append(
                f"Some images have no caption ({', '.join(self._survey.wordless)}), and there is no prompt for them. "
                'Set data.instance_prompt, as in "a photo of sks dog", or give each a caption.'
            )
        return problems + (self._doubts() if self.rules.refuses_doubts else [])

    def _doubts(self) -> list[str]:
        """Where the captions can be meant in two ways, a key must say which."""
        doubts: list[str | None] = []
        for survey in (self._survey, self._class_survey):
            doubts.append(survey.doubt_about_folders if self.kohya_folders is None else None)
            doubts.append(None if self.literal_captions else survey.doubt_about_syntax)
        return list(filter(None, [*doubts, self._survey.doubt_about_trigger]))

    def say_repeated_faults(self, how_to_fork: str) -> None:
        """Says what a stored run's own reading gets wrong. Call it once the data is prepared."""
        if self.rules == migrations.CURRENT_RULES or not log.isEnabledFor(logging.WARNING):
            return
        noted = {remark.what for remark in (*self.remarks.counts, *self._survey.remarks.counts)}
        found = [f"{remark.what}." for remark in STORED_FAULTS if remark.what in noted]
        found += [warning for group in self._classes for warning in group.warnings()]
        found += self._doubts()
        for samples in (self.instances, self.classes):
            found += stored_faults.find(samples, self.store, self.options.background, self.unused_attachments)
        if found:
            more = [f"And {len(found) - _FAULTS_SHOWN:,} more."] if len(found) > _FAULTS_SHOWN else []
            said = ["This run goes on reading its data as it began, with these faults:", *found[:_FAULTS_SHOWN]]
            log.warning("\n  ".join([*said, *more, f"A new run does not. {how_to_fork}"]))

    def warnings(self, most_names: int = NAMES_IN_A_WARNING) -> list[str]:
        """What does not stop a run, but may not be meant. A warning about files names up to `most_names` of them."""
        found = self._survey.warnings(most_names) + self._class_survey.warnings(most_names)
        found += self.remarks.warnings(most_names) + self._kohya_warnings()
        found += [warning for group in self._classes for warning in group.warnings()]
        found += self._buckets.roundings(self.min_bucket_size, self.max_bucket_size)
        found += [line for one in self._lower_resolutions for line in self._buckets.at(one).roundings(None, None)]
        if len(self.instances) and (window := self.instances.window_bytes()) > self.store.limit_bytes:
            found.append(
                f"These shards can only be read whole, and {gigabytes(window)} of them are in use at a time. "
                "Raise data.cache_limit_gb above that, or they are fetched again and again."
            )
        return found

    # The keys in force, and the numbers that follow

    def given(self) -> dict[str, Any]:
        return super().given() | ({"resolution": None} if self._chose_resolution else {})

    @property
    def options(self) -> Options:
        background = ImageColor.getrgb(self.background)[:3]
        return Options(
            background,
            self.masks,
            self.caption_dropout,
            self.shuffle_tags,
            self.keep_tags,
            self.max_skipped_share,
            self.tag_dropout,
            self.stratify_timesteps,
        )

    def training_keys(self) -> dict[str, Any]:
        values = super().training_keys()
        for number, subject in enumerate(self.subjects or []):
            compared = sorted(vars(subject).keys() - self.free_keys)
            values |= {f"data.subjects[{number}].{name}": getattr(subject, name) for name in compared}
        return values

    def resolved(self) -> dict[str, Any]:
        chosen = self._buckets
        return {
            "kohya_folders": self.kohya_folders or self.reads_folder_names,
            "resolution": chosen.resolution,
            "bucket_step": chosen.step,
            "min_bucket_size": self.min_bucket_size or chosen.minimum,
            "max_bucket_size": self.max_bucket_size or chosen.maximum,
        }

    @property
    def images_per_epoch(self) -> int:
        return int(self.trained_instances.repeats.sum())

    def steps_for_epochs(self, epochs: float) -> int:
        return math.ceil(epochs * self.images_per_epoch / self.global_batch_size)

    @property
    def class_images_lacking(self) -> int:
        return sum(one.lacking for one in self._classes)

    @property
    def class_images_to_generate(self) -> dict[Size, int]:
        """How many of the class images that class_data lacks each bucket gets. The cache may hold them already."""
        lacking = sum((one.lacking_by_size(self._buckets.square) for one in self._classes), Counter())
        return dict(sorted(lacking.items()))

    @property
    def largest_bucket(self) -> tuple[int, int]:
        return max([*self.instances.sizes, *self.classes.sizes, *self.class_images_to_generate], key=math.prod)

    @property
    def has_references(self) -> bool:
        return bool(self.instances.index.reference_counts.any() or self.classes.index.reference_counts.any())

    @property
    def largest_references(self) -> tuple[Size, ...]:
        """These are the sizes of the references that add most tokens to a pass."""
        sets = [samples for samples in (self.instances, self.classes) if len(samples)]
        largest = [samples.reference_sizes(int(samples.reference_areas.argmax())) for samples in sets]
        return max(largest, key=lambda sizes: sum(map(math.prod, sizes)), default=())

    @property
    def prompts(self) -> list[str]:
        return self._survey.prompts

    @property
    def triggers(self) -> list[str]:
        return self._survey.triggers

    @property
    def subject_words(self) -> list[tuple[str, str | None]]:
        """The first subjects' prompts, each with its trigger."""
        return self._survey.subjects

    def summary(self) -> list[str]:
        images = counted(len(self.instances), "image")
        if self.images_per_epoch > len(self.instances):
            why = f"at {len(self._lower_resolutions) + 1} resolutions" if self._lower_resolutions else "with repeats"
            images += f" ({self.images_per_epoch:,} {why})"
        sizes = self.trained_instances.sizes
        images += f" at {sizes[0][0]}x{sizes[0][1]}" if len(sizes) == 1 else f" in {len(sizes)} buckets"
        facts = [images, f"{self._survey.uncaptioned:,} with no caption of their own"]
        for kind in KINDS:
            count = int(self.instances.index.has(kind).sum())
            if count and kind not in self.unused_attachments:
                facts.append(f"{count:,} with a {kind}")
        counts = self.instances.index.reference_counts
        if counts.any():
            fewest, most = counts[counts > 0].min(), counts.max()
            each = counted(int(most), "reference") if fewest == most else f"{fewest} to {most} references"
            facts.append(f"{np.count_nonzero(counts):,} with {each}")
        lines = [", ".join(facts)]
        if self.has_prior and not self._classes:
            lines.append("no class images, since the prior is the base's own prediction")
        elif self.has_prior:
            given = sum(len(one.given.index) for one in self._classes if one.given)
            lacking = self.class_images_lacking
            generated = f", {lacking:,} of them from the base model" if lacking else ""
            lines.append(counted(given + lacking, "class image") + generated)
        skipped = self.skipped
        if skipped:
            lines.append(
                f"{sum(skip.images for skip in skipped):,} skipped, first {skipped[0].key}: {skipped[0].reason}"
            )
        unused = self.remarks.unused_count
        if unused:
            lines.append(f"{counted(unused, 'file')} not used")
        return lines

    @property
    def longest_caption(self) -> str:
        return max([*self._survey.longest, *self._class_survey.longest], default=(0, "", ""))[2]
