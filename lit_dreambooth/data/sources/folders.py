"""Finding the images in a folder, and the captions, attachments, references and repeats that go with each."""

import os
import posixpath
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.sources import captions, files, metadata, references, remarks
from lit_dreambooth.data.sources.attachments import KINDS, attached_to
from lit_dreambooth.data.sources.files import Info, Listing
from lit_dreambooth.data.sources.index import Skip
from lit_dreambooth.data.sources.naming import (
    innermost_kohya_name,
    is_litter,
    is_shard,
    is_side_file,
    printable,
    split_suffix,
)
from lit_dreambooth.data.sources.reading import Reading
from lit_dreambooth.data.sources.references import Candidate, ReferenceFolder
from lit_dreambooth.data.sources.remarks import Remark, Remarks
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import is_url, redact

_MAX_DEPTH = 32
# A camera saves the raw file, and a phone the moving picture, under the photo's own name.
_TWIN_SUFFIXES = decoding.UNREADABLE_SUFFIXES | {"mov"}


class File(NamedTuple):
    location: str
    info: Info | None


class Entry(NamedTuple):
    """An image that has been found, but not read."""

    key: str
    image: File
    sidecars: dict[str, File]
    listed: Any
    """This is the caption that a metadata file gives."""
    attachments: dict[str, File]
    repeats: int
    prompt: str
    references: list[File]


def walk(
    root: str,
    leave_out: frozenset[str] = frozenset(),
    on_left_out: Callable[[str, Remark], None] = lambda prefix, why: None,
    subfolders: bool = True,
) -> Iterator[tuple[str, str, Listing]]:
    """Yields each folder's path from the root (with a closing slash), its location and its listing, in a fixed order.

    `on_left_out` is told of the folder of a training run, and of each subfolder where those are not read.
    """

    def identity(location: str) -> str:
        return location if is_url(location) else os.path.realpath(location)

    def visit(prefix: str, location: str, above: frozenset[str]) -> Iterator[tuple[str, str, Listing]]:
        listing = files.list_folder(location)
        is_run = "config.yaml" in listing.files and {"samples", "checkpoints"} & set(listing.folders)
        if prefix and is_run:
            on_left_out(prefix, remarks.RUN_FOLDER)
            return
        yield prefix, location, listing
        for name in sorted(listing.folders, key=printable):
            inner = files.join(location, name)
            if is_litter(name) or identity(inner) in above:
                continue
            if not subfolders:
                on_left_out(f"{printable(name)}/", remarks.SUBFOLDER)
                continue
            if prefix.count("/") >= _MAX_DEPTH:
                raise UserError(f"{redact(inner)} is nested over {_MAX_DEPTH} deep. Remove the link that loops.")
            yield from visit(f"{prefix}{printable(name)}/", inner, above | {identity(inner)})

    return visit("", root, frozenset(map(identity, {root, *leave_out})))


def why_unused(location: str, name: str) -> Remark:
    """Says why a file that is neither a caption nor an attachment is not used."""
    if not is_url(location) and not os.path.exists(location):
        return remarks.DANGLING
    return remarks.SHARD_AMONG_IMAGES if is_shard(name) else remarks.UNKNOWN


class _Companions:
    """The files of one folder that belong to an image, found by its name in any case."""

    def __init__(self, prefix: str, location: str, listing: Listing, reading: Reading) -> None:
        self.prefix = prefix
        self.location = location
        self._listing = listing
        self._by_lower_case: dict[str, str] = {}
        self._taken: set[str] = set()
        self.attachments: dict[str, dict[str, str]] = {kind: {} for kind in KINDS}
        """For each kind, these are the files' names by their images' stems."""
        self.references: dict[str, list[Candidate[File]]] = {}
        """These are by their results' stems, in lower case. A result takes its own out."""
        self.images: list[str] = []
        for name in listing.files:
            stem, suffix = split_suffix(name)
            is_control_image = suffix in decoding.SUFFIXES and is_side_file(prefix + name)
            if is_litter(name) or (is_control_image and reading.rules.skips_control_images):
                continue
            if suffix not in decoding.SUFFIXES:
                folded = printable(name).lower()
                if folded != name:
                    self._by_lower_case[folded] = name
                continue
            if attached := attached_to(stem):
                kind, owner = attached
                self.attachments[kind][printable(owner)] = name
            elif reading.rules.reads_references and (named := references.named_after(printable(stem))):
                owner, number = named
                self.references.setdefault(owner.lower(), []).append(
                    Candidate(printable(name), number, self.take(name))
                )
            else:
                self.images.append(name)
        self.images.sort(key=printable)

    @cached_property
    def stems(self) -> set[str]:
        """These are the images', in lower case."""
        return {printable(split_suffix(name)[0]).lower() for name in self.images}

    def take(self, name: str) -> File:
        self._taken.add(name)
        return File(files.join(self.location, name), self._listing.files[name])

    def find(self, *names: str) -> File | None:
        for name in names:
            folded = printable(name).lower()
            for candidate in (name, folded, self._by_lower_case.get(folded)):
                if candidate in self._listing.files:
                    return self.take(candidate)
        return None

    def rest(self) -> list[str]:
        """Returns the names that nothing has taken, less other programs' side files."""
        names = [*(self._listing.files.keys() - self._taken), *self._listing.special]
        return sorted(name for name in names if not is_side_file(self.prefix + name))


class ImageFolder:
    """Iterating over an ImageFolder gives its entries. `skipped` and `remarks` are whole once that has ended."""

    def __init__(self, root: str, reading: Reading) -> None:
        self.root = root
        self.reading = reading
        self.skipped: list[Skip] = []
        self.remarks = Remarks()
        self._listed: dict[str, Any] = {}
        """These captions from metadata.jsonl and metadata.csv are not yet claimed by an image."""
        self._offered: dict[str, tuple[str, Any]] = {}
        """These unclaimed captions are from metadata.json and metadata.parquet, each with that file's key."""
        self._unreadable: dict[str, metadata.Unreadable] = {}
        """This says, by its folder, why such a file could not be read."""
        self._apart: dict[tuple[str, str], File] = {}
        """These are the files in the attachments' own folders, by kind and by their path without its suffix."""
        self._unmatched: dict[File, tuple[str, Remark]] = {}
        """This is what to say of each of those that no image has taken."""
        self._reference_folders: list[ReferenceFolder[File]] = []

    def __iter__(self) -> Iterator[Entry]:
        for kind, folder in self.reading.attachment_folders.items():
            self._read_attachment_folder(kind, folder)
        self._reference_folders = list(map(self._read_reference_folder, self.reading.reference_folders))
        suffixes = captions.suffixes(self.reading.caption_field)
        folders = walk(self.root, self.reading.other_folders, self.remarks.add, self.reading.subfolders)
        for prefix, location, listing in folders:
            here = _Companions(prefix, location, listing, self.reading)
            self._read_metadata(here)
            repeats, prompt = innermost_kohya_name(prefix)
            for name in here.images:
                stem = split_suffix(name)[0]
                key = prefix + printable(name)
                sidecars = {}
                for suffix in suffixes:
                    file = here.find(f"{name}.{suffix}", f"{stem}.{suffix}")
                    if file:
                        sidecars[suffix] = file
                listed = self._claim(key, has_caption_file=bool(sidecars.keys() - {"json"}))
                if not (sidecars or listed):
                    self._refuse_lost_caption(key)
                image, attachments = here.take(name), self._attachments(here, name)
                try:
                    its_references = self._references(here, name)
                except BadSample as error:
                    self.skipped.append(Skip(key, str(error)))
                    continue
                yield Entry(key, image, sidecars, listed, attachments, repeats, prompt, its_references)
            self._note_the_rest(here)
        self._note_the_unclaimed()

    def _refuse_lost_caption(self, key: str) -> None:
        for prefix, error in self._unreadable.items():
            if key.startswith(prefix):
                raise metadata.lacks_caption(key, error)

    def _attachments(self, here: _Companions, name: str) -> dict[str, File]:
        stem = printable(split_suffix(name)[0])
        found = {}
        for kind, names in here.attachments.items():
            if beside := names.get(printable(name)) or names.get(stem):
                found[kind] = here.take(beside)
            elif apart := self._apart.get((kind, here.prefix + stem)) or self._apart.get((kind, stem)):
                found[kind] = apart
                self._unmatched.pop(apart, None)
        return found

    def _references(self, here: _Companions, name: str) -> list[File]:
        if not (here.references or self._reference_folders):
            return []
        stem = printable(split_suffix(name)[0])
        beside = here.references.pop(printable(name).lower(), None) or here.references.pop(stem.lower(), [])
        apart = references.take_from_each(self._reference_folders, here.prefix, stem, here.stems)
        if beside and apart:
            raise BadSample(f"it has a reference in a folder of references, and {beside[0].name} too; keep one")
        references.check_count(len(apart or beside))
        return apart or references.in_order(beside)

    def _claim(self, key: str, has_caption_file: bool) -> Any:
        if not self._listed and not self._offered:
            return None
        spellings = (key, key.lower(), split_suffix(key)[0])
        listed = next((self._listed.pop(one) for one in spellings if one in self._listed), None)
        offer = next((self._offered.pop(one) for one in spellings if one in self._offered), None)
        if offer is None:
            return listed
        table, caption = offer
        if listed or has_caption_file:
            self.remarks.add(f"{table}: {key}", remarks.OUTRANKED_ROW)
            return listed
        return caption

    def _rows(self, here: _Companions, file: File) -> Iterator[tuple[str, Any]]:
        """Yields each row of a metadata file as an image's key and its caption."""
        name = redact(file.location)
        try:
            data = files.read(file.location, metadata.size_check(name))
        except OSError as error:
            raise UserError(f"Cannot read {name}: {error.strerror or error}. Restore it or remove it.") from None
        table = metadata.read_table(data, name, self.reading)
        key = here.prefix + files.split(file.location)[1]
        if table.is_assumed:
            self.remarks.add(key, remarks.NOT_UNICODE)
        has_captions = False
        for path, caption in table.rows:
            has_captions |= caption not in (None, "")
            yield posixpath.normpath(here.prefix + printable(path)).removeprefix(f"{printable(self.root)}/"), caption
        if not has_captions:
            self.remarks.add(key, remarks.METADATA_WITH_NO_CAPTION)

    def _read_metadata(self, here: _Companions) -> None:
        for file in filter(None, map(here.find, metadata.METADATA_FILES)):
            for key, caption in self._rows(here, file):
                if self._listed.setdefault(key, caption) != caption:
                    name = redact(file.location)
                    raise UserError(f"{name} gives {key} a second, different caption. Keep one of them.")
        # These may be another program's, or the caption file of metadata.png.
        if "metadata" in here.stems:
            return
        for file in filter(None, map(here.find, metadata.OPTIONAL_FILES)):
            self._read_optional_metadata(here, file)

    def _read_optional_metadata(self, here: _Companions, file: File) -> None:
        """Reads metadata.json or metadata.parquet. A bad one stops a run only where an image has no other caption."""
        table = here.prefix + files.split(file.location)[1]
        if not self.reading.rules.reads_optional_metadata:
            self.remarks.add(table, remarks.NOT_READ_WHEN_BEGUN)
            return
        try:
            rows = list(self._rows(here, file))
        except metadata.TooLarge:
            raise
        except UserError as error:
            self.remarks.add(table, metadata.cannot_be_read(error))
            if self.reading.rules.checks_metadata and isinstance(error, metadata.Unreadable):
                self._unreadable[here.prefix] = error
            return
        for key, caption in rows:
            if self._offered.setdefault(key, (table, caption))[1] != caption:
                self.remarks.add(f"{table}: {key}", remarks.OUTRANKED_ROW)

    def _read_attachment_folder(self, kind: str, folder: str) -> None:
        for prefix, location, listing in walk(folder):
            here = _Companions(prefix, location, listing, self.reading)
            label = printable(f"{redact(files.split(folder)[1])}/{prefix}")
            stems = {printable(split_suffix(name)[0]): name for name in here.images} | here.attachments[kind]
            for stem, name in stems.items():
                file = self._apart[kind, prefix + stem] = here.take(name)
                self._unmatched[file] = label + printable(name), remarks.unmatched(kind)
            for name in here.rest():
                if not is_litter(name):
                    self.remarks.add(label + printable(name), remarks.among_attachments(kind))

    def _read_reference_folder(self, folder: str) -> ReferenceFolder[File]:
        found = ReferenceFolder[File](printable(f"{redact(files.split(folder)[1])}/"))
        for prefix, location, listing in walk(folder, self.reading.other_folders | {self.root}):
            here = _Companions(prefix, location, listing, self.reading)
            for name in here.images:
                found.add(prefix, printable(name), here.take(name))
            for name in here.rest():
                if not is_litter(name):
                    self.remarks.add(found.label + prefix + printable(name), remarks.AMONG_REFERENCES)
        return found

    def _note_the_rest(self, here: _Companions) -> None:
        for left_over in here.references.values():
            for candidate in left_over:
                self.remarks.add(here.prefix + candidate.name, remarks.NO_RESULT)
        for name in here.rest():
            stem, suffix = split_suffix(printable(name))
            key = here.prefix + printable(name)
            attached = attached_to(stem)
            if suffix == "icloud" and split_suffix(stem)[1] in decoding.SUFFIXES:
                self.skipped.append(Skip(here.prefix + stem.lstrip("."), "it is in iCloud only; download it first"))
            elif is_litter(name) or (suffix in _TWIN_SUFFIXES and stem.lower() in here.stems):
                continue
            elif suffix in decoding.UNREADABLE_SUFFIXES:
                self.skipped.append(Skip(key, f".{suffix} files cannot be read; export it as JPEG or PNG"))
            elif name.lower() == "default.txt":
                self.remarks.add(key, remarks.DEFAULT_CAPTION)
            elif suffix in captions.TEXT_SUFFIXES or (suffix in decoding.SUFFIXES and attached):
                owner = (attached[1] if attached else stem).lower()
                has_image = owner in here.stems or split_suffix(owner)[0] in here.stems
                self.remarks.add(key, remarks.OUTRANKED if has_image else remarks.NO_IMAGE)
            else:
                self.remarks.add(key, why_unused(files.join(here.location, name), name))

    def _note_the_unclaimed(self) -> None:
        for key in self._listed:
            if not (is_side_file(key) and self.reading.rules.skips_control_images):
                self.skipped.append(Skip(key, "a metadata file lists it, but there is no such image"))
        for key, (table, _) in self._offered.items():
            self.remarks.add(f"{table}: {key}", remarks.ROW_WITH_NO_IMAGE)
        for key, remark in self._unmatched.values():
            self.remarks.add(key, remark)
        for folder in self._reference_folders:
            for key in folder.unmatched():
                self.remarks.add(key, remarks.NO_RESULT)
