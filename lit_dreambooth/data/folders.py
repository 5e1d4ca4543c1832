"""Finding the images in a folder, and the captions, masks and repeats that go with each."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lit_dreambooth.data import captions, files, images
from lit_dreambooth.data.files import Info, Listing
from lit_dreambooth.data.index import Skip
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import is_url, redact

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
MASK_ENDINGS = (".mask", "-masklabel")
_LITTER = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"})
# Not 2024_trip, 01_intro or a camera's 100_FUJI, which are no counts.
_KOHYA = re.compile(r"(?!\d{3}_[A-Z_]{4}$)([1-9]\d{0,2}|1000)_(.*)")
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Reading:
    """The settings that change what is found in a source."""

    caption_field: str | None = None
    mask_folder: str | None = None
    leave_out: frozenset[str] = field(default_factory=frozenset)
    """Folders that may lie inside the source without being part of it."""


class File(NamedTuple):
    location: str
    info: Info | None


class Entry(NamedTuple):
    """An image that has been found, but not read."""

    key: str
    image: File
    sidecars: dict[str, File]
    listed: Any
    """The caption that a metadata file gives."""
    mask: File | None
    repeats: int
    prompt: str


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def split_suffix(name: str) -> tuple[str, str]:
    stem, dot, suffix = name.rpartition(".")
    return (stem, suffix.lower()) if dot else (name, "")


def masked_stem(stem: str) -> str | None:
    """The stem of the image that a file with this stem is the mask of."""
    return next((stem[: -len(end)] for end in MASK_ENDINGS if stem.lower().endswith(end)), None)


def printable(name: str) -> str:
    """The same text on every system: macOS stores accents apart from their letters, and Linux allows any bytes."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())


def kohya_name(name: str) -> tuple[int, str] | None:
    """The repeats and prompt in a folder name like `10_sks dog`."""
    found = _KOHYA.fullmatch(printable(name))
    return (int(found[1]), " ".join(found[2].split())) if found else None


def walk(root: str, leave_out: frozenset[str] = frozenset()) -> Iterator[tuple[str, str, Listing]]:
    """(path from the root with a closing slash, location, listing) of each folder, in a fixed order."""

    def identity(location: str) -> str:
        return location if is_url(location) else os.path.realpath(location)

    def visit(prefix: str, location: str, above: frozenset[str]) -> Iterator[tuple[str, str, Listing]]:
        listing = files.list_folder(location)
        is_run = "config.yaml" in listing.files and {"samples", "checkpoints"} & set(listing.folders)
        if prefix and is_run:
            return
        yield prefix, location, listing
        for name in sorted(listing.folders, key=printable):
            inner = files.join(location, name)
            if is_litter(name) or identity(inner) in above:
                continue
            if prefix.count("/") >= _MAX_DEPTH:
                raise UserError(f"{redact(inner)} is nested over {_MAX_DEPTH} deep. Remove the link that loops.")
            yield from visit(f"{prefix}{printable(name)}/", inner, above | {identity(inner)})

    return visit("", root, frozenset(map(identity, {root, *leave_out})))


class _Companions:
    """The files of one folder that belong to an image, found by its name in any case."""

    def __init__(self, location: str, listing: Listing) -> None:
        self._location, self._listing = location, listing
        self._by_lower_case: dict[str, str] = {}
        self.masks: dict[str, str] = {}
        self.images: list[str] = []
        for name in listing.files:
            stem, suffix = split_suffix(name)
            if is_litter(name):
                continue
            if suffix not in images.SUFFIXES:
                folded = printable(name).lower()
                if folded != name:
                    self._by_lower_case[folded] = name
            elif (owner := masked_stem(stem)) is not None:
                self.masks[printable(owner)] = name
            else:
                self.images.append(name)
        self.images.sort(key=printable)

    def file(self, name: str) -> File:
        return File(files.join(self._location, name), self._listing.files[name])

    def find(self, *names: str) -> File | None:
        for name in names:
            folded = printable(name).lower()
            for candidate in (name, folded, self._by_lower_case.get(folded)):
                if candidate in self._listing.files:
                    return self.file(candidate)
        return None


class Folder:
    """Iterate over it for the entries. `skipped` and `stray` are whole once that has ended."""

    def __init__(self, root: str, reading: Reading) -> None:
        self.root, self.reading = root, reading
        self.skipped: list[Skip] = []
        self.stray: list[str] = []
        """Captions, masks and shards that belong to no image."""
        self._listed: dict[str, Any] = {}

    def __iter__(self) -> Iterator[Entry]:
        masks = self._mask_folder()
        suffixes = captions.suffixes(self.reading.caption_field)
        leave_out = self.reading.leave_out | set(filter(None, [self.reading.mask_folder]))
        for prefix, location, listing in walk(self.root, leave_out):
            here = _Companions(location, listing)
            self._read_metadata(prefix, here)
            repeats, prompt = next(filter(None, map(kohya_name, prefix.split("/")[::-1])), (1, ""))
            for name in here.images:
                stem, key = split_suffix(name)[0], prefix + printable(name)
                sidecars = {end: file for end in suffixes if (file := here.find(f"{name}.{end}", f"{stem}.{end}"))}
                beside = here.masks.get(printable(name)) or here.masks.get(printable(stem))
                mask = here.file(beside) if beside else masks.get(split_suffix(key)[0]) or masks.get(printable(stem))
                listed = self._claim(key) if self._listed else None
                yield Entry(key, here.file(name), sidecars, listed, mask, repeats, prompt)
            self._note_the_rest(prefix, listing, here)
        self.skipped += [Skip(key, "a metadata file lists it, but there is no such image") for key in self._listed]

    def _claim(self, key: str) -> Any:
        for candidate in (key, key.lower(), split_suffix(key)[0]):
            if candidate in self._listed:
                return self._listed.pop(candidate)
        return None

    def _read_metadata(self, prefix: str, here: _Companions) -> None:
        for file in filter(None, map(here.find, captions.METADATA_FILES)):
            name = redact(file.location)
            try:
                data = files.read(file.location)
            except OSError as error:
                raise UserError(f"Cannot read {name}: {error.strerror or error}. Restore it or remove it.") from None
            for path, caption in captions.read_metadata(data, name, self.reading.caption_field):
                key = posixpath.normpath(prefix + printable(path)).removeprefix(f"{printable(self.root)}/")
                if self._listed.setdefault(key, caption) != caption:
                    raise UserError(f"{name} gives {path} a second, different caption. Keep one of them.")

    def _mask_folder(self) -> dict[str, File]:
        found = {}
        for prefix, location, listing in walk(self.reading.mask_folder) if self.reading.mask_folder else ():
            here = _Companions(location, listing)
            stems = {printable(split_suffix(name)[0]): name for name in here.images} | here.masks
            found.update({prefix + stem: here.file(name) for stem, name in stems.items()})
        return found

    def _note_the_rest(self, prefix: str, listing: Listing, here: _Companions) -> None:
        stems = {printable(split_suffix(name)[0]).lower() for name in here.images}
        for name in sorted(listing.files):
            stem, suffix = split_suffix(printable(name))
            key = prefix + printable(name)
            if suffix == "icloud" and split_suffix(stem)[1] in images.SUFFIXES:
                self.skipped.append(Skip(prefix + stem.lstrip("."), "it is in iCloud only; download it first"))
            elif is_litter(name):
                continue
            elif suffix in images.UNREADABLE_SUFFIXES and stem.lower() not in stems:
                self.skipped.append(Skip(key, f".{suffix} files cannot be read; export it as JPEG or PNG"))
            elif is_shard(name):
                self.stray.append(key)
            elif suffix in captions.TEXT_SUFFIXES or (suffix in images.SUFFIXES and masked_stem(stem)):
                owner = (masked_stem(stem) or stem).lower()
                if owner not in stems and split_suffix(owner)[0] not in stems:
                    self.stray.append(key)
