"""Bases come in from folders, files and the hub, and diffusers alone loads what goes out."""

import shutil

import peft
import pytest
import torch
from diffusers import AutoencoderKL, DiffusionPipeline
from packaging.version import Version
from PIL import Image
from safetensors.torch import load_file, save_file

import random_models
from tests import reference
from tests.running import report

REAL_VAE = "stabilityai/sd-vae-ft-mse"
LORA = {"model.lora_rank": 3, "model.lora_alpha": 7, "model.train_text_encoder": True, "model.learning_rate": 1e-2}
needs_second_encoder = pytest.mark.skipif(
    Version(peft.__version__) < Version("0.22"),
    reason="with an older peft, diffusers leaves the LoRA of SDXL's second text encoder at zero",
)


def trained_output(base, run, dora=False):
    """The network as it was when training ended, rebuilt from the checkpoint."""
    pipeline, values = reference.load(base), load_file(max(run.glob("checkpoints/*/weights.safetensors")))
    if any(".lora_" in name for name in values):
        reference.add_lora(pipeline, 3, 7, dora, values)
    for name, value in values.items():
        component, name = name.split(".", 1)
        getattr(pipeline, component).get_parameter(name).data.copy_(value)
    return reference.output(pipeline)


def assert_same(loaded, trained, base):
    assert (loaded - trained).norm() < 1e-3 * (trained - reference.output(reference.load(base))).norm()


@pytest.mark.parametrize("family", ["sd1", "sd2", "sdxl"])
def test_diffusers_loads_a_pipeline(fit_here, tiny_base, family):
    run = fit_here({"model.base": tiny_base(family), "model.train_text_encoder": True})
    pipeline = DiffusionPipeline.from_pretrained(run / "model")
    assert_same(reference.output(pipeline), trained_output(tiny_base(family), run), tiny_base(family))
    assert pipeline.scheduler.config.prediction_type == ("v_prediction" if family == "sd2" else "epsilon")
    assert all(key.startswith("text_model.") for key in load_file(run / "model/text_encoder/model.safetensors"))


@pytest.mark.parametrize(
    ("family", "dora"), [("sd1", False), pytest.param("sdxl", False, marks=needs_second_encoder), ("sd1", True)]
)
def test_diffusers_loads_both_lora_files_at_the_trained_strength(fit_here, tiny_base, family, dora):
    base = tiny_base(family)
    run = fit_here({**LORA, "model.base": base, "model.lora_dora": dora})
    # diffusers maps kohya's SDXL names by the true model's layer count, and drops its DoRA magnitudes.
    for file in ["model"] if dora else ["model", "model/kohya/lora.safetensors"]:
        pipeline = reference.load(base)
        pipeline.load_lora_weights(run / file)
        assert_same(reference.output(pipeline), trained_output(base, run, dora), base)


@needs_second_encoder
@pytest.mark.parametrize(("file", "rank"), [("", None), ("model/kohya/lora.safetensors", 5)])
def test_a_lora_goes_on_from_an_existing_one(fit_here, tiny_base, file, rank):
    base = tiny_base("sdxl")
    first = fit_here({**LORA, "model.base": base})
    still = {"model.lora_rank": rank, "model.lora_alpha": 2, "model.learning_rate": 0.0, "trainer.max_steps": 1}
    second = fit_here({**LORA, **still, "model.base": base, "model.lora_init": first / file})
    pipeline = reference.load(base)
    pipeline.load_lora_weights(second / "model")
    assert_same(reference.output(pipeline), trained_output(base, first), base)


def test_lora_targets_choose_the_layers(fit_here):
    run = fit_here({"model.lora_rank": 2, "model.lora_targets": ["conv1", "ff.net.2"]})
    layers = {key.split(".lora_")[0] for key in load_file(run / "model/pytorch_lora_weights.safetensors")}
    assert {layer.rpartition(".")[2] for layer in layers} == {"conv1", "2"}


def test_our_sampler_draws_what_diffusers_does(fit_here, tiny_base, tmp_path):
    for family in ("sd2", "sdxl"):
        classes = tmp_path / family
        squares = {"data.class_data": classes, "data.buckets": False}
        fit_here({"model.base": tiny_base(family), **squares, "trainer.max_steps": 1})
        theirs = reference.load(tiny_base(family))(
            "a thing", num_inference_steps=2, generator=torch.Generator().manual_seed(1), output_type="pt"
        ).images[0]
        ours = Image.open(sorted(classes.glob("*.png"))[1])
        ours = torch.frombuffer(bytearray(ours.tobytes()), dtype=torch.uint8).view(32, 32, 3).permute(2, 0, 1)
        assert (ours - 255 * theirs).abs().max() < 1.5


def test_the_cache_is_keyed_by_the_models_content(fit_here, tiny_base, tmp_path):
    def encoded(base):
        cache = report(fit_here({"model.base": base, "data.cache_dir": tmp_path / "cache"}))["data"]["cache"]
        return cache["encoded_images"], cache["encoded_captions"]

    base = shutil.copytree(tiny_base(), tmp_path / "base")
    assert encoded(tiny_base()) == (10, 8)
    assert encoded(base) == (0, 0)
    for component, expected in {"vae": (10, 0), "text_encoder": (3, 8)}.items():  # Class images change with either.
        file = next(base.glob(f"{component}/*.safetensors"))
        save_file({key: value * 1.1 for key, value in load_file(file).items()}, file, {"format": "pt"})
        assert encoded(base) == expected


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.slow("False")
def test_real_photos_and_the_real_vae(fit_here, subject_photos, served, tmp_path, lora):
    words = random_models.tokenizer()
    parts = words, random_models.text_config(words, 16, 2, 2), random_models.two_level_unet((8, 16), 16)
    random_models.sd_pipeline(AutoencoderKL.from_pretrained(served(REAL_VAE)), *parts).save_pretrained(tmp_path)
    settings = {
        "model.base": tmp_path,
        "model.lora_rank": 4 if lora else None,
        "model.learning_rate": 1e-2,
        "data.instance_data": subject_photos / "dog",
        "data.instance_prompt": "a photo of sks dog",
        "data.class_prompt": "a photo of a dog",
        "data.num_class_images": 2,
        "samples.prompts": None,
        "samples.steps": 2,
    }
    run = fit_here(settings)
    assert (report(run)["data"]["images"], report(run)["data"]["class_images"]) == (5, 2)
    assert Image.open(run / "samples/before-after.png").width > 128

    def sample(pipeline):
        generator = torch.Generator().manual_seed(0)
        return pipeline("a photo of sks dog", num_inference_steps=2, generator=generator, output_type="pt").images

    pipeline = DiffusionPipeline.from_pretrained(tmp_path if lora else run / "model")
    if lora:
        pipeline.load_lora_weights(run / "model")
    image = sample(pipeline)
    assert image.shape == (1, 3, 64, 64)
    assert (image - sample(reference.load(tmp_path))).abs().mean() > 1e-3
