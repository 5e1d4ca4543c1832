"""At the published models' true sizes, on files of holes."""

import json
import os
import subprocess
from functools import cache

import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from torch import nn

import language_layouts
import true_size
from lit_dreambooth.adapters.lora import Lora
from lit_dreambooth.export import lora, single_file
from lit_dreambooth.families import registry
from lit_dreambooth.families.qwen_image_edit import MARKER
from lit_dreambooth.model.network import Network
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights import parts
from lit_dreambooth.weights.components import build_empty, checked_weights
from lit_dreambooth.weights.opening import open_family
from tests.language_flows.pipelines import FAMILIES, case
from tests.running import ROOT

BILLIONS = {"flux2-klein": 3.9, "flux2-dev": 32.2, "z-image": 6.2, "qwen-image": 20.4, "qwen-image-21": 7.1}
BILLIONS |= {"krea2": 12.8, "flux3-klein": 5.5, "chroma": 8.9, "anima": 1.96}
IN_COMFYUI = {"flux2-klein": "Flux2", "flux2-dev": "Flux2", "z-image": "ZImage", "qwen-image": "QwenImage"}
IN_COMFYUI |= {"qwen-image-21": "QwenImage21", "krea2": "Krea2", "flux3-klein": "Flux3"}
IN_COMFYUI |= {"chroma": "Chroma", "anima": "Anima", "flux-kontext": "Flux", "qwen-image-edit": "QwenImage"}


@pytest.fixture(scope="module")
def family_of(tmp_path_factory):
    return cache(lambda name: open_family(str(true_size.write(name, tmp_path_factory.mktemp(name)))))


def shapes(tensors):
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def default_config(tensors, file_name):
    found = [kind.base_config_for(tensors, file_name) for kind in registry.FAMILIES]
    (only,) = filter(None, found)
    return only


@pytest.mark.parametrize("name", FAMILIES)
def test_a_single_file_has_the_names_that_diffusers_reads_and_finds_its_pipeline(family_of, tmp_path, name):
    family = family_of(name)
    own = checked_weights(family, "transformer")
    assert sum(torch.Size(shape).numel() for shape in shapes(own).values()) == pytest.approx(BILLIONS[name] * 1e9, 0.01)
    exported = single_file.tensors(family, {}, torch.float16)
    convert = SINGLE_FILE_LOADABLE_CLASSES[family.configs["transformer"]["_class_name"]]["checkpoint_mapping_fn"]
    assert shapes(convert({key: torch.empty(lazy.shape, device="meta") for key, lazy in exported.items()})) == shapes(
        own
    )
    assert default_config(exported, "mine.safetensors") == language_layouts.LAYOUTS[name].repository

    file = true_size.write_holes(shapes(exported), tmp_path / "mine.safetensors")
    assert shapes(checked_weights(open_family(str(file), family.source.name), "transformer")) == shapes(own)


@pytest.mark.parametrize(
    ("name", "file_name", "repository"),
    [
        case("flux2-klein", "flux-2-klein-4b.safetensors", "black-forest-labs/FLUX.2-klein-4B"),
        case("flux2-klein", "flux-2-klein-base-4b.safetensors", "black-forest-labs/FLUX.2-klein-base-4B"),
        case("z-image", "z_image_turbo_bf16.safetensors", "Tongyi-MAI/Z-Image-Turbo"),
        case("krea2", "turbo.safetensors", "krea/Krea-2-Turbo"),
    ],
)
def test_a_distilled_file_is_known_by_its_name(family_of, name, file_name, repository):
    assert default_config(single_file.tensors(family_of(name), {}, torch.float16), file_name) == repository


def wans_names():
    """Lists more names than Qwen-Image's VAE file has. Those that diffusers' converter finds a place for are its."""
    in_block = [f"residual.{place}" for place in (0, 2, 3, 6)]
    in_block += ["shortcut", "resample.1", "time_conv", "norm", "to_qkv", "proj"]
    groups = ("encoder.downsamples", "decoder.upsamples", "encoder.middle", "decoder.middle")
    layers = [f"{group}.{number}.{layer}" for group in groups for number in range(15) for layer in in_block]
    layers += [
        f"{half}{layer}" for half in ("", "encoder.", "decoder.") for layer in ("conv1", "conv2", "head.0", "head.2")
    ]
    return [f"{layer}.{ending}" for layer in layers for ending in ("weight", "bias", "gamma")]


def test_qwen_images_vae_loads_from_its_file_in_wans_names(family_of, tmp_path):
    own = shapes(checked_weights(family_of("qwen-image"), "vae"))
    renamed = convert_wan_vae_to_diffusers({name: name for name in wans_names()})
    stored = {renamed[name]: shape for name, shape in own.items()}
    assert "decoder.head.0.gamma" in stored and len(stored) == len(own)
    (vae,) = parts.at(str(true_size.write_holes(stored, tmp_path / "vae.safetensors")), "model.vae")
    assert shapes(vae.weights()) == own


@pytest.mark.skipif("COMFYUI" not in os.environ, reason="needs a checkout in COMFYUI, and its Python in COMFYUI_PYTHON")
@pytest.mark.parametrize("name", [*FAMILIES, "flux-kontext", "qwen-image-edit"])
def test_comfyui_has_a_place_for_every_key(family_of, tmp_path, name):
    """The LoRA adapts every linear layer."""
    family = family_of(name)
    layers = [path for path, part in build_empty(family, "transformer").named_modules() if isinstance(part, nn.Linear)]
    network = Network(family, False, Lora(4, 4, tuple(layers)), torch.bfloat16)
    adapter = lora.kohya_tensors(family, {key: Lazy.of(value) for key, value in network.trained().items()}, 4)
    files = [tmp_path / "model.json", tmp_path / "lora.json"]
    for file, tensors in zip(files, (single_file.tensors(family, {}, torch.float16), adapter), strict=True):
        file.write_text(json.dumps(shapes(tensors)))
    command = [os.environ["COMFYUI_PYTHON"], ROOT / "tools/comfyui_keys.py", os.environ["COMFYUI"], *files]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    if found["model"] is None and name in ("qwen-image-21", "flux3-klein"):
        pytest.skip("this ComfyUI is older than the model")
    found["misfits"] = [key for key in found["misfits"] if key != MARKER]  # An older ComfyUI does not know 2511.
    patched = sum(key.endswith(("lora_down.weight", "lora_A.weight")) for key in adapter)
    assert found == {"model": IN_COMFYUI[name], "misfits": [], "patched": patched, "unloaded": [], "misshapen": []}
