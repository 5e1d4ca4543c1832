"""The pictures that may go with a sample's image. A row in `KINDS` is all that finds, indexes, packs and reads one."""

from collections.abc import Callable
from typing import NamedTuple

from PIL.Image import Image

from lit_dreambooth.data.images import masks
from lit_dreambooth.data.images.decoding import Facts


class Kind(NamedTuple):
    endings: tuple[str, ...]
    """Beside its image, a file's stem ends in one of these. The first is a dot and the kind's name, as in a pack."""
    examine: Callable[[bytes, bool], Facts]
    """This raises BadSample for a bad file. With true, it also refuses a sound one that cannot train."""
    check_shape: Callable[[tuple[int, int], tuple[int, int]], None]
    """This takes its size and the image's, and raises BadSample if they do not go together."""
    whole: Callable[[bytes], Image]
    """This gives its pixels, for a pack's PNG."""


MASK = "mask"
KINDS = {MASK: Kind((".mask", "-masklabel"), masks.examine, masks.check_shape, masks.whole)}
"""A kind's name is in the index's columns and a pack's members, and its folder is the key NAME_data."""


def attached_to(stem: str) -> tuple[str, str] | None:
    """Returns the kind of attachment that a picture with this stem is, and the stem of its image."""
    for name, kind in KINDS.items():
        for ending in kind.endings:
            if stem.lower().endswith(ending):
                return name, stem[: -len(ending)]
    return None
