"""The edits that are sampled: of images that the user names, or of a data set's pairs."""

import hashlib
import io
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from PIL import Image, ImageOps

from lit_dreambooth.data.cache.folder import Cache
from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.limits import MAX_FILE_BYTES, BadSample, check_size
from lit_dreambooth.data.plan.reference_views import Size, covering, is_aligned, own_size, reference_view
from lit_dreambooth.data.plan.samples import Samples
from lit_dreambooth.data.sources import files
from lit_dreambooth.data.steps import Options, read_references
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import redact

Picture = Image.Image | str | os.PathLike[str]


def _file_of(picture: Picture, key: str) -> tuple[bytes, Size]:
    """Gives the picture as a file, so that it is read just as training reads one, and its upright size."""
    name = "an image"
    try:
        if isinstance(picture, Image.Image):
            ImageOps.exif_transpose(picture).save(file := io.BytesIO(), "TIFF")  # It holds any mode, and the profile.
            data = file.getvalue()
        else:
            name = redact(os.fspath(picture))
            data = files.read(files.normalize(os.fspath(picture)), lambda size: check_size(size, MAX_FILE_BYTES, "it"))
        return data, decoding.examine(data).size
    except (OSError, BadSample) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{key} has {name} as a reference, which cannot be used ({reason}). Name an image.") from None


@dataclass(frozen=True, eq=False)
class Edit:
    """Pictures are uint8 of the shape (height, width, 3), at the size that the model sees.

    With no references, it is a plain prompt that has a size, a seed or a negative prompt of its own.
    """

    prompt: str
    references: Sequence[np.ndarray]
    size: Size
    """The result has this width and height."""
    result: np.ndarray | None = None
    """A pair of a data set has its true result."""
    unedited: np.ndarray | None = None
    """This is its first reference of the result's shape, if it has one."""
    negative: str = ""
    seed: int | None = None

    @classmethod
    def of(
        cls,
        prompt: str,
        pictures: Sequence[Picture],
        key: str,
        size: Size | None,
        resolution: int,
        multiple: int,
        enlarges: bool,
        background: tuple[int, ...],
    ) -> Self:
        """With no `size`, the result has the first picture's shape, at the resolution."""
        read = [_file_of(picture, key) for picture in pictures]
        first = read[0][1]
        like = first if size is None else size
        size = size or own_size(first, resolution, multiple, enlarges=True)
        references = []
        for data, own in read:
            view = reference_view(own, like, covering(own, size), resolution, multiple, enlarges)
            references.append(decoding.render(data, view, background))
        return cls(prompt, references, size)

    @classmethod
    def of_pair(cls, samples: Samples, sample: int, cache: Cache, options: Options) -> Self:
        """It raises BadSample for a pair that cannot be read."""
        view = samples.view(sample, 0)
        references = read_references(samples, sample, view, cache, options)
        result = decoding.render(samples.read(sample, cache), view, options.background)
        aligned = (is_aligned(size, samples.size(sample)) for size, _ in samples.index.references(sample))
        unedited = next((pixels for pixels, is_so in zip(references, aligned, strict=True) if is_so), None)
        return cls(str(samples.caption(sample)), references, view.size, result, unedited)

    @property
    def shape(self) -> tuple[Size, ...]:
        """These are the result's size and the references'."""
        return self.size, *((pixels.shape[1], pixels.shape[0]) for pixels in self.references)

    @cached_property
    def digest(self) -> str:
        """It identifies the references."""
        total = hashlib.sha256(repr(self.shape[1:]).encode())
        for pixels in self.references:
            total.update(pixels.tobytes())
        return total.hexdigest()


def name_of(prompt: str, files: Sequence[str]) -> str:
    """Names the edit of those files, in a grid."""
    return f"{', '.join(files)}: {prompt}"


def of_pairs(
    samples: Samples, chosen: Sequence[int], cache: Cache, options: Options, prompt: str | None = None
) -> dict[str, Edit]:
    """Gives those pairs by their names, with that prompt or with their own captions."""
    edits = {}
    for sample in chosen:
        with suppress(BadSample):  # Training names it.
            edit = Edit.of_pair(samples, sample, cache, options)
            edit = edit if prompt is None else replace(edit, prompt=prompt)
            edits[name_of(edit.prompt, [samples.key(sample)])] = edit
    return edits


def references_of(edits: Mapping[str, Edit]) -> dict[str, list[Image.Image]]:
    """Gives them as a grid takes them."""
    return {name: list(map(Image.fromarray, edit.references)) for name, edit in edits.items() if edit.references}
