"""The language models and the VAEs give what diffusers' pipelines give."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import random_language_flows
from lit_dreambooth.errors import UserError
from lit_dreambooth.families.flux2 import Flux2Klein
from lit_dreambooth.families.qwen_image import QwenImage
from lit_dreambooth.families.tokens import Tokenizers
from lit_dreambooth.model.frozen import FrozenBase
from lit_dreambooth.quality.sampling import Sampler
from lit_dreambooth.weights.components import load_frozen
from lit_dreambooth.weights.opening import open_family
from lit_dreambooth.weights.source import ModelSource
from tests import reference
from tests.language_flows.pipelines import case

CPU = torch.device("cpu")
STEPS = 3
CAPTIONS = ["a sks thing", "", "a caption that goes on well beyond the room that the template leaves for it"]
PIXELS = torch.randint(0, 256, (2, 32, 48, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
IMAGES = PIXELS.permute(0, 3, 1, 2) / 127.5 - 1


def frozen_base(kind, folder, tokens=None, dtype=torch.float32):
    family = kind(ModelSource(str(folder)), caption_tokens=tokens)
    sampler = Sampler(family, STEPS, family.guidance_scale)
    return FrozenBase(family, Tokenizers(family, tokens), sampler, dtype, trains_text=False, quantized=False)


@pytest.mark.parametrize(("tied_head", "tokens"), [(True, None), (True, 64), (False, 64)])
def test_a_chat_models_embeddings_are_the_pipelines(tmp_path, tied_head, tokens):
    pipeline = random_language_flows.klein(tied_head=tied_head)
    pipeline.save_pretrained(tmp_path)
    assert ("lm_head.weight" in load_file(tmp_path / "text_encoder/model.safetensors")) != tied_head
    frozen = frozen_base(Flux2Klein, tmp_path, tokens)
    ours = frozen.embed(frozen.tokenize(CAPTIONS))["states"]
    theirs, _ = pipeline.encode_prompt(CAPTIONS, max_sequence_length=tokens or 512)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert ours.shape[1:] == frozen.family.embedding_shapes(frozen.tokenizers.length)["states"]


def test_under_fp16_a_language_model_runs_in_bf16(tiny_base):
    """Its rotary frequencies stay in fp32, as transformers keeps them."""
    from transformers import Qwen3ForCausalLM

    pipeline = reference.load(tiny_base("flux2-klein"))
    pipeline.text_encoder = Qwen3ForCausalLM.from_pretrained(
        tiny_base("flux2-klein") / "text_encoder", dtype=torch.bfloat16
    )
    frozen = frozen_base(Flux2Klein, tiny_base("flux2-klein"), dtype=torch.float16)
    theirs, _ = pipeline.encode_prompt(CAPTIONS[0])
    assert torch.equal(frozen.encode_caption(CAPTIONS[0])["states"], theirs[0].half())


def test_the_limit_is_what_the_template_leaves(tiny_base):
    tokenizers = frozen_base(Flux2Klein, tiny_base("flux2-klein"), 64).tokenizers
    fitting = "x" * tokenizers.limit
    assert tokenizers.count(fitting) == tokenizers.limit
    assert tokenizers([fitting, fitting[1:]])["words"].sum(dim=1).tolist() == [64, 63]
    with pytest.raises(UserError, match=r"model\.max_caption_tokens: 8 leaves no room"):
        frozen_base(Flux2Klein, tiny_base("flux2-klein"), 8)


@torch.no_grad()
def test_latents_are_normalised_by_the_vaes_buffers(tiny_base):
    frozen = frozen_base(Flux2Klein, tiny_base("flux2-klein"))
    pipeline = reference.load(tiny_base("flux2-klein"))
    theirs = pipeline._unpatchify_latents(pipeline._encode_vae_image(IMAGES, generator=None))
    ours = frozen.family.draw_latents(frozen.moments(PIXELS), torch.randn_like(theirs))
    torch.testing.assert_close(ours, theirs)
    loaded = load_frozen(frozen.family, "vae", torch.float32, CPU)
    torch.testing.assert_close(loaded.bn.state_dict(), pipeline.vae.bn.state_dict())


@torch.no_grad()
def test_a_video_vaes_latents_are_normalised_by_its_config(tiny_base):
    frozen = frozen_base(QwenImage, tiny_base("qwen-image"))
    vae = reference.load(tiny_base("qwen-image")).vae
    posterior = vae.encode(IMAGES[:, :, None]).latent_dist
    noise = torch.randn_like(posterior.mean)
    mean, deviation = (torch.tensor(vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    theirs = (posterior.mean + posterior.std * noise - mean) / deviation
    torch.testing.assert_close(frozen.family.draw_latents(frozen.moments(PIXELS), noise[:, :, 0]), theirs[:, :, 0])


@pytest.mark.parametrize("name", [case("flux2-klein"), case("qwen-image"), case("qwen-image-21")])
@torch.no_grad()
def test_tiles_give_an_image_of_the_same_size_and_change_no_later_encoding(tiny_base, name):
    family = open_family(str(tiny_base(name)))
    model = load_frozen(family, "vae", torch.float32, CPU)
    moments = family.vae.encode(model, IMAGES)
    latents = moments[:, : family.latent_channels]
    tiled = family.vae.decode_in_tiles(model, latents, cells=2 if name == "qwen-image-21" else 4)
    assert tiled.shape == IMAGES.shape
    assert not torch.equal(tiled, family.vae.decode(model, latents))
    assert torch.equal(family.vae.encode(model, IMAGES), moments)


@pytest.fixture
def klein(tiny_base, tmp_path):
    return shutil.copytree(tiny_base("flux2-klein"), tmp_path / "klein")


def test_a_vae_without_its_statistics_is_refused(klein):
    file = klein / "vae/diffusion_pytorch_model.safetensors"
    save_file({name: value.clone() for name, value in load_file(file).items() if "running_var" not in name}, file)
    frozen = frozen_base(Flux2Klein, klein)
    with pytest.raises(UserError, match=r"bn\.running_var is missing"):
        frozen.moments(PIXELS)
    with pytest.raises(UserError, match="has no batch norm"):
        frozen.family.vae.normalize(torch.zeros(1, 4, 2, 2))


def test_a_tokenizer_without_its_chat_template_is_refused(klein):
    (klein / "tokenizer/chat_template.jinja").unlink()
    with pytest.raises(UserError, match="has no chat template"):
        frozen_base(Flux2Klein, klein)


def test_a_misspelt_block_is_refused(klein):
    class Misspelt(Flux2Klein):
        repeated_blocks = ("Flux2Block",)

    with pytest.raises(UserError, match=r"Misspelt\.repeated_blocks .* Flux2TransformerBlock"):
        frozen_base(Misspelt, klein).generate("a thing", [0], (32, 32))


def update(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.mark.parametrize(
    ("component", "entry"),
    [
        ("tokenizer", ["transformers", "AutoTokenizer"]),
        ("text_encoder", ["transformers", "AutoModel"]),
        ("transformer", ["diffusers", "AutoModel"]),
        ("transformer", ["own_code", "Transformer"]),
    ],
)
def test_a_base_cannot_name_code_of_its_own(klein, monkeypatch, component, entry):
    (klein / "own_code.py").write_text("raise SystemExit('The code of the base ran.')")
    monkeypatch.syspath_prepend(klein)
    update(klein / "model_index.json", **{component: entry})
    with pytest.raises(UserError, match="Code that comes with a model is never run"):
        frozen_base(Flux2Klein, klein).generate("a thing", [0], (32, 32))


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"])
def test_a_config_cannot_choose_a_kernel(klein, key):
    """The same keys take the hub name of a kernel, which transformers would download and import."""
    update(klein / "text_encoder/config.json", **{key: "eager"})
    encoder = load_frozen(Flux2Klein(ModelSource(str(klein))), "text_encoder", torch.float32, CPU)
    assert encoder.config._attn_implementation == "sdpa"
