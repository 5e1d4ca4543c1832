"""Other programs' LoRAs come in with the effect that they have there, and ours go out as those programs expect."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from safetensors.torch import load_file

import true_size
from lit_dreambooth.adapters.lora import Lora
from lit_dreambooth.errors import UserError
from lit_dreambooth.export import lora, merge
from lit_dreambooth.export.card import Card
from lit_dreambooth.model.network import Network
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.run import Run
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.components import build_empty
from lit_dreambooth.weights.loras.existing import ExistingLora
from lit_dreambooth.weights.opening import open_family
from tests import reference
from tests.foreign_loras import (
    CPU,
    KOHYA,
    PEFT,
    kohyas,
    layer_weights,
    merged_from,
    original_weights,
    random_lora,
    renamed,
    saved,
    started_from,
)
from tests.running import ROOT

TO_Q = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


ONETRAINER = {"transformer": "lora_transformer", "unet": "lora_unet", "text_encoder": "lora_te1"}
ONETRAINER |= {"text_encoder_2": "lora_te2"}
COMFY_TEXT = {"text_encoder": "text_encoders.clip_l.transformer", "text_encoder_2": "text_encoders.clip_g.transformer"}
IN_DIFFUSERS_NAMES = {
    "kohya, SD 1": ("sd1", renamed({"unet": "lora_unet", "text_encoder": "lora_te"}, flat=True), KOHYA, 1.0, None),
    "OneTrainer, SDXL DoRA": ("sdxl", renamed(ONETRAINER, flat=True), KOHYA, 2.0, "dora_scale"),
    "OneTrainer, FLUX": ("flux", renamed(ONETRAINER, flat=True), KOHYA, 2.0, None),
    "OneTrainer, SD 3": ("sd3", renamed(ONETRAINER, flat=True), KOHYA, 2.0, None),
    "OneTrainer's backup": ("sd2", renamed({}), KOHYA, 2.0, None),
    "OneTrainer's text encoders for ComfyUI": ("sdxl", renamed(COMFY_TEXT), PEFT, 2.0, None),
    "ai-toolkit, FLUX": ("flux", renamed({}), PEFT, None, None),
    "ai-toolkit, FLUX DoRA": ("flux", renamed({}), PEFT, None, "magnitude"),
}


@pytest.mark.parametrize("program", IN_DIFFUSERS_NAMES)
def test_a_lora_on_every_layer_in_diffusers_names(tiny_base, tmp_path, program):
    name, *style = IN_DIFFUSERS_NAMES[program]
    tensors, expected = random_lora(layer_weights(reference.load(tiny_base(name))), *style)
    model, network, _ = started_from(tiny_base(name), saved(tensors, tmp_path), lora_rank=5, lora_alpha=2)
    parts = {key: Lazy.of(weight) for key, weight in network.named_parameters() if ".lora_" in key}
    found = merge.merged(model.family, parts, 2)
    torch.testing.assert_close({key.removesuffix(".weight"): lazy.load() for key, lazy in found.items()}, expected)


IN_ORIGINAL_NAMES = {
    "kohya, SDXL": ("sdxl", kohyas, KOHYA, 1.0, None),
    "kohya, FLUX": ("flux", kohyas, KOHYA, 1.0, None),
    "kohya, SD 3": ("sd3", kohyas, KOHYA, 1.0, None),
    "OneTrainer, SD 3 DoRA": ("sd3", kohyas, KOHYA, 2.0, "dora_scale"),
    "OneTrainer, for ComfyUI": ("sd1", "diffusion_model.{}".format, PEFT, 2.0, None),
    "OneTrainer, original": ("flux", str, PEFT, 2.0, "dora_scale"),
    "ai-toolkit, FLUX": ("flux", "diffusion_model.{}".format, PEFT, None, None),
}


@pytest.mark.parametrize("program", IN_ORIGINAL_NAMES)
def test_a_lora_on_every_layer_of_the_original_model(tiny_base, tmp_path, program):
    name, *style = IN_ORIGINAL_NAMES[program]
    family = open_family(str(tiny_base(name)))
    tensors, expected = random_lora(original_weights(family, {}), *style)
    changed = merged_from(tiny_base(name), saved(tensors, tmp_path), train_text_encoder=False)
    torch.testing.assert_close(original_weights(family, changed), expected)


def test_xlabs_processors(tiny_base, tmp_path):
    family = open_family(str(tiny_base("flux")))
    base = original_weights(family, {})
    stems = {
        "double_blocks.0.img_attn.qkv": "double_blocks.0.processor.qkv_lora1",
        "double_blocks.0.txt_attn.proj": "double_blocks.0.processor.proj_lora2",
        "single_blocks.1.linear1": "single_blocks.1.processor.qkv_lora",
        "single_blocks.1.linear2": "single_blocks.1.processor.proj_lora",
    }
    weights = {name: base[name] for name in stems}
    width = weights["single_blocks.1.linear1"].shape[1]
    weights["single_blocks.1.linear1"], mlp = weights["single_blocks.1.linear1"].tensor_split([3 * width])
    tensors, expected = random_lora(weights, stems.get, ("down.weight", "up.weight"))
    expected["single_blocks.1.linear1"] = torch.cat([expected["single_blocks.1.linear1"], mlp])
    changed = merged_from(tiny_base("flux"), saved(tensors, tmp_path), train_text_encoder=False)
    torch.testing.assert_close(original_weights(family, changed), base | expected)


def assert_same_output(base, location, pipeline):
    """Our network, running its own LoRA layers, against that pipeline."""
    _, network, _ = started_from(base, location)
    ours = reference.load(base)
    untrained = reference.output(ours)
    ours.unet = network.unet
    for name in network.encoders:
        setattr(ours, name, network.get_submodule(name))
    theirs = reference.output(pipeline)
    assert (reference.output(ours) - theirs).norm() < 1e-3 * (theirs - untrained).norm()


@pytest.mark.parametrize("month", ["February", "May", "September"])
def test_diffusers_of_2023(tiny_base, tmp_path, month):
    pipeline = reference.load(tiny_base())
    attention = {name: weight for name, weight in layer_weights(pipeline).items() if re.search(r"attn\d?\.", name)}
    if month == "February":  # The UNet alone, with no prefix.
        attention = {name: weight for name, weight in attention.items() if name.startswith("unet")}

    def stem_of(name):
        name = renamed({})(name)
        if month == "September":
            return f"{name}.lora" if name.startswith("unet") else f"{name}.lora_linear_layer"
        name = re.sub(r"\.to_(q|k|v|out)(\.0)?$", r".processor.to_\1_lora", name)
        name = re.sub(r"\.(q|k|v|out)_proj$", r".to_\1_lora", name)
        return name.removeprefix("unet.") if month == "February" else name

    tensors, adapted = random_lora(attention, stem_of, ("down.weight", "up.weight"))
    for name, weight in adapted.items():
        attention[name].copy_(weight)
    torch.save(tensors, tmp_path / "pytorch_lora_weights.bin")
    assert_same_output(tiny_base(), tmp_path, pipeline)


def peft_config(component, **options):
    targets = ["to_q", "to_v", "conv1", "conv", "proj_in"] if component == "unet" else ["q_proj", "fc1"]
    if component == "unet":
        patterns = {"rank_pattern": {"to_v": 5}, "alpha_pattern": {r"^up_blocks.*to_q": 11}}
    else:
        patterns = {"rank_pattern": {"fc1": 1}, "alpha_pattern": {"q_proj": 1}}
    return LoraConfig(r=2, lora_alpha=3, target_modules=targets, init_lora_weights=False, **patterns, **options)


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}])
def test_pefts_adapter_folders(tiny_base, tmp_path, options):
    pipeline = reference.load(tiny_base("sdxl"))
    for component, model in reference.models(pipeline).items():
        adapted = get_peft_model(model, peft_config(component, **options))
        for name, weight in adapted.named_parameters():
            if "magnitude" in name:
                weight.data *= torch.rand_like(weight) + 0.5
        adapted.save_pretrained(tmp_path / component)
    assert_same_output(tiny_base("sdxl"), tmp_path, pipeline)


@pytest.mark.parametrize("saver", ["peft", "a model of diffusers", "a pipeline of diffusers"])
def test_the_config_of_one_file_is_found(tiny_base, tmp_path, saver):
    pipeline = reference.load(tiny_base())
    config = peft_config("unet", use_rslora=True)
    if saver == "peft":
        get_peft_model(pipeline.unet, config).save_pretrained(tmp_path)
    else:
        pipeline.unet.add_adapter(config)
        pipeline.unet.save_lora_adapter(tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    if saver == "a pipeline of diffusers":
        tensors = {key: value.clone() for key, value in load_file(file).items()}
        pipeline.save_lora_weights(tmp_path, tensors, unet_lora_adapter_metadata=config.to_dict())
    assert_same_output(tiny_base(), file, pipeline)


def test_a_peft_file_that_lost_its_config_is_said(tiny_base, tmp_path, caplog):
    get_peft_model(reference.load(tiny_base()).unet, peft_config("unet")).save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    existing = DreamBooth(str(tiny_base()), lora_init=str(tmp_path)).spec.lora.existing
    assert {existing.strength(layer) for layer in existing.keys} == {1}
    assert "alpha is taken to equal its rank" in caplog.text


def test_a_peft_adapter_that_changed_its_base_is_refused(tiny_base, tmp_path):
    config = LoraConfig(r=2, target_modules=["to_q"], init_lora_weights="pissa")
    get_peft_model(reference.load(tiny_base()).unet, config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="pissa, which changes the base"):
        started_from(tiny_base(), tmp_path)


# ---- Our own exports ----


def card_for(family, dora=False):
    settings = {"model.lora_rank": 2, "model.lora_dora": dora, "model.prediction_type": family.prediction_type}
    return Card("someone/base", ["a sks dog"], 7, settings | {"data.resolution": 768}, ["a sks dog"])


def export(base, folder, targets=None, dora=False):
    """A LoRA of rank 2 and alpha 3 with random values, as a run writes it."""
    family = open_family(str(base))
    network = Network(family, False, Lora(2, 3, targets, dora=dora), torch.float32)
    trained = {
        name: Lazy.of(torch.rand(weight.shape, device=CPU) / 4 + 0.1) for name, weight in network.trained().items()
    }
    lora.write(Run(str(folder)), "", family, trained, 3, card_for(family, dora))
    return family, trained


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("name", ["sdxl", "sd3", "flux"])
def test_each_exported_file_comes_back_as_it_was_trained(tiny_base, tmp_path, name, dora):
    targets = ("to_q", "to_v", "conv1") if name == "sdxl" else ("to_q", "to_v", "norm_out.linear")
    family, trained = export(tiny_base(name), tmp_path, targets, dora)
    expected = original_weights(family, merge.merged(family, trained, 3))
    files = list(tmp_path.rglob("*.safetensors"))
    assert len(files) == (3 if dora else 2)
    for file in files:
        model, _, first = started_from(tiny_base(name), file, train_text_encoder=False)
        assert model.spec.lora.rank == 2
        assert dora or first.keys() == trained.keys()
        torch.testing.assert_close(
            original_weights(family, merge.merged(family, first, model.spec.lora.alpha)), expected
        )


@pytest.mark.parametrize("name", ["sdxl", "sd3", "flux"])
def test_a_dora_is_the_same_model_under_each_programs_norm(tiny_base, tmp_path, name):
    family, trained = export(tiny_base(name), tmp_path, ("to_q", "to_v", "proj_out"), dora=True)
    expected = original_weights(family, merge.merged(family, trained, 3))
    for file in (lora.KOHYA_FILE, lora.COMFYUI_FILE):
        tensors = load_file(tmp_path / file)
        weights = original_weights(family, {})
        for layer, weight in weights.items():
            if f"{kohyas(layer)}.alpha" in tensors:
                down, up, alpha, scale = (
                    tensors[f"{kohyas(layer)}.{part}"] for part in (*KOHYA, "alpha", "dora_scale")
                )
                adapted = weight + alpha / len(down) * up @ down
                # OneTrainer divides by the adapted weights' norms, and ComfyUI by the base's.
                norms = (adapted if file == lora.KOHYA_FILE else weight).norm(dim=1, keepdim=True)
                weights[layer] = adapted * scale / norms
        torch.testing.assert_close(weights, expected)


@pytest.mark.parametrize(
    ("name", "architecture", "in_a1111"),
    [
        ("sd1", "stable-diffusion-v1", "SD1"),
        ("sd2", "stable-diffusion-v2-768-v", "SD2"),
        ("sdxl", "stable-diffusion-xl-v1-base", "SDXL"),
        ("sd3", "stable-diffusion-v3.5-medium", None),
        ("flux", "flux-1-dev", None),
    ],
)
def test_exports_say_what_a1111_and_modelspec_ask(tiny_base, tmp_path, name, architecture, in_a1111):
    family, _ = export(tiny_base(name), tmp_path)
    headers = [safe_open(file, "pt").metadata() for file in tmp_path.rglob("*.safetensors")]
    whole_model = card_for(family).metadata(family)
    assert [header["modelspec.architecture"] for header in headers] == [f"{architecture}/lora"] * 2
    assert whole_model["modelspec.architecture"] == architecture
    for header in (*headers, whole_model):
        assert header["modelspec.sai_model_spec"] == "1.0.1"
        assert header["modelspec.resolution"] == "768x768"
        assert "a sks dog" in header["modelspec.title"]
        assert header["modelspec.implementation"]
        assert header["ss_base_model_version"].startswith("sdxl_") == (in_a1111 == "SDXL")
        assert (header["ss_v2"] == "True") == (in_a1111 == "SD2")


def test_a_dora_of_another_program_through_fit_and_export(fit, command, tiny_base, tmp_path):
    family = open_family(str(tiny_base("flux")))
    tensors, expected = random_lora(original_weights(family, {}), kohyas, KOHYA, 2.0, "dora_scale")
    settings = {"model.base": tiny_base("flux"), "model.lora_init": saved(tensors, tmp_path), "model.learning_rate": 0}
    run = fit({**settings, "data.class_prompt": None, "trainer.max_steps": 1}).run

    def exported(kind):
        file = tmp_path / f"{kind}.safetensors"
        return file, command("export", run, f"--format={kind}", f"--out={file}").wait().succeeded().stderr

    file, _ = exported("single-file")
    assert safe_open(file, "pt").metadata()["modelspec.architecture"] == "flux-1-dev"
    merged = load_file(file)
    torch.testing.assert_close({name: merged[f"{name}.weight"] for name in expected}, expected)
    file, _ = exported("comfyui")
    kept = run / "model" / lora.COMFYUI_FILE
    assert safe_open(file, "pt").metadata() == safe_open(kept, "pt").metadata()
    torch.testing.assert_close(load_file(file), load_file(kept), rtol=0, atol=0)
    _, said = exported("kohya")
    assert "--format comfyui" in said
    assert "A1111" in said


# ---- Refusals ----

PAIR = {f"{TO_Q}.lora_down.weight": (2, 16), f"{TO_Q}.lora_up.weight": (16, 2)}
TO_K = TO_Q.replace("attn1_to_q", "attn2_to_k")
REFUSED = [
    (PAIR | {f"{TO_Q}.dora_scale": (1, 16)}, "a magnitude for each input"),
    (PAIR | {f"{TO_Q}.dora_scale": (5,)}, r"shape \(5,\) in .*dora_scale"),
    (PAIR | {f"{TO_Q}.alpha": (2,)}, r"shape \(2,\) in .*alpha"),
    (PAIR | {f"{TO_Q}.lora_up.weight": (16, 3)}, r"the shapes \(2, 16\) and \(16, 3\)"),
    (PAIR | {f"{TO_Q}.lora_down.weight": ()}, "does not fit this base"),
    (PAIR | {f"{TO_K}.alpha": ()}, "no down matrix"),
    ({f"{TO_Q}.lora_down.weight": (2, 16)}, "no up matrix"),
    (PAIR | {f"{TO_Q}.lora_A.weight": (2, 16)}, "adapts one layer twice"),
    (PAIR | {f"{TO_Q}.lora_mid.weight": (2, 2, 3, 3)}, "Tucker"),
    (PAIR | {f"{TO_Q}.diff_b": (16,)}, "diff_b, which is no part of a LoRA"),
    (PAIR | {"bundle_emb.sks.clip_l": (1, 16)}, "token embeddings"),
    (PAIR | {"lora_te3_encoder_block_0_layer_0_SelfAttention_q.alpha": ()}, "adapts T5"),
    (PAIR | {"lora_unet_nowhere.alpha": ()}, "layers that this SD 1.x base does not have"),
    ({f"{TO_Q}.hada_w1_a": (16, 2), f"{TO_Q}.alpha": ()}, "is a LoHa"),
    ({"lora_unet_double_blocks_0_img_attn_qkv.alpha": ()}, "made for FLUX, but model.base is SD 1.x"),
    ({f"{TO_K}.lora_down.weight": (2, 1024), f"{TO_K}.lora_up.weight": (16, 2)}, "made for SD 2.x"),
    ({"model.diffusion_model.out.0.weight": (8,)}, "holds no LoRA.*model.base"),
    ({}, "holds no tensors"),
]


@pytest.mark.parametrize(("shapes", "reason"), REFUSED, ids=[reason for _, reason in REFUSED])
def test_a_refusal_gives_the_true_reason(tiny_base, tmp_path, shapes, reason):
    file = saved({key: torch.ones(shape) for key, shape in shapes.items()}, tmp_path)
    with pytest.raises(UserError, match=reason):
        started_from(tiny_base(), file)


def test_a_lora_that_diverged_is_refused(tiny_base, tmp_path):
    file = saved({key: torch.full(shape, torch.nan) for key, shape in PAIR.items()}, tmp_path)
    with pytest.raises(UserError, match="NaN"):
        started_from(tiny_base(), file)


# ---- Published key lists, at true size ----

PUBLISHED = {
    "flux_dora_onetrainer_format": "a magnitude for each input",
    "flux_lokr_bfl_format": "is a LoKr",
    "flux_lora_aitoolkit_format": 16,
    "flux_lora_diffusers_base_model_format": 4,
    "flux_lora_diffusers_format": 32,
    "flux_lora_diffusers_no_proj_mlp_format": 16,
    "flux_lora_kohya_format": 16,
    "flux_lora_kohya_with_te1_format": 4,
    "flux_lora_xlabs_format": 16,
}


@pytest.fixture(scope="module")
def true_flux(tmp_path_factory):
    lists = ROOT.parent / "shared/published/lora_keys"
    if not lists.is_dir():
        pytest.skip("needs the published LoRAs' key lists in ../shared/published")
    assert {file.stem for file in lists.glob("*.json")} == set(PUBLISHED)
    family = open_family(str(true_size.write("flux", tmp_path_factory.mktemp("flux"))))
    models = {name: build_empty(family, name) for name in (family.denoiser, *family.trainable_encoders)}
    return SimpleNamespace(lists=lists, family=family, models=models)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_key_lists_at_true_size(true_flux, tmp_path, name):
    shapes = json.loads((true_flux.lists / f"{name}.json").read_text())
    file = saved({key: torch.ones(shape, dtype=torch.float8_e4m3fn) for key, shape in shapes.items()}, tmp_path)
    try:
        if isinstance(PUBLISHED[name], str):
            with pytest.raises(UserError, match=PUBLISHED[name]):
                ExistingLora(str(file), true_flux.family, true_flux.models)
        else:
            existing = ExistingLora(str(file), true_flux.family, true_flux.models)
            assert existing.rank == PUBLISHED[name]
            assert {key for parts in existing.keys.values() for key in parts.values()} == set(shapes)
    finally:
        file.unlink()
