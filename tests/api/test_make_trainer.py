"""`make_trainer` does all that the command does, and `load_run` opens what either has written."""

import os
import signal
import sys
from functools import partial

import lightning
import numpy as np
import pytest
import yaml
from lightning.pytorch import strategies
from PIL import Image

from lit_dreambooth import load_run, make_trainer
from lit_dreambooth.errors import Stopped, UserError
from tests import hooks
from tests.in_process import SGD, our_trainer, parts, train_run
from tests.running import contents, disagreement, metrics, report, weights


@pytest.fixture(scope="module")
def settings(usual, validating):
    scored = {"model.lora_rank": 2, "model.ema_decay": 0.5, "samples.prompts": ["a sks thing"], "seed_everything": 3}
    return usual | SGD | validating | scored


@pytest.fixture(scope="module")
def by_command(fit, settings):
    return fit(settings).run


def test_it_writes_the_commands_run(by_command, settings, tmp_path):
    trainer = train_run(settings, tmp_path)
    ours, theirs = contents(tmp_path), contents(by_command)
    assert ours.keys() == theirs.keys()
    for name in ("model/pytorch_lora_weights.safetensors", "samples/before-after.png", "validation.json"):
        assert ours[name] == theirs[name]
    last = metrics(by_command)[-1]
    for name in ("train/loss", "val/score", "val/dino"):
        assert float(trainer.callback_metrics[name]) == pytest.approx(last[name], rel=1e-5)


def test_the_command_goes_on_with_its_run_from_the_saved_config(by_command, command, settings, tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Stopped):
        train_run(settings, tmp_path, callbacks=[hooks.SignalAt(3)])
    assert signal.getsignal(signal.SIGTERM) is handler
    assert "resuming from step 3" in command("fit", "--config", tmp_path / "config.yaml").wait().succeeded().stderr
    assert disagreement(by_command, tmp_path) == 0


def test_a_finished_run_leaves_the_module_trained(by_command, settings, tmp_path):
    """A script that is run twice exports the same model twice."""
    train_run(settings, tmp_path / "run")
    train_run(settings, tmp_path / "run").module.export(tmp_path / "model")
    assert disagreement(by_command, tmp_path) == 0


def test_one_process_trains_run_after_run(by_command, settings, tmp_path):
    train_run(settings | {"trainer.max_steps": 2}, tmp_path)
    with pytest.raises(UserError, match=r"model\.lora_rank"):
        train_run(settings | {"model.lora_rank": 3}, tmp_path)
    train_run(settings, tmp_path)
    assert disagreement(by_command, tmp_path) == 0


def _train_sharded(settings, folder, strategy):
    module = train_run(settings, folder / "run", devices=2, strategy=strategy).module
    module.export(folder / "model")
    module.generate("a sks thing", steps=2)[0].save(folder / f"{os.environ['RANK']}.png")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_3"])
@pytest.mark.slow("deepspeed*", "fsdp")
def test_two_devices_give_the_model_of_one(by_command, command, settings, tmp_path, strategy):
    plain = settings | {"validation.every": None}
    command(ranks=2, program=partial(_train_sharded, plain, tmp_path, strategy)).wait().succeeded()
    assert report(tmp_path / "run")["strategy"] == strategy
    assert disagreement(by_command, tmp_path / "run") < 1e-4
    assert disagreement(tmp_path / "run", tmp_path) == 0
    expected = np.asarray(load_run(by_command).generate("a sks thing")[0], int)
    assert np.abs(np.asarray(Image.open(tmp_path / "0.png"), int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"checkpoint_evry": 1}, "Did you mean checkpoint_every"),
        ({"samples": {"promts": []}}, "Did you mean samples.prompts"),
        ({"checkpoint_every": 0}, "checkpoint_every is 0"),
        ({"accumulate_grad_batches": 2}, "data.global_batch_size"),
        ({"sync": "fast"}, "exact"),
        ({"strategy": strategies.FSDPStrategy()}, "fsdp"),
    ],
)
def test_a_wrong_keyword_is_refused(tmp_path, keywords, message):
    with pytest.raises(UserError, match=message):
        make_trainer(tmp_path, accelerator="cpu", **keywords)


def test_another_module_and_a_checkpoint_path_are_refused(usual, tmp_path):
    model, data = parts(usual)
    with pytest.raises(UserError, match="Lightning's own Trainer"):
        our_trainer(usual, tmp_path).fit(lightning.LightningModule(), data)
    with pytest.raises(UserError, match="resumes by itself"):
        our_trainer(usual, tmp_path).fit(model, data, ckpt_path="last")


def test_load_run_draws_what_the_command_does_with_no_trainer(by_command, command, tmp_path, monkeypatch):
    monkeypatch.delattr(lightning.Trainer, "__init__")
    command("generate", by_command, "--prompt=a sks thing", "--count=1", "--out", tmp_path).wait().succeeded()
    (file,) = tmp_path.glob("*.png")
    (image,) = load_run(by_command).generate("a sks thing")
    assert image.tobytes() == Image.open(file).tobytes()
    assert load_run(by_command, checkpoint=2).generate("a sks thing")[0].tobytes() != image.tobytes()
    assert load_run(by_command, checkpoint="best").step == report(by_command)["best_step"]


@pytest.mark.parametrize(("options", "folder"), [({}, "model"), ({"ema": True}, "model-ema")])
def test_load_run_exports_the_runs_model(by_command, tmp_path, options, folder):
    load_run(by_command, **options).export(tmp_path)
    assert contents(by_command / folder).items() <= contents(tmp_path).items()
    assert weights(tmp_path)


def test_load_run_imports_nothing_that_a_run_names(settings, tmp_path, monkeypatch):
    run = tmp_path / "run"
    train_run(settings | {"validation.every": None, "trainer.max_steps": 1}, run)
    (tmp_path / "strangers.py").write_text("raise SystemExit('The code of a stranger ran.')")
    monkeypatch.syspath_prepend(tmp_path)
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["model"] |= dict.fromkeys(["class_path", "optimizer", "lr_schedule"], "strangers.Thing")
    config["data"]["class_path"] = "strangers.Thing"
    config["trainer"] |= {key: {"class_path": "strangers.Thing"} for key in ("callbacks", "logger", "strategy")}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert len(load_run(run).generate("a sks thing")) == 1
    assert "strangers" not in sys.modules


def test_load_run_names_what_is_missing(by_command, tmp_path):
    with pytest.raises(UserError, match="is no run"):
        load_run(tmp_path)
    with pytest.raises(UserError, match="Choose from best, last, 2, 4"):
        load_run(by_command, checkpoint=3)
