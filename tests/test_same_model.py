"""One config gives one model, however its steps are cut into passes, cached, or interrupted."""

import pytest

from tests import hooks
from tests.running import disagreement, metrics

SGD = {"model.optimizer": "sgd", "model.learning_rate": 0.1, "data.global_batch_size": 4}
VARIANTS = {
    "sgd": ({**SGD, "model.max_grad_norm": None}, 1e-4),
    "sgd-clipped": ({**SGD, "model.max_grad_norm": 0.1}, 1e-4),
    "adamw": ({"data.global_batch_size": 4}, 1e-2),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow("sgd")
def test_micro_batch_size_never_changes_the_model(fit, tiny_base, variant):
    settings, tolerance = VARIANTS[variant]
    one, *others = (fit({**settings, "data.micro_batch_size": size}).run for size in (1, 2, 3, 8))
    for other in others:
        assert disagreement(one, other, tiny_base()) < tolerance
        assert [row["train/loss"] for row in metrics(other)] == pytest.approx(
            [row["train/loss"] for row in metrics(one)], rel=1e-4
        )
    if variant == "sgd-clipped":
        assert min(row["train/grad_norm"] for row in metrics(one)) > 0.1


def _weigh_by_pass():
    """The classic fault: a mean over each pass, where a mean over the step is meant."""
    from lit_dreambooth.module import DreamBooth

    right = DreamBooth.losses
    DreamBooth.losses = lambda self, images: right(self, images) * SGD["data.global_batch_size"] / len(images.keys)


def test_the_comparison_notices_a_wrong_weight(fit, tiny_base):
    settings, tolerance = VARIANTS["sgd"]
    wrong = fit(settings, before=_weigh_by_pass)
    assert disagreement(fit(settings).run, wrong.run, tiny_base()) > 100 * tolerance


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_cached_and_uncached_runs_are_equal(fit, tiny_base, family):
    settings = {**SGD, "model.base": tiny_base(family), "data.random_flip": True, "data.caption_dropout": 0.3}
    cached, uncached = (fit({**settings, "data.cache": mode}).run for mode in ("on", "off"))
    assert disagreement(cached, uncached, tiny_base(family)) == 0


def test_gradient_checkpointing_and_memory_format_keep_the_model(fit, tiny_base):
    other = fit({**SGD, "model.gradient_checkpointing": True, "model.channels_last": True})
    assert disagreement(fit(SGD).run, other.run, tiny_base()) < 1e-4


def test_another_seed_gives_another_model(fit, tiny_base):
    assert disagreement(fit(SGD).run, fit({**SGD, "seed_everything": 1}).run, tiny_base()) > 0.1


RESUMED = {
    "adamw": {"model.train_text_encoder": True, "model.ema_decay": 0.9, "model.lr_schedule": "cosine"},
    "lora": {"model.lora_rank": 2, "model.lora_dropout": 0.2, "model.lora_dora": True, "model.warmup_steps": 3},
    "adamw8bit": {"model.optimizer": "adamw8bit", "model.optimizer_args": {"min_8bit_size": 256}},
    "adafactor": {"model.optimizer": "adafactor"},
    "prodigy": {"model.optimizer": "prodigy", "model.learning_rate": None, "model.train_text_encoder": True},
    "momentum": {"model.optimizer": "sgd", "model.optimizer_args": {"momentum": 0.9}},
    "class-path": {"model.optimizer": {"class_path": "torch.optim.RMSprop", "init_args": {"alpha": 0.9}}},
    "fp16": {"trainer.precision": "16-mixed", "model.lora_rank": 2},
}


@pytest.mark.parametrize("variant", RESUMED)
@pytest.mark.slow("momentum", "adafactor")
def test_a_stopped_run_ends_as_an_undisturbed_one(fit, tiny_base, variant):
    settings = RESUMED[variant]
    whole = fit(settings).run
    run = fit({**settings, **hooks.callback(hooks.SignalAt, step=2)}, status=75).run
    assert [row["step"] for row in metrics(run)] == [1, 2]
    assert "resuming from step 2" in fit({**settings, "output_dir": run}).stderr
    assert disagreement(whole, run, tiny_base()) == 0
    assert (run / "metrics.csv").read_text() == (whole / "metrics.csv").read_text()
    for file in (whole / "checkpoints" / "step-00000004").glob("*.safetensors"):
        assert (run / file.relative_to(whole)).read_bytes() == file.read_bytes()
