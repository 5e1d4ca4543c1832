"""Writing one WebDataset shard, and scanning one that anyone wrote. Member names are never used as paths."""

import gzip
import hashlib
import json
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, cast

from PIL.Image import Image

from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.limits import MAX_FILE_BYTES, MAX_SHARD_TEXT_BYTES, MAX_SIDECAR_BYTES, BadSample, check_size
from lit_dreambooth.data.sources import captions, files, metadata, references, remarks
from lit_dreambooth.data.sources.attachments import KINDS, attached_to
from lit_dreambooth.data.sources.folders import Entry, File
from lit_dreambooth.data.sources.index import IMAGE, PREFIXES, VERSION, Index, Member, Record, Reference, Skip
from lit_dreambooth.data.sources.naming import innermost_kohya_name, is_litter, is_side_file, printable, split_suffix
from lit_dreambooth.data.sources.reading import Reading
from lit_dreambooth.data.sources.references import Candidate
from lit_dreambooth.data.sources.remarks import Remark, Remarks
from lit_dreambooth.data.sources.stripping import stripped
from lit_dreambooth.errors import UserError
from lit_dreambooth.settings.data import MAX_REPEATS
from lit_dreambooth.storage import redact

if TYPE_CHECKING:
    from webdataset import TarWriter

OUR_FIELD = "lit_dreambooth"
"""This key of a sample's JSON holds what the index knows, so that a shard can be read without it."""
UNREADABLE = "cannot be read ("
"""This is in the reason for a skip that the system caused, which may pass with no change to the file."""
END_MARK_BYTES = 2 * tarfile.BLOCKSIZE
"""A tar ends with two blocks of zeros."""
_END_BLOCK = bytes(tarfile.BLOCKSIZE)
_GZIP_MARK = b"\x1f\x8b"


class Picture(NamedTuple):
    data: bytes
    suffix: str
    origin: bytes
    """This is the digest of the user's file."""


class Sample(NamedTuple):
    """A sample is an entry that has been read and found sound."""

    entry: Entry
    caption: str
    size: tuple[int, int]
    pictures: dict[str, Picture]
    """These are the image, which comes first, and its attachments."""
    remarks: Sequence[tuple[str, Remark]]
    """Each remark comes with the key of the file that it is about."""
    references: Sequence[tuple[Picture, tuple[int, int]]]
    """Each comes with its size."""


def member_stem(key: str) -> str:
    """WebDataset cuts a key at its first dot, so members are named by a hash, and the JSON holds the file's name."""
    return hashlib.sha256(key.encode()).hexdigest()[:20]


def _read(file: File, limit: int, what: str) -> bytes:
    try:
        return files.read(file.location, lambda size: check_size(size, limit, what))
    except OSError as error:
        raise BadSample(f"{what} {UNREADABLE}{error.strerror or error})") from None


def _examine_reference(data: bytes, name: str) -> decoding.Facts:
    try:
        return decoding.examine(data)
    except BadSample as error:
        raise BadSample(f"its reference {name} cannot be used: {error}") from None


def read_entry(entry: Entry, reading: Reading, strips: bool = False) -> Sample | Skip:
    """`strips` leaves out the images' metadata."""

    def sidecar(suffix: str, file: File) -> captions.Sidecar:
        folder, slash, _ = entry.key.rpartition("/")
        key = folder + slash + printable(files.split(file.location)[1])
        return captions.Sidecar(key, _read(file, MAX_SIDECAR_BYTES, f"its .{suffix} file"))

    def picture(data: bytes, facts: decoding.Facts, whole: Callable[[bytes], Image]) -> Picture:
        stored, suffix = stripped(data, facts, whole) if strips else (data, facts.suffix)
        return Picture(stored, suffix, decoding.digest(data))

    try:
        sidecars = {suffix: sidecar(suffix, file) for suffix, file in entry.sidecars.items()}
        caption = captions.read_caption(sidecars, entry.listed, reading)
        image = _read(entry.image, MAX_FILE_BYTES, "the file")
        facts = decoding.examine(image, reading.rules.checks_images)
        pictures = {IMAGE: picture(image, facts, decoding.whole)}
        for kind, file in entry.attachments.items():
            data = _read(file, MAX_FILE_BYTES, f"its {kind}")
            its_facts = KINDS[kind].examine(data, reading.checks(kind))
            KINDS[kind].check_shape(its_facts.size, facts.size)
            pictures[kind] = picture(data, its_facts, KINDS[kind].whole)
        its_references = []
        for file in entry.references:
            name = printable(redact(files.split(file.location)[1]))
            data = _read(file, MAX_FILE_BYTES, f"its reference {name}")
            its_facts = _examine_reference(data, name)
            its_references.append((picture(data, its_facts, decoding.whole), its_facts.size))
        ours = [(entry.key, remarks.BY_MARK[facts.mark])] if facts.mark in remarks.BY_MARK else []
        return Sample(entry, caption.text, facts.size, pictures, caption.remarks + ours, its_references)
    except BadSample as error:
        return Skip(entry.key, str(error))


def _add_member(writer: "TarWriter", stem: str, suffix: str, data: bytes) -> int:
    """Writes one member of a sample, and returns the offset of its data in the tar."""
    # Given a whole sample, TarWriter would sort its members, and the bytes would differ from earlier releases'.
    writer.write({"__key__": stem, suffix: data})
    padding = -len(data) % tarfile.BLOCKSIZE
    return writer.tarstream.offset - padding - len(data)


def _add_sample(writer: "TarWriter", sample: Sample) -> Record:
    entry = sample.entry
    stem = member_stem(entry.key)
    ours = {"version": VERSION, "repeats": entry.repeats, "prompt": entry.prompt}
    members = {}
    for name, (data, suffix, origin) in sample.pictures.items():
        offset = _add_member(writer, stem, suffix if name == IMAGE else f"{name}.{suffix}", data)
        members[name] = Member(offset, len(data), decoding.digest(data), origin)
        if origin != members[name].digest:
            ours[f"{PREFIXES[name]}origin"] = origin.hex()
    its_references = []
    for place, ((data, suffix, origin), size) in enumerate(sample.references):
        name = references.member_name(place)
        offset = _add_member(writer, stem, f"{name}.{suffix}", data)
        its_references.append(Reference(size, Member(offset, len(data), decoding.digest(data), origin)))
        ours[f"{name}_origin"] = origin.hex()
    if sample.caption:
        _add_member(writer, stem, "txt", sample.caption.encode())
    width, height = sample.size
    about = {"file_name": entry.key, "width": width, "height": height, OUR_FIELD: ours}
    _add_member(writer, stem, "json", json.dumps(about).encode())
    return Record(entry.key, sample.caption, entry.prompt, entry.repeats, sample.size, members, its_references)


def write(samples: Iterable[Sample | Skip], target: BinaryIO, name: str) -> Index:
    """Writes the samples as a shard into the empty file `target`, and returns the shard's index.

    The same samples give the same tar, bit for bit.
    """
    from webdataset import TarWriter  # It imports torch, which `pack --help` must not wait for.

    records = []
    skipped = []
    noted = Remarks()
    with TarWriter(target, user="", group="", mode=0o644, mtime=0, compress=False, encoder=False) as writer:
        for sample in samples:
            if isinstance(sample, Skip):
                skipped.append(sample)
                continue
            for file, remark in sample.remarks:
                noted.add(file, remark)
            records.append(_add_sample(writer, sample))
        size = writer.tarstream.offset + END_MARK_BYTES
    # tarfile pads a tar to a multiple of 10 KiB. A file appended within that padding would not change the size, which
    # is how `Destination` sees that a shard holds something of the user's.
    target.truncate(size)
    index = Index.of_shard({"name": name, "size": size}, records, skipped)
    return replace(index, remarks=noted)


def is_compressed(name: str) -> bool:
    return name.lower().endswith((".gz", ".tgz"))


class _Watched:
    """tarfile ends silently where a tar is cut between members, and reads a header of any claimed size."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.seek = file.seek
        self.tell = file.tell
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


def _as_packed(record: Record, about: dict[str, Any]) -> Record:
    """Gives the record with what `pack` noted in the sample's JSON."""
    ours = about[OUR_FIELD]
    repeats = ours.get("repeats", 1)
    if not isinstance(repeats, int) or not 1 <= repeats <= MAX_REPEATS:
        raise BadSample(f"its repeats are {repeats!r}, not a count from 1 to {MAX_REPEATS:,}")

    def with_origin(member: Member, prefix: str) -> Member:
        noted = re.fullmatch(r"[0-9a-f]{32}", str(ours.get(f"{prefix}origin")))
        return member._replace(origin=bytes.fromhex(noted[0])) if noted else member

    return record._replace(
        key=printable(str(about.get("file_name", record.key)).replace("\0", "")),
        prompt=captions.clean(ours.get("prompt")),
        repeats=repeats,
        members={name: with_origin(record.members.get(name, Member()), prefix) for name, prefix in PREFIXES.items()},
        references=[
            Reference(size, with_origin(member, f"{references.member_name(place)}_"))
            for place, (size, member) in enumerate(record.references)
        ],
    )


class _Seen(NamedTuple):
    """This is a picture in a shard."""

    path: str
    member: Member
    size: tuple[int, int] | BadSample


class _Scan:
    """Members are matched by name once all are seen, since a tar of a folder has them in any order."""

    def __init__(self, name: str, reading: Reading) -> None:
        self.name = name
        self.reading = reading
        self.rules = reading.rules
        self.suffixes = captions.suffixes(reading.caption_field)
        self.images: list[_Seen] = []
        self.attachments: dict[tuple[str, str], _Seen] = {}
        """These are by their kind and their image's stem."""
        self.references: dict[str, list[Candidate[_Seen]]] = {}
        """These are by their result's stem. A result takes its own out."""
        self.sidecars: dict[str, bytes | BadSample] = {}
        self.listed: dict[str, Any] = {}
        self._offered: dict[str, Any] = {}
        """These captions are from metadata.json and metadata.parquet."""
        self._unreadable: dict[str, metadata.Unreadable] = {}
        self._counts: Counter[str] = Counter()
        self._marks: dict[str, Remark] = {}
        self.remarks = Remarks()
        self._text_bytes = 0
        self._matched: set[str] = set()
        """These captions and attachments have been taken by an image."""

    def _remark(self, path: str, remark: Remark) -> None:
        self.remarks.add(f"{self.name}/{path}", remark)

    def take(self, member: tarfile.TarInfo, source: _Watched) -> None:
        path = printable(member.name).removeprefix("./")
        if member.isdir() or any(is_litter(part) for part in path.split("/") if part.strip(".")):
            return
        stem, suffix = split_suffix(path)
        base = path.rpartition("/")[2].lower()
        is_image_or_caption = suffix in (*decoding.SUFFIXES, *self.suffixes)
        if is_side_file(path) and (self.rules.skips_control_images or not is_image_or_caption):
            return
        self._counts[path] += 1
        if suffix in decoding.SUFFIXES:
            self._take_image(path, member, source)
        elif member.isreg() and base in metadata.METADATA_FILES:
            self._take_metadata(path, member, source)
        elif member.isreg() and base in metadata.OPTIONAL_FILES and self.rules.checks_metadata:
            metadata.size_check(f"{self.name}/{path}")(member.size)
            self.sidecars[path] = source.content(member)
        elif member.isreg() and any(path.lower().endswith(f".{end}") for end in self.suffixes):
            self._take_sidecar(stem, suffix, member, source)
        elif base in metadata.OPTIONAL_FILES:
            self._remark(path, remarks.NOT_READ_WHEN_BEGUN)
        elif member.isreg() and suffix in captions.TEXT_SUFFIXES:
            self._remark(path, remarks.OUTRANKED)
        else:
            self._remark(path, remarks.UNKNOWN)

    def _take_image(self, path: str, member: tarfile.TarInfo, source: _Watched) -> None:
        place = Member()
        size: tuple[int, int] | BadSample
        attached = attached_to(split_suffix(path)[0])
        result = references.named_after(split_suffix(path)[0]) if self.rules.reads_references else None
        try:
            if not member.isreg() or member.issparse():
                raise BadSample("it is a link or a special file, not the image; make the tar with --dereference")
            check_size(member.size, MAX_FILE_BYTES, "the file")
            data = source.content(member)
            if attached:
                kind, _ = attached
                facts = KINDS[kind].examine(data, self.reading.checks(kind))
            elif result:
                facts = _examine_reference(data, path)
            else:
                facts = decoding.examine(data, self.rules.checks_images)
            size = facts.size
            if facts.mark in remarks.BY_MARK:
                self._marks[path] = remarks.BY_MARK[facts.mark]
            place = Member(member.offset_data, len(data), decoding.digest(data))
        except BadSample as error:
            size = BadSample(str(error))  # Without the traceback, which holds the image.
        if result:
            stem, number = result
            self.references.setdefault(stem, []).append(Candidate(path, number, _Seen(path, place, size)))
            return
        if not attached:
            self.images.append(_Seen(path, place, size))
            return
        if attached in self.attachments:
            self._remark(self.attachments[attached].path, remarks.OUTRANKED)
        self.attachments[attached] = _Seen(path, place, size)

    def _take_sidecar(self, stem: str, suffix: str, member: tarfile.TarInfo, source: _Watched) -> None:
        try:
            check_size(member.size, MAX_SIDECAR_BYTES, f"its .{suffix} file")
        except BadSample as error:
            self.sidecars[f"{stem}.{suffix}"] = error
            return
        self._text_bytes += member.size
        if self._text_bytes > MAX_SHARD_TEXT_BYTES:
            raise UserError(
                f"The caption and JSON files in {self.name} are above the limit of "
                f"{MAX_SHARD_TEXT_BYTES // 2**20:,} MiB in all. Split it into smaller shards."
            )
        self.sidecars[f"{stem}.{suffix}"] = source.content(member)

    def _rows(self, path: str, data: bytes) -> dict[str, Any]:
        name = f"{self.name}/{path}"
        table = metadata.read_table(data, name, self.reading)
        if table.is_assumed:
            self._remark(path, remarks.NOT_UNICODE)
        folder, slash, _ = path.rpartition("/")
        listed: dict[str, Any] = {}
        for file, text in table.rows:
            key = folder + slash + printable(file).removeprefix("./")
            if self.rules.checks_metadata and listed.get(key, text) != text:
                raise UserError(f"{name} gives {key} a second, different caption. Keep one of them.")
            listed[key] = text
        if all(text in (None, "") for text in listed.values()):
            self._remark(path, remarks.METADATA_WITH_NO_CAPTION)
        return listed

    def _take_metadata(self, path: str, member: tarfile.TarInfo, source: _Watched) -> None:
        metadata.size_check(f"{self.name}/{path}")(member.size)
        self.listed.update(self._rows(path, source.content(member)))

    def read_optional_metadata(self) -> None:
        """Call it once all members are seen, since metadata.json may be the caption of metadata.png."""
        stems = {split_suffix(path)[0] for path, _, _ in self.images}
        for path, data in self.sidecars.items():
            folder, slash, base = path.rpartition("/")
            if base.lower() not in metadata.OPTIONAL_FILES or split_suffix(path)[0] in stems:
                continue
            assert isinstance(data, bytes)
            self._matched.add(path)
            try:
                self._offered.update(self._rows(path, data))
            except metadata.TooLarge:
                raise
            except UserError as error:
                self._remark(path, metadata.cannot_be_read(error))
                if isinstance(error, metadata.Unreadable):
                    self._unreadable[folder + slash] = error

    def _listed_for(self, path: str, stems: Sequence[str], sidecars: Collection[str]) -> Any:
        if self.listed.get(path) or set(sidecars) - {"json"}:
            return self.listed.get(path)
        offered = next((self._offered[stem] for stem in stems if stem in self._offered), None)
        for folder, error in self._unreadable.items():
            if path.startswith(folder) and not (offered or sidecars):
                raise metadata.lacks_caption(path, error)
        return offered

    def _sidecar_names(self, stems: Sequence[str]) -> dict[str, str]:
        """Returns the names of an image's sidecar files, by suffix."""
        names = {}
        for end in self.suffixes:
            name = next((f"{stem}.{end}" for stem in stems if f"{stem}.{end}" in self.sidecars), None)
            if name is not None:
                names[end] = name
        return names

    def record(self, path: str, image: Member, size: tuple[int, int] | BadSample) -> Record:
        folder, slash, base = path.rpartition("/")
        stems = (path, split_suffix(path)[0], folder + slash + base.partition(".")[0])
        names = self._sidecar_names(stems)
        attachments = {}
        for kind in KINDS:
            if seen := next(filter(None, (self.attachments.get((kind, stem)) for stem in stems)), None):
                attachments[kind] = seen
        companions = [*(seen.path for seen in attachments.values()), *names.values()]
        self._matched.update(companions)
        candidates = next((self.references.pop(stem) for stem in stems if stem in self.references), [])
        if isinstance(size, BadSample):
            raise size
        for name in (path, *companions) if self.rules.checks_shards else ():
            if self._counts[name] > 1:
                raise BadSample(f"the shard holds {name} {self._counts[name]} times; give each file a name of its own")
        sidecars = {}
        for end, name in names.items():
            content = self.sidecars[name]
            if isinstance(content, BadSample):
                raise content
            sidecars[end] = captions.Sidecar(f"{self.name}/{name}", content)
        members = {IMAGE: image}
        for kind, seen in attachments.items():
            if isinstance(seen.size, BadSample):
                raise seen.size
            KINDS[kind].check_shape(seen.size, size)
            members[kind] = seen.member
        references.check_count(len(candidates))
        its_references = []
        for seen in references.in_order(candidates):
            if isinstance(seen.size, BadSample):
                raise seen.size
            its_references.append(Reference(seen.size, seen.member))
        record = Record(printable(f"{self.name}/{path}"), "", "", 1, size, members, its_references)
        has_our_field = "json" in sidecars and OUR_FIELD.encode() in sidecars["json"].data
        about = captions.parse_json(sidecars["json"].data) if has_our_field else {}
        listed = self._listed_for(path, stems, sidecars)
        if isinstance(about.get(OUR_FIELD), dict):
            # `pack` writes UTF-8, whatever the captions were read as.
            caption = captions.read_caption(sidecars, listed, replace(self.reading, caption_encoding=None))
            record = _as_packed(record, about)
        else:
            caption = captions.read_caption(sidecars, listed, self.reading)
            for key, remark in caption.remarks:
                if remark != remarks.OUTRANKED:  # WebDataset's tools put JSON beside every caption.
                    self.remarks.add(key, remark)
            repeats, prompt = innermost_kohya_name(folder)
            record = record._replace(prompt=prompt, repeats=repeats)
        if path in self._marks:
            self.remarks.add(record.key, self._marks[path])
        return record._replace(caption=caption.text)

    def note_the_rest(self) -> None:
        """Notes what no image has taken. Call it once every image has been recorded."""
        for path in (*self.sidecars, *(seen.path for seen in self.attachments.values())):
            if path not in self._matched:
                is_metadata = path.rpartition("/")[2].lower() in metadata.OPTIONAL_FILES
                self._remark(path, remarks.NOT_READ_WHEN_BEGUN if is_metadata else remarks.NO_IMAGE)
        for candidates in self.references.values():
            for candidate in candidates:
                self._remark(candidate.name, remarks.NO_RESULT)
        for path in sorted(self.listed.keys() - {image.path for image in self.images}):
            self._remark(path, remarks.ROW_WITH_NO_IMAGE)


def scan(file: BinaryIO, name: str, size: int, reading: Reading) -> Index:
    """Indexes a shard in one pass. What precedes any damage is kept, and the damage is the last skip."""
    found = _Scan(name, reading)
    compressed = file.read(len(_GZIP_MARK)) == _GZIP_MARK
    file.seek(0)
    plain = cast(BinaryIO, gzip.GzipFile(fileobj=file, mode="rb")) if compressed else file
    source = _Watched(plain)
    damage = None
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
    if reading.rules.checks_metadata:
        found.read_optional_metadata()
    records = []
    skipped = []
    for path, image, image_size in found.images:
        try:
            records.append(found.record(path, image, image_size))
        except BadSample as error:
            skipped.append(Skip(f"{name}/{path}", str(error)))
    if damage:
        skipped.append(damage)
    shard = {"name": name, "size": size, "compressed": compressed, "damaged": damage is not None}
    found.note_the_rest()
    return replace(Index.of_shard(shard, records, skipped), remarks=found.remarks)
