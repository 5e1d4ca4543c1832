"""Each family's loss is diffusers', it learns, and its model does not depend on how a step is spread."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import twin
from tests import hooks
from tests.in_process import train_run
from tests.language_flows import pipelines
from tests.language_flows.pipelines import CLASSES, FAMILIES, case
from tests.language_flows.settings import LAST_WEIGHTS, RECIPES, SGD, SHOWN
from tests.running import disagreement, flags, metrics
from tests.test_compile import CountGraphs, needs_compiler
from tests.test_loss import ONE_STEP
from tests.twins import ON_GPU, counted, needs_twin
from twin import counting


@pytest.mark.parametrize("recipe", ["full", "lora"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow("flux2-dev-full", "flux2-klein-lora", "flux3-klein-lora")
def test_loss_and_gradients_are_diffusers(fit_here, keys_of, tiny_base, gradient_masks, name, recipe):
    extras = {"model.gradient_checkpointing": True} if recipe == "full" else {"data.mask_data": gradient_masks}
    settings = {**keys_of(name), **ONE_STEP, **RECIPES[recipe], **extras, "data.micro_batch_size": 4}
    run = fit_here({**settings, "trainer.callbacks": [hooks.Record()]})
    micro_batches, before = torch.load(run / "first-step.pt")
    assert any(len(set(map(len, batch["captions"]))) > 1 for batch in micro_batches)
    assert any(batch["mask"] is not None for batch in micro_batches) == (recipe == "lora")
    after = load_file(run / "checkpoints/step-00000001/weights.safetensors")
    theirs = pipelines.load(tiny_base(name))
    parameters = theirs.set_weights(before)
    loss = theirs.loss(micro_batches)
    assert metrics(run)[0]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    if recipe == "full":  # What we leave frozen has no gradient in diffusers either.
        frozen = [weight for key, weight in theirs.transformer.named_parameters() if f"transformer.{key}" not in before]
        frozen = [weight for weight in frozen if weight.requires_grad]
        assert not frozen or set(torch.autograd.grad(loss, frozen, retain_graph=True, allow_unused=True)) == {None}
    expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(parameters.values()))])
    moved = torch.cat([(before[key] - after[key]).flatten() for key in parameters])
    assert (moved - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow("flux2-dev", "flux3-klein", "qwen-image", "krea2", "chroma", "anima")
def test_it_learns_one_picture_that_diffusers_then_draws(fit_here, keys_of, tiny_base, tmp_path, name):
    """A random VAE cannot give the picture back, so the latents are compared."""
    side = keys_of(name)["data.resolution"]
    colours = np.array([[[255, 0, 0], [0, 0, 255]], [[255, 255, 255], [0, 160, 0]]], np.uint8)
    picture = Image.fromarray(colours).resize((side, side), Image.Resampling.NEAREST)
    picture.save(tmp_path / "0.png")
    one_picture = {"data.instance_data": tmp_path, "data.instance_prompt": "sks", "data.class_prompt": None}
    one_picture |= {"data.num_class_images": 100, "data.global_batch_size": 4, "data.micro_batch_size": 4}
    fast = {"model.learning_rate": 1e-2, "model.lr_schedule": "cosine", "model.timestep_shift": 1}
    steps = 300 if name == "chroma" else 150  # Its random modulations stay frozen.
    run = fit_here({**keys_of(name), **one_picture, **fast, "trainer.max_steps": steps, "checkpoint_every": None})

    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1
    distances = []
    for folder in (tiny_base(name), run / "model"):
        theirs = pipelines.load(folder)
        drawn = theirs.drawn_latents("sks", (side, side))
        with torch.no_grad():
            distances.append((drawn - theirs.latents(pixels, 0)).square().mean().item())
    assert distances[1] < 0.2 * distances[0]


@pytest.mark.parametrize("recipe", ["full", "lora"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow("*-full")
def test_the_model_does_not_depend_on_which_captions_share_a_pass(fit_here, keys_of, alone, tiny_base, name, recipe):
    settings = {**keys_of(name), **SGD, **RECIPES[recipe], "data.micro_batch_size": 4}
    run = fit_here({**settings, "data.cache": "off" if recipe == "lora" else "auto"})
    assert disagreement(alone(name, recipe), run, tiny_base(name)) < 1e-4


IN_CI = [
    *((name, "lora", "ddp") for name in ("flux2-klein", "z-image")),
    *((name, "full", "fsdp") for name in ("flux2-klein", "z-image", "qwen-image", "krea2")),
    ("z-image", "full", "deepspeed_stage_3"),
    ("flux2-klein", "lora", "tensor_parallel"),
    ("krea2", "full", "tensor_parallel"),
    ("z-image", "full", "pipeline"),
    ("qwen-image", "lora", "pipeline"),
]
SPREADS = [
    *(("lora", "ddp"), ("full", "ddp"), ("lora", "fsdp"), ("full", "fsdp"), ("int8", "fsdp")),
    *(("lora", "deepspeed_stage_2"), ("full", "deepspeed_stage_3"), ("lora", "deepspeed_stage_3")),
    *(("lora", "tensor_parallel"), ("full", "tensor_parallel"), ("lora", "pipeline"), ("full", "pipeline")),
]


@pytest.mark.parametrize(
    ("name", "recipe", "strategy"),
    [case(name, *spread) for name in CLASSES for spread in SPREADS],
)
@pytest.mark.slow(but=["-".join(one) for one in IN_CI])
def test_two_ranks_go_on_to_the_model_of_one_process(fit, fit_here, keys_of, alone, tiny_base, name, recipe, strategy):
    settings = {**keys_of(name), **SGD, **RECIPES[recipe]}
    run = fit_here({**settings, "trainer.max_steps": 1})
    others = {"output_dir": run, "trainer.strategy": strategy, "data.micro_batch_size": 4}
    assert "resuming from step 1" in fit({**settings, **SHOWN, **others}, ranks=2).stderr
    assert disagreement(alone(name, recipe), run, tiny_base(name)) < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_a_run_resumes_to_the_same_bits(fit_here, usual, keys_of, alone, name):
    settings = {**keys_of(name), **SGD, **RECIPES["lora"], "data.micro_batch_size": 1}
    run = fit_here({**settings, "trainer.max_steps": 2})
    train_run({**usual, **settings}, run)
    torch.testing.assert_close(*(load_file(one / LAST_WEIGHTS) for one in (run, alone(name, "lora"))), atol=0, rtol=0)


@needs_twin
@pytest.mark.parametrize(
    ("name", "recipe", "precision"),
    [
        *(case(name, "lora", "bf16-mixed") for name in CLASSES),
        *(case(name, "full", "bf16-mixed") for name in CLASSES),
        *(
            case(name, "int8", "bf16-mixed" if name in ("z-image", "qwen-image", "anima") else "16-mixed")
            for name in CLASSES
        ),
    ],
)
@pytest.mark.slow("*-full-*", "*-int8-*", "flux2-*", "z-image-*", "qwen-image-21-*", "flux3-*")
def test_on_the_twin_it_follows_the_cpu_and_never_waits(fit, keys_of, alone, tmp_path, name, recipe, precision):
    fast = {"trainer.precision": precision, "model.cuda_graphs": False, "data.micro_batch_size": 4}
    settings = {**keys_of(name), **SGD, **RECIPES[recipe], **SHOWN, **ON_GPU, **fast, **counted(tmp_path)}
    run = fit({**settings, "trainer.max_steps": 4}, before=twin.start).run
    compared = 1 if precision == "16-mixed" else 3  # fp16 skips steps until its loss scale has settled.
    losses = [[row["train/loss"] for row in metrics(one)[:compared]] for one in (run, alone(name, recipe))]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)
    assert not counting.read(tmp_path, 0)[3].waits


@needs_twin
@pytest.mark.parametrize("name", [case(name) for name in CLASSES])
@pytest.mark.slow(but=["z-image", "qwen-image-21"])
def test_a_graph_replays_other_captions_of_the_same_shape(fit, keys_of, name):
    """Each pass pads its captions to the same longest one, so only the mask tells the steps apart."""
    one_pass = {"data.buckets": False, "data.global_batch_size": 7, "data.micro_batch_size": 14}
    settings = {**keys_of(name), **SGD, **RECIPES["lora"], **ON_GPU, **one_pass, "trainer.precision": "32-true"}
    eager, replayed = (
        fit({**settings, "trainer.max_steps": 6, "model.cuda_graphs": graphs}, before=twin.start)
        for graphs in (False, True)
    )
    assert "CUDA graphs are on" in replayed.stderr
    assert disagreement(eager.run, replayed.run) < 1e-4


@pytest.mark.parametrize("name", [case(name) for name in CLASSES])
@pytest.mark.slow(but=["flux3-klein"])
def test_it_is_scored_and_doctor_times_it(fit, command, usual, keys_of, validating, tmp_path, name):
    settings = {**keys_of(name), **SGD, **RECIPES["lora"], **validating, "trainer.max_steps": 2}
    assert "val/score" in metrics(fit(settings).run)[-1]
    shown = command("doctor", *flags({**usual, **settings, "output_dir": tmp_path})).wait().succeeded().stdout
    assert "Memory:" in shown


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_blocks_compile_whole_and_not_once_for_each_length(fit, keys_of, alone, name):
    """A pass has one image or several, and a mask or none."""
    settings = {**keys_of(name), **SGD, **RECIPES["lora"], "data.micro_batch_size": 4, "model.compile": True}
    run = fit({**settings, **hooks.callback(CountGraphs)}).run
    assert 1 <= max(json.loads((run / "graphs.json").read_text())) <= 4
    assert disagreement(alone(name, "lora"), run) < 1e-4


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("name", FAMILIES)
def test_generated_kernels_train_the_same_lora(fit, fit_here, keys_of, name):
    one_pass = {"data.buckets": False, "data.micro_batch_size": 6}
    settings = {**keys_of(name), **SGD, **RECIPES["lora"], **one_pass}
    assert disagreement(fit_here(settings), fit({**settings, "model.compile": True}).run) < 1e-3
