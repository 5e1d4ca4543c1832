"""`data.kohya_folders: strict`: a folder of subjects' folders, read exactly as kohya reads its train_data_dir."""

from contextlib import suppress
from typing import NamedTuple

from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.sources import files
from lit_dreambooth.data.sources.naming import split_suffix
from lit_dreambooth.errors import UserError


class Subfolder(NamedTuple):
    location: str
    repeats: int
    prompt: str


class KohyaLayout(NamedTuple):
    used: list[Subfolder]
    passed_over: list[str]
    """kohya reads nothing in these folders."""
    has_loose_images: bool


def _repeats(name: str) -> int:
    with suppress(ValueError):
        return int(name.partition("_")[0])
    return 0


def _has_images(listing: files.Listing) -> bool:
    return any(split_suffix(name)[1] in decoding.SUFFIXES for name in listing.files)


def read(location: str, key: str) -> KohyaLayout:
    root = files.normalize(location)
    used = []
    passed_over = []
    try:
        top = files.list_folder(root)
        for name in sorted(top.folders):
            folder = files.join(root, name)
            listing = files.list_folder(folder)
            if _repeats(name) > 0 and _has_images(listing):
                used.append(Subfolder(folder, _repeats(name), name.partition("_")[2]))
                passed_over += [files.join(folder, inner) for inner in listing.folders]
            else:
                passed_over.append(folder)
    except OSError as error:
        raise UserError(
            f"{key}: cannot list {location} ({error.strerror}). Give the folder that holds your images."
        ) from None
    return KohyaLayout(used, passed_over, _has_images(top))
