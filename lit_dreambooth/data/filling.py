"""Deciding what a run keeps in the cache, and encoding it before the first step."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

from lit_dreambooth.data.contract import Base, RankGroup
from lit_dreambooth.data.encodings import serialize
from lit_dreambooth.data.plan import Slot
from lit_dreambooth.data.ranks import rounds, run_on_all, share_of, sharing
from lit_dreambooth.data.samples import Samples
from lit_dreambooth.data.steps import Item, Steps
from lit_dreambooth.data.threads import Pool, cores
from lit_dreambooth.errors import UserError
from lit_dreambooth.process.console import gigabytes, progress

T = TypeVar("T")
Mode = Literal["ahead", "during", "off"]
"""Encoded before the first step; encoded when first met, and kept; or encoded in every step."""

AHEAD_PER_RANK = 512
"""With `auto`, the first step waits for no more encodings than this."""
_ENTRY_OVERHEAD = 128


def latent_bytes(base: Base, samples: Samples) -> np.ndarray:
    """For one view of each sample, with its mask if a file gives one."""
    cells = np.array([w * h // base.downscale**2 for w, h in samples.sizes], np.int64)[samples.bucket_of]
    return 4 * cells * (2 * base.latent_channels + (samples.index.rows["mask_length"] > 0)) + _ENTRY_OVERHEAD


@dataclass
class Filled:
    latents: Mode = "off"
    text: Mode = "off"
    encoded_images: int = 0
    encoded_captions: int = 0


class Filler:
    def __init__(self, steps: Steps, ranks: RankGroup, first_step: int, last_step: int, required: bool) -> None:
        self.steps, self.ranks, self.required = steps, ranks, required
        self.reached = [stream.reach(first_step, last_step) for stream in steps.streams]
        self.uses = (last_step - first_step) * steps.batch * len(steps.streams)
        self.room = steps.cache.limit_bytes
        self.free = min(ranks.gather(shutil.disk_usage(steps.cache.root).free))
        self.incoming = 0

    def _images(self, key: str) -> Iterator[tuple[str, Slot]]:
        for stream, (samples, reached) in enumerate(zip(self.steps.sets, self.reached, strict=True)):
            for sample, view in zip(*(axis.tolist() for axis in reached.nonzero()), strict=True):
                slot = Slot(stream, 0, sample, view, samples.bucket(sample))
                yield self.steps.latent_name(stream, sample, samples.view(sample, view), key), slot

    def _captions(self, most: int) -> list[str]:
        """The distinct ones, or one more than `most` of them."""
        found = dict.fromkeys([""] if self.steps.options.caption_dropout and self.uses else [])
        for samples, reached in zip(self.steps.sets, self.reached, strict=True):
            for sample in np.flatnonzero(reached.any(axis=1)).tolist():
                found.update(dict.fromkeys(map(str, samples.captions_of(sample))))
                if len(found) > most:
                    return list(found)
        return list(found)

    def _choose(self, count: int, size: int, named: Iterable[tuple[str, T]]) -> tuple[Mode, list[tuple[str, T]]]:
        """The mode for `count` entries of `size` bytes in all, and what to encode now. All ranks get the same."""
        if size > self.room:
            if self.required:
                raise UserError(
                    f"data.cache is on, but this run needs at least {gigabytes(size)} and data.cache_limit_gb leaves "
                    f"{gigabytes(self.room)}. Raise the limit, or set data.cache to auto to encode during training."
                )
            return "off", []
        most = count if self.required else AHEAD_PER_RANK * self.ranks.size

        def look() -> dict[str, T]:
            missing: dict[str, T] = {}
            for name, job in named:
                if len(missing) > most:
                    break
                if not self.steps.encodings.has(name):
                    missing[name] = job
            return missing

        missing = {
            name: job for theirs in self.ranks.gather(run_on_all(self.ranks, look)) for name, job in theirs.items()
        }
        mode: Mode = "ahead" if len(missing) <= most else "during" if self.uses > count else "off"
        incoming = size * len(missing) // max(count, 1) if mode == "ahead" else size
        if mode == "off" or (not self.required and self.incoming + incoming > 0.9 * self.free):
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
        ranks, encodings = self.ranks, self.steps.encodings
        peers = sharing(ranks, self.steps.cache.root)

        def stored() -> Iterator[tuple[int, str, bytes] | None]:
            for result in work(share_of(jobs, ranks.rank, range(ranks.size))):
                if result and result[1]:
                    encodings.put(*result)
                yield result and (ranks.rank, result[0], result[1] if len(peers) < ranks.size else b"")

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
            item = steps.item(job[1])
            item.latent = steps.encodings.get(job[0])  # Another job may have made it meanwhile.
            return job[0], item if item.latent else steps.decode(item)

        with Pool(min(4 * cores(), 16)) as pool:
            for result in pool.poll(decode, jobs):
                if result is None:
                    yield None
                else:
                    name, item = result
                    yield name, b"" if item.lost else serialize(item.latent or steps.encode_image(item))

    def _encode_captions(self, jobs: Sequence[tuple[str, str]]) -> Iterator[tuple[str, bytes] | None]:
        for name, caption in jobs:
            yield name, serialize(self.steps.encodings.get(name) or self.steps.encode_caption(caption))

    def fill(self) -> Filled:
        steps, ranks, base, filled = self.steps, self.ranks, self.steps.base, Filled()
        image_key = run_on_all(ranks, base.image_key)
        count = sum(int(reached.sum()) for reached in self.reached)
        size = sum(int(latent_bytes(base, s) @ r.sum(axis=1)) for s, r in zip(steps.sets, self.reached, strict=True))
        filled.latents, pictures = self._choose(count, size, self._images(image_key))
        steps.image_key = None if filled.latents == "off" else image_key
        texts: list[tuple[str, str]] = []
        if not base.trains_text and not steps.options.shuffle_tags:
            text_key, one = run_on_all(ranks, base.text_key), base.caption_bytes + _ENTRY_OVERHEAD
            captions = self._captions(most=self.room // one)
            named = ((steps.text_name(caption, text_key), caption) for caption in captions)
            filled.text, texts = self._choose(len(captions), len(captions) * one, named)
            steps.text_key = None if filled.text == "off" else text_key
        if self.incoming:
            first = sharing(ranks, steps.cache.root)[0] == ranks.rank
            run_on_all(ranks, lambda: steps.cache.make_room(self.incoming) if first else None)
        self._share("Encoding images", "images", pictures, self._encode_images)
        self._share("Encoding captions", "captions", texts, self._encode_captions)
        for theirs in ranks.gather(steps.lost):
            for (stream, sample), skip in list(theirs.items()):
                steps.lose(stream, sample, skip.reason)
        filled.encoded_images, filled.encoded_captions = len(pictures), len(texts)
        return filled
