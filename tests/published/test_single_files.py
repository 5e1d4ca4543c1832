"""Single files, in the spellings and types that users have, give the tensors of their folder, or say what is wrong."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from hub_server import Fault
from lit_dreambooth.errors import UserError
from lit_dreambooth.families.tokens import Tokenizers
from lit_dreambooth.weights.components import checked_weights
from lit_dreambooth.weights.opening import open_family
from published_layouts import NAMES, REPOSITORIES
from tests.published.files import assert_same_tensors, joined_shards, save, tensors_of

pytestmark = pytest.mark.usefixtures("hub")


def renamed(tensors, old, new):
    assert any(name.startswith(old) for name in tensors)
    return {new + name.removeprefix(old) if name.startswith(old) else name: value for name, value in tensors.items()}


def prefixed(prefix, file):
    return {prefix + name: value for name, value in load_file(file).items()}


@pytest.fixture
def changed(single_files, tmp_path):
    """changed(name, edit): the `model` keys for that family's files, with other tensors in the main one."""

    def write(name, edit):
        keys = single_files(name)
        return keys | {"base": save(edit(load_file(keys["base"])), tmp_path / "changed.safetensors")}

    return write


@pytest.mark.parametrize("name", NAMES)
def test_files_give_the_tensors_and_tokens_of_their_folder(published, single_files, hub, name):
    folder, files = open_family(str(published(name))), open_family(**single_files(name))
    assert_same_tensors(files, folder)
    theirs = Tokenizers(folder, None)(["a photo of sks dog"])
    ours = Tokenizers(files, None)(["a photo of sks dog"])
    assert all(ours[encoder].equal(theirs[encoder]) for encoder in theirs)
    pads_with_zero = [encoder for encoder in files.trainable_encoders if ours[encoder][0, 0, -1] == 0]
    assert pads_with_zero == {"sd21": ["text_encoder"], "sdxl": ["text_encoder_2"], "sd35": ["text_encoder_2"]}.get(
        name, []
    )
    removed_or_gated = [REPOSITORIES[other] for other in ("sd21", "sd35", "flux")]
    assert not [request for request in hub.requests if any(other in request for other in removed_or_gated)]


def linear_projection(tensors):
    projection = tensors.pop("conditioner.embedders.1.model.text_projection")
    return tensors | {"conditioner.embedders.1.model.text_projection.weight": projection.T}


def with_training_state(tensors):
    state = {"model_ema.decay": torch.ones(()), "alphas_cumprod": torch.ones(1000), "betas": torch.ones(1000)}
    return tensors | state | {"cond_stage_model.transformer.text_model.embeddings.position_ids": torch.arange(77)[None]}


SPELLINGS = {
    "a linear text projection": ("sdxl", linear_projection),
    "SGM's prefix": (
        "sd21",
        lambda tensors: renamed(tensors, "cond_stage_model.model.", "conditioner.embedders.0.model."),
    ),
    "no text_model level": (
        "sd15",
        lambda tensors: renamed(tensors, "cond_stage_model.transformer.text_model.", "cond_stage_model.transformer."),
    ),
    "a trainer's state": ("sd15", with_training_state),
    "a transformer with no prefix": ("sd35", lambda tensors: renamed(tensors, "model.diffusion_model.", "")),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_give_the_same_tensors(published, changed, spelling):
    name, edit = SPELLINGS[spelling]
    assert_same_tensors(open_family(**changed(name, edit)), open_family(str(published(name))))


def test_comfyuis_all_in_one_flux_file(published, single_files, tmp_path):
    keys = single_files("flux")
    t5, clip = keys["text_encoders"]
    tensors = prefixed("model.diffusion_model.", keys["base"]) | prefixed("vae.", keys["vae"])
    tensors |= prefixed("text_encoders.t5xxl.transformer.", t5) | prefixed("text_encoders.clip_l.transformer.", clip)
    tensors |= {f"text_encoders.{encoder}.logit_scale": torch.ones(()) for encoder in ("t5xxl", "clip_l")}
    assert_same_tensors(open_family(save(tensors, tmp_path / "all.safetensors")), open_family(str(published("flux"))))


def test_what_a_file_lacks_comes_from_base_config(published, single_files):
    folder = open_family(str(published("sd35")))
    assert_same_tensors(open_family(single_files("sd35")["base"], base_config=REPOSITORIES["sd35"]), folder)


def test_without_the_hub_a_folder_with_no_weights_gives_the_tokenizer(published, single_files, hub, tmp_path):
    hub.faults = [Fault("", "403")]
    with pytest.raises(UserError, match=r"holds no tokenizer.*model\.base_config"):
        Tokenizers(open_family(**single_files("sd15")), None)(["a dog"])
    folder = shutil.copytree(published("sd15"), tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    family = open_family(**single_files("sd15"), base_config=str(folder))
    assert Tokenizers(family, None).count("a dog") >= 2
    assert_same_tensors(family, open_family(str(published("sd15"))))


def test_sd3_trains_without_its_t5_and_says_so(single_files, caplog):
    keys = single_files("sd35")
    family = open_family(**keys | {"text_encoders": [file for file in keys["text_encoders"] if "clip" in file[-20:]]})
    assert list(family.text_encoders) == ["text_encoder", "text_encoder_2"]
    assert "holds no T5" in caplog.text


@pytest.mark.parametrize("kind", ["file", "folder", "hub"])
def test_a_vae_and_an_encoder_replace_a_pipelines_own(published, single_files, hub_root, kind):
    other = {"file": single_files("sd15")["base"], "hub": REPOSITORIES["sd15"]}
    vae, encoder = (other.get(kind) or str(published("sd15") / part) for part in ("vae", "text_encoder"))
    plain = open_family(str(published("sdxl")))
    mixed = open_family(str(published("sdxl")), vae=vae, text_encoders=[encoder])
    replaced = {key: value for key, value in tensors_of(open_family(str(published("sd15")))).items() if key[0] != "u"}
    before, found = tensors_of(plain), tensors_of(mixed)
    assert not before["vae.decoder.conv_in.weight"].equal(replaced["vae.decoder.conv_in.weight"])
    assert all(found[key].equal(value) for key, value in (before | replaced).items())
    changes = [part for part in plain.models if plain.source.digest(part) != mixed.source.digest(part)]
    assert changes == ["text_encoder", "vae"]


@pytest.mark.parametrize("scale_name", [None, "scale_weight", "weight_scale"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_weights_are_widened_with_their_scales(single_files, tmp_path, scale_name, dtype):
    """The scaled files are ComfyUI's, in its older and its newer naming."""
    stored, meant = {}, {}
    for name, value in load_file(single_files("sd35")["base"]).items():
        stored[name] = meant[name] = value
        if "joint_blocks" in name and value.ndim == 2:
            scale = value.abs().max() / 400 if scale_name else torch.tensor(1.0)
            stored[name] = (value / scale).to(dtype)
            meant[name] = stored[name].float() * scale
            if scale_name:
                stored[name.removesuffix("weight") + scale_name] = scale
                stored[name.removesuffix("weight") + "scale_input"] = torch.tensor(3.0)
    if scale_name:
        stored["model.diffusion_model.scaled_fp8"] = torch.zeros(2).to(dtype)
    ours, theirs = (
        checked_weights(open_family(**single_files("sd35") | {"base": save(tensors, tmp_path / file)}), "transformer")
        for file, tensors in {"fp8.safetensors": stored, "fp32.safetensors": meant}.items()
    )
    assert all(ours[name].load().float().equal(lazy.load()) for name, lazy in theirs.items())


def without(part):
    return lambda tensors: {name: value for name, value in tensors.items() if part not in name}


def adding(name, value=None):
    return lambda tensors: tensors | {name: torch.ones(1) if value is None else value}


UNET = "model.diffusion_model."
REFUSED = {
    "a missing tensor": ("sd15", without("middle_block.1.norm.bias"), "mid_block.attentions.0.norm.bias is missing"),
    "a missing buffer": ("sd35", without("pos_embed"), "lacks pos_embed"),
    "a tensor left over": ("sd15", adding(UNET + "middle_block.3.weight"), "no place for 1 tensors"),
    "another shape": ("sd15", adding(UNET + "out.2.bias", torch.ones(5)), r"conv_out.bias has the shape \(5,\)"),
    "no VAE": ("sd15", without("first_stage_model"), "Set model.vae to its VAE"),
    "no encoder": ("sd15", without("cond_stage_model"), "model.text_encoders to a list with its CLIP-L"),
    "no denoiser": ("sd15", without(UNET), "holds no UNet or transformer.*model.lora_init"),
    "inpainting": ("sd15", adding(UNET + "input_blocks.0.0.weight", torch.ones(32, 9, 3, 3)), "inpainting"),
    "Playground": ("sdxl", adding("edm_mean"), r"Playground 2\.5.*cannot be trained"),
    "CosXL": ("sdxl", adding("edm_vpred.sigma_max"), "CosXL.*cannot be trained"),
    "NF4": ("sd35", adding(UNET + "context_embedder.weight", torch.ones(9, 1, dtype=torch.uint8)), "NF4.*bf16, fp16"),
    "Chroma": ("sd35", adding(UNET + "nerf_blocks.0.norm.scale"), "is Chroma Radiance"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_that_is_not_whole_or_not_ours_is_refused(changed, case):
    name, edit, said = REFUSED[case]
    with pytest.raises(UserError, match=said):
        tensors_of(open_family(**changed(name, edit)))


def test_parts_of_another_family_are_refused(published, single_files):
    flux, sd15 = single_files("flux"), str(published("sd15"))
    for keys, said in [
        ({"base": flux["base"]}, "model.vae to its VAE, and model.text_encoders to a list with its CLIP-L and T5-XXL"),
        (flux | {"vae": sd15}, "model.vae was made for another family"),
        (flux | {"vae": flux["base"]}, "holds no VAE"),
        (flux | {"base_config": sd15}, r"is FLUX\.1, but model.base_config is SD 1\.x"),
        ({"base": sd15, "text_encoders": flux["text_encoders"]}, "holds a T5 for which SD 1.x has no place"),
        ({"base": sd15, "text_encoders": [str(published("sdxl") / "text_encoder_2")]}, "give 48 channels.*reads 32"),
    ]:
        with pytest.raises(UserError, match=said):
            tensors_of(open_family(**keys))


def test_a_tensor_type_that_is_unknown_is_named(tmp_path):
    header = json.dumps({"w": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}).encode()
    (tmp_path / "f4.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    with pytest.raises(UserError, match=r"type F4\. Use the model's bf16"):
        open_family(str(tmp_path / "f4.safetensors"))


def test_a_transformer_in_diffusers_names_takes_its_config_from_base_config(published, tmp_path):
    file = save(joined_shards(published("sd35") / "transformer"), tmp_path / "transformer.safetensors")
    with pytest.raises(UserError, match=r"diffusers' names.*model.base_config"):
        open_family(file)
    assert_same_tensors(open_family(file, str(published("sd35"))), open_family(str(published("sd35"))))
