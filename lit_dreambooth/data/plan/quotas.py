"""How many class images are generated in each of the photos' buckets."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping

from lit_dreambooth.data.plan.buckets import Size

_PLENTY_PER_BUCKET = 2
"""With so many images for each bucket, even the rarest gets one."""
_LEAST_SHARE = 1 / 8
"""With fewer, a bucket needs a share of about this part of an image. Or one image would serve nearly every step."""


def share_out(count: int, photos: Mapping[Size, int], held: Mapping[Size, int]) -> Counter[Size]:
    """Adds `count` images to those `held`, so that each bucket's number is in proportion to its photos.

    This is the method of Huntington and Hill, which keeps the ratios between the images' uses nearest to 1.
    """
    is_plenty = count >= _PLENTY_PER_BUCKET * len(photos)
    added: Counter[Size] = Counter()

    def claim(size: Size) -> tuple[float, Size]:
        """The lowest claim gets the next image."""
        images = held.get(size, 0) + added[size]
        if images == 0 and not is_plenty:
            return _LEAST_SHARE / photos[size], size
        return math.sqrt(images * (images + 1)) / photos[size], size

    claims = sorted(map(claim, photos))
    for _ in range(count):
        _, size = claims[0]
        added[size] += 1
        heapq.heapreplace(claims, claim(size))
    return added
