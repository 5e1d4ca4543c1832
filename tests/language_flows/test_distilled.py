"""Distilled models: their defaults, `samples.base` and `model.frozen_lora`."""

import re
import shutil

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file

import twin
from lit_dreambooth import load_run
from lit_dreambooth.errors import UserError
from lit_dreambooth.model.generation import FIRST_SEED
from lit_dreambooth.quality import grid
from tests import hooks
from tests.in_process import train_run
from tests.language_flows import pipelines
from tests.language_flows.pipelines import case, largest_difference
from tests.language_flows.settings import LAST_WEIGHTS, LORA, RECIPES, SGD
from tests.running import disagreement, metrics
from tests.test_loss import ONE_STEP
from tests.twins import ON_GPU, needs_twin

PROMPT = "a sks thing"
GRIDS = {"samples.prompts": [PROMPT], "samples.every": 1}
DEFAULTS = {"flux2-klein": (4, 1.0), "z-image": (8, 0.0), "krea2": (8, 0.0), "flux3-klein": (16, 1.0)}
"""These are each distilled model's steps and guidance."""


def config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def assert_last_grid_shows(run, image, tolerance=1):
    wanted = run / "wanted.png"
    wanted.write_bytes(grid.grid("After 3 steps", {PROMPT: [image]}))
    assert largest_difference(Image.open(run / "samples/step-00000003.png"), Image.open(wanted)) <= tolerance


def drawn_by_diffusers(base, run, steps, guidance):
    theirs = pipelines.load(base)
    theirs.pipeline.load_lora_weights(str(run / "model"))
    return theirs.draw(PROMPT, FIRST_SEED, (32, 32), steps, guidance)


@pytest.mark.parametrize("name", [case(name) for name in DEFAULTS])
@pytest.mark.slow("flux*", "krea2")
def test_a_lora_trains_on_the_base_and_is_drawn_on_its_twin(fit_here, keys_of, alone, tiny_base, name):
    fast = tiny_base(f"{name}-distilled")
    run = fit_here({**keys_of(name), **SGD, **LORA, **GRIDS, "data.micro_batch_size": 1, "samples.base": fast})
    assert (config(run)["samples"]["steps"], config(run)["samples"]["guidance_scale"]) == DEFAULTS[name]
    torch.testing.assert_close(*(load_file(one / LAST_WEIGHTS) for one in (run, alone(name, "lora"))), atol=0, rtol=0)
    wanted = drawn_by_diffusers(fast, run, *DEFAULTS[name])
    assert_last_grid_shows(run, wanted)
    assert largest_difference(load_run(run).generate(PROMPT, seed=FIRST_SEED)[0], wanted) <= 1
    assert largest_difference(drawn_by_diffusers(tiny_base(name), run, *DEFAULTS[name]), wanted) > 10


@pytest.mark.parametrize(
    ("recipe", "strategy"),
    [("int8", "ddp"), ("lora", "fsdp"), ("lora", "deepspeed_stage_3")],
)
@pytest.mark.slow("*-deepspeed*", "int8-*")
def test_two_ranks_draw_and_score_on_the_twin(fit, keys_of, alone, tiny_base, validating, recipe, strategy):
    fast = tiny_base("z-image-distilled")
    settings = {**keys_of("z-image"), **SGD, **RECIPES[recipe], **GRIDS, **validating, "samples.base": fast}
    run = fit({**settings, "trainer.strategy": strategy}, ranks=2).run
    assert disagreement(alone("z-image", recipe), run) < 1e-4
    assert_last_grid_shows(run, drawn_by_diffusers(fast, run, 2, 0), tolerance=8 if recipe == "int8" else 1)
    assert "val/score" in metrics(run)[-1]


@needs_twin
def test_graphs_are_recorded_again_after_the_base_has_left_the_card(fit, keys_of, tiny_base, adapter):
    one_shape = {"data.buckets": False, "data.global_batch_size": 7, "data.micro_batch_size": 14}
    settings = {**keys_of("z-image"), **SGD, **LORA, **ON_GPU, **one_shape, "trainer.precision": "32-true"}
    settings |= {"trainer.max_steps": 9, "model.frozen_lora": [str(adapter)]}
    drawn = {**GRIDS, "samples.every": 5, "samples.steps": 1, "samples.base": tiny_base("z-image-distilled")}
    plain = fit({**settings, "model.cuda_graphs": False}, before=twin.start)
    replayed = fit({**settings, **drawn, "model.cuda_graphs": True}, before=twin.start)
    assert "CUDA graphs are on" in replayed.stderr and "are off" not in replayed.stderr
    assert disagreement(plain.run, replayed.run) < 1e-4


@pytest.mark.parametrize(
    ("settings", "other", "message"),
    [
        ({}, "z-image-distilled", "samples.base is for a LoRA"),
        (LORA, "flux2-klein", "samples.base is FLUX.2 klein, which does not read the text and the latents of"),
        (LORA, None, "samples.base: /nowhere does not exist"),
    ],
)
def test_a_twin_that_cannot_take_the_weights_is_refused(fit_here, keys_of, tiny_base, settings, other, message):
    with pytest.raises(UserError, match=re.escape(message)):
        fit_here({**keys_of("z-image"), **settings, "samples.base": tiny_base(other) if other else "/nowhere"})


def test_a_distilled_base_samples_in_its_own_way(fit_here, keys_of, adapter):
    settings = {**keys_of("z-image-distilled"), **LORA, "model.class_image_steps": None, "trainer.max_steps": 1}
    saved = config(fit_here({**settings, "model.frozen_lora": [adapter]}))
    assert (saved["model"]["class_image_steps"], saved["model"]["class_image_guidance_scale"]) == (8, 0)
    assert (saved["samples"]["steps"], saved["samples"]["guidance_scale"]) == (8, 0)


def test_a_run_that_goes_on_keeps_its_class_images_steps(fit_here, keys_of, usual):
    """Release 0.1 made FLUX.1 [schnell]'s in 30 steps, as it did any model's."""
    settings = {**keys_of("z-image"), **LORA, "model.class_image_steps": 3, "trainer.max_steps": 1}
    run = fit_here(settings)
    train_run({**usual, **settings, "model.class_image_steps": None, "trainer.max_steps": 2}, run)
    assert config(run)["model"]["class_image_steps"] == 3


# ---- model.frozen_lora ----


@pytest.fixture(scope="module")
def adapter(tiny_base, tmp_path_factory):
    """A LoRA in the names that ai-toolkit gives Z-Image's adapter, with layers that our LoRA has and has not."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, weight in load_file(tiny_base("z-image") / "transformer/diffusion_pytorch_model.safetensors").items():
        if name.startswith("layers.") and weight.ndim == 2:
            stem = f"diffusion_model.{name.removesuffix('.weight')}"
            tensors[f"{stem}.lora_A.weight"] = 0.3 * torch.randn(3, weight.shape[1], generator=generator)
            tensors[f"{stem}.lora_B.weight"] = 0.3 * torch.randn(len(weight), 3, generator=generator)
    file = tmp_path_factory.mktemp("adapter") / "adapter.safetensors"
    save_file(tensors, file)
    return file


@pytest.mark.parametrize(("recipe", "copies"), [("lora", 1), ("full", 2)])
def test_frozen_loras_act_in_the_loss(fit_here, keys_of, tiny_base, adapter, recipe, copies):
    settings = {**keys_of("z-image"), **ONE_STEP, **RECIPES[recipe], "model.gradient_checkpointing": True}
    run = fit_here({**settings, "model.frozen_lora": [adapter] * copies, "trainer.callbacks": [hooks.Record()]})
    micro_batches, before = torch.load(run / "first-step.pt")
    after = load_file(run / "checkpoints/step-00000001/weights.safetensors")
    theirs = pipelines.load(tiny_base("z-image"))
    theirs.pipeline.load_lora_weights(adapter)
    theirs.pipeline.fuse_lora(lora_scale=copies)
    theirs.pipeline.unload_lora_weights()
    parameters = theirs.set_weights(before) if recipe == "lora" else {}
    parameters = parameters or {key: theirs.transformer.get_parameter(key.partition(".")[2]) for key in before}
    for parameter in parameters.values():
        parameter.requires_grad_(True)
    loss = theirs.loss(micro_batches)
    assert metrics(run)[0]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(parameters.values()))])
    moved = torch.cat([(before[key] - after[key]).flatten() for key in parameters])
    assert (moved - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize(
    ("recipe", "strategy"),
    [("int8", "ddp"), ("lora", "fsdp"), ("full", "deepspeed_stage_3")],
)
@pytest.mark.slow("*-deepspeed*")
def test_a_frozen_lora_gives_one_model_on_two_ranks(fit, fit_here, keys_of, tiny_base, adapter, recipe, strategy):
    settings = {**keys_of("z-image"), **SGD, **RECIPES[recipe], "model.frozen_lora": [str(adapter)]}
    together = fit({**settings, "trainer.strategy": strategy}, ranks=2).run
    assert disagreement(fit_here(settings), together, tiny_base("z-image")) < 1e-4


def test_a_frozen_lora_is_in_no_sample_or_export_and_must_stay_for_a_resume(
    fit_here, usual, keys_of, alone, tiny_base, adapter, tmp_path
):
    own = shutil.copy(adapter, tmp_path)
    settings = {**keys_of("z-image"), **SGD, **LORA, **GRIDS, "samples.steps": 2, "model.frozen_lora": [own]}
    run = fit_here(settings)
    assert disagreement(alone("z-image", "lora"), run) > 0.1
    wanted = drawn_by_diffusers(tiny_base("z-image"), run, 2, 5.0)
    assert_last_grid_shows(run, wanted)

    for others in (None, [own, own]):
        with pytest.raises(UserError, match=r"The LoRAs of model\.frozen_lora differ"):
            train_run({**usual, **settings, "model.frozen_lora": others, "trainer.max_steps": 4}, run)
    (tmp_path / adapter.name).unlink()
    assert largest_difference(load_run(run).generate(PROMPT, seed=FIRST_SEED)[0], wanted) <= 1
    train_run({**usual, **settings, "model.frozen_lora": [adapter], "trainer.max_steps": 4}, run)
    assert len(metrics(run)) == 4


def test_a_frozen_lora_that_cannot_act_is_refused(fit_here, keys_of, adapter, tmp_path):
    with pytest.raises(UserError, match=r"model\.frozen_lora: there is no LoRA at"):
        fit_here({**keys_of("z-image"), "model.frozen_lora": [tmp_path / "none.safetensors"]})
    with pytest.raises(UserError, match=r"model\.frozen_lora: .* for layers that this Qwen-Image base does not have"):
        fit_here({**keys_of("qwen-image"), "model.frozen_lora": [adapter]})
    dora = fit_here({**keys_of("z-image"), **LORA, "model.lora_dora": True, "trainer.max_steps": 1})
    with pytest.raises(UserError, match="is a DoRA, and only a plain LoRA"):
        fit_here({**keys_of("z-image"), "model.frozen_lora": [dora]})
