"""What a stored run with earlier rules goes on misreading, and a new run would not."""

from collections.abc import Iterator

import numpy as np

from lit_dreambooth.data.cache.folder import Cache
from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.plan.samples import Samples
from lit_dreambooth.data.sources.attachments import KINDS
from lit_dreambooth.data.sources.captions import is_json

MOST_LOOKED_AT = 200
"""Each image is decoded twice, so only so many are."""
_SMALL = decoding.View((16, 16), 0, 0, (16, 16), False)
_ROUNDING = 2


def _fault(
    samples: Samples, sample: int, cache: Cache, background: tuple[int, ...], unused: frozenset[str]
) -> str | None:
    own = samples.index.texts(sample)[1]
    if "\n" in own and is_json(own) and samples.lines != "space":
        return "its JSON caption is taken apart at its lines"
    try:
        data = samples.read(sample, cache)
        then, now = (decoding.render(data, _SMALL, background, strict) for strict in (False, True))
        for kind in KINDS.keys() - unused:
            if attached := samples.read(sample, cache, kind):
                KINDS[kind].examine(attached, True)
    except BadSample as error:
        return str(error).partition(";")[0]
    return (
        "it trains in other colours than a viewer shows" if np.abs(then.astype(int) - now).max() > _ROUNDING else None
    )


def find(samples: Samples, cache: Cache, background: tuple[int, ...], unused: frozenset[str]) -> Iterator[str]:
    for sample in range(min(len(samples), MOST_LOOKED_AT)):
        if fault := _fault(samples, sample, cache, background, unused):
            yield f"{samples.key(sample)}: {fault}."
