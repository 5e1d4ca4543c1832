"""Huber's loss, clip_skip, a warm-up by share, several resolutions, tag dropout, and stratified timesteps."""

from collections import Counter

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from PIL import Image

from lit_dreambooth import DreamBooth, DreamBoothDataModule
from lit_dreambooth.data.pixels import PixelsOnly
from lit_dreambooth.data.ranks import OneRank
from lit_dreambooth.errors import UserError
from lit_dreambooth.step.huber import soften
from tests import reference
from tests.in_process import SGD, train
from tests.running import disagreement, metrics, report


@pytest.mark.parametrize("schedule", ["snr", "exponential", "constant"])
@pytest.mark.parametrize("kind", ["huber", "smooth_l1"])
def test_hubers_loss_follows_its_formula(tiny_base, kind, schedule):
    model = DreamBooth(tiny_base(), loss=kind, huber_schedule=schedule, huber_c=0.2)
    timesteps = torch.tensor([0, 300, 999])
    signal = DDPMScheduler.from_config(model.family.scheduler_config).alphas_cumprod[timesteps].double()
    thresholds = {
        "snr": 0.8 / (1 + ((1 - signal) / signal).sqrt()) ** 2 + 0.2,
        "exponential": (np.log(0.2) * timesteps / 1000).exp().double(),
        "constant": torch.full((3,), 0.2, dtype=torch.float64),
    }
    c = thresholds[schedule].view(-1, 1, 1, 1)
    errors = torch.tensor([0.0, 0.01, 1, 30]).expand(3, 1, 1, 4)
    wanted = 2 * ((errors.double() ** 2 + c**2).sqrt() - c) * (c if kind == "huber" else 1)
    objective = model.family.objective(model.spec.timestep_settings, torch.device("cpu"))
    torch.testing.assert_close(soften(errors**2, model, objective, timesteps), wanted.float(), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("family", ["sd1", "flux"])
def test_hubers_loss_is_what_trains(usual, tiny_base, family):
    def first_loss(**keys):
        settings = {**usual, "model.base": tiny_base(family), "data.class_prompt": None, "trainer.max_steps": 1}
        trainer = train(settings | {f"model.{key}": value for key, value in keys.items()})
        return trainer.callback_metrics["train/loss"].item()

    squared = first_loss()
    assert first_loss(loss="huber", huber_schedule="constant", huber_c=1000) == pytest.approx(squared, rel=1e-4)
    assert first_loss(loss="huber") < 0.8 * squared


@pytest.mark.parametrize("trains_text", [False, True])
def test_clip_skip_2_is_diffusers_1(usual, tiny_base, trains_text):
    settings = {**usual, "model.clip_skip": 2, "model.train_text_encoder": trains_text, "model.learning_rate": 0}
    model = train({**settings, "trainer.max_steps": 1}).lightning_module
    pipeline = reference.load(tiny_base())
    if not hasattr(pipeline.text_encoder, "text_model"):  # diffusers looks for the norm under this older name.
        vars(pipeline.text_encoder)["text_model"] = pipeline.text_encoder
    wanted = pipeline.encode_prompt("a sks thing", "cpu", 1, False, clip_skip=1)[0]
    torch.testing.assert_close(model.model.frozen.embed_prompt("a sks thing")["states"], wanted)
    plain = DreamBooth(tiny_base()).model.frozen
    assert not torch.allclose(plain.embed_prompt("a sks thing")["states"], wanted, atol=1e-3)
    assert (
        plain.text_key() != model.model.frozen.text_key() and plain._text_digest() != model.model.frozen._text_digest()
    )
    assert b"`clip_skip=1` in diffusers" in model.model.card.text()


def test_clip_skip_is_bounded_and_does_nothing_for_other_families(tiny_base):
    with pytest.raises(UserError, match="the text encoder has 2 layers"):
        _ = DreamBooth(tiny_base(), clip_skip=3).family
    assert DreamBooth(tiny_base("sdxl"), clip_skip=2).resolved()["clip_skip"] is None


def test_a_warm_up_may_be_a_share_of_the_steps(fit_here):
    run = fit_here({"model.warmup_share": 0.5, "trainer.max_steps": 8, "data.class_prompt": None})
    assert [row["train/lr"] for row in metrics(run)] == pytest.approx([2.5e-4, 5e-4, 7.5e-4, *[1e-3] * 5])


def batches(steps, tmp_path, **keys):
    data = DreamBoothDataModule(cache_dir=str(tmp_path / "cache"), **keys)
    data.check()
    data.index(resolution=32, size_multiple=8, seed=0, ranks=OneRank())
    data.prepare(base=PixelsOnly(), ranks=OneRank(), first_step=0, last_step=steps)
    return data, [one for step in range(steps) for one in data.load_step(step).micro_batches]


def test_an_epoch_has_each_image_at_each_resolution(mixed_photos, tmp_path):
    data, passes = batches(21, tmp_path, instance_data=mixed_photos, resolutions=[64, 32, 48], bucket_step=8)
    assert data.images_per_epoch == 21 and data.resolved()["resolution"] == 64
    seen = Counter((one.keys[0], one.pixels.shape[1:3]) for one in passes)
    assert set(seen.values()) == {1}
    assert sorted(shape for key, shape in seen if key == "0.png") == [(32, 32), (48, 48), (64, 64)]
    assert sorted(shape for key, shape in seen if key == "3.png") == [(24, 40), (40, 56), (48, 80)]


def test_several_resolutions_give_the_same_model_on_two_devices(fit, tiny_base):
    settings = {**SGD, "data.resolutions": [24, 32], "data.bucket_step": 8, "data.stratify_timesteps": True}
    one = fit(settings).run
    assert report(one)["data"]["images_per_epoch"] == 14
    assert disagreement(one, fit(settings, ranks=2).run, tiny_base()) < 1e-4


@pytest.mark.parametrize(
    ("sizes", "said"), [([32, 44], "Use 48"), ([8, 512], "below the buckets' step"), ([0, 32], "is 0")]
)
def test_a_resolution_that_cannot_train_is_named(mixed_photos, tmp_path, sizes, said):
    with pytest.raises(UserError, match=rf"data\.resolutions .*{said}"):
        batches(1, tmp_path, instance_data=mixed_photos, resolutions=sizes)


def test_tag_dropout_spares_the_kept_tags_and_the_trigger(tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("first, red, a sks dog, grass")
    keys = {
        "instance_data": tmp_path,
        "trigger": "sks dog",
        "keep_tags": 1,
        "tag_dropout": 0.25,
        "global_batch_size": 50,
    }
    captions = [caption.split(", ") for one in batches(8, tmp_path, **keys)[1] for caption in one.captions]
    counts = Counter(tag for tags in captions for tag in tags)
    assert counts["first"] == counts["a sks dog"] == 400 and all(270 < counts[tag] < 330 for tag in ("red", "grass"))
    assert len(set(map(tuple, captions))) == 4


def test_stratified_timesteps_cover_the_range_in_each_16_images(mixed_photos, tmp_path):
    def strata(is_stratified):
        _, passes = batches(32, tmp_path, instance_data=mixed_photos, stratify_timesteps=is_stratified)
        return (torch.cat([one.time_draw for one in passes]) * 16).long().view(2, 16).tolist()

    first, second = strata(True)
    assert sorted(first) == sorted(second) == list(range(16)) and first != second
    assert all(len(set(run)) < 16 for run in strata(False))
