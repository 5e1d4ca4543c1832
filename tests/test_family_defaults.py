"""Each family's timesteps, LoRA layers and sampling steps are those of its DreamBooth script in diffusers."""

import inspect

import diffusers
import pytest
import torch

from lit_dreambooth import DreamBooth
from lit_dreambooth.errors import UserError
from lit_dreambooth.model import checks
from lit_dreambooth.model.model import Model
from lit_dreambooth.model.spec import Spec
from lit_dreambooth.settings import SampleSettings
from lit_dreambooth.weights import outlines
from lit_dreambooth.weights.components import build_empty
from lit_dreambooth.weights.loras.layers import Layer
from tests.language_flows.pipelines import case

FLUX = "black-forest-labs/FLUX.1-dev"
KLEIN = "black-forest-labs/FLUX.2-klein-base-4B"
SD3 = "stabilityai/stable-diffusion-3.5-medium"
Z_IMAGE = "Tongyi-MAI/Z-Image"


@pytest.fixture
def published(monkeypatch):
    """published(name, **keys) is a module with that base's published configs."""
    monkeypatch.setattr(outlines, "can_stand_in", lambda name: True)
    monkeypatch.setattr(Spec, "may_outline", True)
    return DreamBooth


def share_below_half_noise(model, side=1024):
    """Noises latents of 0 with noise of 1, and latents of 1 with none, at evenly spread draws."""
    draws = (torch.arange(2000) + 0.5) / 2000
    cells = side // model.family.downscale
    ones = torch.ones(1, 1, cells, cells)
    objective = model.family.objective(model.spec.timestep_settings, torch.device("cpu"))
    noise, image = (
        objective.add_noise(*pair, draws).noisy[:, 0, 0, 0] for pair in ((0 * ones, ones), (ones, 0 * ones))
    )
    return (noise < image).float().mean().item()


@pytest.mark.parametrize(
    ("name", "base", "share"),
    [
        case("sd1", "stable-diffusion-v1-5/stable-diffusion-v1-5", 0.354),
        case("sdxl", "stabilityai/stable-diffusion-xl-base-1.0", 0.354),
        case("sd3", SD3, 0.136),
        case("flux", FLUX, 0.5),
        case("flux2-klein", KLEIN, 0.5),
        case("flux2-dev", "black-forest-labs/FLUX.2-dev", 0.5),
        case("flux3-klein", "black-forest-labs/flux-3-image-klein-base", 0.126),
        case("z-image", Z_IMAGE, 0.143),
        case("qwen-image", "Qwen/Qwen-Image", 0.5),
        case("qwen-image-21", "Qwen/Qwen-Image-2.1", 0.5),
        case("krea2", "krea/Krea-2-Raw", 0.5),
    ],
)
def test_the_share_of_steps_below_half_noise(published, name, base, share):
    assert share_below_half_noise(published(base)) == pytest.approx(share, abs=0.002)


@pytest.mark.parametrize(
    ("base", "keys", "share"),
    [
        (Z_IMAGE, {"timestep_sampling": "logit_normal"}, 0.037),
        (Z_IMAGE, {"logit_mean": -1.7918}, 0.5),
        (Z_IMAGE, {"timestep_shift": 3}, 0.25),
        (FLUX, {"timestep_sampling": "logit_normal"}, 0.125),
        (FLUX, {"timestep_sampling": "uniform"}, 0.24),
        (FLUX, {"logit_std": 2}, 0.283),
    ],
)
def test_a_typed_key_acts(published, base, keys, share):
    model = published(base, **keys)
    assert share_below_half_noise(model) == pytest.approx(share, abs=0.002)
    objective = model.family.objective(model.spec.timestep_settings, torch.device("cpu"))
    assert objective.share_below_half_noise(128**2) == pytest.approx(share, abs=0.002)


def test_the_resolved_keys_give_the_same_timesteps(published):
    model = published(FLUX)
    assert published(FLUX, **model.resolved()).spec.timestep_settings == model.spec.timestep_settings


def test_a_unet_still_refuses_a_flows_keys(tiny_base):
    for keys in ({"timestep_sampling": "uniform"}, {"logit_mean": 1}, {"timestep_shift": 2}):
        with pytest.raises(UserError, match=f"model.{next(iter(keys))} is not for the loss"):
            checks.check_keys(DreamBooth(tiny_base(), **keys).model)


ATTENTION = "to_q to_k to_v to_out.0"
JOINT = f"{ATTENTION} add_q_proj add_k_proj add_v_proj to_add_out"
FLUX2 = f"{ATTENTION} to_qkv_mlp_proj attn.to_out"
KREA2 = (
    f"{ATTENTION} to_gate ff.up ff.down img_in final_layer.linear text_fusion.projector txt_in.linear_1 "
    "txt_in.linear_2 time_embed.linear_1 time_embed.linear_2 time_mod_proj"
)


@pytest.mark.parametrize(
    ("name", "of_the_script"),
    [
        case("sd1", ATTENTION),
        case("sdxl", ATTENTION),
        case("flux", f"{JOINT} ff.net.0.proj ff.net.2 ff_context.net.0.proj ff_context.net.2"),
        case("sd3", " ".join(f"attn.{end}" for end in JOINT.split())),
        case("flux2-klein", FLUX2),
        case("flux2-dev", FLUX2),
        case("flux3-klein", f"{ATTENTION} ff.linear_in ff.linear_out"),
        case("z-image", ATTENTION),
        case("qwen-image", ATTENTION),
        case("qwen-image-21", ATTENTION),
        case("krea2", KREA2),
    ],
)
def test_a_lora_adapts_the_scripts_layers(tiny_base, name, of_the_script):
    model = DreamBooth(tiny_base(name), lora_rank=2)
    family = model.family
    ends = tuple(f".{end}" for end in of_the_script.split())
    layers = build_empty(family, family.denoiser).named_modules()
    paths = {path for path, layer in layers if isinstance(layer, torch.nn.Linear) and f".{path}".endswith(ends)}
    used = {path for path in paths if not f"{path}.".startswith(family.unused(family.denoiser))}
    assert {Layer.of(weight)[0].path for weight in model.model.empty_network(torch.float32).trained()} == used


@pytest.mark.parametrize(
    "name", [case(name) for name in ("sd3", "flux", "flux2-klein", "z-image", "qwen-image", "qwen-image-21", "krea2")]
)
def test_a_transformer_samples_in_its_pipelines_steps(tiny_base, monkeypatch, name):
    model = DreamBooth(tiny_base(name))
    pipeline = getattr(diffusers, model.family.pipelines[0])
    steps = inspect.signature(pipeline.__call__).parameters["num_inference_steps"].default
    assert model.resolved()["class_image_steps"] == steps
    assert model.sampling.resolved_samples(SampleSettings()).steps == 10
    monkeypatch.setattr(Model, "is_on_cpu", False)
    assert model.sampling.resolved_samples(SampleSettings()).steps == steps
