"""diffusers loads each export, and each family trains from the files that ComfyUI uses."""

import json
import shutil
from types import CodeType, FunctionType

import pytest
import torch
from diffusers.loaders import lora_pipeline
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from safetensors.torch import load_file, save_file

from lit_dreambooth import DreamBooth
from lit_dreambooth.cli.commands import export
from lit_dreambooth.errors import UserError
from lit_dreambooth.run import names
from lit_dreambooth.weights.components import checked_weights
from lit_dreambooth.weights.opening import open_family
from tests.language_flows import pipelines
from tests.language_flows.pipelines import FAMILIES, case
from tests.language_flows.settings import LAST_WEIGHTS, LORA, SGD
from tests.running import metrics, weights

EVERY_BLOCK_LAYER = {
    "flux2-klein": ["to_q", "to_v", "add_k_proj", "linear_in", "linear_out", "to_qkv_mlp_proj", "attn.to_out"],
    "z-image": ["to_q", "to_k", "to_v", "to_out.0", "w1", "w2", "w3", "adaLN_modulation.0"],
    "qwen-image-21": ["to_q", "img_mlp.proj", "img_mlp.gate_layer", "img_mlp.out"],
    "krea2": ["to_k", "to_gate", "ff.gate", "ff.down", "img_in"],
    "chroma": ["to_q", "to_k", "to_v", "proj_mlp", "proj_out", "ff.net.2"],
    "anima": ["to_q", "to_k", "to_v", "ff.net.2", "norm3.linear_2"],
    "flux3-klein": ["to_q", "to_out.0", "linear_in", "linear_out"],
}


def exported(run, kind, out):
    export.main([str(run), f"--format={kind}", f"--out={out}"])
    return out


def assert_gives_the_trained_output(theirs, base, run):
    trained = pipelines.load(base)
    untrained = trained.output()
    trained.set_weights(load_file(run / LAST_WEIGHTS))
    assert (theirs.output() - trained.output()).norm() < 1e-2 * (trained.output() - untrained).norm()


def narrowed(converter):
    """diffusers' converters for FLUX.1's blocks have the published widths written in."""

    def changed(value):
        if isinstance(value, CodeType):
            return value.replace(co_consts=changed(value.co_consts))
        return tuple(map(changed, value)) if isinstance(value, tuple) else {3072: 16, 12288: 64}.get(value, value)

    return FunctionType(changed(converter.__code__), converter.__globals__)


def with_single_file(base, file):
    """diffusers' own converter reads it, and every tensor must have its place."""
    theirs = pipelines.load(base)
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(theirs.transformer).__name__]["checkpoint_mapping_fn"]
    if isinstance(theirs, pipelines.Chroma):
        convert = narrowed(convert)
    theirs.transformer.load_state_dict(convert(load_file(file)))
    return theirs


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow("flux2-dev", "flux3-klein", "qwen-image-21", "z-image", "qwen-image")
def test_diffusers_loads_a_fully_trained_model(alone, tiny_base, tmp_path, name):
    run = alone(name, "full")
    assert_gives_the_trained_output(pipelines.load(run / "model"), tiny_base(name), run)
    file = exported(run, "single-file", tmp_path / "one.safetensors")
    assert_gives_the_trained_output(with_single_file(tiny_base(name), file), tiny_base(name), run)
    encoders = (load_file(folder / "text_encoder/model.safetensors") for folder in (run / "model", tiny_base(name)))
    torch.testing.assert_close(*encoders, atol=0, rtol=0)
    written = [str(file.relative_to(run / "model")) for file in (run / "model").glob("*/*")]
    assert [one for one in written if not names.matches(one, names.PIPELINE_FILES)] == []
    assert open_family(str(run / "model")).name == open_family(str(tiny_base(name))).name


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow("flux2-dev")
def test_diffusers_loads_each_form_of_a_lora(alone, tiny_base, tmp_path, monkeypatch, name):
    for_flux = narrowed(lora_pipeline._convert_kohya_flux_lora_to_diffusers)
    monkeypatch.setattr(lora_pipeline, for_flux.__name__, for_flux)
    run = alone(name, "lora")
    base = tiny_base(name)
    for file in ("pytorch_lora_weights.safetensors", "kohya/lora.safetensors"):
        theirs = pipelines.load(base)
        theirs.pipeline.load_lora_weights(load_file(run / "model" / file))
        assert_gives_the_trained_output(theirs, base, run)
    assert_gives_the_trained_output(pipelines.load(exported(run, "diffusers", tmp_path / "merged")), base, run)


@pytest.mark.parametrize("name", [case(name) for name in EVERY_BLOCK_LAYER])
def test_a_lora_on_other_layers_comes_back_from_its_kohya_file(fit_here, keys_of, name):
    settings = {**keys_of(name), **SGD, **LORA, "model.lora_targets": EVERY_BLOCK_LAYER[name], "trainer.max_steps": 1}
    run = fit_here(settings)
    theirs = load_file(run / "checkpoints/step-00000001/weights.safetensors")
    for file in ("pytorch_lora_weights.safetensors", "kohya/lora.safetensors"):
        again = DreamBooth(base=str(settings["model.base"]), lora_init=str(run / "model" / file), lora_alpha=5)
        again.configure_model()
        torch.testing.assert_close({key: value.detach() for key, value in again.network.trained().items()}, theirs)


def in_comfyuis_names(encoder):
    """Its files have the decoder under `model.`, and may lack the head and the vision tower."""
    if "shared.weight" in encoder:  # T5 keeps its names.
        return encoder
    prefix = next(name for name in encoder if name.endswith("embed_tokens.weight")).removesuffix("embed_tokens.weight")
    own = tuple(prefix + part for part in ("embed_tokens.", "layers.", "norm."))
    return {f"model.{name.removeprefix(prefix)}": value for name, value in encoder.items() if name.startswith(own)}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow("flux2-dev", "flux3-klein", "qwen-image-21")
def test_single_files_give_the_model_of_their_pipeline(fit_here, keys_of, alone, tiny_base, tmp_path, name):
    trained = alone(name, "full") / "model"
    transformer = load_file(exported(trained.parent, "single-file", tmp_path / "one.safetensors"))
    save_file({f"model.diffusion_model.{key}": value for key, value in transformer.items()}, tmp_path / "a.safetensors")
    save_file(in_comfyuis_names(load_file(trained / "text_encoder/model.safetensors")), tmp_path / "text.safetensors")
    configs = shutil.copytree(trained, tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    files = {"model.base": tmp_path / "a.safetensors", "model.base_config": configs}
    files["model.vae"] = trained / "vae/diffusion_pytorch_model.safetensors"
    files["model.text_encoders"] = [tmp_path / "text.safetensors"]

    settings = {**keys_of(name), **SGD, "trainer.max_steps": 1}
    from_files, from_folder = (fit_here({**settings, **keys}) for keys in (files, {"model.base": trained}))
    assert metrics(from_files)[0]["train/loss"] == metrics(from_folder)[0]["train/loss"]
    outputs = (pipelines.load(run / "model").output() for run in (from_files, from_folder))
    torch.testing.assert_close(*outputs)


def test_one_file_may_hold_all_three_models(alone, tiny_base, tmp_path):
    base = tiny_base("z-image")
    transformer = load_file(exported(alone("z-image", "lora"), "single-file", tmp_path / "one.safetensors"))
    parts = {
        "model.diffusion_model.": transformer,
        "text_encoders.qwen3_4b.transformer.": in_comfyuis_names(load_file(base / "text_encoder/model.safetensors")),
        "vae.": load_file(base / "vae/diffusion_pytorch_model.safetensors"),
    }
    whole = {prefix + key: value for prefix, tensors in parts.items() for key, value in tensors.items()}
    save_file(whole, tmp_path / "all.safetensors")
    configs = shutil.copytree(base, tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    family = open_family(str(tmp_path / "all.safetensors"), str(configs))
    for component in ("text_encoder", "vae"):
        ours, theirs = (checked_weights(one, component) for one in (family, open_family(str(base))))
        assert all(torch.equal(ours[key].load(), lazy.load()) for key, lazy in theirs.items())


def test_a_single_file_of_another_size_is_refused(alone, tiny_base, tmp_path):
    tensors = load_file(exported(alone("z-image", "lora"), "single-file", tmp_path / "one.safetensors"))
    tensors["layers.0.attention.qkv.weight"] = tensors["layers.0.attention.qkv.weight"][:-1]
    save_file(tensors, tmp_path / "short.safetensors")
    family = open_family(str(tmp_path / "short.safetensors"), str(tiny_base("z-image")))
    with pytest.raises(UserError, match=r"layers\.0\.attention\.to_v\.weight has the shape \(47, 48\)"):
        checked_weights(family, "transformer")


def embeddings(base):
    return DreamBooth(base=str(base)).model.frozen.encode_caption("a sks thing")


def test_z_images_published_encoder_has_a_head_that_its_class_lacks(tiny_base, tmp_path):
    base = shutil.copytree(tiny_base("z-image"), tmp_path / "base")
    file = base / "text_encoder/model.safetensors"
    save_file(in_comfyuis_names(load_file(file)) | {"lm_head.weight": torch.zeros(2, 2)}, file)
    torch.testing.assert_close(embeddings(base), embeddings(tiny_base("z-image")))


@pytest.mark.parametrize("name", [case("flux3-klein")])
def test_flux_3s_published_tokenizer_lies_beside_its_encoder(fit_here, keys_of, tiny_base, tmp_path, name):
    """Its chat template is in a processor's older file, and its class needs torchvision."""
    base = shutil.copytree(tiny_base(name), tmp_path / "base")
    template = (base / "tokenizer/chat_template.jinja").read_text()
    (base / "text_encoder/chat_template.json").write_text(json.dumps({"chat_template": template}))
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.move(base / "tokenizer" / file, base / "text_encoder")
    shutil.rmtree(base / "tokenizer")
    index = json.loads((base / "modular_model_index.json").read_text())
    index["tokenizer"] = ["transformers", "Qwen3VLProcessor", {"subfolder": "text_encoder"}]
    (base / "modular_model_index.json").write_text(json.dumps(index))
    torch.testing.assert_close(embeddings(base), embeddings(tiny_base(name)))

    run = fit_here({**keys_of(name), "model.base": base, "trainer.max_steps": 1})
    torch.testing.assert_close(embeddings(run / "model"), embeddings(base))
    assert weights(run / "model").keys() == weights(base).keys()

    index["vae"][2]["subfolder"] = "../elsewhere"
    (base / "modular_model_index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="puts vae outside"):
        open_family(str(base))
