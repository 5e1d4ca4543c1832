"""Buckets that lose nothing, on any number of ranks."""

from collections import Counter

import numpy as np
import pytest

from lit_dreambooth.data.plan.buckets import Buckets, Views
from lit_dreambooth.data.plan.order import WINDOW, Slot, Stream, deal

# A user's 727 images in 21 buckets, nine of them with three or fewer.
HISTOGRAM = (
    "512x1856:1 576x1728:1 576x1792:3 640x1536:2 640x1600:2 704x1408:11 704x1472:1 768x1280:36 768x1344:21 "
    "832x1216:252 896x1152:103 960x1088:41 1024x1024:39 1088x960:24 1152x896:70 1216x832:54 1280x768:11 "
    "1344x768:49 1408x704:3 1472x704:1 1536x640:2"
)


def slots_of(stream, step, sizes, bucket_of):
    picks = enumerate(stream.step(step))
    return [Slot(stream.number, place, sample, view, sizes[bucket_of[sample]]) for place, (sample, view) in picks]


def real(passes):
    return [slot for one in passes for slot in one if not slot.padding]


@pytest.mark.parametrize("seed", range(60))
def test_every_image_comes_its_repeats_in_every_epoch_on_any_ranks(seed):
    random = np.random.default_rng(seed)
    count, batch, world = (int(random.integers(1, top)) for top in (random.choice([6, 90]), 20, 9))
    sizes = [tuple(side) for side in (random.integers(1, 9, (random.integers(1, 12), 2)) * 64).tolist()]
    bucket_of, repeats = random.integers(len(sizes), size=count), random.integers(1, 4, count)
    groups = np.sort(random.integers(random.choice([1, 2, 30]), size=count))
    micro, equal = random.choice([None, 1, 3]), bool(random.integers(2))

    def stream():
        return Stream(seed, 0, bucket_of, repeats, groups, batch, views=2)

    whole, epoch = stream(), int(repeats.sum())
    steps = [slots_of(whole, number, sizes, bucket_of) for number in range(3 * epoch // batch + 1)]
    assert {len(step) for step in steps} == {batch}
    order = [slot.sample for step in steps for slot in step]
    for start in range(0, 3 * epoch, epoch):
        assert np.array_equal(np.bincount(order[start : start + epoch]), repeats)

    resume = int(random.integers(len(steps)))
    assert slots_of(stream(), resume, sizes, bucket_of) == steps[resume]
    used = {(slot.sample, slot.view) for step in steps[resume:] for slot in step}
    assert set(zip(*stream().reach(resume, len(steps)).nonzero(), strict=True)) == used

    for number, step in list(enumerate(steps))[resume : resume + 6]:
        hands = [deal(step, number, rank, world, micro, equal) for rank in range(world)]
        assert sorted(slot for hand in hands for slot in real(hand)) == sorted(step)
        assert all(hands)
        assert not equal or len(set(map(len, hands))) == 1
        for one in (one for hand in hands for one in hand):
            assert len({slot.bucket for slot in one}) == 1
            assert len(one) <= (micro or batch)
        assert batch < world or all(real(hand) for hand in hands)


@pytest.mark.parametrize("seed", range(5))
def test_many_small_buckets_at_batch_96_on_two_ranks(seed):
    cells = [cell.split(":") for cell in HISTOGRAM.split()]
    sizes = [tuple(map(int, size.split("x"))) for size, _ in cells]
    bucket_of = np.repeat(range(len(cells)), [int(count) for _, count in cells])
    stream = Stream(seed, 0, bucket_of, np.ones(727, int), np.zeros(727, int), 96, 1)
    steps = [slots_of(stream, number, sizes, bucket_of) for number in range(40)]
    assert {len(step) for step in steps} == {96}
    assert sorted([slot.sample for step in steps for slot in step][:727]) == list(range(727))
    assert sum(len({slot.bucket for slot in step}) == 1 for step in steps[:7]) >= 3
    for number, step in enumerate(steps):
        work = [sum(slot.work for slot in real(deal(step, number, rank, 2, 8, False))) for rank in range(2)]
        assert max(work) < 1.05 * min(work)


def test_each_rank_sees_instance_and_class_images_alike():
    for batch, world in ((1, 2), (3, 2), (2, 4), (4, 3)):
        slots = [Slot(stream, place, 0, 0, (64, 64 + 8 * stream)) for stream in (0, 1) for place in range(batch)]
        for rank in range(world):
            mine = [real(deal(slots, step, rank, world, None, False)) for step in range(world)]
            assert Counter(slot.stream for step in mine for slot in step) == {0: batch, 1: batch}
            assert all(sum(slot.stream for slot in step) <= -(-batch // world) for step in mine)


def test_instance_and_class_images_of_one_shape_share_a_pass():
    slots = [Slot(0, 0, 0, 0, (64, 64)), Slot(0, 1, 1, 0, (32, 64)), Slot(1, 0, 0, 0, (64, 64))]
    assert deal(slots, 0, 0, 1, None, False) == [[slots[1]], [slots[0], slots[2]]]


def test_reads_stay_within_a_window_of_shards_and_epochs_differ():
    groups = np.repeat(range(64), 100)
    stream = Stream(0, 0, np.arange(6400) % 3, np.ones(6400, int), groups, 4, 1)
    order = np.array([sample for number in range(3200) for sample, _ in stream.step(number)])
    first, second = groups[order[100:700]], groups[order[6500:7100]]
    assert WINDOW <= len(set(first)) <= WINDOW + 2
    assert set(first) != set(second)


def test_a_small_subject_with_many_repeats_is_spread_over_the_epoch():
    groups, repeats = np.repeat(range(65), [100] * 64 + [4]), np.array([1] * 6400 + [400] * 4)
    stream = Stream(0, 0, np.zeros(6404, int), repeats, groups, 1000, 1)
    assert all(150 < sum(sample >= 6400 for sample, _ in stream.step(number)) < 250 for number in range(8))


def assigned(buckets, *sizes):
    used, places = buckets.assign(*np.array(sizes, np.int32).T)
    return [used[place] for place in places]


@pytest.mark.parametrize(
    ("resolution", "maximum", "count", "expected"),
    [
        (512, 1024, 17, [(576, 448), (640, 384), (640, 384), (1024, 256)]),
        (768, 1024, 19, [(896, 640), (896, 640), (1024, 576), (1024, 256)]),
        (1024, 1024, 25, [(1024, 768), (1024, 704), (1024, 576), (1024, 256)]),
        (1024, None, 41, [(1152, 896), (1216, 832), (1344, 768), (2048, 256)]),
    ],
)
def test_buckets_are_kohyas(resolution, maximum, count, expected):
    buckets = Buckets.choose(resolution, 64, None, None, maximum, True, True)
    assert len(buckets.sizes()) == count
    assert assigned(buckets, (4032, 3024), (3000, 2000), (1920, 1080), (4000, 500)) == expected


def test_buckets_without_upscaling_are_kohyas():
    buckets = Buckets.choose(512, 64, None, None, None, False, True)
    sizes = [(4032, 3024), (3000, 2000), (1080, 1920), (4000, 500), (300, 200), (512, 512)]
    assert assigned(buckets, *sizes) == [(512, 384), (576, 384), (384, 640), (1024, 128), (256, 192), (512, 512)]
    assert buckets.scaled((300, 200), (256, 192)) == (300, 200)


@pytest.mark.parametrize("upscale", [True, False])
@pytest.mark.parametrize(("resolution", "multiple"), [(32, 4), (32, 8), (48, 8), (64, 64), (256, 8), (512, 64)])
def test_any_image_covers_its_bucket_unstretched(resolution, multiple, upscale):
    buckets = Buckets.choose(resolution, multiple, None, None, None, upscale, True)
    assert len(buckets.sizes()) >= 5 or resolution == multiple
    sizes = [(1, 1), (9000, 1), (2, 7000), *map(tuple, np.random.default_rng(0).integers(1, 3000, (200, 2)).tolist())]
    for size, bucket in zip(sizes, assigned(buckets, *sizes), strict=True):
        scaled = buckets.scaled(size, bucket)
        assert bucket[0] % multiple == bucket[1] % multiple == 0 < bucket[0] * bucket[1] <= 1.1 * resolution**2
        assert abs(scaled[0] * size[1] - scaled[1] * size[0]) <= max(size)
        for view in (Views(True, True).view(number, scaled, bucket) for number in range(16)):
            assert 0 <= view.left <= scaled[0] - bucket[0]
            assert 0 <= view.top <= scaled[1] - bucket[1]
