"""Each photo goes with a class image of its shape, so that a step is one pass, and no class image goes short."""

import json
import zlib
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from lit_dreambooth.cli.commands import inspect
from lit_dreambooth.data.contract import Layout
from lit_dreambooth.data.pixels import PixelsOnly
from lit_dreambooth.data.plan.buckets import Buckets
from lit_dreambooth.data.plan.order import CLASS_STREAM, INSTANCE_STREAM, Slot, deal
from lit_dreambooth.data.plan.quotas import share_out
from lit_dreambooth.data.ranks import OneRank
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.settings.data import Subject
from tests.data.fakes import FakeBase, indexed, on_ranks, photos, prepared, run_of, warning_with

SQUARE, WIDE, TALL, STRIP = (32, 32), (40, 24), (24, 40), (64, 16)
"""Each is a bucket at the tests' resolution."""
MIXED = (WIDE, TALL, SQUARE, WIDE, TALL, WIDE, STRIP)
PRIOR = {"class_prompt": "a thing", "cache": "off"}


@pytest.fixture
def mixed(tmp_path):
    return photos(tmp_path / "mixed", len(MIXED), MIXED)


@pytest.fixture
def wide(tmp_path):
    return photos(tmp_path / "wide", 5, (WIDE,))


def old_run(source, version, **keys):
    data = DreamBoothDataModule(str(source), "sks thing", **PRIOR, **keys)
    data.keep_reading_of({"reading_version": version})
    data.index(resolution=32, size_multiple=4, seed=0, ranks=OneRank())
    data.prepare(base=FakeBase(), ranks=OneRank(), first_step=0, last_step=20)
    return data


def passes_a_step(data, steps):
    return np.mean([len({slot.bucket for slot in data.steps.slots(step)}) for step in range(steps)])


def class_uses(data, steps):
    used = [slot.sample for step in range(steps) for slot in data.steps.slots(step) if slot.stream == CLASS_STREAM]
    return np.bincount(used, minlength=len(data.classes))


@pytest.mark.parametrize("sizes", [(WIDE,), (WIDE, TALL, STRIP)], ids=["landscape", "mixed"])
@pytest.mark.parametrize("upscale", [True, False])
def test_a_step_is_one_pass_where_release_01_took_two(tmp_path, sizes, upscale):
    folder = photos(tmp_path / "photos", 5, sizes)
    keys = {"num_class_images": 12, "upscale": upscale}
    for data, passes in ((prepared(folder, **PRIOR, **keys), 1), (old_run(folder, 1, **keys), 2)):
        steps = [data.load_step(number) for number in range(30)]
        assert {len(step.micro_batches) for step in steps} == {passes}
        assert all(sum(int(one.is_prior.sum()) for one in step.micro_batches) == 1 for step in steps)


@pytest.mark.parametrize("batch", [1, 2, 3, 16])
def test_generated_images_follow_the_buckets_and_are_used_evenly(mixed, batch):
    data = prepared(mixed, num_class_images=14, global_batch_size=batch, **PRIOR)
    assert data.classes.bucket_counts() == {WIDE: 6, TALL: 4, SQUARE: 2, STRIP: 2}
    assert class_uses(data, 28).tolist() == [2 * batch] * 14
    for step in range(28):
        slots = data.steps.slots(step)
        assert [slot.bucket for slot in slots[:batch]] == [slot.bucket for slot in slots[batch:]]


def test_shares_that_are_rounded_still_give_one_pass(mixed):
    for count in range(4, 14):
        data = prepared(mixed, num_class_images=count, **PRIOR)
        uses = class_uses(data, 140)
        assert (len(uses), passes_a_step(data, 140)) == (count, 1)
        assert 0.5 < uses.min() / uses.mean() <= uses.max() / uses.mean() < 1.75


def test_the_shares_count_repeats_and_reach_rare_buckets():
    rare = {(side, 1): 1 for side in range(10)}
    assert share_out(22, {SQUARE: 1000} | rare, {}) == {SQUARE: 12} | rare
    assert share_out(8, {SQUARE: 1000} | rare, {}) == {SQUARE: 8}, "or one image would serve 99% of the steps"
    assert share_out(6, {WIDE: 1, TALL: 1}, {WIDE: 4, STRIP: 9}) == {WIDE: 1, TALL: 5}


def test_with_more_buckets_than_images_the_commonest_are_paired(mixed):
    data = prepared(mixed, num_class_images=2, **PRIOR)
    assert data.classes.bucket_counts() == {WIDE: 1, TALL: 1}
    assert passes_a_step(data, 70) == pytest.approx(9 / 7)
    assert sorted(class_uses(data, 70)) == [30, 40]


def test_several_classes_keep_their_shares(tmp_path, wide):
    subjects = [
        Subject(str(wide), class_prompt="a dog", num_class_images=8),
        Subject(str(photos(tmp_path / "tall", 5, (TALL,), first=9)), repeats=3, class_prompt="a cat"),
    ]
    data = prepared(None, subjects=subjects, num_class_images=4, cache="off")
    assert data.classes.bucket_counts() == {WIDE: 3, TALL: 9}
    steps = [data.load_step(number).micro_batches for number in range(60)]
    assert {len(step) for step in steps} == {1}
    assert Counter(step[0].captions[1] for step in steps) == {"a dog": 40, "a cat": 20}


OWN = {
    "none of the photos' shapes": ([(48, 20)] * 7, 0, 2),
    "as the photos": (MIXED * 2, 0, 1),
    "too many of one shape": ([SQUARE] * 11 + [WIDE] * 3, 0, 2 - 5 / 14),
    "filled up to the photos' shares": ([WIDE] * 6, 14, 1),
    "filled up beside another shape": ([(48, 20)] * 7, 14, 1.5),
}


@pytest.mark.parametrize("case", OWN)
def test_the_users_own_images_all_get_their_share(mixed, tmp_path, case):
    sizes, wanted, passes = OWN[case]
    own = photos(tmp_path / "class", len(sizes), sizes, first=100 * len(sizes))
    data = prepared(mixed, class_data=str(own), num_class_images=wanted, **PRIOR)
    uses = class_uses(data, 700)
    assert len(uses) == max(len(sizes), wanted)
    assert uses == pytest.approx(uses.mean(), abs=2)
    assert passes_a_step(data, 700) == pytest.approx(passes, abs=0.01)
    assert data.warnings() == []


def test_a_batch_of_the_users_own_shapes_takes_no_more_passes_than_with_no_pairs(wide, tmp_path):
    own = photos(tmp_path / "class", 20, (SQUARE, TALL, STRIP, WIDE, (48, 20)), first=50)
    keys = {"class_data": str(own), "num_class_images": 0, "global_batch_size": 4}
    assert passes_a_step(prepared(wide, **PRIOR, **keys), 50) <= passes_a_step(old_run(wide, 2, **keys), 50)


@pytest.mark.parametrize("seed", range(8))
def test_any_step_stands_alone_and_the_cache_knows_what_steps_use(tmp_path, seed):
    random = np.random.default_rng(seed)
    folder = photos(tmp_path / "photos", 6, [MIXED[place] for place in random.integers(7, size=6)])
    own = photos(tmp_path / "class", 5, [MIXED[place] for place in random.integers(7, size=5)], first=50)
    keys = {"class_data": str(own), "num_class_images": int(random.integers(12)), "random_flip": True, **PRIOR}
    keys |= {"global_batch_size": int(random.choice([1, 1, 3])), "seed": seed}
    walked, jumped = (prepared(folder, **keys).steps for _ in range(2))
    for first in (0, 10**12):
        steps = [walked.slots(number) for number in range(first, first + 12)]
        assert [jumped.slots(number) for number in reversed(range(first, first + 12))] == steps[::-1]
        used = {(slot.sample, slot.view) for step in steps[7:] for slot in step if slot.stream == CLASS_STREAM}
        reached = jumped.streams[CLASS_STREAM].reach(first + 7, first + 12)
        assert set(zip(*reached.nonzero(), strict=True)) == used


def test_runs_that_share_a_folder_keep_their_images(mixed, wide, tmp_path):
    keys = {"class_data": str(tmp_path / "class"), "num_class_images": 6}
    runs = {
        "old": lambda: old_run(mixed, 1, **keys),
        "wide": lambda: prepared(wide, **PRIOR, **keys),
        "mixed": lambda: prepared(mixed, **PRIOR, **keys),
    }
    first = {name: run() for name, run in runs.items()}
    assert len(list((tmp_path / "class").iterdir())) == 6 + 6 + 3, "the last takes the wide and square ones it finds"
    for name in "abcd":  # Their hashes sort before and after the first base's.
        prepared(wide, FakeBase(name), **PRIOR | keys | {"num_class_images": 7 + "abcd".index(name)})
    prepared(mixed, resolution=48, **PRIOR | keys)
    for name, run in runs.items():
        again = run()
        assert (again.fingerprint, run_of(again)) == (first[name].fingerprint, run_of(first[name]))
    assert passes_a_step(first["wide"], 10) == passes_a_step(first["mixed"], 10) == 1
    assert "num_class_images to 0" in warning_with(first["wide"], "beyond their shape's share")
    assert "A new run" in warning_with(runs["old"](), "another run's buckets")


def test_class_images_give_the_same_steps_in_the_cache_and_in_class_data(mixed, tmp_path):
    cached = prepared(mixed, num_class_images=9, **PRIOR)
    kept = prepared(mixed, num_class_images=9, class_data=str(tmp_path / "class"), **PRIOR)
    assert (kept.fingerprint, run_of(kept)) == (cached.fingerprint, run_of(cached))


def test_a_module_that_cannot_generate_takes_generated_images_of_any_shape(wide, mixed, tmp_path):
    keys = {"class_data": str(tmp_path / "class"), "num_class_images": 7, **PRIOR}
    prepared(mixed, **keys)
    data = prepared(wide, PixelsOnly(), **keys)
    assert class_uses(data, 70).tolist() == [10] * 7
    data.prepare(base=FakeBase(), ranks=OneRank(), first_step=0, last_step=1)
    assert data.classes.bucket_counts() == {WIDE: 7}


def test_nodes_that_were_stopped_with_other_shapes_end_with_the_same_images(mixed, tmp_path):
    def work(ranks):
        node = tmp_path / f"node{ranks.rank}"
        keys = {"num_class_images": 7, "class_data": str(node / "class"), "cache_dir": str(node / "cache")}
        return run_of(prepared(mixed, None, ranks, **PRIOR, **keys))

    first, second = on_ranks(2, work)
    min((tmp_path / "node0/class").glob("*40x24*")).unlink()
    min((tmp_path / "node1/class").glob("*24x40*")).unlink()
    assert on_ranks(2, work) == [first, second] == [first, first]


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_run_keeps_its_class_images_and_its_plan(mixed, version):
    """The code of those versions gave these values."""
    data = old_run(mixed, version, num_class_images=5, global_batch_size=3, random_flip=True)
    assert {Image.open(path).size for path in data.store.class_images.rglob("*.png")} == {SQUARE}
    data.layout = Layout(rank=1, world_size=2)
    keys = [one.keys for number in range(10) for one in data.load_step(number).micro_batches]
    assert (data.fingerprint[:16], zlib.crc32(json.dumps(keys).encode())) == ("b798a6697f98b092", 16392614)


def test_square_photos_train_as_they_did(tmp_path):
    folder = photos(tmp_path / "photos", 5)
    keys = {"num_class_images": 7, "global_batch_size": 2}
    new, old = prepared(folder, **PRIOR, **keys), old_run(folder, 1, **keys)
    assert (new.fingerprint, run_of(new)) == (old.fingerprint, run_of(old))


def pairs_of(*sizes):
    streams = (INSTANCE_STREAM, CLASS_STREAM)
    return [Slot(stream, place, place, 0, size) for stream in streams for place, size in enumerate(sizes)]


@pytest.mark.parametrize(
    ("sizes", "world", "most_passes"),
    [
        ((WIDE,), 2, 1),
        ((WIDE, SQUARE), 2, 1),
        ((WIDE, SQUARE, TALL), 4, 1),
        ((WIDE, WIDE, WIDE, SQUARE, SQUARE), 4, 1),
        ((WIDE, SQUARE, TALL, STRIP), 2, 2),
        ((WIDE,) * 7 + (SQUARE,), 2, 2),
    ],
)
def test_a_ranks_share_is_one_pass_unless_that_is_far_from_even(sizes, world, most_passes):
    slots = pairs_of(*sizes)
    hands = [deal(slots, 0, rank, world, None, False, paired=True) for rank in range(world)]
    assert sorted(slot for hand in hands for one in hand for slot in one) == sorted(slots)
    assert max(map(len, hands)) == most_passes
    assert max(sum(map(len, hand)) for hand in hands) <= len(slots) / world + 1.5


def test_the_steps_of_two_ranks_are_dealt_as_pairs(mixed):
    data = prepared(mixed, num_class_images=7, global_batch_size=2, **PRIOR)
    for rank in range(2):
        data.layout = Layout(rank, 2)
        assert {len(data.load_step(number).micro_batches) for number in range(14)} == {1}


@pytest.mark.parametrize("upscale", [True, False])
@pytest.mark.parametrize(("resolution", "multiple"), [(32, 4), (256, 8), (512, 8), (768, 64), (1024, 16)])
def test_an_image_of_a_buckets_size_goes_to_that_bucket(resolution, multiple, upscale):
    buckets = Buckets.choose(resolution, multiple, None, None, None, upscale, True)
    used, _ = buckets.assign(*np.random.default_rng(0).integers(1, 5000, (2, 5000)))
    again, places = buckets.assign(*np.array(used).T)
    assert [again[place] for place in places] == used


def test_inspect_and_the_estimates_tell_what_fit_will_do(tmp_path, cache_folder, capsys):
    folder = photos(tmp_path / "photos", 3, ((24, 16), (24, 16), (16, 16)))
    keys = {"class_prompt": "a thing", "num_class_images": 6, "upscale": False, "resolution": 32, "bucket_step": 8}
    flags = [str(folder), "--sheet_images=0", *(f"--data.{key}={value}" for key, value in keys.items())]
    inspect.main([*flags, "--json"])
    planned = json.loads(capsys.readouterr().out)["class_images_to_generate"]
    inspect.main(flags)
    assert ["24x16", "4"] in [line.split() for line in capsys.readouterr().out.splitlines()]
    before = indexed(folder, **keys)
    estimate = before.cache_bytes(FakeBase(), 20)
    data = prepared(folder, **keys)
    assert {tuple(one["bucket"]): one["images"] for one in planned} == data.classes.bucket_counts()
    assert before.largest_bucket == data.largest_bucket == (24, 16)
    assert estimate == data.cache_bytes(FakeBase(), 20)
    stored = sum(path.stat().st_size for path in (cache_folder / "encodings-v1").rglob("*") if path.is_file())
    assert estimate == pytest.approx(stored, rel=0.1)
