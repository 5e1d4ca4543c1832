"""Modulations that are computed ahead give the same model, and their weights pass through the device seldom."""

import json

import pytest
import torch
from lightning.pytorch import Callback

import twin
from lit_dreambooth import DreamBooth, load_run
from lit_dreambooth.errors import UserError
from lit_dreambooth.model.transforms import modulations
from tests import hooks
from tests.running import disagreement
from tests.twins import ON_GPU, needs_twin

AHEAD = {"model.modulations_ahead": True}


class Count(Callback):
    def on_train_end(self, trainer, module):
        names = [name for name, _ in module.network.state_dict().items()]
        left = [name for name in names for layer in module.family.modulations if f".{layer}." in name]
        found = {"chunks": module.network.modulations.chunks, "left": left}
        found["rows"] = len(module.network.modulations._table)
        with open(f"{trainer.default_root_dir}/found.json", "w") as file:
            json.dump(found, file)


def found_in(run):
    return json.loads((run / "found.json").read_text())


@pytest.mark.parametrize(("name", "quantize"), [("flux", None), ("sd3", None), ("qwen-image", "int8")])
def test_all_steps_are_foreseen_at_once(fit_here, lora_of, plain, name, quantize):
    lean = {"model.quantize": quantize, "model.offload_blocks": 1, "model.gradient_checkpointing": 0.5}
    run = fit_here({**lora_of(name), **AHEAD, **lean}, callbacks=[Count()])
    assert disagreement(plain(name, quantize), run) < 1e-5
    assert found_in(run)["chunks"] == 1 and not found_in(run)["left"]


def test_chunks_are_bounded_and_a_resume_is_exact(fit_here, lora_of, monkeypatch):
    monkeypatch.setattr(modulations, "MOST_ROWS", 3)
    settings = {**lora_of("flux"), **AHEAD, "data.global_batch_size": 1, "data.class_prompt": None}
    settings |= {"data.cache": "off", "trainer.max_steps": 7}
    whole = fit_here(settings, callbacks=[Count()])
    assert (found_in(whole)["chunks"], found_in(whole)["rows"]) == (3, 3)
    stopped = fit_here({**settings, "trainer.max_steps": 2})
    assert disagreement(whole, fit_here(settings, stopped)) == 0


class Earlier(DreamBooth):
    def losses(self, images):
        images.time_draw = images.time_draw / 2
        return super().losses(images)


def test_a_subclass_that_changes_its_timesteps_has_them_computed_on_the_spot(fit_here, lora_of, plain):
    run = fit_here({**lora_of("flux"), **AHEAD}, module=Earlier, callbacks=[Count()])
    assert disagreement(fit_here(lora_of("flux"), module=Earlier), run) < 1e-5 < 0.01 < disagreement(plain("flux"), run)
    assert found_in(run)["chunks"] > 1


def test_ranks_that_split_an_image_train_the_same_model(fit, fit_here, lora_of):
    settings = {**lora_of("qwen-image"), "data.global_batch_size": 1, "data.class_prompt": None}
    savings = {**AHEAD, "model.gradient_checkpointing": True, "model.keep_attention": True}
    result = fit({**settings, **savings}, ranks=2)
    assert "2 devices share" in result.stderr and disagreement(fit_here(settings), result.run) < 1e-4


@needs_twin
def test_on_a_gpu_in_16_bits_with_the_bases_predictions(fit, lora_of, tmp_path):
    settings = {**lora_of("flux"), **ON_GPU, "trainer.precision": "bf16-mixed", "data.cache_dir": tmp_path}
    settings |= {"model.prior": "prediction", "data.num_class_images": 100}
    run = fit({**settings, **AHEAD, **hooks.callback(Count)}, before=twin.start).run
    assert found_in(run)["chunks"] == 1
    assert disagreement(fit(settings, before=twin.start).run, run) < 0.02


def test_a_grid_on_another_base_leaves_the_run_as_it_was(fit_here, lora_of, plain):
    settings = {**lora_of("flux"), **AHEAD, "model.quantize": "int8"}
    settings["samples.base"] = str(settings["model.base"])
    run = fit_here({**settings, "samples.prompts": ["a thing"], "samples.steps": 2, "samples.every": 1})
    assert disagreement(plain("flux", "int8"), run) < 1e-5 and list(run.glob("samples/step-*2.png"))


def test_sampling_foresees_its_steps(plain):
    runs = [load_run(plain("flux"), modulations_ahead=is_ahead) for is_ahead in (False, True)]
    images = [torch.tensor(list(run.generate("a thing", steps=5)[0].tobytes())) for run in runs]
    assert (images[0] - images[1]).abs().max() <= 1
    assert runs[1].model.network.modulations.chunks == 1


@pytest.mark.parametrize(
    ("name", "setting", "said"),
    [
        ("flux", {"model.lora_targets": ["to_q", "norm1.linear"]}, "adapts neither"),
        ("flux", {"model.lora_targets": ["to_q", "timestep_embedder.linear_1"]}, "adapts neither"),
        ("flux", {"model.train_text_encoder": True}, "adapts neither"),
        ("flux2-klein", {}, "has no use for FLUX.2"),
    ],
)
def test_modulations_that_would_change_are_refused(fit_here, lora_of, name, setting, said):
    with pytest.raises(UserError, match=f"{said}.*Set it to auto"):
        fit_here({**lora_of(name), **AHEAD, **setting})
