"""The class images of each step, chosen so that a photo and its class image have one shape, and share a pass.

The class images are divided into pools, each of which is an endless stream of its own. Each of the photos' buckets has
a pool of images of its shape. The images that are left over form the spare pool, and go with photos of other shapes
often enough to get their share of the steps. How far each pool has come at a step follows from how many photos of each
bucket came before it, so no step needs the ones before.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from lit_dreambooth.data.plan.buckets import Size
from lit_dreambooth.data.plan.order import CLASS_STREAM, POOLS, WINDOW, Stream, generator
from lit_dreambooth.data.plan.samples import Samples

_MOST_UNPAIRED_IN_A_BATCH = 0.25
"""Above this share, a batch's unpaired class images of several shapes cost more passes than the pairs save."""
_RATE_DIGITS = 9
"""Rates are rounded, so that one which should be 1 is 1."""


class _Pool(NamedTuple):
    samples: np.ndarray
    """These are the class images in the pool. The stream counts them from 0."""
    stream: Stream


def _own_shape_members(photos: Samples, classes: Samples, generated: Collection[Size], seed: int) -> list[np.ndarray]:
    """Returns, for each of the photos' buckets, the class images that go only with its photos."""
    photo_counts = photos.bucket_counts()
    photo_total = sum(photo_counts.values())
    class_total = int(classes.repeats.sum())
    shuffled = generator(seed, POOLS, CLASS_STREAM).permutation(len(classes))
    shuffled_buckets = classes.bucket_of[shuffled]
    places = {size: place for place, size in enumerate(classes.sizes)}
    members = []
    for size, count in photo_counts.items():
        same = shuffled[shuffled_buckets == places.get(size, -1)]
        # A bucket that images were generated for is above its share by rounding at most, so it keeps them all.
        if size not in generated:
            same = same[classes.repeats[same].cumsum() <= count * class_total // photo_total]
        members.append(np.sort(same))
    return members


def _unpaired_shares(photo_shares: np.ndarray, pool_shares: np.ndarray, spare_share: float) -> np.ndarray:
    """Returns, for each bucket, the share of all photos that are in it and take no image of its own pool."""
    has_pool = pool_shares > 0
    unpaired = np.where(has_pool, 0.0, photo_shares)
    still_to_place = spare_share - unpaired.sum()
    shortfalls = np.where(has_pool, np.maximum(photo_shares - pool_shares, 0.0), 0.0)
    if still_to_place > 0 and shortfalls.any():
        unpaired += shortfalls * min(still_to_place / shortfalls.sum(), 1.0)
    return unpaired


class PairedStream:
    """This takes the place of the class images' `Stream`. `generated` names the buckets that images were made for."""

    number = CLASS_STREAM

    def __init__(self, photo_stream: Stream, photos: Samples, classes: Samples, generated: Collection[Size]) -> None:
        self._photo_stream = photo_stream
        self._photos = photos
        self._classes = classes
        members = _own_shape_members(photos, classes, generated, photo_stream.seed)
        everything = np.arange(len(classes))
        self._spare = np.setdiff1d(everything, np.concatenate(members))
        # The last pool serves the photos that the spare images are too few for.
        self._pools = [self._pool(number, some) for number, some in enumerate([*members, self._spare, everything])]

        pool_shares = np.array([pool.stream.length for pool in self._pools]) / classes.repeats.sum()
        spare_share = float(pool_shares[-2])
        photo_shares = np.array(list(photos.bucket_counts().values())) / photo_stream.length
        unpaired = _unpaired_shares(photo_shares, pool_shares[:-2], spare_share)
        self.unpaired_share = float(unpaired.sum())
        self._paired_rates = np.round(1 - unpaired / photo_shares, _RATE_DIGITS)
        self._spare_rate = round(spare_share / self.unpaired_share, _RATE_DIGITS) if self.unpaired_share else 0.0

    def _pool(self, number: int, samples: np.ndarray) -> _Pool:
        classes = self._classes
        buckets = classes.bucket_of[samples]
        stream = Stream(
            self._photo_stream.seed,
            CLASS_STREAM + 1 + number,
            buckets=buckets,
            repeats=classes.repeats[samples],
            groups=classes.groups[samples],
            # A batch above 1 keeps images of one shape together, which only a pool of several shapes needs.
            batch=self._photo_stream.batch if len(np.unique(buckets)) > 1 else 1,
            views=classes.views.count,
        )
        return _Pool(samples, stream)

    @property
    def saves_passes(self) -> bool:
        """Says whether steps take fewer passes with pairs than with class images in an order of their own."""
        photos = self._photos
        classes = self._classes
        if len({*photos.sizes, *classes.sizes}) == 1 or not self._paired_rates.any():
            return False
        if classes.groups.max() >= WINDOW and any(shard.whole for shard in classes.shards):
            return False  # Each pool would keep a window of whole shards of its own in use.
        spare_shapes = len(np.unique(classes.bucket_of[self._spare]))
        return self._photo_stream.batch == 1 or spare_shapes <= 1 or self.unpaired_share <= _MOST_UNPAIRED_IN_A_BATCH

    def _positions(self, photo_counts: np.ndarray) -> np.ndarray:
        """Returns how many images each pool has given, once so many photos of each bucket have come."""
        paired = (photo_counts * self._paired_rates).astype(np.int64)
        unpaired = int((photo_counts - paired).sum())
        spare = int(unpaired * self._spare_rate)
        return np.append(paired, [spare, unpaired - spare])

    def step(self, number: int) -> list[tuple[int, int]]:
        """Returns the sample and the view of the class image for each of a step's photos."""
        photo_counts = self._photo_stream.bucket_counts_before(number)
        positions = self._positions(photo_counts)
        picks = []
        for photo, _ in self._photo_stream.step(number):
            photo_counts[self._photos.bucket_of[photo]] += 1
            following = self._positions(photo_counts)
            giver = int((following - positions).argmax())
            pool = self._pools[giver]
            member, view = pool.stream.at(int(positions[giver]))
            picks.append((int(pool.samples[member]), view))
            positions = following
        return picks

    def reach(self, first_step: int, last_step: int) -> np.ndarray:
        """Returns which views those steps use, as bools of shape (samples, views)."""
        starts = self._positions(self._photo_stream.bucket_counts_before(first_step))
        ends = self._positions(self._photo_stream.bucket_counts_before(last_step))
        reached = np.zeros((len(self._classes), self._classes.views.count), bool)
        for pool, start, end in zip(self._pools, starts.tolist(), ends.tolist(), strict=True):
            reached[pool.samples] |= pool.stream.reach_between(start, end)
        return reached
