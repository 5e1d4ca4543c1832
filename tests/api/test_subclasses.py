"""The subclasses of docs/extending.md, selected in a config."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from lit_dreambooth import DreamBooth, DreamBoothDataModule
from lit_dreambooth.errors import UserError
from tests import hooks, manual
from tests.in_process import SGD, train, train_run
from tests.running import ROOT, disagreement, flags, metrics, offline
from tests.wandb_server import wandb_service

LORA = {**SGD, "model.lora_rank": 2}


@pytest.fixture(autouse=True)
def beside_the_examples(tmp_path, monkeypatch):
    manual.save_files(ROOT / "docs/extending.md", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def plain(fit):
    return fit(LORA).run


def first_loss(run):
    return metrics(run)[0]["train/loss"]


def test_another_loss_is_selected_in_a_yaml_and_resumes(fit, command, plain, tmp_path):
    huber = {**LORA, "config": "huber.yaml"}
    whole = fit(huber).run
    assert first_loss(whole) < 0.9 * first_loss(plain) and disagreement(plain, whole) > 0.05
    assert disagreement(plain, fit({**huber, "model.delta": 1000}).run) < 1e-4  # It is then the squared error.

    run = fit({**huber, **hooks.callback(hooks.SignalAt, step=2)}, status=75).run
    saved = yaml.safe_load((run / "config.yaml").read_text())["model"]
    assert (saved["class_path"], saved["delta"]) == ("huber.Huber", 0.5)
    again = ["fit", "--config", run / "config.yaml", "--trainer.callbacks=null"]
    refused = command(*again, "--model.delta=0.2").wait()
    assert refused.status == 2 and "model.delta is 0.2" in refused.stderr
    assert "model.class_path" in fit({**LORA, "output_dir": run}, status=2).stderr
    command(*again, ranks=2).wait().succeeded()
    assert disagreement(whole, run) < 1e-4

    (tmp_path / "huber.py").write_text("raise SystemExit('The code of the run was imported.')")
    command("generate", run, "--prompt=a thing", "--samples.steps=1", "--out=images").wait().succeeded()
    command("export", run, "--format=kohya", "--out=exported.safetensors").wait().succeeded()


def test_its_keys_have_help_and_lightnings_spelling(command, tmp_path):
    assert "counts linearly" in command("fit", "--config=huber.yaml", "--help").wait().stdout
    nested = {"model": {"class_path": "huber.Huber", "init_args": {"delta": 0.3, "lora_rank": 4}}}
    (tmp_path / "nested.yaml").write_text(yaml.safe_dump(nested))
    for argv in (
        ["--config=nested.yaml"],
        ["--model=huber.Huber", "--model.init_args.delta=.3", "--model.lora_rank=4"],
    ):
        model = yaml.safe_load(command("fit", *argv, "--print_config").wait().succeeded().stdout)["model"]
        assert (model["class_path"], model["delta"], model["lora_rank"]) == ("huber.Huber", 0.3, 4)


def sweep(folder):
    """Runs inside a network namespace."""
    config = {"method": "grid", "parameters": {"model.delta": {"values": [0.1, 2]}}}
    config["command"] = ["lit-dreambooth", "fit", "--config=my.yaml", "--config=huber.yaml", "${args}"]
    with wandb_service(yaml.safe_dump(config), [{"model.delta": 0.1}, {"model.delta": 2}]) as service:
        env = {**os.environ, **service.environment, "HOME": folder}
        subprocess.run(["wandb", "agent", "--count=2", "team/project/s"], env=env, cwd=folder, check=True)
    print(json.dumps([run["exits"] for run in service.runs.values()]))


@pytest.mark.slow
def test_wandbs_agent_sweeps_its_key(usual, tmp_path):
    settings = {**usual, **LORA, "output_dir": "runs", "wandb.log_model": False, "trainer.max_steps": 1}
    (tmp_path / "my.yaml").write_text(json.dumps(settings, default=str))
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env["PYTHONPATH"] = f"{ROOT}:{ROOT}/tools:{ROOT}/tools/rigs"
    code = f"from tests.api.test_subclasses import sweep; sweep({str(tmp_path)!r})"
    assert json.loads(offline(sys.executable, "-c", code, env=env).stdout.splitlines()[-1]) == [[0], [0]]
    runs = [tmp_path / f"runs/trial-t{number}" for number in (1, 2)]
    assert [yaml.safe_load((run / "config.yaml").read_text())["model"]["delta"] for run in runs] == [0.1, 2]
    assert first_loss(runs[0]) < first_loss(runs[1]) / 2


def test_what_a_loss_logs_is_in_the_metrics_and_two_ranks_agree(fit, plain):
    settings = {**LORA, "model.class_path": "detail.Detail"}
    run = fit(settings).run
    assert all(0 <= row["train/clean_share"] <= 1 for row in metrics(run))
    assert disagreement(plain, run) > 0.05
    assert disagreement(run, fit({**settings, "trainer.strategy": "fsdp"}, ranks=2).run) < 1e-4


def test_other_data_is_selected_and_its_key_is_compared(fit, plain):
    settings = {**LORA, "data.class_path": "noisy.HighNoise"}
    assert disagreement(plain, fit({**settings, "data.lowest": 0}).run) == 0
    run = fit(settings).run
    assert disagreement(plain, run) > 0.05
    assert "data.lowest is 0.6" in fit({**settings, "data.lowest": 0.6, "output_dir": run}, status=2).stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.class_path": "absent.Huber"}, "cannot import absent.Huber"),
        ({"model.class_path": "noisy.HighNoise"}, "no subclass of lit_dreambooth.DreamBooth"),
        ({"model.class_path": "huber.Huber", "model.detla": 1}, "model.delta"),
        ({"model.delta": 1}, "model.delta"),
        ({"model.class_path": f"{__name__}.TakesNoKeys"}, "**kwargs"),
    ],
)
def test_a_wrong_class_or_key_is_refused(command, settings, message):
    result = command("fit", *flags(settings)).wait()
    assert result.status == 2 and message in result.stderr, result.stderr


class TakesNoKeys(DreamBooth):
    def __init__(self, strength: float = 1.0):
        super().__init__()


class TakesTheMean(DreamBooth):
    def losses(self, batch):
        return super().losses(batch).mean()


class HasAHead(DreamBooth):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head = torch.nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("module", "message"), [(TakesTheMean, "one number for each image"), (HasAHead, "head.weight")]
)
def test_a_subclass_that_would_train_wrongly_is_refused(usual, module, message):
    with pytest.raises(UserError, match=message):
        train(usual, module)


class Stateful(DreamBooth):
    """Its loss depends on a buffer, on a count and on random numbers."""

    def __init__(self, growth: float = 0.1, **kwargs):
        super().__init__(**kwargs)
        self.growth = growth
        self.calls = 0
        self.register_buffer("scale", torch.ones(()))

    def losses(self, batch):
        self.calls += 1
        self.scale += self.growth
        return super().losses(batch) * self.scale.clone() * (torch.rand(()) + self.calls / 10)

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        checkpoint["calls"] = self.calls

    def on_load_checkpoint(self, checkpoint):
        super().on_load_checkpoint(checkpoint)
        self.calls = checkpoint["calls"]


def test_a_subclasss_state_outlives_a_resume(usual, tmp_path):
    settings = {**usual, **LORA, "model.growth": 0.2}
    train_run(settings, "whole", Stateful)
    train_run({**settings, "trainer.max_steps": 2}, "halves", Stateful)
    train_run(settings, "halves", Stateful)
    assert disagreement("whole", "halves") == 0

    train({**settings, "trainer.max_steps": 2}, Stateful).save_checkpoint("two.ckpt")
    train(settings, Stateful, ckpt_path="two.ckpt").lightning_module.export("stock/model")
    assert disagreement("whole", "stock") < 1e-4
    assert Stateful.load_from_checkpoint("two.ckpt").growth == 0.2


def test_the_package_classes_may_be_named_too(command):
    names = {"model.class_path": DreamBooth, "data.class_path": DreamBoothDataModule}
    argv = flags({key: f"lit_dreambooth.{kind.__name__}" for key, kind in names.items()})
    command("fit", *argv, "--print_config").wait().succeeded()
