"""From what the user named (a folder, shards, a pattern, a URL) to an index and shards that can be read."""

import difflib
import logging
import math
import os
import posixpath
import secrets
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from lit_dreambooth.data.cache.folder import Cache
from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.limits import MAX_FILE_BYTES
from lit_dreambooth.data.plan.order import GROUP_SAMPLES
from lit_dreambooth.data.ranks import RankGroup, rounds, run_on_all, share_of
from lit_dreambooth.data.sources import files, patterns, remarks, shards
from lit_dreambooth.data.sources.destination import UNFINISHED_NAME
from lit_dreambooth.data.sources.files import Info, Listing
from lit_dreambooth.data.sources.folders import walk
from lit_dreambooth.data.sources.index import (
    INDEX_NAME,
    PREFIXES,
    VERSION,
    DamagedIndex,
    Index,
    Skip,
    name_of,
    read_cached_index,
    read_index,
)
from lit_dreambooth.data.sources.naming import GENERATED, is_litter, is_shard, is_side_file, printable, split_suffix
from lit_dreambooth.data.sources.packing import pack_into_cache, remake_cached_shard
from lit_dreambooth.data.sources.reader import Shard
from lit_dreambooth.data.sources.reading import Reading
from lit_dreambooth.data.sources.remarks import NAMES_KEPT, Remark
from lit_dreambooth.data.sources.text import ASSUMED_ENCODING
from lit_dreambooth.data.threads import REQUESTS_AT_ONCE, Pool, cores
from lit_dreambooth.data.words import counted
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import is_http, is_url, redact, write_atomic
from lit_dreambooth.system.console import gigabytes, progress

log = logging.getLogger(__name__)

_SURELY_AN_IMAGE_FOLDER = 100
_SUFFIXES_SHOWN = 6
_SKIPS_SHOWN = 5


class NoImages(UserError):
    """A folder is missing or empty, which is fine for class images that are yet to be generated."""


@dataclass
class Found:
    """This is what a location turned out to be. With neither shards nor an index, it is a folder of images."""

    root: str
    shards: dict[str, str] = field(default_factory=dict)
    """This holds the shards' locations by name."""
    index: str | None = None
    """This is where our index is, or may be."""
    all_indexed: bool = False
    """This says whether every shard in the index is meant."""
    unused: list[str] = field(default_factory=list)
    """This is what else lies in a folder of shards."""

    @property
    def is_folder(self) -> bool:
        return not self.shards and self.index is None


@dataclass
class Source:
    index: Index
    shards: list[Shard]
    groups: np.ndarray
    """A sample's group is the stretch of storage that it lies in. The plan keeps reads within a few at a time."""

    def without(self, reasons: Mapping[int, Remark]) -> "Source":
        return Source(self.index.without(reasons), self.shards, np.delete(self.groups, sorted(reasons)))


def _missing(location: str, key: str) -> NoImages:
    hint = "Check the path."
    with suppress(OSError):
        folder, name = files.split(location)
        close = [] if is_url(location) else difflib.get_close_matches(name, os.listdir(folder), n=1)
        if close:
            hint = f"Did you mean {files.join(folder, close[0])}?"
    return NoImages(f"{key}: {redact(location)} does not exist. {hint}")


def _named_shards(location: str, key: str) -> Found:
    locations = [location] if not is_url(location) and os.path.isfile(location) else patterns.expand(location, key)
    # One is looked at here, to fail fast on a wrong path. Others that are missing are named as skips.
    if not any(_stat(one) for one in locations[:3]):
        raise UserError(str(_missing(locations[0] if locations else location, key)))
    folders = {files.split(one)[0] for one in locations}
    if len(folders) == 1:
        named = {printable(files.split(one)[1]): one for one in locations}
        return Found(location, named, files.join(folders.pop(), INDEX_NAME))
    common = len(posixpath.commonprefix([redact(one) for one in locations]).rpartition("/")[0]) + 1
    return Found(location, {printable(redact(one)[common:]): one for one in locations})


def _stat(location: str) -> Info | None:
    try:
        info = files.stat(location)
    except (FileNotFoundError, NotADirectoryError):
        return None
    # With no way to tell that a shard has changed, nothing kept from an earlier run may stand for it.
    return info if info.stamp else info._replace(stamp=secrets.token_hex(8))


def _beside_shards(listing: Listing, with_folders: bool) -> list[str]:
    """Returns the names that are no shard, and nothing that we or img2dataset write with one."""
    stems = {name.partition(".")[0] for name in listing.files if is_shard(name)}
    known = {INDEX_NAME, *(stem + ending for stem in stems for ending in (".parquet", "_stats.json"))}
    names = [name for name in (*listing.files, *listing.special) if name not in known and not is_shard(name)]
    if with_folders:
        names += [f"{name}/" for name in listing.folders]
    return sorted(printable(name) for name in names if not is_litter(name.rstrip("/")) and not is_side_file(name))


def find(location: str, key: str, leave_out: frozenset[str] = frozenset(), subfolders: bool = True) -> Found:
    """Finds out what a location holds, by names alone. `key` is the config key to name in errors."""
    if not location.strip() or location.startswith("pipe:"):
        raise UserError(f"{key} must be a folder, a pattern of shards or a URL. Commands (pipe:) are never run.")
    root = files.normalize(location)
    name = files.split(root)[1]
    if (is_shard(name) or name.endswith("}")) and not os.path.isdir(root):
        return _named_shards(root, key)
    if os.path.isfile(root):
        fix = "Unpack it first" if name.lower().endswith((".zip", ".7z", ".rar")) else "Give the folder that holds it"
        raise UserError(f"{key}: {root} is a file, not a folder or a .tar shard. {fix}.")
    index = files.join(root, INDEX_NAME)
    # A web server need not list its folders.
    if is_http(root) and _stat(index):
        return Found(root, index=index, all_indexed=True)
    found = Found(root)
    pictures = 0
    others = set()
    try:
        for prefix, folder, listing in walk(root, leave_out, lambda name, _: found.unused.append(name), subfolders):
            if UNFINISHED_NAME in listing.files:
                raise UserError(f"{key}: packing {redact(folder)} did not finish. Run the same `pack` command again.")
            if not prefix and INDEX_NAME in listing.files:
                found.index = index
                found.all_indexed = True
            for file in listing.files:
                suffix = split_suffix(file)[1]
                if is_litter(file):
                    continue
                if is_shard(file):
                    found.shards[prefix + printable(file)] = files.join(folder, file)
                elif suffix in decoding.SUFFIXES:
                    pictures += 1
                elif suffix:
                    others.add(f".{suffix}")
            if found.index or not pictures:
                found.unused += [prefix + name for name in _beside_shards(listing, with_folders=bool(found.index))]
            if found.index or pictures > max(len(found.shards), _SURELY_AN_IMAGE_FOLDER):
                break
    except (FileNotFoundError, NotADirectoryError):
        if is_http(root):
            raise UserError(
                f"{key}: {redact(root)} has neither a list of files nor an index from `pack`. "
                "Check the URL, or name the shards, as in .../{00000..00009}.tar."
            ) from None
        raise _missing(root, key) from None
    if pictures > len(found.shards) and not found.index:
        return Found(root)
    if pictures and not found.index:
        raise UserError(
            f"{key}: {redact(root)} holds both images and shards ({min(found.shards)}). "
            "Name the shards with a pattern, as in FOLDER/*.tar, or move them out."
        )
    if found.is_folder:
        if not subfolders and found.unused:
            raise NoImages(f"{key}: no image lies directly in {redact(root)}. Set data.subfolders to true.")
        held = f", only {', '.join(sorted(others)[:_SUFFIXES_SHOWN])} files" if others else ""
        raise NoImages(
            f"{key}: {redact(root)} holds no images{held}. Put JPEG, PNG, WebP or HEIC files or shards there."
        )
    found.shards = dict(sorted(found.shards.items()))
    return found


def find_references(folder: str, key: str, results: str) -> str:
    """Gives the location of a folder of references. `results` is that of their results."""
    found = find(folder, key)
    if not found.is_folder:
        raise UserError(
            f"{key}: {redact(folder)} holds shards. Give a folder of images, or pack them with the results."
        )
    if found.root == results:
        raise UserError(
            f"{key}: {redact(folder)} is the folder of the results. Give the one with the images before the edit. "
            "References that lie beside their results need no key, if they are named like a.reference.png."
        )
    return found.root


def _only_photos(index: Index, reading: Reading) -> Index:
    """Leaves out the pictures that we drew, and the control images that a pack of release 0.1 took in."""
    noted = index.remarks
    ours = {name: one for one in remarks.BY_MARK.values() for name in noted.names.pop(one, ())}
    noted.counts = {one: count for one, count in noted.counts.items() if one in noted.names}
    may_hold_side_images = reading.rules.checks_shards and (b"_controls/" in index.text or b"-condlabel" in index.text)
    if not (ours or may_hold_side_images):
        return index
    keys = [texts[0] for texts in index.all_texts()]
    has_photos = any(key not in ours and not GENERATED.fullmatch(key) for key in keys)
    reasons = {}
    for row, key in enumerate(keys):
        if key in ours and (has_photos or ours[key] != remarks.OUR_SAMPLE):
            reasons[row] = ours[key]
        elif may_hold_side_images and is_side_file(key):
            reasons[row] = remarks.PACKED_SIDE_IMAGE
    return index.without(reasons)


def open_folder(
    root: str, reading: Reading, cache: Cache, ranks: RankGroup, only: Collection[str] | None = None
) -> Source:
    index, home = pack_into_cache(root, reading, cache, ranks, only)
    index = _only_photos(index, reading)
    stored = []
    for one in index.shards:
        path = home / one["name"]
        remake = partial(remake_cached_shard, path, root, reading, only)
        stored.append(Shard(str(path), "the cache", Info(one["size"], ""), compressed=False, remake=remake))
    return Source(index, stored, np.arange(len(index), dtype=np.int32) // GROUP_SAMPLES)


def _read_index(found: Found) -> Index | None:
    if found.index is None:
        return None
    name = redact(found.index)
    try:
        index = read_index(found.index)
        rows = index.rows
        counts = [one["samples"] for one in index.shards]
        sound = (
            all(is_shard(one["name"]) and "/" not in one["name"] and one["samples"] >= 0 for one in index.shards)
            and sum(counts) == len(rows)
            and np.array_equal(rows["shard"], np.repeat(range(len(counts)), counts))
        )
        lengths = [index.reference_column("length"), *(index.column(file, "length") for file in PREFIXES)]
        if not sound or any((column > MAX_FILE_BYTES).any() for column in lengths):
            raise DamagedIndex
    except DamagedIndex:
        raise UserError(f"{name} is damaged. Run `pack` again, or delete it so that the shards are scanned.") from None
    except (FileNotFoundError, UserError):
        if found.all_indexed:
            raise
        return None  # Access to some shards need not cover the file beside them.
    return index


def _scan(wanted: Sequence[Shard], reading: Reading, cache: Cache, ranks: RankGroup) -> dict[str, Index]:
    """Each shard is scanned by one rank, once for all runs."""
    names = {one.name: name_of(VERSION, one.identity, one.name, reading.identity) for one in wanted}
    paths = {shard: cache.scans / f"{name}.index" for shard, name in names.items()}
    parts = {}

    def load() -> None:
        for name, path in paths.items():
            part = read_cached_index(path)
            if part is not None:
                parts[name] = part

    def scan(shard: Shard) -> tuple[str, Index]:
        shard.forget_copies(cache)  # Nothing could tell yet whether an old copy is sound.
        with shard.open(cache) as file:
            part = shards.scan(file, shard.name, shard.info.size, reading)
        write_atomic(paths[shard.name], part.to_bytes())
        return shard.name, part

    run_on_all(ranks, load)
    lacking = set().union(*ranks.gather(paths.keys() - parts.keys()))
    todo = [shard for shard in wanted if shard.name in lacking]
    if not todo:
        return parts
    size = gigabytes(sum(max(shard.info.size, 0) for shard in todo))
    log.info(f"Reading {counted(len(todo), 'shard')} ({size}) once, to index them. Later runs reuse the result.")
    # Decoding small images holds Python's lock, so more threads only pay where they wait for a server.
    threads = min(2 * cores(), 8) if is_url(todo[0].location) else min(max(cores() // 2, 1), 8)
    with Pool(threads) as pool, progress(len(todo), "Indexing", "shards") as shown:
        for name, part in rounds(ranks, pool.poll(scan, share_of(todo, ranks.rank, range(ranks.size)))):
            parts[name] = part
            if not paths[name].exists():
                with suppress(OSError):
                    write_atomic(paths[name], part.to_bytes())
            shown.update(1)
    return parts


def _check_packed_captions(pack: Index, reading: Reading, name: str, noted: remarks.Remarks) -> None:
    """A pack keeps the captions that it was packed with."""
    assumed = [names for remark, names in pack.remarks.names.items() if remark.what == remarks.NOT_UNICODE.what]
    if reading.rules.checks_shards and assumed and reading.caption_encoding != ASSUMED_ENCODING:
        raise UserError(
            f"{name} was packed from captions that are not Unicode, such as {assumed[0][0]}, and read them as "
            f"Windows-1252. If they were, set data.caption_encoding to {ASSUMED_ENCODING}. If not, run `pack` again "
            "with --caption_encoding."
        )
    if reading.rules.checks_shards and reading.caption_field not in (None, pack.notes.get("caption_field")):
        raise UserError(
            f"data.caption_field is {reading.caption_field}, but {name} keeps the captions that it was packed with. "
            "Run `pack` again with --caption_field, or set the key to null."
        )
    for key, value in {"caption_field": reading.caption_field, "caption_encoding": reading.caption_encoding}.items():
        if value not in (None, pack.notes.get(key)):
            what = f"Packs keep the captions that they were packed with, so data.{key} is unused"
            noted.add(name, Remark(what, f"Run `pack` again with --{key}.", is_unused_file=False))


def _stat_shards(root: str, locations: dict[str, str], ranks: RankGroup) -> dict[str, Info | None]:
    """Returns each shard's size and stamp by its name, or None if it is missing. All ranks get the same."""
    if not is_url(root):
        here = run_on_all(ranks, lambda: {name: _stat(location) for name, location in locations.items()})
        # Each node may have its own copy of a local folder, so the first rank's stamps stand for all.
        return ranks.gather(here)[0]
    mine = share_of(list(locations), ranks.rank, range(ranks.size))
    with Pool(2 * REQUESTS_AT_ONCE) as pool:
        return dict(rounds(ranks, pool.poll(lambda name: (name, _stat(locations[name])), mine)))


def _open_shards(found: Found, reading: Reading, cache: Cache, ranks: RankGroup) -> Source:
    ours = run_on_all(ranks, lambda: _read_index(found))
    listed = {one["name"]: (number, one) for number, one in enumerate(ours.shards)} if ours is not None else {}
    locations = {name: files.join(found.root, name) for name in listed} if found.all_indexed else {}
    locations.update(found.shards)
    infos = _stat_shards(found.root, locations, ranks)
    present = []
    for name, location in locations.items():
        info = infos[name]
        if info is not None:
            present.append(Shard(location, name, info, shards.is_compressed(name)))
    foreign = [one for one in present if one.name not in listed or listed[one.name][1]["size"] != one.info.size]
    scanned = _scan(foreign, reading, cache, ranks)

    if ours is not None and not foreign and [shard.name for shard in present] == list(listed):
        index = Index(ours.rows, ours.text, ours.shards, [], reference_rows=ours.reference_rows)
    else:
        parts = [
            ours.only_shard(listed[one.name][0]) if ours is not None and one.name not in scanned else scanned[one.name]
            for one in present
        ]
        index = Index.join(parts)
    for name in found.unused:
        index.remarks.add(name, remarks.BESIDE_SHARDS)
    counts = np.bincount(index.rows["shard"], minlength=len(present))
    usual = int(counts.max(initial=1))

    def expected(name: str) -> int:
        return listed[name][1]["samples"] if name in listed else usual

    kept = {shard.name: int(count) for shard, count in zip(present, counts, strict=True)}
    index.skipped = [
        skip._replace(images=max(expected(skip.key) - kept[skip.key], 1)) if skip.key in kept else skip
        for skip in index.skipped
    ]
    index.skipped += [Skip(name, "the shard is missing", expected(name)) for name in locations if name not in kept]
    ends = np.zeros(len(present), np.int64)
    for file in PREFIXES:
        np.maximum.at(ends, index.rows["shard"], index.column(file, "offset") + index.column(file, "length"))
    shards_of_references = np.repeat(index.rows["shard"], index.reference_counts)
    np.maximum.at(ends, shards_of_references, index.reference_column("offset") + index.reference_column("length"))
    for shard, about, end in zip(present, index.shards, ends.tolist(), strict=True):
        shard.compressed = about.get("compressed", False)
        shard.end = end
    if ours is not None:
        _check_packed_captions(ours, reading, redact(found.root), index.remarks)
        for remark in remarks.BY_MARK.values():
            for name in ours.remarks.names.get(remark, ()):
                index.remarks.add(name, remark)
    index = _only_photos(index, reading)
    if ours is None or foreign:
        return Source(index, present, index.rows["shard"])
    index.notes = {"folder": ours.notes.get("folder", "")}
    return Source(index, present, np.arange(len(index), dtype=np.int32) // GROUP_SAMPLES)


def open_source(location: str, key: str, reading: Reading, cache: Cache, ranks: RankGroup) -> Source:
    found = run_on_all(ranks, lambda: find(location, key, reading.other_folders, reading.subfolders))
    if len(set(ranks.gather(name_of(list(found.shards), found.is_folder)))) > 1:
        raise UserError(f"{key}: the ranks see different files in {redact(location)}. Give every node the same data.")
    if found.is_folder:
        return open_folder(found.root, reading, cache, ranks)
    for kind in [*reading.attachment_folders, *("reference" for _ in reading.reference_folders)]:
        raise UserError(f"{kind}_data goes with a folder of images, but {key} holds shards. Pack with --{kind}_data.")
    return _open_shards(found, reading, cache, ranks)


def unpaired(index: Index, wants_references: bool) -> str | None:
    """Where a source has references, this names the results that have none, and the references that have no result."""
    lone_references = index.remarks.names.get(remarks.NO_RESULT, [])
    if not (wants_references or lone_references or index.reference_counts.any()):
        return None
    lone_results = [index.texts(row)[0] for row in np.flatnonzero(index.reference_counts == 0)[:NAMES_KEPT]]
    lines = []
    for names, lack in ((lone_results, "no reference"), (lone_references, "no result")):
        if names:
            more = f" and {len(names) - _SKIPS_SHOWN:,} more" if len(names) > _SKIPS_SHOWN else ""
            lines.append(f"There is {lack} for {', '.join(names[:_SKIPS_SHOWN])}{more}.")
    if not lines:
        return None
    return (
        f"{' '.join(lines)} Name the reference of a.jpg a.png, or several a_0.png and a_1.png. Images that are no "
        "edits go into a subject of their own."
    )


def check_skips(
    skipped: Sequence[Skip], usable: int, allowed_share: float, key: str = "data.max_skipped_share"
) -> None:
    lost = sum(skip.images for skip in skipped)
    if not lost or (usable and lost / (usable + lost) <= allowed_share):
        return
    lines = [f"{lost:,} of {usable + lost:,} images cannot be used:"]
    lines += [f"  {skip.key}: {skip.reason}" for skip in skipped[:_SKIPS_SHOWN]]
    if len(skipped) > _SKIPS_SHOWN:
        lines.append(f"  and {len(skipped) - _SKIPS_SHOWN:,} more, which `lit-dreambooth inspect` lists")
    if usable:
        share = math.ceil(1000 * lost / (usable + lost)) / 1000  # Rounded up, so that this value is enough.
        lines.append(f"Repair or remove them, or set {key} to {share:g} or more to go on without them.")
    else:
        lines.append("Repair or remove them.")
    raise UserError("\n".join(lines))
