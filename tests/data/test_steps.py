"""A step is a function of the seed and its number: not of the cache, the ranks or where the run began."""

import threading
from collections import Counter
from itertools import islice

import pytest
import torch
from PIL import Image

from lit_dreambooth.data.contract import Layout
from tests.data.fakes import FakeBase, on_ranks, photos, prepared, rows, run_of, text_of

SIZES = ((32, 32), (64, 40), (40, 64), (90, 30))
BUSY = {
    "class_prompt": "a thing",
    "num_class_images": 6,
    "global_batch_size": 3,
    "random_flip": True,
    "random_crop": True,
    "caption_dropout": 0.2,
}


@pytest.fixture
def folder(tmp_path):
    folder = photos(tmp_path / "photos", 7, SIZES, captions=True)
    Image.linear_gradient("L").resize((64, 40)).save(folder / "001.mask.png")
    return folder


def test_cached_and_uncached_steps_are_equal(folder):
    cached, uncached = prepared(folder, cache="on", **BUSY), prepared(folder, cache="off", **BUSY)
    assert (cached.needs_vae, cached.needs_text_encoders) == (False, False)
    assert (uncached.needs_vae, uncached.needs_text_encoders) == (True, True)
    assert cached.load_step(0).micro_batches[0].pixels is None
    assert uncached.load_step(0).micro_batches[0].moments is None
    assert run_of(cached, 20) == run_of(uncached, 20)
    assert run_of(cached) != run_of(prepared(folder, seed=2**32, **BUSY))


@pytest.mark.parametrize(("world", "micro", "equal"), [(1, 1, False), (2, None, False), (3, 2, True), (8, None, True)])
def test_any_layout_gives_the_same_slots(folder, world, micro, equal):
    data = prepared(folder, **BUSY)
    for number, expected in enumerate(run_of(data)):
        steps = []
        for rank in range(world):
            data.layout = Layout(rank, world, micro, equal)
            steps.append(data.load_step(number))
        assert rows(*steps) == expected
        assert sum(float(one.weights.sum()) for step in steps for one in step.micro_batches) == pytest.approx(2)
        assert all(step.micro_batches and step.images == 6 for step in steps)
        assert all(len(one.keys) <= (micro or 6) for step in steps for one in step.micro_batches)
        assert not equal or len({len(step.micro_batches) for step in steps}) == 1


@pytest.mark.parametrize("shared", [True, False])
def test_ranks_share_the_work_and_get_the_same_steps(folder, tmp_path, shared):
    alone = FakeBase()
    expected = prepared(folder, alone, cache_dir=str(tmp_path / "alone"), **BUSY)

    def work(ranks):
        base = FakeBase()
        data = prepared(
            folder, base, ranks, cache_dir=str(tmp_path / f"node{0 if shared else ranks.rank // 2}"), **BUSY
        )
        return base, data.fingerprint, run_of(data, 20)

    bases, fingerprints, runs = zip(*on_ranks(3, work), strict=True)
    assert set(fingerprints) == {expected.fingerprint}
    assert all(run == run_of(expected, 20) for run in runs)
    assert sum(base.images for base in bases) == alone.images
    assert max(base.images for base in bases) - min(base.images for base in bases) <= 1
    assert sorted(seeds for base in bases for seeds in base.seeds) == sorted(alone.seeds)
    assert all(base.seeds for base in bases)


@pytest.mark.parametrize("cache", ["on", "off"])
def test_the_loader_resumes_exactly_and_leaves_no_threads(folder, cache):
    expected, before, state = (
        run_of(prepared(folder, cache="off", **BUSY), 12),
        threading.active_count(),
        torch.get_rng_state(),
    )
    base = FakeBase()
    data = prepared(folder, base, steps=(5, 11), cache=cache, **BUSY)
    encoded = base.images
    loader = data.train_dataloader()
    steps = list(islice(loader, 7))
    assert not hasattr(loader, "__len__")
    assert base.images == encoded, "fetching beyond the last step must cost nothing"
    assert [step.number for step in steps] == list(range(5, 12))
    assert [rows(step) for step in steps] == expected[5:]
    data.teardown("fit")
    assert data.waited_seconds > 0
    assert threading.active_count() <= before
    assert base.threads <= {threading.current_thread()}
    assert torch.equal(torch.get_rng_state(), state)


def test_each_latent_keeps_its_own_caption_in_every_epoch(tmp_path):
    for number in range(6):
        Image.new("RGB", SIZES[number % 2], (number * 10,) * 3).save(tmp_path / f"{number}.png")
        (tmp_path / f"{number}.txt").write_text(f"grey {number * 10}")
    data = prepared(tmp_path, global_batch_size=4, steps=(0, 9))
    seen = Counter()
    for one in (one for number in range(9) for one in data.load_step(number).micro_batches):
        for row, caption in enumerate(one.captions):
            assert caption == f"grey {int(one.moments[row, 0].mean())}"
            assert all(torch.equal(one.text[name][row], value) for name, value in text_of(caption).items())
            seen[caption] += 1
    assert list(seen.values()) == [6] * 6


def test_draws_are_standard_and_never_repeat(folder):
    data = prepared(folder, global_batch_size=16, buckets=False, class_prompt="a thing", num_class_images=2)
    passes = [data.load_step(number).micro_batches[0] for number in range(20)]
    noise, latent = (torch.cat([getattr(one, name) for one in passes]) for name in ("noise", "latent_draw"))
    times = torch.cat([one.time_draw for one in passes])
    assert len(torch.cat([noise, latent]).flatten(1).unique(dim=0)) == 2 * 640
    assert (float(noise.mean()), float(noise.std())) == pytest.approx((0, 1), abs=0.01)
    ordered = torch.cat([noise, latent]).flatten().sort().values
    assert (torch.special.ndtr(ordered) - torch.linspace(0, 1, len(ordered))).abs().max() < 0.004
    assert float((noise**2 * latent**2).mean()) == pytest.approx(1, abs=0.03)
    assert float((noise * latent).mean()) == pytest.approx(0, abs=0.01)
    assert 0 <= times.min() < times.max() < 1
    assert float(times.mean()) == pytest.approx(0.5, abs=0.04)
