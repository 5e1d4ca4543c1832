"""The module and the datamodule under Lightning's own Trainer."""

import csv
import shutil
from functools import partial

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

import twin
from lit_dreambooth import DreamBooth, DreamBoothDataModule, load_run
from lit_dreambooth.errors import UserError
from lit_dreambooth.run.migrations import CURRENT_RULES
from tests.in_process import SGD, parts, stock_trainer, train
from tests.running import contents, disagreement, metrics, weights
from tests.twins import ON_GPU, needs_twin

RECIPES = {
    "full": SGD,
    "lora": {**SGD, "model.lora_rank": 2, "model.train_text_encoder": True, "model.lr_schedule": "cosine"},
    "adamw": {"model.lora_rank": 2, "model.ema_decay": 0.5, "model.warmup_steps": 2, "seed_everything": 5},
}


@pytest.fixture(scope="module")
def by_command(fit):
    runs = {}

    def run(recipe):
        if recipe not in runs:
            runs[recipe] = fit(RECIPES[recipe]).run
        return runs[recipe]

    return run


def every_step(folder):
    return {"enable_checkpointing": True, "callbacks": [saver(folder)]}


def saver(folder):
    return callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_device_gives_the_commands_model_and_log(by_command, usual, tiny_base, tmp_path, recipe):
    logger = CSVLogger(tmp_path, version=0)
    trainer = train(usual | RECIPES[recipe], logger=logger, log_every_n_steps=1)
    trainer.lightning_module.export(tmp_path / "model")
    run = by_command(recipe)
    assert disagreement(run, tmp_path, tiny_base()) < 1e-4
    assert contents(tmp_path / "model").keys() - {".lit-dreambooth-files.json"} == contents(run / "model").keys()

    with open(f"{logger.log_dir}/metrics.csv") as file:
        losses = [float(row["train/loss"]) for row in csv.DictReader(file) if row["train/loss"]]
    assert losses == pytest.approx([row["train/loss"] for row in metrics(run)], rel=1e-5)
    assert trainer.callback_metrics["train/loss"] == pytest.approx(losses[-1])
    hyperparameters = (tmp_path / "lightning_logs/version_0/hparams.yaml").read_text()
    assert "prior_loss_weight: 1.0" in hyperparameters and "global_batch_size: 3" in hyperparameters


def _train_under_ddp(settings, folder, ckpt_path=None):
    trainer = train(settings, devices=2, strategy="ddp", ckpt_path=ckpt_path, **every_step(folder))
    assert type(trainer.strategy) is strategies.DDPStrategy and trainer.world_size == 2
    trainer.lightning_module.export(folder / "model")
    (folder / f"loss-{trainer.global_rank}").write_text(str(float(trainer.callback_metrics["train/loss"])))


@pytest.mark.parametrize("recipe", ["full", "lora"])
@pytest.mark.slow("full")
def test_stock_ddp_gives_the_commands_model_and_resumes(by_command, command, usual, tiny_base, tmp_path, recipe):
    settings = usual | RECIPES[recipe]
    whole, resumed, alone = (tmp_path / name for name in ("whole", "resumed", "alone"))
    command(ranks=2, program=partial(_train_under_ddp, settings, whole)).wait().succeeded()
    command(ranks=2, program=partial(_train_under_ddp, settings, resumed, whole / "step=2.ckpt")).wait().succeeded()
    train(settings, ckpt_path=whole / "step=1.ckpt").lightning_module.export(alone / "model")
    for folder in (whole, resumed, alone):
        assert disagreement(by_command(recipe), folder, tiny_base()) < 1e-4
    last = metrics(by_command(recipe))[-1]["train/loss"]
    assert [float((whole / f"loss-{rank}").read_text()) for rank in (0, 1)] == pytest.approx([last] * 2, rel=1e-4)


@pytest.mark.parametrize("step", [1, 3], ids=["in an epoch", "at an epoch's end"])
@pytest.mark.parametrize("recipe", ["full", "adamw"])
@pytest.mark.slow("full-at*", "adamw-in*")
def test_a_resume_from_its_own_checkpoint_gives_the_same_model(by_command, usual, tiny_base, tmp_path, recipe, step):
    settings = usual | RECIPES[recipe]
    train(settings, **every_step(tmp_path))
    # The checkpoint's seed goes on, whatever the script has seeded.
    trainer = train(settings | {"seed_everything": 9}, ckpt_path=tmp_path / f"step={step}.ckpt")
    assert trainer.global_step == 4
    trainer.lightning_module.export(tmp_path / "model")
    assert disagreement(by_command(recipe), tmp_path, tiny_base()) < 1e-4
    if "model.ema_decay" in settings:
        trainer.lightning_module.export(tmp_path / "average", ema=True)
        torch.testing.assert_close(weights(tmp_path / "average"), weights(by_command(recipe) / "model-ema"))


def test_a_checkpoint_loads_alone_and_holds_the_trained_weights_only(by_command, usual, tmp_path):
    train(usual | RECIPES["lora"], **every_step(tmp_path))
    saved = torch.load(tmp_path / "step=4.ckpt", weights_only=True)
    assert saved["lit_dreambooth"]["version"] == 1
    assert all("lora_" in name for name in saved["state_dict"])

    model = DreamBooth.load_from_checkpoint(tmp_path / "step=4.ckpt")
    assert model.hparams.lora_rank == 2
    model.export(tmp_path / "model")
    assert disagreement(by_command("lora"), tmp_path) < 1e-4
    (ours,) = model.generate("a sks thing", steps=2, size=(32, 32))
    (of_run,) = load_run(by_command("lora")).generate("a sks thing", steps=2, size=(32, 32))
    assert np.abs(np.asarray(ours, int) - np.asarray(of_run, int)).max() <= 1
    data = DreamBoothDataModule.load_from_checkpoint(tmp_path / "step=4.ckpt")
    assert data.class_prompt == "a thing"


def test_a_checkpoint_of_other_weights_or_a_later_release_is_refused(usual, tmp_path):
    train(usual | {"model.lora_rank": 2, "trainer.max_steps": 1}, **every_step(tmp_path))
    with pytest.raises(UserError, match=r"other weights.*lora_rank"):
        train(usual | {"model.lora_rank": 3}, ckpt_path=tmp_path / "step=1.ckpt")
    saved = torch.load(tmp_path / "step=1.ckpt")
    saved["lit_dreambooth"]["version"] = 2
    torch.save(saved, tmp_path / "later.ckpt")
    with pytest.raises(UserError, match="Upgrade"):
        DreamBooth.load_from_checkpoint(tmp_path / "later.ckpt")


def test_validate_and_predict_before_and_after_training(usual):
    settings = usual | {"trainer.max_steps": 12}
    model, data = parts(settings)

    def loss():
        return stock_trainer(settings).validate(model, data, verbose=False)[0]["val/loss"]

    before = loss()
    assert loss() == before
    trainer = stock_trainer(settings)
    trainer.fit(model, data)
    assert loss() < before
    assert trainer.callback_metrics["val/loss"] == pytest.approx(loss())

    images = stock_trainer(settings).predict(model, data)
    prompts = [*data.prompts, "a thing"]
    assert [len(some) for some in images] == [1] * len(prompts)
    assert images[-1][0].tobytes() == model.generate("a thing")[0].tobytes()
    given = stock_trainer(settings).predict(model, dataloaders=torch.utils.data.DataLoader(["a thing"]))
    assert given[0][0].tobytes() == images[-1][0].tobytes()


def test_a_trainer_with_its_defaults_trains(usual, tmp_path, monkeypatch):
    """Those are a logger, a bar, a summary, a sanity check and a checkpoint after each epoch."""
    monkeypatch.chdir(tmp_path)
    model, data = parts(usual | {"model.lora_rank": 2})
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu")
    trainer.fit(model, data)
    assert trainer.global_step == 5  # Seven images twice, in steps of three.
    assert DreamBooth.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).model.card.step == 5
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, data)
    assert trainer.global_step == 7


def test_a_second_fit_goes_on_from_the_trained_weights(usual, tmp_path):
    model, data = parts(usual | SGD)
    stock_trainer(usual).fit(model, data)
    first = {name: value.detach().clone() for name, value in model.network.trained().items()}
    model.learning_rate = 0.0
    stock_trainer(usual).fit(model, data)
    torch.testing.assert_close(dict(model.network.trained()), first, rtol=0, atol=0)


def test_early_stopping_ends_the_fit(usual):
    stopper = callbacks.EarlyStopping("val/loss", min_delta=100, patience=1)
    assert train(usual | {"trainer.max_steps": 100}, callbacks=[stopper]).global_step == 6


def test_bf16_gives_the_commands_model(fit, usual, tiny_base, tmp_path):
    settings = SGD | {"model.lora_rank": 2, "trainer.precision": "bf16-mixed"}
    train(usual | settings).lightning_module.export(tmp_path / "model")
    assert disagreement(fit(settings).run, tmp_path) < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate_grad_batches": 2}, "data.global_batch_size"),
        ({"gradient_clip_val": 1.0}, "model.max_grad_norm"),
        ({"precision": "bf16-true"}, "bf16-mixed"),
        ({"overfit_batches": 1}, "data.instance_data"),
        ({"callbacks": [callbacks.StochasticWeightAveraging(1e-3)]}, "model.ema_decay"),
        ({"callbacks": [callbacks.GradientAccumulationScheduler({0: 2})]}, "data.global_batch_size"),
    ],
)
def test_what_would_be_ignored_is_refused_with_our_key(usual, options, message):
    with pytest.raises(UserError, match=message):
        train(usual, **options)


@pytest.mark.parametrize(
    ("make", "ours"),
    [
        (strategies.FSDPStrategy, "parallel.fsdp.FSDP"),
        (strategies.ModelParallelStrategy, "parallel.fsdp.FSDP"),
        (strategies.DeepSpeedStrategy, "parallel.deepspeed.DeepSpeed"),
    ],
)
def test_a_stock_sharded_strategy_is_refused_with_ours(usual, monkeypatch, make, ours):
    monkeypatch.setattr(_AcceleratorConnector, "_check_strategy_and_fallback", lambda _: None)  # FSDP wants a GPU.
    with pytest.raises(UserError, match=f"make_trainer.*{ours}"):
        train(usual, strategy=make())


def _train_on_a_card(settings, folder):
    def on_card():
        return {"accelerator": twin.backend.NAME, "strategy": strategies.SingleDeviceStrategy(f"{twin.backend.NAME}:0")}

    train(settings, **on_card(), **every_step(folder))
    resumed = train(settings, **on_card(), ckpt_path=folder / "step=2.ckpt").lightning_module
    resumed.export(folder / "model")
    assert len(resumed.generate("a thing", steps=2)) == 1
    assert resumed.device.type == twin.backend.NAME


@needs_twin
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.slow("32-true")
def test_on_a_card_it_resumes_to_the_commands_model(fit, command, usual, tmp_path, precision):
    settings = SGD | {"model.lora_rank": 2, "model.ema_decay": 0.5, "trainer.precision": precision}
    command(before=twin.start, program=partial(_train_on_a_card, usual | settings, tmp_path)).wait().succeeded()
    assert disagreement(fit(settings | ON_GPU, before=twin.start).run, tmp_path) < 1e-4


def test_a_loader_in_place_of_the_datamodule_is_refused(usual):
    model, _ = parts(usual)
    with pytest.raises(UserError, match="DreamBoothDataModule"):
        stock_trainer(usual).fit(model, torch.utils.data.DataLoader([0]))


def test_a_checkpoint_keeps_its_reading_of_the_data(usual, mixed_photos, tmp_path):
    photos = shutil.copytree(mixed_photos, tmp_path / "photos")
    settings = usual | {"data.instance_data": photos, "model.lora_rank": 2, "trainer.max_steps": 2}
    train(settings, **every_step(tmp_path))
    saved = torch.load(tmp_path / "step=1.ckpt")
    assert saved["lit_dreambooth"].pop("reading_version") == CURRENT_RULES.version
    torch.save(saved, tmp_path / "of-release-0.2.ckpt")
    (photos / "0.txt").write_bytes("a sks café".encode("cp1252"))
    assert train(settings, ckpt_path=tmp_path / "of-release-0.2.ckpt").datamodule.reading_version == 3
    with pytest.raises(UserError, match="is not UTF-8"):
        train(settings, ckpt_path=tmp_path / "step=1.ckpt")
