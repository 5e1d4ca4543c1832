"""What keeps a run from waiting: its first line comes before the slow imports, and recipes save by time."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml
from lightning.pytorch import Callback

from lit_dreambooth.callbacks import checkpoints
from tests import hooks
from tests.running import ROOT, disagreement

CONFIGS = {file.stem: yaml.safe_load(file.read_text()) for file in sorted(ROOT.glob("configs/*.yaml"))}
RECIPES = [name for name, config in CONFIGS.items() if "base" in config.get("model", {}) and name != "demo"]


def test_the_first_line_comes_before_any_slow_import():
    command = [sys.executable, "-X", "importtime", "-m", "lit_dreambooth", "fit", "--no_such_key=1"]
    before, starting, _ = subprocess.run(command, capture_output=True, text=True).stderr.partition("is starting")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in before.splitlines()}
    assert starting and "lit_dreambooth" in imported
    assert not imported & {"torch", "lightning", "numpy", "jsonargparse", "diffusers", "transformers"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_saves_by_time_alone(recipe):
    assert CONFIGS[recipe]["checkpoint_every"] is None and CONFIGS[recipe]["checkpoint_every_minutes"] >= 5


class StepsOfAMinute(Callback):
    """Each step takes a minute on rank 0's clock, and an hour on the others'."""

    def setup(self, trainer, pl_module, stage):
        seconds = 3600 if trainer.global_rank else 60
        checkpoints.time = SimpleNamespace(monotonic=lambda: seconds * trainer.global_step)


@pytest.mark.parametrize("ranks", [1, 2])
def test_rank_0s_clock_decides_when_to_save_and_changes_no_weight(fit, tiny_base, ranks):
    settings = {"checkpoint_every": None, "keep_checkpoints": 9, "trainer.max_steps": 7}
    run = fit({**settings, "checkpoint_every_minutes": 3, **hooks.callback(StepsOfAMinute)}, ranks=ranks).run
    assert sorted(int(folder.name[-8:]) for folder in run.glob("checkpoints/step-*")) == [3, 6, 7]
    assert disagreement(fit(settings, ranks=ranks).run, run, tiny_base()) == 0
