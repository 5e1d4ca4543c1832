"""A folder to shards: in the cache for `fit`, or at a place of the user's choice for `pack`."""

from __future__ import annotations

import os
import re
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lit_dreambooth.console import progress
from lit_dreambooth.data import files, shards
from lit_dreambooth.data.cache import Cache
from lit_dreambooth.data.folders import Entry, File, Folder, Reading, is_shard
from lit_dreambooth.data.index import INDEX_NAME, VERSION, DamagedIndex, Index, name_of
from lit_dreambooth.data.ranks import each, rounds, sharing
from lit_dreambooth.data.threads import REQUESTS_AT_ONCE, Pool, cores
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import TEMPORARY_SUFFIX, atomic_file, filesystem, is_http, is_url, redact, write_atomic

if TYPE_CHECKING:
    from lit_dreambooth.data.contract import Ranks

SHARD_SAMPLES = 1000
SHARD_BYTES = 2**30
UNFINISHED_NAME = "lit-dreambooth.unfinished"
PARTS_FOLDER = ".lit-dreambooth"
_MEAN_CACHED_SHARD = 256


class Chunk(NamedTuple):
    """The entries of one shard."""

    name: str
    """Changes when any of their files does."""
    entries: list[Entry]


def _with_info(entry: Entry) -> Entry:
    def known(file: File) -> File:
        with suppress(OSError):  # Reading it will name the cause.
            return file if file.info else File(file.location, files.stat(file.location))
        return file

    sidecars = {suffix: known(file) for suffix, file in entry.sidecars.items()}
    return entry._replace(image=known(entry.image), sidecars=sidecars, mask=entry.mask and known(entry.mask))


def _chunks(
    folder: Folder, most: int, ends_shard: Callable[[Entry], bool], only: Collection[str] | None
) -> Iterator[Chunk]:
    def chunk(entries: list[Entry]) -> Chunk:
        facts = [
            (one.key, one.image.info, [(end, file.info) for end, file in one.sidecars.items()], one.listed)
            + ((one.mask.info,) if one.mask else ())
            for one in entries
        ]
        return Chunk(name_of(VERSION, folder.reading.caption_field, facts), entries)

    entries: list[Entry] = []
    size = 0
    found = (entry for entry in folder if only is None or entry.key in only)
    with Pool(REQUESTS_AT_ONCE) as pool:
        for entry in pool.map(_with_info, found) if is_http(folder.root) else map(_with_info, found):
            entries.append(entry)
            size += entry.image.info.size if entry.image.info else 0
            if len(entries) >= most or size >= SHARD_BYTES or ends_shard(entry):
                yield chunk(entries)
                entries, size = [], 0
    if entries:
        yield chunk(entries)


def _samples(entries: list[Entry], reading: Reading, pool: Pool) -> Iterable[shards.Sample | shards.Skip]:
    def read(entry: Entry) -> shards.Sample | shards.Skip:
        return shards.read_entry(entry, reading.caption_field)

    # Tiny local files take less time than handing them to a thread.
    tiny = all(entry.image.info and entry.image.info.size < 2**13 for entry in entries)
    return map(read, entries) if tiny and not is_url(entries[0].image.location) else pool.map(read, entries)


def _readers(root: str, workers: int | None = None) -> Pool:
    return Pool(workers or (REQUESTS_AT_ONCE if is_url(root) else min(cores(), 16)))


def _whole(parts: list[Index], folder: Folder) -> Index:
    index = Index.join(parts)
    index.skipped += folder.skipped
    index.notes = {
        "folder": files.split(folder.root)[1],
        "caption_field": folder.reading.caption_field,
        "stray": folder.stray[:3],
        "stray_count": len(folder.stray),
    }
    return index


def pack_into_cache(
    root: str, reading: Reading, cache: Cache, ranks: Ranks, only: Collection[str] | None = None
) -> tuple[Index, Path]:
    """The folder's index, and where its shards are. `only` limits it to the images with those keys."""
    home = cache.packs / name_of(redact(root))

    def chunks(folder: Folder) -> Iterator[Chunk]:
        # Names decide where shards end, so that adding a photo redoes one shard and not all after it.
        return _chunks(folder, SHARD_SAMPLES, lambda one: zlib.crc32(one.key.encode()) % _MEAN_CACHED_SHARD == 0, only)

    def stored(name: str) -> Index | None:
        with suppress(FileNotFoundError, DamagedIndex):
            part = Index.from_bytes((home / f"{name}.index").read_bytes(), name)
            if (home / f"{name}.tar").stat().st_size == part.shards[0]["size"]:
                return part
        return None

    def made(chunk: Chunk, readers: Pool) -> Index:
        if (part := stored(chunk.name)) is None:
            with atomic_file(home / f"{chunk.name}.tar") as target:
                part = shards.write(_samples(chunk.entries, reading, readers), target, f"{chunk.name}.tar")
            write_atomic(home / f"{chunk.name}.index", part.to_bytes())
        return part

    def look() -> tuple[Index | None, int]:
        folder = Folder(root, reading)
        counts = {chunk.name: len(chunk.entries) for chunk in chunks(folder)}
        cache.hold(home, counts)
        parts = [part for name in counts if (part := stored(name)) is not None]
        return _whole(parts, folder) if len(parts) == len(counts) else None, sum(counts.values())

    index, total = each(ranks, look)
    if all(ranks.gather(index is not None)):
        assert index is not None
        return index, home
    peers = sharing(ranks, cache.root)
    with _readers(root) as readers, Pool(1) as writer, progress(total, "Reading images", "images") as shown:

        def make(chunk: Chunk) -> Index:
            part = made(chunk, readers)
            shown.update(len(chunk.entries))
            return part

        def finish() -> Index:
            folder = Folder(root, reading)
            return _whole([made(one, readers) if ranks.size > 1 else make(one) for one in chunks(folder)], folder)

        if ranks.size > 1:
            numbered = enumerate(chunks(Folder(root, reading)))
            mine = (chunk for number, chunk in numbered if peers[number % len(peers)] == ranks.rank)
            for rank, count in rounds(ranks, writer.poll(lambda one: (ranks.rank, len(made(one, readers))), mine)):
                shown.update(count if rank in peers else 0)
        return each(ranks, finish), home


class _Destination:
    """A folder or a bucket's prefix that holds nothing but our pack."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.fs, self.path = filesystem(location)
        try:
            self.files = files.list_folder(location).files
        except FileNotFoundError:
            self.files = {}
        others = [name for name in self.files if is_shard(name) and not re.fullmatch(r"\d{6}\.tar", name)]
        if not self.files.keys() & {INDEX_NAME, UNFINISHED_NAME}:
            others = [name for name in self.files if is_shard(name)]
        if others:
            raise UserError(
                f"{redact(location)} holds shards that `pack` did not write ({others[0]}). Use a new folder."
            )

    def _attempt(self, change: Callable[[], object]) -> None:
        if is_url(self.location):
            files.remotely(self.location, change)
        else:
            change()

    def write(self, name: str, data: bytes) -> None:
        self._attempt(lambda: write_atomic(files.join(self.location, name), data))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._attempt(lambda: self.fs.rm_file(f"{self.path}/{name}"))

    def finished(self, name: str, chunk: Chunk) -> Index | None:
        with suppress(FileNotFoundError, DamagedIndex):
            if name in self.files:
                part = Index.from_bytes(files.read(files.join(self.location, f"{PARTS_FOLDER}/{name}.index")), name)
                info = self.files[name] or files.stat(files.join(self.location, name))
                if part.notes == {"chunk": chunk.name} and part.shards[0]["size"] == info.size:
                    return part
        return None

    def add(self, name: str, chunk: Chunk, samples: Iterable[shards.Sample | shards.Skip]) -> Index:
        self.remove(f"{PARTS_FOLDER}/{name}.index")
        if is_url(self.location):
            with tempfile.NamedTemporaryFile(suffix=".tar") as local:
                part = shards.write(samples, local.file, name)  # type: ignore[arg-type]
                local.flush()
                self._attempt(lambda: self.fs.put_file(local.name, f"{self.path}/{name}"))
        else:
            with atomic_file(Path(self.path, name)) as target:
                part = shards.write(samples, target, name)
        part.notes = {"chunk": chunk.name}
        self.write(f"{PARTS_FOLDER}/{name}.index", part.to_bytes())
        return part


def pack(
    root: str,
    destination: str,
    reading: Reading,
    accept: Callable[[Index], None],
    shard_size: int = SHARD_SAMPLES,
    workers: int | None = None,
) -> tuple[Index, int]:
    """Returns the index and how many shards were already there. `accept` may refuse it, which leaves no index."""
    real = (lambda path: path) if is_url(root) or is_url(destination) else os.path.realpath
    if f"{real(destination)}/".startswith(f"{real(root)}/") or is_http(destination):
        raise UserError(f"Cannot write to {redact(destination)}. Give a folder or a bucket outside the source.")
    target = _Destination(destination)
    total = sum(1 for _ in Folder(root, reading))
    target.write(UNFINISHED_NAME, b"Run the same `lit-dreambooth pack` command again to finish this folder.\n")
    target.remove(INDEX_NAME)
    folder, reused = Folder(root, reading), []
    with _readers(root, workers) as readers, Pool(2) as writers, progress(total, "Packing", "images") as shown:

        def make(job: tuple[int, Chunk]) -> Index:
            name, chunk = f"{job[0]:06d}.tar", job[1]
            if (part := target.finished(name, chunk)) is not None:
                reused.append(name)
                return part
            return target.add(name, chunk, _samples(chunk.entries, reading, readers))

        parts = []
        for part in writers.map(make, enumerate(_chunks(folder, shard_size, lambda _: False, None))):
            parts.append(part)
            shown.update(len(part) + len(part.skipped))
    index = _whole(parts, folder)
    accept(index)
    for name in target.files.keys() - {shard["name"] for shard in index.shards}:
        if is_shard(name):
            target.remove(f"{PARTS_FOLDER}/{name}.index")
        if is_shard(name) or name.endswith(TEMPORARY_SUFFIX):
            target.remove(name)
    target.write(INDEX_NAME, index.to_bytes())
    target.remove(UNFINISHED_NAME)
    return index, len(reused)
