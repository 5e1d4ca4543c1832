"""The crop of a photo that keeps its subject whole in the default buckets of every usual resolution."""

import math

import numpy as np

from lit_dreambooth.data.plan.buckets import Buckets, Size, Views
from lit_dreambooth.prepare.finding import Box, area, common

RESOLUTIONS = (512, 768, 1024)
ASPECTS = (1, 9 / 7, 7 / 9, 5 / 3, 3 / 5)
"""The buckets of 512 px and of 1024 px both have these shapes, and all have the square."""
LEAST_SPAN = 0.5
"""A subject that spans less of the frame is zoomed in on."""
LEAST_SIDE = 1024
"""No zoom leaves less than the square of this, or training would enlarge the crop."""
_ROUNDING = 0.002


def kept_by_every_bucket(crop: Box) -> Box:
    left, top, right, bottom = crop
    size = (round(right - left), round(bottom - top))
    kept = crop
    for resolution in RESOLUTIONS:
        buckets = Buckets.choose(resolution, 8, None, None, None, upscale=True, enabled=True)
        (bucket,), _ = buckets.assign(np.array(size[:1]), np.array(size[1:]))
        view = Views().view(0, buckets.scaled(size, bucket), bucket)
        across, down = view.left * size[0] / view.scaled[0], view.top * size[1] / view.scaled[1]
        kept = common(kept, (left + across, top + down, right - across, bottom - down))
    return kept


def _around(subject: Box, size: Size, aspect: float, zoom: float) -> tuple[int, int, int, int]:
    """Gives the largest crop of that shape and zoom, as near to centred on the subject as the photo allows."""
    width = min(size[0], size[1] * aspect) / zoom
    sides = (max(round(width), 1), max(round(width / aspect), 1))
    left, top = (
        min(max(round((subject[axis] + subject[axis + 2] - sides[axis]) / 2), 0), size[axis] - sides[axis])
        for axis in (0, 1)
    )
    return left, top, left + sides[0], top + sides[1]


def crop_for(subject: Box, size: Size) -> tuple[int, int, int, int]:
    """Of the crops that lose least of the subject, this is the largest. It may be the whole photo."""
    span = max((subject[2] - subject[0]) / size[0], (subject[3] - subject[1]) / size[1])
    zoom = max(min(LEAST_SPAN / span, math.sqrt(math.prod(size)) / LEAST_SIDE), 1)
    crops = [_around(subject, size, aspect, zoom) for aspect in (size[0] / size[1], *ASPECTS)]

    def loss(crop: Box) -> float:
        return max(1 - area(common(subject, kept_by_every_bucket(crop))) / area(subject), _ROUNDING)

    return min(crops, key=lambda crop: (loss(crop), -area(crop)))
