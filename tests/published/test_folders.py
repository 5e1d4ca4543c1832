"""Folders as they were downloaded: other variants, old configs, and files that did not arrive."""

import json
import os
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file

import published_layouts
from lit_dreambooth.errors import UserError
from lit_dreambooth.families.tokens import Tokenizers
from lit_dreambooth.model.frozen import FrozenBase
from lit_dreambooth.quality.sampling import Sampler
from lit_dreambooth.weights.components import load_frozen
from lit_dreambooth.weights.opening import open_family
from tests.published.files import linked_copy, save, tensors_of

WEIGHTS = "diffusion_pytorch_model"


@pytest.fixture
def base(tiny_base, tmp_path):
    return shutil.copytree(tiny_base(), tmp_path / "base")


def edit(file, **changes):
    """None removes a key."""
    config = json.loads(file.read_text()) | changes
    file.write_text(
        json.dumps({key: value for key, value in config.items() if key not in changes or value is not None})
    )


def test_fp16_shards_alone_load_beside_the_other_variants_index(base):
    expected = {name: value.half() for name, value in load_file(base / f"unet/{WEIGHTS}.safetensors").items()}
    (base / f"unet/{WEIGHTS}.safetensors").unlink()
    published_layouts.write_shards(expected, base / "unet", WEIGHTS, ".fp16")
    (base / f"unet/{WEIGHTS}.safetensors.index.json").write_text('{"weight_map": {"a": "absent.safetensors"}}')
    found = tensors_of(open_family(str(base)))
    assert all(found[f"unet.{name}"].equal(value) for name, value in expected.items())

    next(base.glob("unet/*00002-of*")).unlink()
    with pytest.raises(UserError, match="lacks 1 of the 2 files"):
        tensors_of(open_family(str(base)))


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda folder: [(folder / name).unlink() for name in ("vocab.json", "merges.txt")], "lacks the vocabulary"),
        (lambda folder: (folder / "merges.txt").unlink(), "lacks the vocabulary"),
        (lambda folder: os.truncate(folder / "vocab.json", 100), "damaged"),
        (lambda folder: (folder / "vocab.json").write_text("{}"), "damaged|cut off or empty"),
    ],
)
def test_a_tokenizer_that_is_not_whole_is_refused(base, damage, said):
    shutil.rmtree(base / "tokenizer")
    published_layouts.write_clip_tokenizer(base / "tokenizer")
    damage(base / "tokenizer")
    with pytest.raises(UserError, match=said):
        Tokenizers(open_family(str(base)), None)(["a dog"])


def test_the_real_vocabulary_gives_clips_ids_and_its_cut_merges_are_refused(shared_facts, published, tmp_path):
    base = linked_copy(published("sd15"), tmp_path / "base")
    ids = Tokenizers(open_family(str(base)), None)(["a photo of a dog"])["text_encoder"]
    assert ids[0, 0, :8].tolist() == [49406, 320, 1125, 539, 320, 1929, 49407, 49407]
    lines = (base / "tokenizer/merges.txt").read_bytes().splitlines(keepends=True)
    (base / "tokenizer/merges.txt").unlink()
    (base / "tokenizer/merges.txt").write_bytes(b"".join(lines[:20_000]))
    with pytest.raises(UserError, match="cut off"):
        Tokenizers(open_family(str(base)), None)(["a dog"])


def test_fit_refuses_a_base_with_no_vocabulary_before_any_work(fit, base):
    (base / "tokenizer/tokenizer.json").unlink()
    result = fit({"model.base": base}, status=2)
    assert "lacks the vocabulary of tokenizer" in result.stderr
    assert not result.run.exists()


def test_a_stored_buffer_is_loaded_and_a_missing_one_is_an_error(tiny_base, tmp_path):
    base = shutil.copytree(tiny_base("sd3"), tmp_path / "base")
    tensors = load_file(base / f"transformer/{WEIGHTS}.safetensors")
    model = load_frozen(open_family(str(base)), "transformer", torch.float32, torch.device("cpu"))
    assert model.pos_embed.pos_embed.equal(tensors["pos_embed.pos_embed"])
    kept = {name: value.clone() for name, value in tensors.items() if name != "pos_embed.pos_embed"}
    save(kept, base / f"transformer/{WEIGHTS}.safetensors")
    with pytest.raises(UserError, match=r"pos_embed\.pos_embed is missing"):
        load_frozen(open_family(str(base)), "transformer", torch.float32, torch.device("cpu"))


def class_image(base):
    family = open_family(str(base))
    frozen = FrozenBase(family, Tokenizers(family, None), Sampler(family, 3, 7.5), torch.float32, False, False)
    image = frozen.generate("a thing", [1], (32, 32))[0]
    return torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(32, 32, 3).permute(2, 0, 1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("changes", [{"clip_sample": True}, {"clip_sample": None}, {"steps_offset": None}], ids=str)
def test_an_old_scheduler_config_draws_what_diffusers_pipeline_draws(base, changes):
    edit(base / "scheduler/scheduler_config.json", **changes)
    generator = torch.Generator().manual_seed(1)
    theirs = DiffusionPipeline.from_pretrained(base)(
        "a thing", num_inference_steps=3, generator=generator, output_type="pt"
    )
    assert (class_image(base) - 255 * theirs.images[0]).abs().max() < 1.5


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("version", "cells"), [("0.2.2", 64), ("0.30.0", 32)])
def test_an_old_sample_size_is_read_as_diffusers_pipeline_reads_it(base, version, cells):
    edit(base / "unet/config.json", sample_size=32, _diffusers_version=version)
    family = open_family(str(base))
    assert (
        family.resolution // family.downscale
        == DiffusionPipeline.from_pretrained(base).unet.config.sample_size
        == cells
    )


def test_an_lms_base_trains_and_exports_with_or_without_scipy(fit, base):
    edit(base / "scheduler/scheduler_config.json", _class_name="LMSDiscreteScheduler")
    edit(base / "model_index.json", scheduler=["diffusers", "LMSDiscreteScheduler"])
    result = fit({"model.base": base, "trainer.max_steps": 1})
    sampler = type(DiffusionPipeline.from_pretrained(result.run / "model").scheduler).__name__
    assert sampler == ("EulerDiscreteScheduler" if "pip install scipy" in result.stderr else "LMSDiscreteScheduler")


@pytest.mark.parametrize(
    ("file", "changes", "said"),
    [
        ("scheduler/scheduler_config.json", {"_class_name": "EDMDPMSolverMultistepScheduler"}, "EDM"),
        ("vae/config.json", {"latents_mean": [0.1] * 4, "latents_std": [2.0] * 4}, "normalised latents"),
        ("scheduler/scheduler_config.json", {"_class_name": "FlowMatchEulerDiscreteScheduler"}, "flow matching"),
    ],
)
def test_a_unet_of_other_noise_levels_is_refused(base, file, changes, said):
    edit(base / file, **changes)
    with pytest.raises(UserError, match=said):
        open_family(str(base))
