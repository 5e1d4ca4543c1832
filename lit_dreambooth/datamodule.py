"""The LightningDataModule: it joins the index, the plan and the cache."""

import logging
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from PIL import ImageColor
from torch.utils.data import DataLoader

from lit_dreambooth.data import pixels, stored_faults
from lit_dreambooth.data.cache.filling import Filled, Filler, latent_bytes, unmasked_latent_bytes
from lit_dreambooth.data.cache.folder import Cache
from lit_dreambooth.data.cache.padding import join_texts
from lit_dreambooth.data.checked_keys import CheckedKeys, attachment_folders
from lit_dreambooth.data.contract import Base, Consumer, Layout, MicroBatch, Needs, Step
from lit_dreambooth.data.limits import MAX_EPOCH_IMAGES
from lit_dreambooth.data.loader import Loader
from lit_dreambooth.data.pixels import PixelsOnly
from lit_dreambooth.data.plan.buckets import Buckets, Size, Views
from lit_dreambooth.data.plan.classes import follow_photos
from lit_dreambooth.data.plan.epochs import Epochs
from lit_dreambooth.data.plan.samples import Part, Samples
from lit_dreambooth.data.ranks import RankGroup, run_on_all
from lit_dreambooth.data.sources import opening
from lit_dreambooth.data.sources.attachments import KINDS, MASK
from lit_dreambooth.data.sources.index import Skip, name_of
from lit_dreambooth.data.sources.remarks import MASKS_ARE_OFF, NAMES_IN_A_WARNING, STORED_FAULTS, Remarks
from lit_dreambooth.data.steps import Options, Steps
from lit_dreambooth.data.survey import Survey, Truncation
from lit_dreambooth.data.words import counted
from lit_dreambooth.errors import UserError
from lit_dreambooth.parallel import internals
from lit_dreambooth.parallel.ranks import Ranks
from lit_dreambooth.run import migrations
from lit_dreambooth.storage import cache_root, redact
from lit_dreambooth.system.console import gigabytes

log = logging.getLogger(__name__)

NOT_TRAINING_KEYS = frozenset(
    {"instance_data", "class_data", "mask_data", "subjects"}
    | {"caption_field", "caption_encoding", "caption_lines"}
    | {"micro_batch_size", "max_skipped_share", "cache", "cache_dir", "cache_limit_gb"}
)
"""Keys that a resume may alter. Where they change the samples, the fingerprint changes."""
VALIDATION_IMAGES = 32
WAIT_FOR_RANKS = timedelta(minutes=30)
_SKIPS_IN_REPORT = 1000
_FAULTS_SHOWN = 8


def _encode(images: MicroBatch, base: Base) -> None:
    """Puts latents and embeddings in the place of pixels and tokens."""
    assert images.pixels is not None
    images.moments = torch.cat([base.encode_images(image[None]) for image in images.pixels])
    images.pixels = None
    if not base.trains_text:
        texts = [base.encode_caption(caption) for caption in images.captions]
        images.text = join_texts(texts)
        images.tokens = None


class DreamBoothDataModule(CheckedKeys, LightningDataModule):
    """Instance and class images in aspect buckets. A step depends only on the seed, the data and its number."""

    free_keys = NOT_TRAINING_KEYS
    layout: Layout | None = None
    """How steps are spread over devices; None is one device at `micro_batch_size`."""
    _filled = Filled("ahead", "ahead")  # Until `prepare`, no step needs any model.
    _loader: Loader | None = None
    _waited_before = 0.0
    _needs: Needs | None = None
    """What the images are indexed for."""
    _base: Base | None = None
    """What they are prepared for."""
    _is_for_consumer = False
    _chose_resolution = False
    _chosen_micro_batch_size: int | None = None
    _validation_step: Step | None = None

    # The index

    def index(
        self,
        *,
        resolution: int,
        size_multiple: int,
        seed: int,
        ranks: RankGroup,
        strict: bool = True,
        prior: str = "images",
    ) -> None:
        """Find and check every image. With `strict` off, what would stop a run is left in `problems`."""
        self._needs = Needs(resolution, size_multiple, seed, ranks, prior)
        self.prior = prior
        self._seed = seed
        self._base = self._validation_step = None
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
        if strict and self.problems:
            raise UserError(self.problems[0])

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
        samples = Samples(parts, self._buckets, views, self.reads_folder_names, self.caption_lines, self.rules)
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
        self.classes = self._class_samples([[one.given] if one.given else [] for one in self._classes])
        self._class_survey = Survey(self.classes, of_class=True)

    def _class_samples(self, found: list[list[opening.Source]]) -> Samples:
        labels = ["class/" if len(found) == 1 else f"class {number + 1}/" for number in range(len(found))]
        groups = zip(self._classes, labels, found, strict=True)
        return self._samples([Part(source, label, one.prompt) for one, label, theirs in groups for source in theirs])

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
        if self.reads_strictly or not log.isEnabledFor(logging.WARNING):
            return
        noted = {remark.what for remark in (*self.remarks.counts, *self._survey.remarks.counts)}
        found = [f"{remark.what}." for remark in STORED_FAULTS if remark.what in noted]
        found += [warning for group in self._classes for warning in group.warnings()]
        found += self._doubts()
        for samples in (self.instances, self.classes):
            found += stored_faults.find(samples, self.store, self.options)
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

    def given(self) -> dict[str, Any]:
        return super().given() | ({"resolution": None} if self._chose_resolution else {})

    def keep_reading_of(self, manifest: Mapping[str, Any]) -> None:
        """Reads the data by the rules that a checkpoint's run began with."""
        rules = migrations.rules_of(manifest)
        if rules != self.rules:
            self.rules = rules
            self._needs = None

    @property
    def reading_version(self) -> int:
        return self.rules.version

    @property
    def reads_strictly(self) -> bool:
        return self.rules == migrations.CURRENT_RULES

    @property
    def is_indexed(self) -> bool:
        return self._needs is not None

    @property
    def images_at_once(self) -> int | None:
        """The micro-batch size in force, once one is given or chosen."""
        return self.micro_batch_size or self._chosen_micro_batch_size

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

    def cache_bytes(self, base: Base, steps: int) -> int:
        """About what latents and embeddings for `steps` steps would take, whether or not that fits the limit."""
        if self.cache in ("off", False):
            return 0
        uses = steps * self.global_batch_size
        instances = self.trained_instances
        views = instances.views.count
        total = min(uses, len(instances) * views) * float(latent_bytes(base, instances).mean())
        given = self._class_samples([[one.given] if one.given else [] for one in self._classes])
        class_bytes = latent_bytes(base, given).tolist()
        for size, count in self.class_images_to_generate.items():
            class_bytes += [unmasked_latent_bytes(base, size)] * count
        if class_bytes:
            total += min(uses, len(class_bytes) * views) * float(np.mean(class_bytes))
        if not base.trains_text and not self.options.rewrites_tags:
            captioned = len(self.instances) - self._survey.uncaptioned
            prompts = len(self.class_prompts) + (len(self.prompts) if self._survey.uncaptioned else 0)
            total += (min(uses, captioned) + prompts) * base.embedding_bytes(self.longest_caption)
        return int(total)

    # Class images and the cache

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
            self.unused_attachments,
        )

    def is_prepared_for(self, base: Base, last_step: int) -> bool:
        return self._base is base and last_step <= self.last_step

    def prepare(self, *, base: Base, ranks: RankGroup, first_step: int, last_step: int) -> None:
        """Generate the class images that are missing, and encode what those steps reach."""
        self.teardown("fit")
        self.first_step = first_step
        self.last_step = last_step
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
        sets = [self.trained_instances, *([self.classes.also_at(self._lower_resolutions)] if self._classes else [])]
        self.fingerprint = name_of(self.instances_fingerprint, self.classes.fingerprint())
        if len(set(ranks.gather(self.fingerprint))) > 1:
            raise UserError("The ranks see different class images. Give every node the same data.class_data.")
        for warning in self.warnings():
            log.warning(warning)
        self._truncation = Truncation(base)
        surveys = [self._survey, self._class_survey]
        longest = [(key, text) for survey in surveys for _, key, text in survey.longest]
        self._truncation.check(longest, complete=len(longest) == len(self.instances) + len(self.classes))
        generated = {size for one in self._classes for size in one.quotas or {}}
        echo = self.class_prompts[0] if self.has_prior and not self._classes else None
        self.steps = Steps(sets, self._seed, self.global_batch_size, base, self.store, self.options, generated, echo)
        self._filled = Filled()
        if self.cache not in ("off", False) and not isinstance(base, PixelsOnly):
            self._filled = Filler(self.steps, ranks, first_step, last_step, self.cache in ("on", True)).fill()
        if base.has_large_encoder and self.needs_text_encoders and last_step > first_step:
            log.warning(f"The text encoder stays on the device beside the denoiser, {self._why_text_is_not_cached()}.")
        self._base = base

    def _why_text_is_not_cached(self) -> str:
        if self.shuffle_tags:
            return "since data.shuffle_tags makes new captions in each step. To save that memory, set it to false"
        if self.tag_dropout:
            return "since data.tag_dropout makes new captions in each step. To save that memory, set it to 0"
        if self.cache in ("off", False):
            return "since data.cache is off. To save that memory, set it to auto"
        return "since the embeddings do not fit the cache. Raise data.cache_limit_gb, or free some of its disk"

    @property
    def needs_vae(self) -> bool:
        return self._filled.latents != "ahead"

    @property
    def needs_text_encoders(self) -> bool:
        return self._filled.text != "ahead"

    def report(self) -> dict[str, Any]:
        skipped = self.skipped + list(self.steps.lost.values())
        return {
            "images": len(self.instances),
            "images_per_epoch": self.images_per_epoch,
            "class_images": len(self.classes),
            "uncaptioned_images": self._survey.uncaptioned,
            "truncated_captions": self._truncation.count,
            "skipped_images": sum(skip.images for skip in skipped),
            "skipped": [{"key": skip.key, "reason": skip.reason} for skip in skipped[:_SKIPS_IN_REPORT]],
            "unused_files": self.remarks.unused_count,
            "cache": vars(self._filled),
            "fingerprint": self.fingerprint,
        }

    # Lightning's hooks

    def _module(self) -> LightningModule | None:
        return self.trainer.lightning_module if self.trainer else None

    def _plain_needs(self) -> Needs:
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        is_together = self.trainer is not None and self.trainer.world_size > 1
        ranks = Ranks(WAIT_FOR_RANKS) if is_together else Ranks()
        return Needs(pixels.RESOLUTION, pixels.SIZE_MULTIPLE, seed, ranks)

    def setup(self, stage: str | None = None) -> None:
        """Indexes the images for the Trainer's module, unless they are indexed for it already."""
        module = self._module()
        if isinstance(module, Consumer):
            needs = module.data_needs()
        elif self._needs is None or self._is_for_consumer:
            needs = self._plain_needs()
        else:
            return
        if self._needs is None or replace(self._needs, ranks=needs.ranks) != needs:
            self.prior = needs.prior
            self.check()
            self.index(**vars(needs))
        elif not isinstance(module, Consumer):
            self._base = None
        self._needs = needs
        self._is_for_consumer = isinstance(module, Consumer)

    def spread(self, layout: Layout, micro_batch_size: int) -> None:
        """Says how a step's images are spread over the devices, each of which takes so many at once."""
        self.teardown("fit")
        self.layout = layout
        self._chosen_micro_batch_size = micro_batch_size

    def _layout(self) -> Layout:
        return self.layout or Layout(micro_batch_size=self.micro_batch_size)

    def _prepare_pixels(self) -> None:
        self.setup()
        assert self._needs is not None
        ranks = self._needs.ranks
        if ranks.size > 1:
            self.layout = Layout(ranks.rank, ranks.size, self.micro_batch_size, equal_passes=True)
        self.prepare(base=PixelsOnly(), ranks=ranks, first_step=0, last_step=sys.maxsize)

    def load_step(self, number: int) -> Step:
        return self.steps.load(number, self._layout())

    def _next_number(self) -> int:
        if self.trainer is None:
            return self._loader.next_number if self._loader else self.first_step
        # Another module may take several steps for one of its optimizer's.
        return self.trainer.global_step if self._is_for_consumer else internals.batches_read(self.trainer)

    def _start_loader(self, number: int) -> Loader:
        self.teardown("fit")
        is_endless = self.trainer is not None and self.trainer.max_steps < 0
        last_step = sys.maxsize if is_endless else self.last_step
        self._loader = Loader(self.steps, self._layout(), number, last_step, self._truncation)
        return self._loader

    def _read(self, number: int) -> Step:
        loader = self._loader
        if loader is None or loader.next_number != number:
            loader = self._start_loader(number)
        return next(loader)

    def train_dataloader(self) -> Iterable[Step]:
        """Gives an epoch of steps at a time. Data that was prepared by hand, for no Trainer, comes without end."""
        if self._base is None:
            self._prepare_pixels()
        if self.trainer is None and not isinstance(self._base, PixelsOnly):
            return self._start_loader(self.first_step)
        return Epochs(self.steps_for_epochs(1), self._next_number, self._read)

    def prepare_validation(self, base: Base) -> None:
        """Draws the step that `val_dataloader` gives. Its seed is no run's own, so that runs can be compared."""
        count = min(len(self.instances), VALIDATION_IMAGES)
        options = replace(self.options, caption_dropout=0.0, shuffle_tags=False, tag_dropout=0.0, stratifies_time=False)
        step = Steps([self.instances], 0, count, base, self.store, options).load(0, self._layout())
        if not isinstance(base, PixelsOnly):
            for images in step.micro_batches:
                _encode(images, base)
        self._validation_step = step

    def val_dataloader(self) -> Iterable[Step]:
        """Gives one step of the instance images, with the same noise each time."""
        if self._validation_step is None or (not self._is_for_consumer and self._base is None):
            self._prepare_pixels()
            self.prepare_validation(PixelsOnly())
        step = self._validation_step
        assert step is not None
        return Epochs(1, lambda: 0, lambda _: step)

    def predict_dataloader(self) -> Iterable[list[str]]:
        """Gives the instance prompts or the first captions, and the class prompts, one at a time."""
        self.setup()
        return DataLoader([*self.prompts, *self.class_prompts], batch_size=1)  # type: ignore[arg-type]

    @property
    def waited_seconds(self) -> float:
        return self._waited_before + (self._loader.waited_seconds if self._loader else 0.0)

    def teardown(self, stage: str) -> None:
        if self._loader is not None:
            self._loader.close()
            self._waited_before = self.waited_seconds
            self._loader = None
