"""A run saves before it samples, and a grid or a score that fails never ends it."""

import json
import os
import signal
from functools import partial

import pytest
import torch

from lit_dreambooth.model import building
from lit_dreambooth.quality.metrics import Diversity
from lit_dreambooth.quality.sampling import Sampler
from tests.running import disagreement, report

GRIDS = {"samples.prompts": ["a sks thing"], "samples.every": 2, "samples.steps": 1, "samples.images_per_prompt": 2}
SHORT = {"data.class_prompt": None, "model.optimizer": "sgd", "model.learning_rate": 0.1}
LORA = {**SHORT, "model.lora_rank": 2}


def _fail(owner, method, from_call=1, rank=None, kill=False):
    original = getattr(owner, method)
    calls = []

    def failing(*args, **kwargs):
        calls.append(None)
        if len(calls) < from_call or rank not in (None, os.environ.get("RANK")):
            return original(*args, **kwargs)
        if kill:
            os.kill(os.getpid(), signal.SIGKILL)
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB.")

    setattr(owner, method, failing)


def saved_steps(run):
    return sorted(int(file.parent.name[-8:]) for file in run.glob("checkpoints/*/manifest.json"))


@pytest.fixture(scope="module")
def undisturbed(fit_here):
    return fit_here(LORA)


@pytest.mark.parametrize("ranks", [1, 2])
def test_grids_that_run_out_of_memory_on_one_rank_cost_nothing_else(fit, undisturbed, ranks):
    failing = partial(_fail, Sampler, "sample", rank="1" if ranks == 2 else None)
    result = fit({**LORA, **GRIDS}, before=failing, ranks=ranks)
    for step in (0, 2, 4):
        assert f"The grid of step {step} failed" in result.stderr
    assert "CUDA out of memory)" in result.stderr and "Samples:" not in result.stderr
    assert report(result.run)["steps"] == 4 and (result.run / "loras/step-00000002").is_dir()
    assert disagreement(undisturbed, result.run) < 1e-4


def _fail_to_load():
    _fail(building, "for_sampling")


def test_a_sample_base_that_cannot_load_leaves_the_trained_network_whole(fit, undisturbed, tiny_base):
    result = fit({**LORA, **GRIDS, "samples.base": tiny_base()}, before=_fail_to_load)
    assert "The grid of step 2 failed" in result.stderr and disagreement(undisturbed, result.run) < 1e-5


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_whose_scoring_fails_is_kept_for_evaluate(fit, undisturbed, validating, ranks):
    failing = partial(_fail, Diversity, "update", rank="1" if ranks == 2 else None)
    result = fit({**LORA, **validating}, before=failing, ranks=ranks)
    scores = json.loads((result.run / "validation.json").read_text())
    assert "Scoring step 2 failed" in result.stderr and scores["skipped"] == {"2": True, "4": True}
    assert saved_steps(result.run) == [2, 4] and disagreement(undisturbed, result.run) < 1e-4


@pytest.mark.parametrize("trained", [LORA, {**SHORT, "checkpoint_every": 2}], ids=["a LoRA", "all weights"])
def test_a_kill_while_sampling_finds_the_step_saved_and_the_last_one_exported(fit, trained):
    second_sampling_kills = partial(_fail, Sampler, "sample", from_call=2, kill=True)
    run = fit({**trained, **GRIDS}, before=second_sampling_kills, status=-9).run
    assert saved_steps(run) == [2]
    fit({**trained, **GRIDS, "output_dir": run}, before=second_sampling_kills, status=-9)
    assert saved_steps(run) == [2, 4] and list(run.glob("model/**/*.safetensors"))
    fit({**trained, **GRIDS, "output_dir": run})
    assert report(run)["steps"] == 4 and (run / "samples/before-after.png").exists()
