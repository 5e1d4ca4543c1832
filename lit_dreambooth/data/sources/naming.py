"""What a file's or a folder's name says about it."""

import re
import unicodedata

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
GENERATED = re.compile(r"generated-[0-9a-f]{12}-(?:(?P<width>\d+)x(?P<height>\d+)-)?(?P<number>\d{5,})\.png")
"""This is the name of a generated class image. One that was made for the square bucket has no size in it."""
_LITTER = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"})
# ai-toolkit keeps generated depth maps and its caches in these.
_SIDE_FOLDERS = frozenset({"_controls", "_latent_cache", "_t_e_cache", "_clip_vision_cache"})
_SIDE_NAMES = frozenset({"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "metadata_cache.json", "index.html"})
_SIDE_ENDINGS = (
    "zone.identifier",  # Windows' mark on a download, once copied to Linux.
    ".aae",  # Edits made in Apple's Photos.
    ".xmp",  # Edits made in Lightroom or darktable.
    ".npz",  # kohya's latents and text embeddings.
    "-condlabel.png",  # OneTrainer's conditioning images.
)
_SIMPLETUNER_CACHE = "aspect_ratio_bucket_"
# Not 2024_trip, 01_intro or a camera's 100_FUJI, which are no counts.
_KOHYA = re.compile(r"(?!\d{3}_[A-Z_]{4}$)([1-9]\d{0,2}|1000)_(.*)")


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def is_side_file(path: str) -> bool:
    """Says whether another program keeps this file among the images for its own use."""
    *folders, name = path.lower().split("/")
    if name in _SIDE_NAMES or name.endswith(_SIDE_ENDINGS) or not _SIDE_FOLDERS.isdisjoint(folders):
        return True
    return name.startswith(_SIMPLETUNER_CACHE) and name.endswith(".json")


def is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def split_suffix(name: str) -> tuple[str, str]:
    stem, dot, suffix = name.rpartition(".")
    return (stem, suffix.lower()) if dot else (name, "")


def printable(name: str) -> str:
    """Spells a name alike on every system.

    macOS stores accents apart from their letters, and Linux allows any bytes.
    """
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())


def kohya_name(name: str) -> tuple[int, str] | None:
    """Returns the repeats and the prompt in a folder name like `10_sks dog`."""
    found = _KOHYA.fullmatch(printable(name))
    if not found:
        return None
    repeats, words = found.groups()
    return int(repeats), " ".join(words.split())


def innermost_kohya_name(folder: str) -> tuple[int, str]:
    """Returns the repeats and the prompt of the last such folder in a path, or else one repeat and no prompt."""
    for name in reversed(folder.split("/")):
        found = kohya_name(name)
        if found:
            return found
    return 1, ""
