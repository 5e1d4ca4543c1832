"""Writing one WebDataset shard, and scanning one that anyone wrote. Member names are never used as paths."""

import gzip
import hashlib
import json
import tarfile
import zlib
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple, cast

from lit_dreambooth.data import captions, files, images
from lit_dreambooth.data.folders import Entry, File, is_litter, kohya_name, masked_stem, printable, split_suffix
from lit_dreambooth.data.index import VERSION, Index, Member, Record, Skip
from lit_dreambooth.data.limits import MAX_FILE_BYTES, MAX_REPEATS, MAX_SIDECAR_BYTES, BadSample, check_size

OUR_FIELD = "lit_dreambooth"
"""In a sample's JSON: what the index knows, so that a shard can be read without it."""
_END_BLOCK = bytes(tarfile.BLOCKSIZE)


class Sample(NamedTuple):
    """An entry that has been read and found sound."""

    entry: Entry
    caption: str
    image: bytes
    facts: images.Facts
    mask: bytes
    mask_suffix: str


def _read(file: File, limit: int, what: str) -> bytes:
    try:
        check_size((file.info or files.stat(file.location)).size, limit, what)
        return files.read(file.location)
    except OSError as error:
        raise BadSample(f"{what} cannot be read ({error.strerror or error})") from None


def read_entry(entry: Entry, caption_field: str | None) -> Sample | Skip:
    try:
        sidecars = {end: _read(file, MAX_SIDECAR_BYTES, f"its .{end} file") for end, file in entry.sidecars.items()}
        caption = captions.choose(sidecars, caption_field, entry.listed)
        image = _read(entry.image, MAX_FILE_BYTES, "the file")
        facts = images.examine(image)
        if entry.mask is None:
            return Sample(entry, caption, image, facts, b"", "")
        mask = _read(entry.mask, MAX_FILE_BYTES, "its mask")
        return Sample(entry, caption, image, facts, mask, images.check_mask(mask, facts.size).suffix)
    except BadSample as error:
        return Skip(entry.key, str(error))


def write(samples: Iterable[Sample | Skip], target: BinaryIO, name: str) -> Index:
    """Images keep their bytes. The same samples give the same tar, bit for bit."""
    records, skipped = [], []

    def add(member: str, data: bytes) -> int:
        header = tarfile.TarInfo(member)
        header.size = len(data)
        target.write(header.tobuf(tarfile.USTAR_FORMAT))
        offset = target.tell()
        target.writelines((data, bytes(-len(data) % tarfile.BLOCKSIZE)))
        return offset

    def add_image(member: str, data: bytes) -> Member:
        return Member(add(member, data), len(data), images.digest(data))

    for sample in samples:
        if isinstance(sample, Skip):
            skipped.append(sample)
            continue
        entry, (size, suffix) = sample.entry, sample.facts
        # WebDataset cuts a key at its first dot, so the file's own name goes in the JSON.
        key = hashlib.sha256(entry.key.encode()).hexdigest()[:20]
        image = add_image(f"{key}.{suffix}", sample.image)
        mask = add_image(f"{key}.mask.{sample.mask_suffix}", sample.mask) if sample.mask else Member()
        if sample.caption:
            add(f"{key}.txt", sample.caption.encode())
        ours = {"version": VERSION, "repeats": entry.repeats, "prompt": entry.prompt}
        about = {"file_name": entry.key, "width": size[0], "height": size[1], OUR_FIELD: ours}
        add(f"{key}.json", json.dumps(about).encode())
        records.append(Record(entry.key, sample.caption, entry.prompt, entry.repeats, size, image, mask))
    target.write(2 * _END_BLOCK)
    return Index.of_shard({"name": name, "size": target.tell()}, records, skipped)


def is_compressed(name: str) -> bool:
    return name.lower().endswith((".gz", ".tgz"))


class _Watched:
    """tarfile ends silently where a tar is cut between members, and reads a header of any claimed size."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.seek, self.tell = file.seek, file.tell
        self.limit = MAX_SIDECAR_BYTES
        self.at_end_mark = False

    def read(self, size: int) -> bytes:
        check_size(size, self.limit, "a header")
        data = self._file.read(size)
        self.at_end_mark = data == _END_BLOCK
        return data

    def content(self, member: tarfile.TarInfo) -> bytes:
        self.seek(member.offset_data)
        data = self._file.read(member.size)
        if len(data) < member.size:
            raise EOFError("it ends inside a file")
        return data


class _Scan:
    """Members are matched by name once all are seen, since a tar of a folder has them in any order."""

    def __init__(self, name: str, caption_field: str | None) -> None:
        self.name, self.caption_field = name, caption_field
        self.suffixes = captions.suffixes(caption_field)
        self.images: list[tuple[str, Member, tuple[int, int] | BadSample]] = []
        self.masks: dict[str, tuple[Member, tuple[int, int] | BadSample]] = {}
        self.sidecars: dict[str, bytes | BadSample] = {}
        self.listed: dict[str, Any] = {}

    def take(self, member: tarfile.TarInfo, source: _Watched) -> None:
        path = printable(member.name).removeprefix("./")
        if member.isdir() or any(is_litter(part) for part in path.split("/") if part.strip(".")):
            return
        stem, suffix = split_suffix(path)
        folder, slash, base = path.rpartition("/")
        if suffix in images.SUFFIXES:
            place = Member()
            size: tuple[int, int] | BadSample
            try:
                if not member.isreg() or member.issparse():
                    raise BadSample("it is a link or a special file, not the image; make the tar with --dereference")
                check_size(member.size, MAX_FILE_BYTES, "the file")
                data = source.content(member)
                place, size = Member(member.offset_data, len(data), images.digest(data)), images.examine(data).size
            except BadSample as error:
                size = BadSample(str(error))  # Without the traceback, which holds the image.
            if (owner := masked_stem(stem)) is None:
                self.images.append((path, place, size))
            else:
                self.masks[owner] = place, size
        elif member.isreg() and base.lower() in captions.METADATA_FILES:
            check_size(member.size, MAX_FILE_BYTES, base)
            rows = captions.read_metadata(source.content(member), f"{self.name}/{path}", self.caption_field)
            self.listed.update({folder + slash + printable(file).removeprefix("./"): text for file, text in rows})
        elif member.isreg() and any(path.lower().endswith(f".{end}") for end in self.suffixes):
            try:
                check_size(member.size, MAX_SIDECAR_BYTES, f"its .{suffix} file")
                self.sidecars[f"{stem}.{suffix}"] = source.content(member)
            except BadSample as error:
                self.sidecars[f"{stem}.{suffix}"] = error

    def record(self, path: str, image: Member, size: tuple[int, int] | BadSample) -> Record:
        if isinstance(size, BadSample):
            raise size
        folder, slash, base = path.rpartition("/")
        stems = (path, split_suffix(path)[0], folder + slash + base.partition(".")[0])
        sidecars = {}
        for end in self.suffixes:
            found = next((self.sidecars[name] for stem in stems if (name := f"{stem}.{end}") in self.sidecars), None)
            if isinstance(found, BadSample):
                raise found
            if found is not None:
                sidecars[end] = found
        mask, mask_size = next((self.masks[stem] for stem in stems if stem in self.masks), (Member(), size))
        if isinstance(mask_size, BadSample):
            raise BadSample(f"its mask cannot be used: {mask_size}")
        images.check_same_shape(mask_size, size)
        caption = captions.choose(sidecars, self.caption_field, self.listed.get(path))
        key = f"{self.name}/{path}"
        repeats, prompt = next(filter(None, map(kohya_name, folder.split("/")[::-1])), (1, ""))
        if OUR_FIELD.encode() in sidecars.get("json", b""):
            about = captions.parse_json(sidecars["json"])
            if isinstance(ours := about.get(OUR_FIELD), dict):
                key = str(about.get("file_name", key)).replace("\0", "")
                repeats, prompt = ours.get("repeats", 1), captions.clean(ours.get("prompt"))
                if not isinstance(repeats, int) or not 1 <= repeats <= MAX_REPEATS:
                    raise BadSample(f"its repeats are {repeats!r}, not a count from 1 to {MAX_REPEATS:,}")
        return Record(printable(key), caption, prompt, repeats, size, image, mask)


def scan(file: BinaryIO, name: str, size: int, caption_field: str | None) -> Index:
    """One pass over a shard. What precedes any damage is kept, and the damage is the last skip."""
    found = _Scan(name, caption_field)
    compressed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    plain = cast(BinaryIO, gzip.GzipFile(fileobj=file, mode="rb")) if compressed else file
    source, damage = _Watched(plain), None
    try:
        with tarfile.open(fileobj=cast(BinaryIO, source), mode="r:") as tar:
            for member in iter(tar.next, None):
                if compressed:
                    # Passing over a member means unpacking it, however large.
                    check_size(member.size, MAX_FILE_BYTES, printable(member.name))
                found.take(member, source)
        if not source.at_end_mark:
            raise EOFError("it has no end mark")
        if compressed:
            plain.read(MAX_SIDECAR_BYTES)  # gzip checks its sum at the end.
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error, BadSample) as error:
        # The last image may have lost its caption.
        del found.images[-1:]
        damage = Skip(name, f"the shard is cut off or damaged after {len(found.images)} images ({error})")
    records, skipped = [], []
    for path, image, image_size in found.images:
        try:
            records.append(found.record(path, image, image_size))
        except BadSample as error:
            skipped.append(Skip(f"{name}/{path}", str(error)))
    shard = {"name": name, "size": size, "compressed": compressed, "damaged": damage is not None}
    return Index.of_shard(shard, records, skipped + ([damage] if damage else []))
