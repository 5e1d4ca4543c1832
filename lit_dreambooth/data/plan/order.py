"""Which samples form step k, and which rank takes which. The first never depends on the number of ranks."""

import heapq
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np

WINDOW = 8
"""Samples are shuffled within this many groups (shards) at a time."""
GROUP_SAMPLES = 8000
"""This is the size of a group in a folder or a pack, whose order may be far from random."""
ORDER, NOISE, CAPTION, LINE, POOLS, STRATA = range(6)
"""These purposes enter each generator's key, so a stored run depends on their values."""
INSTANCE_STREAM = 0
CLASS_STREAM = 1
STRATUM_COUNT = 16
_TOLERATED_IMBALANCE = 1.02
"""A rank may get this multiple of the mean work, if that keeps images of one shape together."""


def generator(seed: int, purpose: int, stream: int, *place: int) -> np.random.Generator:
    """Each use of randomness has its own key, so that none depends on what was drawn before it."""
    key = np.random.SeedSequence(seed % 2**128, spawn_key=(purpose, stream, *place))
    return np.random.Generator(np.random.SFC64(key))


def stratum(seed: int, stream: int, position: int) -> int:
    """Gives the part of the timesteps' range for that position of a stream. Each run of positions has every part."""
    run, place = divmod(position, STRATUM_COUNT)
    return int(generator(seed, STRATA, stream, run).permutation(STRATUM_COUNT)[place])


class _RecentEpochs:
    """This keeps what is computed for an epoch. Two are kept, since threads read steps on both sides of one's end."""

    def __init__(self) -> None:
        self._kept: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    def get(self, epoch: int, compute: Callable[[int], np.ndarray]) -> np.ndarray:
        with self._lock:
            if epoch not in self._kept:
                newest = dict(list(self._kept.items())[-1:])
                self._kept = newest | {epoch: compute(epoch)}
            return self._kept[epoch]


class Stream:
    """A stream is the endless epochs of one set of samples. Step k takes positions k * batch to (k + 1) * batch."""

    def __init__(
        self,
        seed: int,
        number: int,
        buckets: np.ndarray,
        repeats: np.ndarray,
        groups: np.ndarray,
        batch: int,
        views: int,
    ) -> None:
        self.seed = seed
        self.number = number
        self.batch = batch
        self.views = views
        self._buckets = buckets
        self._repeats = repeats
        self._groups = groups
        self.length = int(repeats.sum())
        self._orders = _RecentEpochs()
        self._bucket_places = _RecentEpochs()

    def _order(self, epoch: int) -> np.ndarray:
        """Returns an epoch's picks in order. A pick is sample * views + view."""
        random = generator(self.seed, ORDER, self.number, epoch)
        samples = np.repeat(np.arange(len(self._repeats)), self._repeats)
        order = random.permutation(self.length)
        groups = int(self._groups.max()) + 1
        if groups > WINDOW:
            # Windows of equal size, so that the last is not one shard by itself.
            count = math.ceil(groups / WINDOW)
            windows = (random.permutation(groups) * count // groups)[self._groups[samples]]
            # An image's repeats are spread over the epoch, or a small subject would fill one stretch of it.
            copies = np.arange(self.length) - (self._repeats.cumsum() - self._repeats)[samples]
            windows = (windows + copies * count // self._repeats[samples]) % count
            order = order[np.argsort(windows[order], kind="stable")]
        samples = samples[order]
        if self.batch > 1:
            # The epoch's first samples complete the step that the last epoch left open.
            head = min(-epoch * self.length % self.batch, self.length)
            samples[head:] = self._by_bucket(samples[head:], random)
        if self.views == 1:
            return samples
        return samples * self.views + random.integers(self.views, size=self.length)

    def _by_bucket(self, samples: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Orders samples into one-bucket steps, and pools the leftovers into mixed ones. The short rest goes last."""
        if len(samples) <= self.batch:
            return samples
        buckets = self._buckets[samples]
        bucket_ends = np.cumsum(np.bincount(buckets))
        in_whole_steps = []
        leftovers = []
        for places in np.split(np.argsort(buckets, kind="stable"), bucket_ends[:-1]):
            cut = len(places) - len(places) % self.batch
            in_whole_steps.append(places[:cut])
            leftovers.append(places[cut:])
        shuffled_leftovers = [leftovers[bucket] for bucket in random.permutation(len(leftovers))]
        order = np.concatenate(in_whole_steps + shuffled_leftovers)
        whole = len(order) - len(order) % self.batch
        steps = order[:whole].reshape(-1, self.batch)
        # A step takes the place of one of its samples, which keeps it in that sample's window.
        anchors = steps[np.arange(len(steps)), random.integers(self.batch, size=len(steps))]
        return samples[np.concatenate([steps[np.argsort(anchors)].ravel(), order[whole:]])]

    def _epoch(self, epoch: int) -> np.ndarray:
        return self._orders.get(epoch, self._order)

    def _pieces(self, start: int, end: int) -> Iterator[np.ndarray]:
        while start < end:
            epoch, offset = divmod(start, self.length)
            piece = self._epoch(epoch)[offset : offset + end - start]
            start += len(piece)
            yield piece

    def at(self, position: int) -> tuple[int, int]:
        """Returns the sample and the view at a position."""
        epoch, offset = divmod(position, self.length)
        return divmod(int(self._epoch(epoch)[offset]), self.views)

    def step(self, number: int) -> list[tuple[int, int]]:
        """Returns the sample and the view for each slot of a step."""
        pieces = self._pieces(number * self.batch, (number + 1) * self.batch)
        return [divmod(pick, self.views) for piece in pieces for pick in piece.tolist()]

    def _places_by_bucket(self, epoch: int) -> np.ndarray:
        """Returns bucket * length + offset for each of an epoch's picks, sorted."""
        buckets = self._buckets[self._epoch(epoch) // self.views].astype(np.int64)
        return np.sort(buckets * self.length + np.arange(self.length))

    def bucket_counts_before(self, step: int) -> np.ndarray:
        """Returns how many samples of each bucket the earlier steps took."""
        epoch, offset = divmod(step * self.batch, self.length)
        places = self._bucket_places.get(epoch, self._places_by_bucket)
        bucket_count = places[-1] // self.length + 1
        bounds = np.arange(bucket_count + 1) * self.length
        starts = places.searchsorted(bounds)
        in_this_epoch = places.searchsorted(bounds[:-1] + offset) - starts[:-1]
        return epoch * np.diff(starts) + in_this_epoch

    def reach(self, first_step: int, last_step: int) -> np.ndarray:
        """Returns which views those steps use, as bools of shape (samples, views)."""
        return self.reach_between(first_step * self.batch, last_step * self.batch)

    def reach_between(self, start: int, end: int) -> np.ndarray:
        """Returns the same for those positions."""
        reached = np.zeros(len(self._repeats) * self.views, bool)
        for piece in self._pieces(start, end):
            reached[piece] = True
            if reached.all():
                break
        return reached.reshape(-1, self.views)


class Echo:
    """This takes the place of the class images' stream where there are none. It gives the instance images again."""

    number = CLASS_STREAM

    def __init__(self, instances: Stream) -> None:
        self.step = instances.step
        self.reach = instances.reach


class Slot(NamedTuple):
    stream: int
    """This is INSTANCE_STREAM or CLASS_STREAM."""
    place: int
    """This is the slot's position within the stream's part of the step."""
    sample: int
    view: int
    bucket: tuple[int, int]
    padding: bool = False
    references: tuple[tuple[int, int], ...] = ()
    """An edit's references have these sizes."""

    @property
    def shape(self) -> tuple[tuple[int, int], ...]:
        """Only slots of one shape can share a pass."""
        return self.bucket, *self.references

    @property
    def work(self) -> int:
        return sum(width * height for width, height in self.shape)


def _work(slots: Sequence[Slot]) -> int:
    return sum(slot.work for slot in slots)


def _split_over_ranks(slots: Sequence[Slot], world_size: int) -> list[list[Slot]]:
    """Gives each slot, the largest first, to the least loaded rank.

    Instance images go round before class images, so that all ranks get both.
    """
    ordered = sorted(slots, key=lambda slot: (slot.stream, -slot.work, slot.shape))
    balanced: list[list[Slot]] = [[] for _ in range(world_size)]
    loads = [(0, rank) for rank in range(world_size)]
    for slot in ordered:
        load, rank = loads[0]
        balanced[rank].append(slot)
        heapq.heapreplace(loads, (load + slot.work, rank))
    # The same counts, cut from the sorted list, keep shapes together: fewer and fuller micro-batches.
    by_shape: list[list[Slot]] = [[] for _ in range(world_size)]
    rest = iter(ordered)
    for stream in (INSTANCE_STREAM, CLASS_STREAM):
        for share, balanced_share in zip(by_shape, balanced, strict=True):
            count = sum(1 for slot in balanced_share if slot.stream == stream)
            share.extend(islice(rest, count))
    heaviest = max(load for load, _ in loads)
    tolerated = max(heaviest, _TOLERATED_IMBALANCE * _work(slots) / world_size)
    return by_shape if all(_work(share) <= tolerated for share in by_shape) else balanced


def _micro_batches(slots: Sequence[Slot], most: int) -> list[list[Slot]]:
    """Cuts slots into micro-batches of one shape, each of at most `most` slots."""
    shape = attrgetter("shape")
    shapes = [list(same) for _, same in groupby(sorted(slots, key=shape), key=shape)]
    return [same[start : start + most] for same in shapes for start in range(0, len(same), most)]


def _cut_in_order(slots: Sequence[Slot], count: int) -> list[list[Slot]]:
    """Cuts slots into so many shares of nearly equal length, with those of a shape, and each pair, side by side."""
    ordered = iter(sorted(slots, key=lambda slot: (slot.work, slot.shape, slot.place, slot.stream)))
    length, longer_shares = divmod(len(slots), count)
    lengths = [length + 1] * longer_shares + [length] * (count - longer_shares)
    return [list(islice(ordered, one)) for one in lengths]


def _one_shape_each(slots: Sequence[Slot], world_size: int) -> list[list[Slot]] | None:
    """Gives each shape ranks of its own, in proportion to its work. Returns None if there are too few ranks."""
    shapes = _micro_batches(slots, len(slots))
    if len(shapes) > world_size:
        return None
    works = np.array([_work(same) for same in shapes])
    rank_counts = np.ones(len(shapes), int)
    for _ in range(world_size - len(shapes)):
        rank_counts[(works / rank_counts).argmax()] += 1
    counted = zip(shapes, rank_counts.tolist(), strict=True)
    return [share for same, count in counted for share in _cut_in_order(same, count)]


def _slowest(shares: Sequence[Sequence[Slot]], most: int, pass_cost: float) -> float:
    return max(_work(share) + pass_cost * len(_micro_batches(share, most)) for share in shares)


def deal(
    slots: Sequence[Slot],
    step: int,
    rank: int,
    world_size: int,
    micro_batch_size: int | None,
    equal_passes: bool,
    paired: bool = False,
) -> list[list[Slot]]:
    """Returns one rank's micro-batches.

    The shares turn by one rank each step, so that ranks that train apart see the same mix. Where the slots are
    `paired`, a rank's share is of one shape if the passes that this saves outweigh the imbalance.
    """
    most = micro_batch_size or len(slots)
    if world_size == 1:
        return _micro_batches(slots, most)
    shares = _split_over_ranks(slots, world_size)
    if paired:
        choices = [shares, _cut_in_order(slots, world_size), _one_shape_each(slots, world_size)]
        pass_cost = _work(slots) / len(slots)  # A pass's overhead is taken as the work of one more image.
        shares = min(filter(None, choices), key=lambda choice: _slowest(choice, most, pass_cost))
    share = shares[(rank + step) % world_size]
    micro_batches = _micro_batches(share, most)
    # Even a rank with no slot runs one micro-batch, since it must take part in the sum of the gradients.
    wanted = max(len(_micro_batches(other, most)) for other in shares) if equal_passes else 1
    padding = min(share or slots, key=lambda slot: slot.work)._replace(padding=True)
    return micro_batches + [[padding] for _ in range(wanted - len(micro_batches))]
