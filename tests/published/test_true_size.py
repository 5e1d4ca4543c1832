"""At the published models' true sizes, on files of holes: names, shapes and configs are the published ones."""

import inspect
import json
import shutil
from functools import cache
from pathlib import Path

import diffusers
import pytest
import torch
import transformers

import published_layouts
import true_size
from lit_dreambooth.errors import UserError
from lit_dreambooth.export import single_file
from lit_dreambooth.weights import original_names, published
from lit_dreambooth.weights.components import checked_weights
from lit_dreambooth.weights.opening import open_family
from lit_dreambooth.weights.source import read_weights
from published_layouts import NAMES

FOLDERS = {
    "sd15": "stable-diffusion-v1-5",
    "sd21": "stable-diffusion-2-1",
    "sdxl": "stable-diffusion-xl-base-1.0",
    "sd35": "stable-diffusion-3-medium-diffusers",
    "flux": "FLUX.1-dev",
}
SD35_OVER_SD3 = {"pos_embed_max_size": 384, "qk_norm": "rms_norm", "dual_attention_layers": list(range(13))}
DECIDE_NOTHING = {
    *("architectures", "dtype", "transformers_version", "dropout", "output_past", "decoder_start_token_id"),
    *("use_cache", "is_encoder_decoder"),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: true_size.write(name, tmp_path_factory.mktemp(name)))


def shapes(tensors):
    return {name: tuple(lazy.shape) for name, lazy in tensors.items()}


@pytest.fixture(scope="module")
def files_of(folder_of, tmp_path_factory):
    """The `model` keys for an export, with the pipeline's other models as files of their own."""

    def write(name):
        family, folder = open_family(str(folder_of(name))), tmp_path_factory.mktemp("files")
        exported = shapes(single_file.tensors(family, {}, torch.float16))
        keys = {"base": str(true_size.write_holes(exported, folder / "model.safetensors"))}
        if family.denoiser == "transformer":
            keys["text_encoders"] = [
                str(family.source.weight_files(part)[0]) for part in reversed(family.text_encoders)
            ]
        if name == "flux":
            vae = original_names.to_original(original_names.VAE, family.configs["vae"], checked_weights(family, "vae"))
            vae = shapes(original_names.under(original_names.VAE, vae))
            keys["vae"] = str(true_size.write_holes(vae, folder / "ae.safetensors"))
        return keys

    return cache(write)


def settings(config, component):
    """The config with every default filled in, as the library that builds the model reads it."""
    if "model_type" in config:
        whole = transformers.AutoConfig.for_model(**config).to_dict()
        if component == "text_encoder" and whole["architectures"] == ["CLIPTextModel"]:
            del whole["projection_dim"]  # It has no projection.
        if whole["model_type"] == "t5":  # Two names for one gated GELU.
            whole["feed_forward_proj"] = whole["dense_act_fn"] = (
                whole["is_gated_act"] and "gelu" in whole["dense_act_fn"]
            )
    else:
        parameters = inspect.signature(getattr(diffusers, config["_class_name"])).parameters
        whole = {key: config.get(key, parameter.default) or None for key, parameter in parameters.items()}
        whole["class"] = config["_class_name"]
    kept = {key: value for key, value in whole.items() if not key.startswith("_") and key not in DECIDE_NOTHING}
    return json.loads(json.dumps(kept))


@pytest.mark.parametrize("name", NAMES)
def test_an_export_is_read_back_with_no_key_missing_or_left_over(folder_of, files_of, caplog, name):
    folder, files = open_family(str(folder_of(name))), open_family(**files_of(name))
    assert (files.name, files.models, files.resolution) == (folder.name, folder.models, folder.resolution)
    for component in folder.models:
        assert shapes(checked_weights(files, component)) == shapes(checked_weights(folder, component))
        assert settings(files.configs[component], component) == settings(folder.configs[component], component)
    assert settings(files.scheduler_config, "scheduler") == settings(folder.scheduler_config, "scheduler")
    assert not [one for one in caplog.records if one.name.startswith("lit_dreambooth") and one.levelname != "INFO"]


@pytest.mark.parametrize("name", NAMES)
def test_an_exports_denoiser_has_comfyuis_keys(shared_facts, files_of, name):
    listed = json.loads((shared_facts / f"single_file_keys/{name.replace('35', '35m')}_denoiser.json").read_text())
    exported = shapes(read_weights(Path(files_of(name)["base"]))[0])
    if name != "flux":
        exported = {key: shape for key, shape in exported.items() if key.startswith(original_names.UNET)}
    assert exported == {key: tuple(shape) for key, shape in listed.items()}


@pytest.mark.parametrize("name", NAMES)
def test_the_test_models_have_the_published_configs(shared_facts, name):
    for component, config in published_layouts.configs(name).items():
        file = next((shared_facts / "pipelines" / FOLDERS[name] / component).glob("*config.json"))
        theirs = json.loads(file.read_text()) | (SD35_OVER_SD3 if (name, component) == ("sd35", "transformer") else {})
        assert settings(config, component) == settings(theirs, component), component


def test_a_single_sdxl_file_has_the_digest_that_its_published_configs_gave(shared_facts, files_of):
    """The first release read these configs from the hub, and a run knows its base by a digest of them."""
    source = open_family(**files_of("sdxl")).source
    for component in published.SDXL.configs:
        theirs = json.loads(next((shared_facts / "pipelines" / FOLDERS["sdxl"] / component).glob("*.json")).read_text())
        public = [
            {key: config[key] for key in config if key[0] != "_"} for config in (source.config(component), theirs)
        ]
        assert json.dumps(public[0], sort_keys=True) == json.dumps(public[1], sort_keys=True)


def test_a_flux_file_with_no_guidance_is_schnell(shared_facts, files_of, tmp_path):
    dev = shapes(read_weights(Path(files_of("flux")["base"]))[0])
    kept = {f"model.diffusion_model.{key}": shape for key, shape in dev.items() if not key.startswith("guidance_in.")}
    family = open_family(**files_of("flux") | {"base": str(true_size.write_holes(kept, tmp_path / "s.safetensors"))})
    checked_weights(family, "transformer")
    for component, ours in {"transformer": family.configs["transformer"], "scheduler": family.scheduler_config}.items():
        file = next((shared_facts / "pipelines/FLUX.1-schnell" / component).glob("*config.json"))
        assert settings(ours, component) == settings(json.loads(file.read_text()), component)


@pytest.mark.parametrize("name", ["sd15", "sd21", "sdxl", "flux"])
def test_the_published_json_files_open_with_the_weights(shared_facts, folder_of, tmp_path, name):
    folder = shutil.copytree(
        shared_facts / "pipelines" / FOLDERS[name], tmp_path / "base", copy_function=shutil.copyfile
    )
    for file in folder_of(name).glob("*/*.safetensors"):
        (folder / file.relative_to(folder_of(name))).symlink_to(file)
    family = open_family(str(folder))
    assert family.resolution == {"sd15": 512, "sd21": 768}.get(name, 1024)
    for component in family.models:
        assert checked_weights(family, component)


def test_playground_is_refused_by_its_published_configs(shared_facts):
    with pytest.raises(UserError, match=r"EDM's noise levels.*Playground 2\.5"):
        open_family(str(shared_facts / "pipelines/playground-v2.5-1024px-aesthetic"))
