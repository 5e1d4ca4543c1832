"""Class images: those that the user has, and those that the base model generates to make up the number."""

import io
import os
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count, groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import PngImagePlugin

from lit_dreambooth.data.cache.folder import Cache
from lit_dreambooth.data.contract import Base
from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.plan.buckets import Buckets, Size
from lit_dreambooth.data.plan.quotas import share_out
from lit_dreambooth.data.plan.samples import Samples
from lit_dreambooth.data.ranks import RankGroup, rounds, run_on_all, share_of, sharing
from lit_dreambooth.data.sources import files, opening, remarks
from lit_dreambooth.data.sources.index import name_of
from lit_dreambooth.data.sources.naming import GENERATED
from lit_dreambooth.data.sources.opening import Source
from lit_dreambooth.data.sources.reading import Reading
from lit_dreambooth.data.sources.remarks import Remark
from lit_dreambooth.data.words import counted
from lit_dreambooth.errors import UserError
from lit_dreambooth.run.migrations import Rules
from lit_dreambooth.storage import is_url, redact, write_atomic
from lit_dreambooth.system.console import progress

MOST_AT_ONCE = 8
_SECONDS_BETWEEN_CLAIMS = 0.05
_FEWEST_BATCHES = 16
"""Batches are small enough that this many ranks can share the generating."""
_PROMPT_FIELD = "lit_dreambooth_class_prompt"
"""A generated PNG keeps its prompt under this name."""
_TO_ADOPT = "To use them all the same, rename them."


class _Generated(NamedTuple):
    """These are the images in class_data that one base generated for one prompt at one size."""

    key: str
    rows: list[int]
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
            prompt = decoding.png_text(shard.read(index.member(same[-1]), cache), _PROMPT_FIELD)
        found.append(_Generated(key, same, prompt))
    return found


class _Named(NamedTuple):
    """This is a generated image in a source, with what its name says."""

    number: int
    row: int
    size: Size | None
    """The size is None for an image that was made for the square bucket."""


def _named_in(source: Source | None) -> list[_Named]:
    found = []
    for row, texts in enumerate(source.index.all_texts() if source else []):
        match = GENERATED.fullmatch(texts[0])
        if match:
            size = (int(match["width"]), int(match["height"])) if match["width"] else None
            found.append(_Named(int(match["number"]), row, size))
    return found


class _Batch(NamedTuple):
    size: Size
    seeds: range
    """All of these are generated together, since a batch's size changes the rounding."""
    missing: list[int]


def _unclaimed(batches: Sequence[_Batch], paths: dict[Size, dict[int, Path]], cache: Cache) -> Iterator[_Batch | None]:
    """Yields each batch once no other job is at it, so that a sweep's trials share the work. None is a short wait."""
    waiting = deque(batches)
    while waiting:
        batch = waiting.popleft()
        with cache.claim(f"{paths[batch.size][batch.missing[0]].parent} {batch.size} {batch.seeds}") as is_free:
            if is_free:
                yield batch
                continue
        waiting.append(batch)
        time.sleep(_SECONDS_BETWEEN_CLAIMS)
        yield None


def _remove_damaged(cached: Iterable[Path]) -> None:
    for path in cached:
        with suppress(OSError):
            if not decoding.is_sound_png(path.read_bytes()):
                path.unlink()


@dataclass
class ClassSet:
    location: str | None
    prompt: str
    wanted: int
    subfolders: bool
    rules: Rules
    given: Source | None = None
    _takes_images: bool = False
    _generated: list[_Generated] = field(default_factory=list)
    _own_key: str | None = None
    """This is the hash in the names of images that this run would generate, once it is known."""
    quotas: dict[Size, int] | None = None
    """So many generated images are used in each bucket. With None, their shapes do not count."""
    _square: Size = (0, 0)
    _found: Source | None = None
    """This is all that class_data holds, of which `given` is what the run uses."""

    @property
    def lacking(self) -> int:
        if self.quotas is not None:
            return sum(self.lacking_by_size(self._square).values())
        return max(self.wanted - (len(self.given.index) if self.given else 0), 0)

    def lacking_by_size(self, square: Size) -> Counter[Size]:
        if self.quotas is None:
            return +Counter({square: self.lacking})
        return Counter(self.quotas) - Counter(one.size or square for one in _named_in(self.given))

    def find(self, reading: Reading) -> opening.Found | None:
        """Looks for the user's class images, and returns None where there are none yet."""
        if self.location is None:
            return None
        try:
            return opening.find(self.location, "data.class_data", reading.leave_out, self.subfolders)
        except opening.NoImages:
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
            self._found = self._open(root, reading, cache, ranks)
        self.select(None, self._square, cache, ranks)

    def _open(self, root: str, reading: Reading, cache: Cache, ranks: RankGroup) -> Source:
        """Opens class_data without the images that were generated for another prompt."""
        source = opening.open_source(
            root, "data.class_data", replace(reading, subfolders=self.subfolders), cache, ranks
        )
        reasons: dict[int, Remark] = {}
        for one in run_on_all(ranks, lambda: _generated_in(source, cache)) if self.rules.checks_class_images else ():
            if one.prompt not in (None, self.prompt):
                what = f"Class images that were generated for {one.prompt!r} are not used for {self.prompt!r}"
                reasons |= dict.fromkeys(one.rows, Remark(what, _TO_ADOPT))
        return source.without(reasons)

    def own_sizes(self, buckets: Buckets) -> Counter[Size]:
        """Returns how many images each bucket holds that are used whatever the photos' shapes."""
        if self._found is None:
            return Counter()
        chosen_by_shape = [one.row for one in _named_in(self._found)] if self.wanted else []
        rows = np.delete(self._found.index.rows, chosen_by_shape)
        sizes, bucket_of = buckets.assign(rows["width"], rows["height"])
        return Counter(dict(zip(sizes, np.bincount(bucket_of).tolist(), strict=True)))

    def select(self, quotas: dict[Size, int] | None, square: Size, cache: Cache, ranks: RankGroup) -> None:
        """Decides which of the generated images in class_data are used. Call it on all ranks."""
        self.quotas = quotas
        self._square = square
        if self._found is None:
            return
        self.given = self._without_surplus(self._found)
        generated = [(one.size, one.number) for one in _named_in(self.given)]
        if len(set(ranks.gather(name_of(len(self.given.index), generated)))) > 1 and self._takes_images:
            self.given = None  # Nodes were stopped at different points of filling their own copies.
        self._generated = run_on_all(ranks, lambda: _generated_in(self.given, cache) if self.given else [])

    def _key(self, base: Base, size: tuple[int, int]) -> str:
        return name_of(base.generation_key(), self.prompt, size)[:12]

    def _cached_under(self, key: str, base: Base) -> str:
        """Another precision draws other images under the same names, so it has a folder of its own in the cache."""
        return name_of(key, str(getattr(base, "dtype", None)))[:12] if self.rules.checks_class_images else key

    def compare_with(self, base: Base, size: tuple[int, int]) -> None:
        """Judges the generated images that keep no prompt, by the hash in their names."""
        unnamed = [one for one in self._generated if one.prompt is None]
        if unnamed:
            self._own_key = self._key(base, size)
        for one in unnamed if self.rules.checks_class_images else ():
            if one.key != self._own_key:
                raise UserError(
                    f"{redact(str(self.location))} holds generated-{one.key}-*.png, made for another prompt, base "
                    f"model or size. Set data.class_data to another folder, or move them away. {_TO_ADOPT}"
                )

    def warnings(self) -> list[str]:
        foreign: dict[str, list[_Generated]] = {}
        for one in self._generated:
            if one.prompt == self.prompt or (one.prompt is None and self._own_key in (None, one.key)):
                continue
            made_for = "another prompt, base model or size" if one.prompt is None else repr(one.prompt)
            foreign.setdefault(made_for, []).append(one)
        return [
            f"{redact(str(self.location))} holds {counted(sum(len(one.rows) for one in same), 'class image')} "
            f"generated for {made_for} ({', '.join(f'generated-{one.key}-*.png' for one in same)}), now used "
            f"for {self.prompt!r}, as when this run began. A new run leaves them out."
            for made_for, same in foreign.items()
        ]

    def _surplus(self, source: Source) -> dict[int, Remark]:
        """Returns the rows of the generated images that are not used, with the reason."""
        generated = _named_in(source)
        surplus = {}
        if self.quotas is not None:
            room = Counter(self.quotas)
            for one in sorted(generated, key=lambda one: one.number):
                size = one.size or self._square
                room[size] -= 1
                if room[size] < 0:
                    surplus[one.row] = remarks.SURPLUS if set(self.quotas) <= {size} else remarks.SURPLUS_SHAPE
            return surplus
        needed = max(self.wanted - (len(source.index) - len(generated)), 0)
        if not self.rules.pairs_class_images:
            surplus = {one.row: remarks.GENERATED_LATER for one in generated if one.size}
            generated = [one for one in generated if not one.size]
        if self.wanted:
            surplus |= {one.row: remarks.SURPLUS for one in generated[needed:]}
        return surplus

    def _without_surplus(self, source: Source) -> Source:
        """All of the user's own images count. A run that generated more into the folder must not change this one."""
        return source.without(self._surplus(source))

    def _free_paths(self, folder: Path, key: str, size: Size, square: Size) -> Iterator[tuple[int, Path]]:
        """Yields the numbers and the paths that new images of that size can take."""
        stem = f"generated-{key}" if size == square else f"generated-{key}-{size[0]}x{size[1]}"
        have = {texts[0] for texts in self.given.index.all_texts()} if self.given else set()
        taken = set()
        if self.quotas is not None:
            # Runs use a size's lowest numbers, so new images come after those of any other prompt or base.
            taken = {one.number for one in _named_in(self.given) if (one.size or square) == size}
        for number in count():
            path = folder / f"{stem}-{number:05d}.png"
            if number not in taken and path.name not in have and not path.is_dir():
                yield number, path

    def complete(
        self, base: Base, size: tuple[int, int], reading: Reading, cache: Cache, ranks: RankGroup
    ) -> list[Source]:
        """Generates what is lacking, and returns all of the class's images. `size` is the square bucket."""
        given = [self.given] if self.given else []
        lacking = self.lacking_by_size(size)
        if not lacking:
            return given
        keys = run_on_all(ranks, lambda: {bucket: self._key(base, bucket) for bucket in lacking})
        own_folder = Path(files.normalize(self.location)) if self._takes_images and self.location else None
        cached = {bucket: cache.class_images / self._cached_under(key, base) for bucket, key in keys.items()}
        paths: dict[Size, dict[int, Path]] = {}
        # In the order of their names, so that the plan is the same whether they lie in class_data or in the cache.
        for bucket in sorted(keys, key=keys.__getitem__):
            free = self._free_paths(own_folder or cached[bucket], keys[bucket], bucket, size)
            paths[bucket] = dict(islice(free, lacking[bucket]))
        if not own_folder:
            run_on_all(ranks, lambda: _remove_damaged(path for same in paths.values() for path in same.values()))
        self._generate(base, paths, own_folder or cache.class_images, cache, ranks)
        if own_folder:
            return [self._without_surplus(self._open(str(own_folder), reading, cache, ranks))]
        for bucket, same in paths.items():
            names = {path.name for path in same.values()}
            given.append(opening.open_folder(str(cached[bucket]), Reading(), cache, ranks, names))
        return given

    def _batches(self, size: Size, missing: Sequence[int]) -> Iterator[_Batch]:
        """An image's batch depends neither on the ranks nor on which other images are missing."""
        length = min(max(self.wanted // _FEWEST_BATCHES, 1), MOST_AT_ONCE)
        total = self.wanted if self.quotas is None else self.quotas[size]
        for first, same in groupby(missing, lambda number: number // length * length):
            numbers = list(same)
            end = max(min(first + length, total), numbers[-1] + 1)
            yield _Batch(size, range(first, end), numbers)

    def _generate(
        self, base: Base, paths: dict[Size, dict[int, Path]], folder: Path, cache: Cache, ranks: RankGroup
    ) -> None:
        """Generates the missing images in or under `folder`, each with its number as the seed."""
        missing_here = [
            (size, number) for size, same in paths.items() for number, path in same.items() if not path.exists()
        ]
        missing = sorted(set().union(*ranks.gather(missing_here)))
        if not missing:
            return
        batches: list[_Batch] = []
        for size, same in groupby(missing, key=lambda image: image[0]):
            batches += self._batches(size, [number for _, number in same])
        peers = sharing(ranks, folder)
        about = PngImagePlugin.PngInfo()
        about.add_itxt(_PROMPT_FIELD, self.prompt)

        def store(path: Path, data: bytes) -> None:
            try:
                if not os.path.lexists(path):
                    write_atomic(path, data)
            except (PermissionError, NotADirectoryError, FileExistsError) as error:
                raise UserError(
                    f"Cannot write class images to {redact(str(folder))} ({error.strerror}). "
                    "Set data.class_data to another folder, or to null to keep them in the cache."
                ) from None

        def work() -> Iterator[tuple[int, Size, int, bytes] | None]:
            for batch in _unclaimed(share_of(batches, ranks.rank, range(ranks.size)), paths, cache):
                if batch is None:
                    yield None
                    continue
                size, seeds, numbers = batch
                made = {}
                for number in numbers:  # Another job, or this node in an earlier run, may have made it.
                    with suppress(FileNotFoundError):
                        made[number] = paths[size][number].read_bytes()
                if len(made) < len(numbers):
                    for seed, image in zip(seeds, base.generate(self.prompt, list(seeds), size), strict=True):
                        if seed in numbers and seed not in made:
                            png = io.BytesIO()
                            image.save(png, "PNG", compress_level=1, pnginfo=about)
                            made[seed] = png.getvalue()
                            store(paths[size][seed], made[seed])
                for number in numbers:
                    # The bytes travel only if some rank does not see this folder.
                    data = made[number] if len(peers) < ranks.size else b""
                    yield ranks.rank, size, number, data

        def receive(result: tuple[int, Size, int, bytes]) -> None:
            maker, size, number, data = result
            if maker not in peers and ranks.rank == peers[0]:
                store(paths[size][number], data)

        with progress(len(missing), "Generating class images", "images") as shown:
            for _ in rounds(ranks, work(), receive):
                shown.update(1)


def follow_photos(classes: Sequence[ClassSet], photos: Samples, cache: Cache, ranks: RankGroup) -> None:
    """Shares the generated images of all classes out over the buckets of all photos. Call it on all ranks.

    A class is not tied to its own subject's buckets, or it would get that subject's share of the steps, and not the
    share that its number of images gives it.
    """
    # Nodes with different images of the user's own are refused later, and must work together until then.
    own = ranks.gather([one.own_sizes(photos.buckets) for one in classes])[0]
    held = sum(own, Counter())
    for one, its_own in zip(classes, own, strict=True):
        if one.wanted:
            quotas = share_out(max(one.wanted - its_own.total(), 0), photos.bucket_counts(), held)
            held += quotas
            one.select(dict(quotas), photos.buckets.square, cache, ranks)
