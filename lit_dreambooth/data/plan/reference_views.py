"""How the model sees an edit's references. Training and sampling both size them here, or results would be shifted."""

import math
from typing import NamedTuple

from lit_dreambooth.data.images.decoding import View
from lit_dreambooth.data.limits import MAX_REFERENCES

Size = tuple[int, int]
_ASPECT_TOLERANCE = 0.02
"""An edit model rounds its result's sides, which stretches the picture by up to about this much."""


class Editing(NamedTuple):
    """What a base model takes as references. The defaults refuse nothing, for data that has no model."""

    model: str = ""
    most: int = MAX_REFERENCES
    enlarges: bool = True
    """A small reference of a shape of its own is enlarged to the resolution, as the model's pipeline does it."""

    def refusal(self, owner: str, count: int) -> str | None:
        """Says why `owner` cannot have so many references."""
        if count <= self.most:
            return None
        if self.most:
            return (
                f"{owner} has {count} references, but {self.model} takes {self.most}. Give it fewer, or use a model "
                "that takes more, as docs/editing.md lists them."
            )
        return (
            f"{owner} has a reference, but {self.model} does not edit images. Set model.base to an edit model, as "
            "docs/editing.md lists them. If it is a single file of one, set model.base_config to that model's pipeline."
        )


def is_aligned(size: Size, result_size: Size) -> bool:
    """Says whether a reference has its result's shape, and so is taken to show the same place in each pixel."""
    return abs(size[0] * result_size[1] / (size[1] * result_size[0]) - 1) <= _ASPECT_TOLERANCE


def own_size(size: Size, resolution: int, multiple: int, enlarges: bool) -> Size:
    """Gives a size of that shape, with about the resolution's area."""
    scale = resolution / math.sqrt(size[0] * size[1])
    if scale >= 1 and not enlarges:
        width, height = (max(side // multiple, 1) * multiple for side in size)
    else:
        width, height = (max(round(side * scale / multiple), 1) * multiple for side in size)
    return width, height


def covering(size: Size, target: Size, flip: bool = False) -> View:
    """Gives the view that scales an image to cover the target, and cuts it at its centre."""
    scale = max(target[0] / size[0], target[1] / size[1])
    width, height = (max(round(side * scale), least) for side, least in zip(size, target, strict=True))
    return View((width, height), (width - target[0]) // 2, (height - target[1]) // 2, target, flip)


def reference_view(size: Size, result_size: Size, view: View, resolution: int, multiple: int, enlarges: bool) -> View:
    """Gives a reference's view beside that `view` of its result. Any reference is mirrored with its result."""
    if is_aligned(size, result_size):
        return view
    return covering(size, own_size(size, resolution, multiple, enlarges), view.flip)
