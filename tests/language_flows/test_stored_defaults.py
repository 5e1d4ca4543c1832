"""A stored run goes on with the defaults that it began with, and no refusal of a new run stops it."""

import logging
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from lit_dreambooth import DreamBooth, load_run, preflight
from lit_dreambooth.cli.commands import export
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.errors import UserError
from lit_dreambooth.families import registry
from lit_dreambooth.families.flow import FlowFamily
from lit_dreambooth.model import checks
from lit_dreambooth.run import Run, saved_config
from tests import in_process
from tests.language_flows.pipelines import case, keys
from tests.language_flows.settings import LAST_WEIGHTS, LORA, SGD
from tests.running import metrics, weights

CHANGED = [case("flux"), case("qwen-image"), case("z-image")]
"""FLUX.1 adapts more layers than it did, Qwen-Image fewer, and Z-Image the same."""


@contextmanager
def earlier_defaults():
    """Those of release 0.2.0, which also refused nothing that `doubts_of` finds."""
    with pytest.MonkeyPatch.context() as patch:
        for family in registry.FAMILIES:
            patch.setattr(family, "timestep_sampling", "logit_normal", raising=False)
            patch.setattr(family, "sampling_steps", 2)  # They were 25 and 30, which take too long.
            if family.title in ("FLUX.1", "Qwen-Image"):
                patch.setattr(family, "lora_targets", FlowFamily.lora_targets)
        patch.setattr(checks, "doubts_of", lambda model: [])
        yield


@pytest.fixture
def caplog(caplog):
    """A trainer keeps the package's lines from the root logger."""
    logger = logging.getLogger("lit_dreambooth")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture
def settings_of(usual, tiny_base):
    few = {"model.class_image_steps": None, "data.num_class_images": 1, "data.global_batch_size": 1}
    return lambda name: usual | keys(tiny_base, name) | LORA | SGD | few


def losses(run):
    return [row["train/loss"] for row in metrics(run)]


def checked(settings, run):
    trainer = in_process.our_trainer(settings, run)
    trainer.attach(*in_process.parts(settings))
    preflight.check(trainer, devices=1, nodes=1)
    return trainer


@pytest.mark.parametrize("name", [*CHANGED, case("z-image-distilled")])
def test_it_opens_forks_and_goes_on_to_the_same_losses(settings_of, tmp_path, caplog, name):
    settings = settings_of(name)
    whole, run = tmp_path / "whole", tmp_path / "run"
    with earlier_defaults():
        in_process.train_run(settings, whole)
        in_process.train_run(settings | {"trainer.max_steps": 1}, run)
    layers = load_file(whole / LAST_WEIGHTS).keys()

    opened = load_run(run)
    assert opened.generate("a thing", steps=1) and opened.model.empty_network(torch.float32).trained().keys() == layers
    export.main([str(whole), "--format=diffusers-lora", f"--out={tmp_path}/out"])
    torch.testing.assert_close(weights(tmp_path / "out"), weights(whole / "model"), atol=0, rtol=0)
    fork = checked(settings | {"start_from": str(run), "model.train_distilled": True}, tmp_path / "fork")
    assert fork.sizing.trained_shapes.keys() == layers
    assert fork.module.spec.timestep_settings.timestep_sampling == "uniform"

    caplog.clear()
    in_process.train_run(settings | {"trainer.max_steps": 2}, run)
    assert "below half noise" in caplog.text and f"--start_from {run} --output_dir {run}-2" in caplog.text
    assert ("is distilled to sample in 8 steps" in caplog.text) == name.endswith("distilled")
    assert saved_config.read(Run(str(run)))["model"]["timestep_sampling"] == "logit_normal"

    caplog.clear()
    trainer = DreamBoothCLI([f"--config={run}/config.yaml", "--trainer.max_steps=3"]).build()
    trainer.fit(trainer.module, trainer.data)
    assert ("3.7% of the steps lie below half noise" in caplog.text) == (name == "z-image")
    assert losses(run) == losses(whole)
    torch.testing.assert_close(load_file(run / LAST_WEIGHTS), load_file(whole / LAST_WEIGHTS), atol=0, rtol=0)


def test_a_new_run_resumes_with_no_warning(settings_of, tmp_path, caplog):
    settings = settings_of("flux") | {"data.class_prompt": None}
    in_process.train_run(settings | {"trainer.max_steps": 1}, tmp_path)
    assert checked(settings, tmp_path).module.spec.timestep_settings.timestep_shift == 1
    assert "goes on as it began" not in caplog.text


def test_a_run_in_fp16_goes_on_in_it(settings_of, tmp_path, caplog):
    settings = settings_of("z-image") | {"data.class_prompt": None, "trainer.precision": "16-mixed"}
    with earlier_defaults():
        in_process.train_run(settings | {"trainer.max_steps": 1}, tmp_path / "run")
    trainer = checked(settings, tmp_path / "run")
    trainer.asked["trainer"]["precision"] = None  # As on a GPU with no bf16.
    preflight.check_strategy(trainer, 1)
    assert "overflows fp16" in caplog.text
    with pytest.raises(UserError, match="overflows fp16"):
        checked(settings, tmp_path / "new")


def test_scores_keep_their_sampling(settings_of, validating, tmp_path):
    settings = settings_of("z-image") | validating | {"data.class_prompt": None, "trainer.max_steps": 1}
    settings |= {"validation.every": 1, "validation.prompts": ["a thing"], "samples.guidance_scale": 0.5}
    in_process.train_run(settings, tmp_path)
    trainer = checked(settings | {"samples.steps": None, "samples.guidance_scale": None}, tmp_path)
    samples = trainer.module.sampling.resolved_samples(trainer.settings.samples)
    assert (samples.steps, samples.guidance_scale) == (2, 0.5)


@pytest.mark.parametrize("name", [case("flux"), case("z-image-distilled")])
def test_a_lightning_checkpoint_opens_and_goes_on(settings_of, tmp_path, caplog, name):
    settings = settings_of(name)
    file = tmp_path / "first.ckpt"
    with earlier_defaults():
        whole = in_process.train(settings).lightning_module.network.trained()
        in_process.train(settings | {"trainer.max_steps": 1}).save_checkpoint(file)
    assert DreamBooth.load_from_checkpoint(file).network.trained().keys() == whole.keys()
    resumed = in_process.train(settings, ckpt_path=file).lightning_module.network.trained()
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    assert "This run goes on as it began" in caplog.text
