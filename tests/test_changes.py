"""`accept_changes`: a run goes on with other data or another rate, with its optimizer's state and its step count."""

import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from lit_dreambooth.errors import UserError
from tests.data.fakes import picture
from tests.running import contents, disagreement, metrics, report

LORA = {"model.lora_rank": 2, "model.learning_rate": 1e-2, "trainer.max_steps": 2}
ACCEPT = {"accept_changes": True, "trainer.max_steps": 4}


@pytest.fixture
def begun(fit_here, mixed_photos, tmp_path):
    photos = shutil.copytree(mixed_photos, tmp_path / "photos")
    settings = {**LORA, "data.instance_data": photos}
    return settings, photos, fit_here(settings, tmp_path / "run")


def test_the_refusal_names_every_change_and_the_flag_records_them(fit, fit_here, begun):
    settings, photos, run = begun
    (photos / "0.txt").write_text("a sks thing, mended")
    picture(9, (96, 32)).save(photos / "new.png")
    (photos / "new.txt").write_text("a sks thing, added")
    settings |= {"model.learning_rate": 3e-3, "model.loss": "huber", "trainer.max_steps": 4}
    before = contents(run / "checkpoints")
    with pytest.raises(UserError) as refusal:
        fit_here(settings, run)
    named = ("model.learning_rate is 0.003", "model.loss", "the caption of 0.png has changed", "new.png is new")
    assert [words for words in (*named, "--accept_changes") if words not in str(refusal.value)] == []
    assert contents(run / "checkpoints") == before

    said = fit({**settings, **ACCEPT, "output_dir": run}).stderr
    assert "resuming from step 2" in said and "went from 0.01 to 0.003" in said
    assert [row["train/lr"] for row in metrics(run)] == pytest.approx([1e-2, 1e-2, 3e-3, 3e-3])
    assert yaml.safe_load((run / "config.yaml").read_text())["accept_changes"] is False

    fit_here({**settings, "trainer.max_steps": 5}, run)
    (change,) = report(run)["changes"]
    assert change["step"] == 2 and len(change["what"]) == 3
    assert "After step 2: " in (run / "report.html").read_text()
    with pytest.raises(UserError, match=r"model\.learning_rate is 0\.01"):
        fit_here({**settings, "model.learning_rate": 1e-2, "trainer.max_steps": 6}, run)


def test_the_optimizers_state_goes_on(fit_here, begun):
    """Under Adam, a step at twice the rate is twice as long only if the moments are the same."""
    settings, _, run = begun
    other = shutil.copytree(run, run.with_name("other"))
    fit_here({**settings, "trainer.max_steps": 3}, run)
    fit_here({**settings, **ACCEPT, "model.learning_rate": 2e-2, "trainer.max_steps": 3}, other)
    start, once, twice = (
        load_file(folder / f"checkpoints/step-0000000{step}/weights.safetensors")
        for folder, step in ((run, 2), (run, 3), (other, 3))
    )
    for name, value in start.items():
        torch.testing.assert_close(twice[name] - value, 2 * (once[name] - value), atol=1e-6, rtol=1e-3)


def test_with_nothing_changed_the_flag_does_nothing(fit_here, begun):
    settings, _, run = begun
    fit_here({**settings, **ACCEPT}, run)
    assert report(run)["changes"] == [] and disagreement(run, fit_here({**settings, "trainer.max_steps": 4})) == 0


@pytest.mark.parametrize("change", [{"model.lora_rank": 4}, {"model.optimizer": "sgd"}, {"model.ema_decay": 0.9}])
def test_what_the_saved_state_would_not_fit_is_still_refused(fit_here, begun, change):
    settings, _, run = begun
    with pytest.raises(UserError, match="which --accept_changes cannot change"):
        fit_here({**settings, **ACCEPT, **change}, run)
