"""Deciding what a run keeps in the cache, and encoding it before the first step."""

import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, TypeVar

import numpy as np

from lit_dreambooth.data.cache.encodings import serialize
from lit_dreambooth.data.contract import Base
from lit_dreambooth.data.plan.buckets import Size
from lit_dreambooth.data.plan.order import INSTANCE_STREAM, Slot
from lit_dreambooth.data.plan.samples import Samples
from lit_dreambooth.data.ranks import RankGroup, rounds, run_on_all, share_of, sharing
from lit_dreambooth.data.sources.attachments import MASK
from lit_dreambooth.data.steps import Item, Steps
from lit_dreambooth.data.threads import Pool, cores
from lit_dreambooth.errors import UserError
from lit_dreambooth.system.console import gigabytes, progress

T = TypeVar("T")
Mode = Literal["ahead", "during", "off"]
"""Things are encoded before the first step (ahead), when first met (during), or anew in every step (off)."""

AHEAD_PER_RANK = 512
"""With `auto`, the first step waits for no more encodings than this."""
_ENTRY_OVERHEAD = 128
_FP32_BYTES = 4
_USABLE_DISK_SHARE = 0.9


def unmasked_latent_bytes(base: Base, size: Size) -> int:
    """Returns the size in the cache of one view in that bucket."""
    channels = 2 * base.latent_channels  # The VAE gives a mean and a log-variance.
    return _FP32_BYTES * channels * math.prod(size) // base.downscale**2 + _ENTRY_OVERHEAD


def latent_bytes(base: Base, samples: Samples) -> np.ndarray:
    """Returns the size in the cache of one view of each sample, with its references and any mask from a file."""
    unmasked = np.array([unmasked_latent_bytes(base, size) for size in samples.sizes], np.int64)
    masks = np.array([_FP32_BYTES * math.prod(size) // base.downscale**2 for size in samples.sizes], np.int64)
    references = _FP32_BYTES * 2 * base.latent_channels * samples.reference_areas // base.downscale**2
    return references + unmasked[samples.bucket_of] + np.where(samples.index.has(MASK), masks[samples.bucket_of], 0)


@dataclass
class Filled:
    latents: Mode = "off"
    text: Mode = "off"
    encoded_images: int = 0
    encoded_captions: int = 0


class Filler:
    def __init__(self, steps: Steps, ranks: RankGroup, first_step: int, last_step: int, required: bool) -> None:
        self.steps = steps
        self.ranks = ranks
        self.required = required
        self.reached = [stream.reach(first_step, last_step) for stream in steps.streams]
        self._of_images = self.reached[:1] if steps.echo_prompt else self.reached
        """An echo has no images of its own."""
        self.uses = (last_step - first_step) * steps.batch * len(steps.streams)
        self.room = steps.cache.limit_bytes
        self.free = min(ranks.gather(shutil.disk_usage(steps.cache.root).free))
        self.incoming = 0

    def _images(self, key: str) -> Iterator[tuple[str, Slot]]:
        for stream, (samples, reached) in enumerate(zip(self.steps.sets, self._of_images, strict=False)):
            for sample, view in zip(*(axis.tolist() for axis in reached.nonzero()), strict=True):
                slot = self.steps.slot(stream, 0, sample, view)
                yield self.steps.latent_name(stream, sample, samples.view(sample, view), key), slot

    def _captions(self, key: str, most: int) -> dict[str, Item]:
        """Returns an item for each embedding of the run, by its name. It stops looking once it has over `most`."""
        steps = self.steps
        found: dict[str, Item] = {}
        known: set[str] = set()
        for stream, reached in enumerate(self.reached):
            dropped = [""] if stream == INSTANCE_STREAM and steps.options.caption_dropout else []
            has_references = steps.sets[stream].index.reference_counts
            for sample in np.flatnonzero(reached.any(axis=1)).tolist():
                captions = [*dropped, *map(str, steps.captions_of(stream, sample))]
                if has_references[sample] and steps.base.sees_references:
                    views = np.flatnonzero(reached[sample]).tolist()
                else:
                    views = [0]
                    captions = [caption for caption in captions if caption not in known]
                    known.update(captions)
                for view, caption in product(views, captions):
                    item = steps.item(steps.slot(stream, 0, sample, view), caption)
                    found[steps.text_name_of(item, key)] = item
                if len(found) > most:
                    return found
        return found

    def _choose(
        self, count: int, size: int, named: Iterable[tuple[str, T]], all_ahead: bool = False
    ) -> tuple[Mode, list[tuple[str, T]]]:
        """Returns the mode for `count` entries of `size` bytes in all, and what to encode now. All ranks agree."""
        if size > self.room:
            if self.required:
                raise UserError(
                    f"data.cache is on, but this run needs at least {gigabytes(size)} and data.cache_limit_gb leaves "
                    f"{gigabytes(self.room)}. Raise the limit, or set data.cache to auto to encode during training."
                )
            return "off", []
        most = count if self.required or all_ahead else AHEAD_PER_RANK * self.ranks.size

        def look() -> dict[str, T]:
            missing: dict[str, T] = {}
            for name, job in named:
                if len(missing) > most:
                    break
                if not self.steps.encodings.has(name):
                    missing[name] = job
            return missing

        missing: dict[str, T] = {}
        for of_one_rank in self.ranks.gather(run_on_all(self.ranks, look)):
            missing.update(of_one_rank)
        mode: Mode
        if len(missing) <= most:
            mode = "ahead"
        elif self.uses > count:  # Keeping an entry pays only if some are met twice.
            mode = "during"
        else:
            mode = "off"
        incoming = size * len(missing) // max(count, 1) if mode == "ahead" else size
        if mode == "off" or (not self.required and self.incoming + incoming > _USABLE_DISK_SHARE * self.free):
            return "off", []
        self.room -= size
        self.incoming += incoming
        return mode, list(missing.items()) if mode == "ahead" else []

    def _share(
        self,
        description: str,
        unit: str,
        jobs: Sequence[T],
        work: Callable[[Sequence[T]], Iterator[tuple[str, bytes] | None]],
    ) -> None:
        """Each rank encodes its share. Results travel only to nodes that have a cache folder of their own."""
        if not jobs:
            return
        ranks = self.ranks
        encodings = self.steps.encodings
        peers = sharing(ranks, self.steps.cache.root)

        def stored() -> Iterator[tuple[int, str, bytes] | None]:
            for result in work(share_of(jobs, ranks.rank, range(ranks.size))):
                if result is None:
                    yield None
                    continue
                name, data = result
                if data:
                    encodings.put(name, data)
                yield ranks.rank, name, data if len(peers) < ranks.size else b""

        def receive(result: tuple[int, str, bytes]) -> None:
            maker, name, data = result
            if data and maker not in peers and ranks.rank == peers[0]:
                encodings.put(name, data)

        with progress(len(jobs), description, unit) as shown:
            for _ in rounds(ranks, stored(), receive):
                shown.update(1)

    def _encode_images(self, jobs: Sequence[tuple[str, Slot]]) -> Iterator[tuple[str, bytes] | None]:
        steps = self.steps

        def decode(job: tuple[str, Slot]) -> tuple[str, Item]:
            name, slot = job
            item = steps.item(slot)
            item.latent = steps.encodings.get(name)  # Another job may have made it meanwhile.
            return name, item if item.latent else steps.decode(item)

        def encoded(batch: list[tuple[str, Item]]) -> Iterator[tuple[str, bytes]]:
            names, items = zip(*batch, strict=True)
            return zip(names, map(serialize, steps.encode_images(items)), strict=True)

        waiting: dict[Size, list[tuple[str, Item]]] = {}
        with Pool(min(4 * cores(), 16)) as pool:
            for result in pool.poll(decode, jobs):
                if result is None:
                    yield None
                    continue
                name, item = result
                if item.lost or item.latent:
                    yield name, serialize(item.latent) if item.latent else b""
                    continue
                size = item.view.size
                waiting.setdefault(size, []).append(result)
                if len(waiting[size]) == steps.base.vae_batch_size(size):
                    yield from encoded(waiting.pop(size))
        for batch in waiting.values():
            yield from encoded(batch)

    def _encode_captions(self, jobs: Sequence[tuple[str, Item]]) -> Iterator[tuple[str, bytes] | None]:
        steps = self.steps
        for name, item in jobs:
            entry = steps.encodings.get(name)
            if entry is None and steps.is_seen(item.slot):
                item = steps.decode(replace(item))  # The job must not keep the pixels.
            yield name, b"" if item.lost else serialize(entry or steps.encode_text_of(item))

    def _plan_latents(self) -> tuple[Mode, list[tuple[str, Slot]]]:
        """Decides whether the steps read latents from the cache, and returns the images to encode now."""
        steps = self.steps
        image_key = run_on_all(self.ranks, steps.base.image_key)
        count = 0
        size = 0
        for samples, reached in zip(steps.sets, self._of_images, strict=False):
            views_used = reached.sum(axis=1)
            count += int(views_used.sum())
            size += int(latent_bytes(steps.base, samples) @ views_used)
        mode, jobs = self._choose(count, size, self._images(image_key))
        steps.image_key = None if mode == "off" else image_key
        return mode, jobs

    def _plan_text(self) -> tuple[Mode, list[tuple[str, Item]]]:
        """Decides whether the steps read embeddings from the cache, and returns the captions to encode now."""
        steps = self.steps
        if steps.base.trains_text or steps.options.rewrites_tags:
            return "off", []
        text_key = run_on_all(self.ranks, steps.base.text_key)

        def entry_bytes(item: Item) -> int:
            if steps.is_seen(item.slot):
                return steps.base.instruction_bytes(item.caption, item.slot.references) + _ENTRY_OVERHEAD
            return steps.base.embedding_bytes(item.caption) + _ENTRY_OVERHEAD

        items = self._captions(text_key, most=self.room // (steps.base.embedding_bytes("") + _ENTRY_OVERHEAD))
        size = sum(map(entry_bytes, items.values()))
        mode, jobs = self._choose(len(items), size, items.items(), all_ahead=steps.base.has_large_encoder)
        steps.text_key = None if mode == "off" else text_key
        return mode, jobs

    def fill(self) -> Filled:
        steps = self.steps
        ranks = self.ranks
        latent_mode, image_jobs = self._plan_latents()
        text_mode, caption_jobs = self._plan_text()
        if self.incoming:
            makes_room = sharing(ranks, steps.cache.root)[0] == ranks.rank
            run_on_all(ranks, lambda: steps.cache.make_room(self.incoming) if makes_room else None)
        self._share("Encoding images", "images", image_jobs, self._encode_images)
        self._share("Encoding captions", "captions", caption_jobs, self._encode_captions)
        for theirs in ranks.gather(steps.lost):
            for (stream, sample), skip in list(theirs.items()):
                steps.lose(stream, sample, skip.reason)
        return Filled(latent_mode, text_mode, encoded_images=len(image_jobs), encoded_captions=len(caption_jobs))
