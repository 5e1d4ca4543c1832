"""Lightning's callbacks, loggers, profilers and saved configs, under the command."""

import csv
import json
import sys
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Callback, callbacks
from lightning.pytorch.cli import LightningCLI

from lit_dreambooth import DreamBooth, DreamBoothDataModule
from lit_dreambooth.errors import Stopped, UserError
from tests import hooks
from tests.in_process import SGD, our_trainer, parts, section, train, train_run
from tests.running import contents, disagreement, metrics, report, weights

LORA = {**SGD, "model.lora_rank": 2}
STEPS_IN_EPOCH = 3


def stock(name, **arguments):
    return {"class_path": f"lightning.pytorch.{name}", "init_args": arguments}


def using(*given):
    return {"trainer.callbacks": list(given)}


def signal_at(step):
    return hooks.callback(hooks.SignalAt, step=step)["trainer.callbacks"][0]


@pytest.fixture(scope="module")
def plain(fit):
    return fit(LORA).run


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow("1")
def test_early_stopping_on_the_loss_leaves_a_finished_run(fit, ranks):
    def settings(patience, *more):
        stopper = stock("callbacks.EarlyStopping", monitor="train/loss", min_delta=100, patience=patience)
        return {**LORA, "trainer.max_steps": 100, **using(stopper, *more)}

    # The first epoch sets the best loss. The signal comes after one epoch of no gain, which must not be forgotten.
    run = fit(settings(2, signal_at(7)), status=75, ranks=ranks).run
    result = fit({**settings(2), "output_dir": run}, ranks=ranks)
    assert "Stopping early, at step 9" in result.stderr
    assert report(run)["steps"] == 3 * STEPS_IN_EPOCH
    assert disagreement(fit({**LORA, "trainer.max_steps": 9}).run, run) < 1e-4
    assert "already finished" in fit({**settings(2), "output_dir": run}).stderr
    fit({**settings(3), "output_dir": run})
    assert report(run)["steps"] == 4 * STEPS_IN_EPOCH


def test_early_stopping_and_model_checkpoint_follow_a_score(fit, validating, tmp_path):
    stopper = stock("callbacks.EarlyStopping", monitor="val/score", mode="max", min_delta=100, patience=2)
    saver = stock("callbacks.ModelCheckpoint", monitor="val/score", mode="max", filename="{step}")
    run = fit({**LORA, **validating, "trainer.max_steps": 100, **using(stopper, saver)}).run
    assert report(run)["steps"] == 6
    best = report(run)["best_step"]
    (file,) = run.glob("lightning-checkpoints/*")
    assert file.name == f"step={best}.ckpt"
    DreamBooth.load_from_checkpoint(file).export(tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(run / f"loras/step-{best:08d}"), rtol=0, atol=0)


@pytest.mark.parametrize(("strategy", "ranks"), [("auto", 1), ("ddp", 2), ("fsdp", 2), ("deepspeed_stage_3", 2)])
@pytest.mark.slow("deepspeed*", "ddp-2")
def test_model_checkpoints_file_resumes_under_a_stock_trainer(fit, usual, tmp_path, strategy, ranks):
    settings = {"model.lora_rank": 2}
    saver = stock("callbacks.ModelCheckpoint", every_n_train_steps=2, save_top_k=-1, filename="{step}")
    run = fit({**settings, **using(saver), "trainer.strategy": strategy}, ranks=ranks).run
    assert sorted(file.name for file in run.glob("lightning-checkpoints/*")) == ["step=2.ckpt", "step=4.ckpt"]
    resumed = train(usual | settings, ckpt_path=run / "lightning-checkpoints/step=2.ckpt")
    resumed.lightning_module.export(tmp_path / "model")
    assert disagreement(run, tmp_path) < 1e-2  # This is AdamW's tolerance. Without its state the figure is about 0.3.


def test_model_checkpoint_keeps_its_best_over_a_resume(fit):
    saver = stock("callbacks.ModelCheckpoint", monitor="train/loss", filename="{step}")
    settings = {**LORA, "trainer.max_steps": 12}
    run = fit({**settings, **using(saver, signal_at(7))}, status=75).run
    fit({**settings, **using(saver), "output_dir": run})
    at_epoch_ends = metrics(run)[STEPS_IN_EPOCH - 1 :: STEPS_IN_EPOCH]
    best = min(at_epoch_ends, key=lambda row: row["train/loss"])["step"]
    assert [file.name for file in run.glob("lightning-checkpoints/*")] == [f"step={best:.0f}.ckpt"]


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
@pytest.mark.slow("Rich*")
def test_a_stock_bar_shows_the_loss_and_changes_nothing(fit, plain, validating, bar):
    given = {**LORA, **validating, **using(stock(f"callbacks.{bar}"), signal_at(2))}
    run = fit(given, status=75).run
    result = fit({**given, **using(stock(f"callbacks.{bar}")), "output_dir": run}, env={"COLUMNS": 200})
    assert ("Epoch 1/1" if "Rich" in bar else "Epoch 1:") in result.stdout and "train/loss" in result.stdout
    assert disagreement(plain, run) == 0


@pytest.mark.parametrize(
    ("profiler", "said"), [("simple", "training_step"), ("advanced", "function calls"), ("pytorch", "aten::")]
)
@pytest.mark.slow("pytorch-*")
def test_a_profiler_reports(fit, plain, profiler, said):
    result = fit({**LORA, "trainer.profiler": profiler})
    assert said in result.stdout + result.stderr
    assert disagreement(plain, result.run) == 0


def test_the_model_summary_counts_the_trained_weights(fit):
    result = fit({**LORA, "trainer.enable_model_summary": True})
    assert "Trainable params" in result.stdout + result.stderr


def tensorboard_values(folder):
    """Reads TensorBoard's records: each is its length, a checksum, an event and another checksum."""
    from tensorboardX.proto.event_pb2 import Event

    for file in Path(folder).rglob("events.*"):
        content = file.read_bytes()
        while content:
            end = 12 + int.from_bytes(content[:8], "little")
            event = Event.FromString(content[12:end])
            yield from ((event.step, value) for value in event.summary.value)
            content = content[end + 4 :]


def test_loggers_get_metrics_hyperparameters_and_images(fit, validating, tmp_path):
    loggers = [stock(f"loggers.{name}", save_dir=str(tmp_path / name)) for name in ("CSVLogger", "TensorBoardLogger")]
    shown = {"samples.prompts": ["a thing"], "trainer.logger": loggers, "trainer.log_every_n_steps": 1}
    run = fit({**LORA, **validating, **shown, **using(stock("callbacks.LearningRateMonitor"))}, ranks=2).run
    losses = {row["step"]: pytest.approx(row["train/loss"]) for row in metrics(run)}

    with next(tmp_path.glob("CSVLogger/**/metrics.csv")).open() as file:
        rows = list(csv.DictReader(file))
    assert {int(row["step"]): float(row["train/loss"]) for row in rows if row["train/loss"]} == losses
    assert [row["step"] for row in rows if row["val/score"]] == ["0", "2", "4"]
    assert {float(row[name]) for row in rows for name in row if name.startswith("lr-") and row[name]} == {0.05}
    for file in [next(tmp_path.glob(f"{name}/**/hparams.yaml")) for name in ("CSVLogger", "TensorBoardLogger")]:
        saved = yaml.safe_load(file.read_text())
        assert (saved["model.lora_rank"], saved["data.resolution"]) == (2, 32)

    values = list(tensorboard_values(tmp_path / "TensorBoardLogger"))
    assert {step: value.simple_value for step, value in values if value.tag == "train/loss"} == losses
    images = {(step, value.tag.partition("/")[0]) for step, value in values if value.HasField("image")}
    assert images == {(0, "samples"), (4, "samples"), (0, "validation"), (2, "validation"), (4, "validation")}


def _stock_cli(argv):
    sys.argv = sys.argv[:1]
    LightningCLI(DreamBooth, DreamBoothDataModule, args=argv, subclass_mode_model=True, subclass_mode_data=True)


def test_a_yaml_that_stock_lightning_cli_saved_gives_its_model(command, usual, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = json.loads(json.dumps(usual | LORA, default=str))
    config = {
        "seed_everything": 4,
        "trainer": section(settings, "trainer") | {"default_root_dir": "stock"},
        "model": {"class_path": "lit_dreambooth.DreamBooth", "init_args": section(settings, "model")},
        "data": {"class_path": "lit_dreambooth.DreamBoothDataModule", "init_args": section(settings, "data")},
    }
    (tmp_path / "given.yaml").write_text(yaml.safe_dump(config))
    command(program=partial(_stock_cli, ["fit", "--config=given.yaml"])).wait().succeeded()
    folder = tmp_path / "stock/lightning_logs/version_0"
    DreamBooth.load_from_checkpoint(next(folder.glob("checkpoints/*.ckpt"))).export("theirs/model")

    command("fit", "--config", folder / "config.yaml", "--samples.prompts=[]").wait().succeeded()
    assert disagreement("theirs", "stock") < 1e-4


def test_lightning_clis_optimizer_and_scheduler_keys(fit, tmp_path):
    config = {
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.5, "momentum": 0.9}},
        "lr_scheduler": {"class_path": "torch.optim.lr_scheduler.ExponentialLR", "init_args": {"gamma": 0.5}},
        "ckpt_path": None,
    }
    (tmp_path / "theirs.yaml").write_text(yaml.safe_dump({"fit": config}))
    run = fit({"model.lora_rank": 2, "config": tmp_path / "theirs.yaml"}).run
    assert [row["train/lr"] for row in metrics(run)] == [0.5, 0.25, 0.125, 0.0625]
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["optimizer_args"] == {"momentum": 0.9}


class Remember(Callback):
    def __init__(self):
        self.state = {"steps": [], "sum": torch.zeros(2), "recent": deque(maxlen=2), "rest": (np.arange(2), {Path()})}

    def on_train_batch_end(self, trainer, *_):
        self.state["steps"].append(trainer.global_step)
        self.state["sum"] += trainer.callback_metrics["train/loss"]
        self.state["recent"].append(trainer.global_step)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_callbacks_state_outlives_a_resume_with_no_pickle(usual, tmp_path):
    with pytest.raises(Stopped):
        train_run(usual | LORA, tmp_path, callbacks=[Remember(), hooks.SignalAt(2)])
    assert all(name.endswith((".safetensors", ".json")) for name in contents(tmp_path / "checkpoints"))
    resumed = Remember()
    train_run(usual | LORA, tmp_path, callbacks=[resumed])
    assert resumed.state["steps"] == [1, 2, 3, 4]
    assert resumed.state["sum"].tolist() == pytest.approx([sum(row["train/loss"] for row in metrics(tmp_path))] * 2)
    assert resumed.state["recent"] == deque([3, 4]) and resumed.state["recent"].maxlen == 2
    assert resumed.state["rest"][0].tolist() == [0, 1] and resumed.state["rest"][1] == {Path()}


class HoldsAnObject(Callback):
    def __init__(self, from_step=0):
        self.from_step = from_step

    def setup(self, trainer, *_, **__):
        self.trainer = trainer

    def state_dict(self):
        return {"thing": object()} if self.trainer.global_step >= self.from_step else {}


def test_a_state_that_turns_into_no_data_costs_no_checkpoint(usual, tmp_path, capsys):
    train_run(usual | LORA, tmp_path, callbacks=[HoldsAnObject(from_step=2)])
    assert report(tmp_path)["steps"] == 4
    assert "HoldsAnObject cannot be saved without pickle" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (HoldsAnObject(), "HoldsAnObject cannot be saved without pickle"),
        (callbacks.EarlyStopping("val/score"), "validation.every"),
        (callbacks.EarlyStopping("loss"), "train/loss"),
        (callbacks.ModelCheckpoint(monitor="val_loss"), "train/loss"),
        (callbacks.ModelCheckpoint(save_on_exception=True), "checkpoint_every_minutes"),
        (callbacks.LearningRateMonitor(), "trainer.logger"),
        (callbacks.LearningRateFinder(), "model.learning_rate"),
        (callbacks.BatchSizeFinder(), "data.micro_batch_size"),
        (callbacks.StochasticWeightAveraging(1e-3), "model.ema_decay"),
        (callbacks.GradientAccumulationScheduler({0: 2}), "data.global_batch_size"),
        (callbacks.BackboneFinetuning(), "model.train_text_encoder"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_work_is_refused_before_the_first_step(usual, tmp_path, callback, message):
    trainer = our_trainer(usual, tmp_path, callbacks=[callback])
    with pytest.raises(UserError, match=message):
        trainer.fit(*parts(usual))
    assert not hasattr(trainer.module, "network")


def test_a_checkpoint_path_in_a_config_is_refused(fit):
    assert "output_dir resumes by itself" in fit({"ckpt_path": "last.ckpt"}, status=2).stderr
