"""The LightningDataModule: it joins the index, the plan and the cache."""

import logging
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from lit_dreambooth.data import pixels
from lit_dreambooth.data.cache.filling import Filled, Filler, latent_bytes, unmasked_latent_bytes
from lit_dreambooth.data.cache.padding import join_texts
from lit_dreambooth.data.contract import Base, Consumer, Foreseen, Layout, MicroBatch, Needs, Step
from lit_dreambooth.data.indexed import IndexedData
from lit_dreambooth.data.loader import Loader
from lit_dreambooth.data.pixels import PixelsOnly
from lit_dreambooth.data.plan.epochs import Epochs
from lit_dreambooth.data.plan.reference_views import Editing
from lit_dreambooth.data.ranks import RankGroup
from lit_dreambooth.data.steps import Steps
from lit_dreambooth.data.survey import Truncation
from lit_dreambooth.errors import UserError
from lit_dreambooth.parallel import internals
from lit_dreambooth.parallel.ranks import Ranks
from lit_dreambooth.run import migrations

log = logging.getLogger(__name__)

NOT_TRAINING_KEYS = frozenset(
    {"instance_data", "class_data", "mask_data", "reference_data", "subjects"}
    | {"caption_field", "caption_encoding", "caption_lines"}
    | {"micro_batch_size", "max_skipped_share", "cache", "cache_dir", "cache_limit_gb"}
)
"""Keys that a resume may alter. Where they change the samples, the fingerprint changes."""
VALIDATION_IMAGES = 32
WAIT_FOR_RANKS = timedelta(minutes=30)
_SKIPS_IN_REPORT = 1000


def _encode(images: MicroBatch, base: Base) -> None:
    """Puts latents and embeddings in the place of pixels and tokens."""
    assert images.pixels is not None

    def moments_of(pixels: Tensor) -> Tensor:
        return torch.cat([base.encode_images(image[None]) for image in pixels])

    images.moments = moments_of(images.pixels)
    if images.reference_pixels:
        images.reference_moments = {name: moments_of(pixels) for name, pixels in images.reference_pixels.items()}
    images.pixels = images.reference_pixels = None
    if not base.trains_text and images.text is None:
        texts = [base.encode_caption(caption) for caption in images.captions]
        images.text = join_texts(texts)
        images.tokens = None


class DreamBoothDataModule(IndexedData, LightningDataModule):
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
        editing: Editing = Editing(),  # noqa: B008
    ) -> None:
        """Find and check every image. With `strict` off, what would stop a run is left in `problems`."""
        self._needs = Needs(resolution, size_multiple, seed, ranks, prior, editing)
        self.prior = prior
        self._seed = seed
        self._base = self._validation_step = None
        self._index_images(resolution, size_multiple, ranks, editing)
        if strict and self.problems:
            raise UserError(self.problems[0])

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
    def is_indexed(self) -> bool:
        return self._needs is not None

    @property
    def images_at_once(self) -> int | None:
        """The micro-batch size in force, once one is given or chosen."""
        return self.micro_batch_size or self._chosen_micro_batch_size

    # The cache and the steps

    def cache_bytes(self, base: Base, steps: int) -> int:
        """About what latents and embeddings for `steps` steps would take, whether or not that fits the limit."""
        if self.cache in ("off", False):
            return 0
        uses = steps * self.global_batch_size
        instances = self.trained_instances
        views = instances.views.count
        total = min(uses, len(instances) * views) * float(latent_bytes(base, instances).mean())
        class_bytes = latent_bytes(base, self._given_class_samples()).tolist()
        for size, count in self.class_images_to_generate.items():
            class_bytes += [unmasked_latent_bytes(base, size)] * count
        if class_bytes:
            total += min(uses, len(class_bytes) * views) * float(np.mean(class_bytes))
        if not base.trains_text and not self.options.rewrites_tags:
            captioned = len(self.instances) - self._survey.uncaptioned
            prompts = len(self.class_prompts) + (len(self.prompts) if self._survey.uncaptioned else 0)
            total += (min(uses, captioned) + prompts) * base.embedding_bytes(self.longest_caption)
            if base.sees_references and (edits := int(np.count_nonzero(instances.index.reference_counts))):
                total += min(uses, edits * views) * base.instruction_bytes(
                    self.longest_caption, self.largest_references
                )
        return int(total)

    def is_prepared_for(self, base: Base, last_step: int) -> bool:
        return self._base is base and last_step <= self.last_step

    def prepare(self, *, base: Base, ranks: RankGroup, first_step: int, last_step: int) -> None:
        """Generate the class images that are missing, and encode what those steps reach."""
        self.teardown("fit")
        self.first_step = first_step
        self.last_step = last_step
        self._complete_class_images(base, ranks)
        for warning in self.warnings():
            log.warning(warning)
        self._truncation = Truncation(base)
        surveys = [self._survey, self._class_survey]
        longest = [(key, text) for survey in surveys for _, key, text in survey.longest]
        self._truncation.check(longest, complete=len(longest) == len(self.instances) + len(self.classes))
        sets = [self.trained_instances, *([self.classes.also_at(self._lower_resolutions)] if self._classes else [])]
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

    def foresee(self, number: int) -> list[Foreseen]:
        return self.steps.foresee(number, self._layout())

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
