"""The main job, on each published layout: by hub name and from single files, in bf16 on the GPU's code path."""

import re
from functools import partial

import pytest
import torch
from diffusers import DiffusionPipeline

import twin
from published_layouts import NAMES, REPOSITORIES
from tests.published.files import use_hub
from tests.running import disagreement, report
from tests.twins import ON_GPU, needs_twin

PROMPT = "a photo of sks dog"
SIDE = 64


def start(endpoint, cache, on_twin):
    use_hub(endpoint, cache)
    if on_twin:
        twin.start()


@pytest.fixture
def train(fit, hub, validating, subject_photos, device):
    settings = {
        **ON_GPU,
        **validating,
        "data.instance_data": subject_photos / "dog",
        "data.instance_prompt": PROMPT,
        "data.class_prompt": "a photo of a dog",
        "data.num_class_images": 2,
        "data.resolution": SIDE,
        "data.global_batch_size": 1,
        "model.class_image_steps": 1,
        "model.max_caption_tokens": 16,
        "model.optimizer": "sgd",
        "model.learning_rate": 0.5,
        "samples.steps": 1,
        "validation.prompts": ["{subject} at sea"],
        "trainer.devices": 1,
        "trainer.max_steps": 2,
        "trainer.precision": "bf16-mixed",
    }

    def run(model):
        keys = {f"model.{key}": value for key, value in model.items()}
        result = fit(settings | keys, before=partial(start, hub.endpoint, hub.cache, device == "twin"))
        figures = report(result.run)
        assert (figures["data"]["images"], figures["data"]["class_images"]) == (5, 2)
        card = "Twin" if device == "twin" else torch.cuda.get_device_name()
        assert re.search(f"Device: +{re.escape(card)}.*bf16-mixed", result.stderr)
        assert (result.run / "validation.json").exists()
        return result.run

    return run


def latents(pipeline):
    options = {"height": SIDE, "width": SIDE, "num_inference_steps": 1, "output_type": "latent"}
    if hasattr(pipeline, "transformer"):
        options["max_sequence_length"] = 16
    return pipeline(PROMPT, generator=torch.Generator().manual_seed(0), **options).images


@pytest.fixture(params=[pytest.param("twin", marks=needs_twin), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def tolerance(device):
    """A GPU's backward pass adds in no fixed order."""
    return 0 if device == "twin" else 0.05


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow("*-sdxl", "*-sd35", "twin-sd21", "twin-sd15")
def test_the_hub_and_single_files_give_one_lora_that_diffusers_loads(train, published, single_files, device, name):
    base = published(name)
    by_name = train({"base": REPOSITORIES[name], "lora_rank": 2})
    from_files = train(single_files(name) | {"lora_rank": 2})
    assert disagreement(by_name, from_files) <= tolerance(device)

    pipeline = DiffusionPipeline.from_pretrained(base)
    before = latents(pipeline)
    pipeline.load_lora_weights(from_files / "model")
    after = latents(pipeline)
    assert after.isfinite().all() and not after.equal(before)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow(but=["sd21"])
def test_the_hub_and_single_files_give_one_pipeline_that_diffusers_loads(train, published, single_files, device, name):
    base = published(name)
    runs = [train(model | {"learning_rate": 0.01}) for model in ({"base": REPOSITORIES[name]}, single_files(name))]
    by_name, from_files = (latents(DiffusionPipeline.from_pretrained(run / "model")) for run in runs)
    moved = (by_name - latents(DiffusionPipeline.from_pretrained(base))).norm()
    assert moved > 0
    assert (from_files - by_name).norm() <= tolerance(device) * moved
