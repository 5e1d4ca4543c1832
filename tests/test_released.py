"""What a release's manual showed still works, and what that release stored goes on."""

import re
import shutil

import lightning
import pytest
import torch
from safetensors.torch import load_file

from lit_dreambooth import DreamBooth, DreamBoothDataModule
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from tests.in_process import QUIET
from tests.running import ROOT, metrics, report, weights

STORED = ROOT / "tests/stored"
FLAGS = [line.split() for line in (STORED / "flags.txt").read_text().splitlines()]
LOSSES = {
    "lokr": [0.713896751, 0.543472528, 0.899072647],
    "quantized": [1.58079839, 1.47074479, 1.77977324],
    "sparse": [0.670960337, 0.715256125, 0.579364777, 0.661254227, 0.831657737],
    "lora.ckpt": [0.712813735, 0.543658972, 0.897691011],
}
"""These are the last losses of each run in release-0.2/, when that release trains it without a stop."""


@pytest.mark.parametrize("words", FLAGS, ids=lambda words: words[0])
def test_no_released_flag_has_gone(command, words):
    name, *released = words
    shown = command(name, "--help").wait().stdout
    assert set(released) <= set(re.findall(r"--[\w-]+", shown))


def test_no_released_key_has_gone():
    keys = {"config", *DreamBoothCLI([]).parser.get_defaults().keys()}
    assert set((STORED / "keys.txt").read_text().split()) <= keys


def test_a_stored_run_with_generated_class_images_and_a_strategys_class_path_goes_on(command, tmp_path):
    """Its class images are not in the cache, so they are drawn again. The first release trained the stored LoRA."""
    stored = STORED / "run-v1-prior"
    run = shutil.copytree(stored, tmp_path / "run", ignore=shutil.ignore_patterns("lora-of-*"))
    places = ["--output_dir", run, "--data.cache_dir", tmp_path / "cache"]
    result = command("fit", "--config", run / "config.yaml", *places).wait().succeeded()
    assert "resuming from step 2" in result.stderr
    assert (report(run)["strategy"], report(run)["data"]["class_images"]) == ("ddp", 3)
    torch.testing.assert_close(
        weights(run / "model"), load_file(stored / "lora-of-the-whole-run.safetensors"), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize(("name", "ranks", "step"), [("lokr", 1, 2), ("quantized", 1, 2), ("sparse", 2, 6)])
def test_a_run_of_release_0_2_goes_on_to_its_losses(command, tmp_path, name, ranks, step):
    run = shutil.copytree(STORED / "release-0.2" / name, tmp_path / name)
    result = command("fit", "--config", run / "config.yaml", "--output_dir", run, ranks=ranks, nodes=ranks).wait()
    assert f"resuming from step {step}" in result.succeeded().stderr
    losses = [row["train/loss"] for row in metrics(run)]
    assert losses[-len(LOSSES[name]) :] == pytest.approx(LOSSES[name], rel=1e-5)


def test_a_ckpt_of_release_0_2_goes_on_to_its_losses():
    path, losses = STORED / "release-0.2/lora.ckpt", []
    keep = lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, model, outputs, *_: losses.append(float(outputs["loss"]))
    )
    trainer = lightning.Trainer(**QUIET, max_steps=5, accelerator="cpu", limit_val_batches=0, callbacks=[keep])
    trainer.fit(DreamBooth.load_from_checkpoint(path), DreamBoothDataModule.load_from_checkpoint(path), ckpt_path=path)
    assert losses == pytest.approx(LOSSES["lora.ckpt"], rel=1e-5)
