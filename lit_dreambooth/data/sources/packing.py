"""A folder to shards: in the cache for `fit`, or at a place of the user's choice for `pack`."""

import os
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lit_dreambooth.data.cache.folder import Cache
from lit_dreambooth.data.ranks import RankGroup, rounds, run_on_all, sharing
from lit_dreambooth.data.sources import files, shards
from lit_dreambooth.data.sources.destination import Destination
from lit_dreambooth.data.sources.folders import Entry, File, ImageFolder
from lit_dreambooth.data.sources.index import VERSION, Index, name_of, read_cached_index
from lit_dreambooth.data.sources.reading import Reading
from lit_dreambooth.data.threads import REQUESTS_AT_ONCE, Pool, cores
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import atomic_file, is_http, is_url, redact, write_atomic
from lit_dreambooth.system.console import progress

SHARD_SAMPLES = 1000
SHARD_BYTES = 2**30
_MEAN_CACHED_SHARD = 256
_TINY_FILE_BYTES = 2**13


class Chunk(NamedTuple):
    """A chunk holds the entries of one shard."""

    name: str
    """The name changes when any of the entries' files does."""
    entries: list[Entry]


def _with_info(entry: Entry) -> Entry:
    def known(file: File) -> File:
        with suppress(OSError):  # Reading it will name the cause.
            return file if file.info else File(file.location, files.stat(file.location))
        return file

    sidecars = {suffix: known(file) for suffix, file in entry.sidecars.items()}
    attachments = {kind: known(file) for kind, file in entry.attachments.items()}
    references = list(map(known, entry.references))
    return entry._replace(image=known(entry.image), sidecars=sidecars, attachments=attachments, references=references)


def _file_facts(entry: Entry) -> tuple[object, ...]:
    """Returns what tells whether an entry has changed. Its repr enters the names of cached shards."""
    sidecars = [(suffix, file.info) for suffix, file in entry.sidecars.items()]
    attached = [file.info for file in entry.attachments.values()]
    references = [(files.split(file.location)[1], file.info) for file in entry.references]
    return entry.key, entry.image.info, sidecars, entry.listed, *attached, *references


def _chunks(
    folder: ImageFolder, most: int, ends_shard: Callable[[Entry], bool], only: Collection[str] | None
) -> Iterator[Chunk]:
    def chunk(entries: list[Entry]) -> Chunk:
        facts = [_file_facts(entry) for entry in entries]
        return Chunk(name_of(VERSION, folder.reading.identity, facts), entries)

    entries: list[Entry] = []
    size = 0
    found = (entry for entry in folder if only is None or entry.key in only)
    with Pool(REQUESTS_AT_ONCE) as pool:
        with_info = pool.map(_with_info, found) if is_http(folder.root) else map(_with_info, found)
        for entry in with_info:
            entries.append(entry)
            size += entry.image.info.size if entry.image.info else 0
            if len(entries) >= most or size >= SHARD_BYTES or ends_shard(entry):
                yield chunk(entries)
                entries = []
                size = 0
    if entries:
        yield chunk(entries)


def _samples(
    entries: list[Entry], reading: Reading, pool: Pool, strips: bool = False
) -> Iterable[shards.Sample | shards.Skip]:
    read = partial(shards.read_entry, reading=reading, strips=strips)
    # Tiny local files take less time than handing them to a thread.
    tiny = all(entry.image.info and entry.image.info.size < _TINY_FILE_BYTES for entry in entries)
    return map(read, entries) if tiny and not is_url(entries[0].image.location) else pool.map(read, entries)


def _readers(root: str, workers: int | None = None) -> Pool:
    return Pool(workers or (REQUESTS_AT_ONCE if is_url(root) else min(cores(), 16)))


def _whole(parts: list[Index], folder: ImageFolder) -> Index:
    index = Index.join(parts)
    index.skipped += folder.skipped
    index.remarks.update(folder.remarks)
    index.notes = {
        "folder": files.split(folder.root)[1],
        "caption_field": folder.reading.caption_field,
        "caption_encoding": folder.reading.caption_encoding,
    }
    return index


def _cached_chunks(folder: ImageFolder, only: Collection[str] | None) -> Iterator[Chunk]:
    # Names decide where shards end, so that adding a photo redoes one shard and not all after it.
    return _chunks(folder, SHARD_SAMPLES, lambda one: zlib.crc32(one.key.encode()) % _MEAN_CACHED_SHARD == 0, only)


def _stored(chunk: Chunk, reading: Reading, home: Path) -> Index | None:
    """Returns the chunk's index, if the cache holds it whole."""
    part = read_cached_index(home / f"{chunk.name}.index")
    try:
        if part is None or (home / f"{chunk.name}.tar").stat().st_size != part.shards[0]["size"]:
            return None
    except FileNotFoundError:
        return None
    # A disk or a server that failed once must not cost the image for ever.
    unread = {skip.key for skip in part.skipped if shards.UNREADABLE in skip.reason}
    retried = (shards.read_entry(entry, reading) for entry in chunk.entries if entry.key in unread)
    return part if all(isinstance(result, shards.Skip) for result in retried) else None


def _store(chunk: Chunk, reading: Reading, home: Path, readers: Pool) -> Index:
    with atomic_file(home / f"{chunk.name}.tar") as target:
        part = shards.write(_samples(chunk.entries, reading, readers), target, f"{chunk.name}.tar")
    write_atomic(home / f"{chunk.name}.index", part.to_bytes())
    return part


def remake_cached_shard(path: Path, root: str, reading: Reading, only: Collection[str] | None) -> None:
    """Writes a damaged shard of the cache again from the folder `root`, unless its files have changed since."""
    with suppress(OSError), _readers(root) as readers:
        path.with_suffix(".index").unlink(missing_ok=True)
        chunk = next((one for one in _cached_chunks(ImageFolder(root, reading), only) if one.name == path.stem), None)
        if chunk is not None:
            _store(chunk, reading, path.parent, readers)


def pack_into_cache(
    root: str, reading: Reading, cache: Cache, ranks: RankGroup, only: Collection[str] | None = None
) -> tuple[Index, Path]:
    """Returns the folder's index, and where its shards are. `only` limits it to the images with those keys."""
    home = cache.packs / name_of(redact(root))
    chunks = partial(_cached_chunks, only=only)

    def made(chunk: Chunk, readers: Pool) -> Index:
        part = _stored(chunk, reading, home)
        return _store(chunk, reading, home, readers) if part is None else part

    def look() -> tuple[Index | None, int]:
        folder = ImageFolder(root, reading)
        counts = {}
        parts = []
        for chunk in chunks(folder):
            counts[chunk.name] = len(chunk.entries)
            part = _stored(chunk, reading, home)
            if part is not None:
                parts.append(part)
        cache.hold(home, counts)
        # Until the folder was held, another job could tidy it.
        parts = [part for part in parts if (home / part.shards[0]["name"]).exists()]
        whole = _whole(parts, folder) if len(parts) == len(counts) else None
        return whole, sum(counts.values())

    index, total = run_on_all(ranks, look)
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
            folder = ImageFolder(root, reading)
            return _whole([made(one, readers) if ranks.size > 1 else make(one) for one in chunks(folder)], folder)

        if ranks.size > 1:
            numbered = enumerate(chunks(ImageFolder(root, reading)))
            mine = (chunk for number, chunk in numbered if peers[number % len(peers)] == ranks.rank)
            for rank, count in rounds(ranks, writer.poll(lambda one: (ranks.rank, len(made(one, readers))), mine)):
                shown.update(count if rank in peers else 0)
        return run_on_all(ranks, finish), home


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
    target = Destination(destination, lambda: {shards.member_stem(entry.key) for entry in ImageFolder(root, reading)})
    total = sum(1 for _ in ImageFolder(root, reading))
    target.begin()
    folder = ImageFolder(root, reading)
    reused = []
    with _readers(root, workers) as readers, Pool(2) as writers, progress(total, "Packing", "images") as shown:

        def make(job: tuple[int, Chunk]) -> Index:
            number, chunk = job
            name = f"{number:06d}.tar"
            part = target.finished(name, chunk.name)
            if part is not None:
                reused.append(name)
                return part
            return target.add(name, chunk.name, _samples(chunk.entries, reading, readers, strips=True))

        parts = []
        chunks = _chunks(folder, shard_size, ends_shard=lambda _: False, only=None)
        for part in writers.map(make, enumerate(chunks)):
            parts.append(part)
            shown.update(len(part) + len(part.skipped))
    index = _whole(parts, folder)
    accept(index)
    target.finish(index)
    return index, len(reused)
