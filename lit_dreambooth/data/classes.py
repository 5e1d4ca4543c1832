"""Class images: those that the user has, and those that the base model generates to make up the number."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count, groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import PngImagePlugin

from lit_dreambooth.data import files, images, remarks, sources
from lit_dreambooth.data.cache import Cache
from lit_dreambooth.data.contract import Base, RankGroup
from lit_dreambooth.data.index import name_of
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.ranks import rounds, run_on_all, share_of, sharing
from lit_dreambooth.data.reading import Reading
from lit_dreambooth.data.samples import GENERATED
from lit_dreambooth.data.sources import Source
from lit_dreambooth.data.words import counted
from lit_dreambooth.errors import UserError
from lit_dreambooth.process.console import progress
from lit_dreambooth.storage import is_url, redact, write_atomic

MOST_AT_ONCE = 8
_FEWEST_BATCHES = 16
"""Batches are small enough that this many ranks can share the generating."""
_PROMPT_FIELD = "lit_dreambooth_class_prompt"
"""A generated PNG keeps its prompt under this name."""


class _Generated(NamedTuple):
    """These are the images in class_data that one base generated for one prompt at one size."""

    key: str
    images: int
    prompt: str | None
    """The prompt is None for the images of release 0.1, which did not keep it."""


def _generated_in(source: Source, cache: Cache) -> list[_Generated]:
    index = source.index
    rows: dict[str, list[int]] = {}
    for row, texts in enumerate(index.all_texts()):
        name = texts[0].rpartition("/")[2]
        if GENERATED.fullmatch(name):
            rows.setdefault(name.split("-")[1], []).append(row)
    found = []
    for key, same in rows.items():
        prompt = None
        with suppress(BadSample):  # Training names it.
            shard = source.shards[index.rows["shard"][same[-1]]]
            prompt = images.png_text(shard.read(index.member(same[-1]), cache), _PROMPT_FIELD)
        found.append(_Generated(key, len(same), prompt))
    return found


def _remove_damaged(cached: Iterable[Path]) -> None:
    for path in cached:
        with suppress(OSError):
            if not images.is_sound_png(path.read_bytes()):
                path.unlink()


@dataclass
class ClassSet:
    location: str | None
    prompt: str
    wanted: int
    given: Source | None = None
    _takes_images: bool = False
    _generated: list[_Generated] = field(default_factory=list)
    _own_key: str | None = None
    """This is the hash in the names of images that this run would generate, once it is known."""

    @property
    def lacking(self) -> int:
        return max(self.wanted - (len(self.given.index) if self.given else 0), 0)

    def find(self, reading: Reading) -> sources.Found | None:
        """Looks for the user's class images, and returns None where there are none yet."""
        if self.location is None:
            return None
        try:
            return sources.find(self.location, "data.class_data", reading.leave_out)
        except sources.NoImages:
            if self.wanted == 0:
                raise
            return None

    def open(self, reading: Reading, cache: Cache, ranks: RankGroup) -> None:
        if self.location is None:
            return
        found = run_on_all(ranks, lambda: self.find(reading))
        root = files.normalize(self.location)
        nearest = root
        while not is_url(root) and not os.path.exists(nearest):
            nearest = os.path.dirname(nearest)
        writable = not is_url(root) and (found is None or found.is_folder) and os.access(nearest, os.W_OK)
        self._takes_images = all(ranks.gather(writable))
        if all(ranks.gather(found is not None)):
            self.given = self._without_surplus(sources.open_source(root, "data.class_data", reading, cache, ranks))
            if len(set(ranks.gather(len(self.given.index)))) > 1 and self._takes_images:
                self.given = None  # Nodes were stopped at different points of filling their own copies.
        self._generated = run_on_all(ranks, lambda: _generated_in(self.given, cache) if self.given else [])

    def _key(self, base: Base, size: tuple[int, int]) -> str:
        return name_of(base.generation_key(), self.prompt, size)[:12]

    def compare_with(self, base: Base, size: tuple[int, int]) -> None:
        """Lets `warnings` judge generated images that keep no prompt, by the hash in their names."""
        if any(one.prompt is None for one in self._generated):
            self._own_key = self._key(base, size)

    def warnings(self) -> list[str]:
        found = []
        for one in self._generated:
            if one.prompt == self.prompt or (one.prompt is None and self._own_key in (None, one.key)):
                continue
            made_for = "another prompt, base model or size" if one.prompt is None else repr(one.prompt)
            found.append(
                f"{redact(str(self.location))} holds {counted(one.images, 'class image')} generated for {made_for} "
                f"(generated-{one.key}-*.png), now used for {self.prompt!r}. "
                "For another class, set data.class_data to another folder."
            )
        return found

    def _without_surplus(self, source: Source) -> Source:
        """All of the user's own images count. A run that generated more into the folder must not change this one."""
        index = source.index
        generated = [row for row, texts in enumerate(index.all_texts()) if GENERATED.fullmatch(texts[0])]
        own_count = len(index) - len(generated)
        needed = max(self.wanted - own_count, 0)
        surplus = generated[needed:] if self.wanted else []
        for row in surplus:
            index.remarks.add(index.texts(row)[0], remarks.SURPLUS)
        kept = replace(index, rows=np.delete(index.rows, surplus))
        return Source(kept, source.shards, np.delete(source.groups, surplus))

    def complete(
        self, base: Base, size: tuple[int, int], reading: Reading, cache: Cache, ranks: RankGroup
    ) -> list[Source]:
        given = [self.given] if self.given else []
        if not self.lacking:
            return given
        key = run_on_all(ranks, lambda: self._key(base, size))
        in_place = self._takes_images and self.location is not None
        folder = Path(files.normalize(self.location)) if in_place and self.location else cache.class_images / key

        def name(number: int) -> str:
            return f"generated-{key}-{number:05d}.png"

        have = {texts[0] for source in given for texts in source.index.all_texts()}
        free = (number for number in count() if name(number) not in have and not (folder / name(number)).is_dir())
        numbers = list(islice(free, self.lacking))
        paths = {number: folder / name(number) for number in numbers}
        if not in_place:
            run_on_all(ranks, lambda: _remove_damaged(paths.values()))
        self._generate(base, size, paths, ranks)
        if in_place:
            return [self._without_surplus(sources.open_folder(str(folder), reading, cache, ranks))]
        return [*given, sources.open_folder(str(folder), Reading(), cache, ranks, set(map(name, numbers)))]

    def _generate(self, base: Base, size: tuple[int, int], paths: dict[int, Path], ranks: RankGroup) -> None:
        """Generates the missing images, each with its number as the seed.

        Batches are fixed too, since a batch's size changes the rounding.
        """
        missing_here = [number for number, path in paths.items() if not path.exists()]
        missing = sorted(set().union(*ranks.gather(missing_here)))
        if not missing:
            return
        batch = min(max(self.wanted // _FEWEST_BATCHES, 1), MOST_AT_ONCE)
        batches = [(first, list(same)) for first, same in groupby(missing, lambda number: number // batch * batch)]
        folder = paths[missing[0]].parent
        peers = sharing(ranks, folder)
        about = PngImagePlugin.PngInfo()
        about.add_itxt(_PROMPT_FIELD, self.prompt)

        def store(number: int, data: bytes) -> None:
            try:
                if not os.path.lexists(paths[number]):
                    write_atomic(paths[number], data)
            except (PermissionError, NotADirectoryError, FileExistsError) as error:
                raise UserError(
                    f"Cannot write class images to {redact(str(folder))} ({error.strerror}). "
                    "Set data.class_data to another folder, or to null to keep them in the cache."
                ) from None

        def work() -> Iterator[tuple[int, int, bytes]]:
            for first, numbers in share_of(batches, ranks.rank, range(ranks.size)):
                made = {}
                for number in numbers:  # Another job, or this node in an earlier run, may have made it.
                    with suppress(FileNotFoundError):
                        made[number] = paths[number].read_bytes()
                if len(made) < len(numbers):
                    seeds = range(first, max(min(first + batch, self.wanted), numbers[-1] + 1))
                    for seed, image in zip(seeds, base.generate(self.prompt, list(seeds), size), strict=True):
                        if seed in numbers and seed not in made:
                            png = io.BytesIO()
                            image.save(png, "PNG", compress_level=1, pnginfo=about)
                            made[seed] = png.getvalue()
                            store(seed, made[seed])
                for number in numbers:
                    # The bytes travel only if some rank does not see this folder.
                    data = made[number] if len(peers) < ranks.size else b""
                    yield ranks.rank, number, data

        def receive(result: tuple[int, int, bytes]) -> None:
            maker, number, data = result
            if maker not in peers and ranks.rank == peers[0]:
                store(number, data)

        with progress(len(missing), "Generating class images", "images") as shown:
            for _ in rounds(ranks, work(), receive):
                shown.update(1)
