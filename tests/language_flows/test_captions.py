"""Embeddings are as long as their captions, small in the cache, and made by no more of the model than is read."""

import gc
import json
import shutil
import weakref

import pytest
import torch

from lit_dreambooth import DreamBooth
from lit_dreambooth.data.cache import filling
from lit_dreambooth.errors import UserError
from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.model import frozen
from lit_dreambooth.model.network import Network
from lit_dreambooth.weights.components import build_empty
from lit_dreambooth.weights.opening import open_family
from tests.language_flows.pipelines import CLASSES, FAMILIES, case
from tests.language_flows.settings import LORA, SHOWN
from tests.running import report

SHORT = "a sks thing"
LONG = "a sks thing" + " in one more picture" * 8


@pytest.mark.parametrize(
    ("name", "growth"),
    [case(name, 0 if name.startswith(("flux2", "anima")) else 160) for name in CLASSES],
)
def test_no_masked_padding_is_kept_and_the_budget_knows_each_size(tiny_base, name, growth):
    base = DreamBooth(base=str(tiny_base(name))).model.frozen
    short, long = (base.encode_caption(caption) for caption in (SHORT, LONG))
    assert len(long["states"]) - len(short["states"]) == growth
    for caption, embedding in ((SHORT, short), (LONG, long)):
        assert base.embedding_bytes(caption) == sum(tensor.nbytes for tensor in embedding.values())


@pytest.mark.parametrize("name", FAMILIES)
def test_captions_of_one_length_have_no_mask(tiny_base, name):
    """A mask would keep a GPU from its fastest attention."""
    base = DreamBooth(base=str(tiny_base(name))).model.frozen
    assert "mask" not in base.embed_together(["a sks cat", "a sks dog"])
    assert "mask" not in base.embed(base.tokenize(["a sks cat", "a sks dog"]))


@pytest.mark.parametrize("name", [case("z-image"), case("qwen-image"), case("qwen-image-21")])
@torch.no_grad()
def test_a_caption_may_be_longer_than_diffusers_tables_of_positions(tiny_base, name):
    model = DreamBooth(base=str(tiny_base(name)), max_caption_tokens=5000)
    model.configure_model()
    text = model.model.frozen.embed_together(["x" * 4200 + ending for ending in "ab"])
    outputs = model.network(Inputs(torch.ones(2, 4, 4, 4), torch.full((2,), 500.0), text, torch.ones(2, 6)))
    assert outputs.isfinite().all() and not torch.equal(*outputs)


def test_a_model_that_was_published_in_bf16_has_its_embeddings_kept_so(fit_here, keys_of, tiny_base, tmp_path):
    base = shutil.copytree(tiny_base("krea2"), tmp_path / "base")
    config = base / "text_encoder/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    sizes = []
    for folder in (tiny_base("krea2"), base):
        cache = tmp_path / str(len(sizes))
        fit_here({**keys_of("krea2"), **LORA, "model.base": folder, "data.cache_dir": cache, "trainer.max_steps": 1})
        entries = [file.read_bytes() for file in cache.glob("encodings-v1/*/*")]
        sizes.append(sum(len(entry) for entry in entries if b'"states"' in entry))
    assert sizes[1] == pytest.approx(sizes[0] / 2, rel=0.01)


@pytest.mark.parametrize(
    ("name", "depth", "has_norm"),
    [
        *(case("flux2-klein", 27, False), case("flux2-dev", 30, False), case("z-image", 2, False)),
        *(case("qwen-image", 2, True), case("qwen-image-21", 2, False), case("krea2", 5, False)),
        case("flux3-klein", 32, False),
    ],
)
def test_only_the_layers_that_are_read_are_loaded(tiny_base, name, depth, has_norm):
    encoder = build_empty(open_family(str(tiny_base(name))), "text_encoder")
    parts = {".".join(key.split(".")[:2]) for key, _ in encoder.named_parameters()}
    norm = ["norm.weight"] if has_norm else []
    assert parts == {"embed_tokens.weight", *(f"layers.{number}" for number in range(depth)), *norm}


def test_a_language_model_that_is_too_shallow_is_refused(tiny_base):
    other = tiny_base("z-image") / "text_encoder"
    with pytest.raises(UserError, match=r"has 3 layers, but FLUX\.2 klein reads layer 27\. Set model\.text_encoders"):
        open_family(str(tiny_base("flux2-klein")), text_encoders=[str(other)])


@pytest.fixture
def meetings(monkeypatch):
    """It lists each model that is given its weights, and says whether a language model was still in memory."""
    encoders = []
    found = []
    load_frozen = frozen.load_frozen
    prepare = Network.prepare

    def load(family, component, *arguments):
        model = load_frozen(family, component, *arguments)
        if component == "text_encoder":
            encoders.append(weakref.ref(model))
            found.append("encoder")
        return model

    def watched(network, *arguments):
        gc.collect()
        found.append("denoiser beside the encoder" if any(one() for one in encoders) else "denoiser")
        return prepare(network, *arguments)

    monkeypatch.setattr(frozen, "load_frozen", load)
    monkeypatch.setattr(Network, "prepare", watched)
    return found


def test_the_encoder_is_gone_before_the_denoiser_loads_however_many_captions_there_are(
    fit_here, keys_of, meetings, monkeypatch, tmp_path
):
    monkeypatch.setattr(filling, "AHEAD_PER_RANK", 2)
    run = fit_here({**keys_of("qwen-image"), **LORA, **SHOWN, "data.cache_dir": tmp_path})
    assert report(run)["data"]["cache"]["text"] == "ahead"
    assert meetings[-1] == "denoiser"
    assert "denoiser beside the encoder" not in meetings


def test_embeddings_count_in_the_caches_limit_by_their_own_lengths(fit, keys_of):
    """Eight captions take 0.36 MB here, and would take 15 MB at the length that is allowed."""
    settings = {**keys_of("krea2"), **LORA, "model.max_caption_tokens": 10_000}
    assert report(fit({**settings, "data.cache_limit_gb": 1e-3}).run)["data"]["cache"]["text"] == "ahead"
    without_room = fit({**settings, "data.cache_limit_gb": 2e-4})
    assert report(without_room.run)["data"]["cache"]["text"] == "off"
    assert "The text encoder stays on the device" in without_room.stderr
    assert "Raise data.cache_limit_gb" in without_room.stderr
