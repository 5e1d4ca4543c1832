"""Whatever the hub does to one file, the result is the undisturbed one or a clear error."""

import json
import re
import shutil
import socket
import sys
import time

import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.torch import load_file

import published_layouts
from hub_server import COMMIT, CUT, GATED, Fault
from lit_dreambooth.errors import UserError
from lit_dreambooth.export.pipeline import copied_files
from lit_dreambooth.families.tokens import Tokenizers
from lit_dreambooth.quality.encoders import Encoder
from lit_dreambooth.weights.opening import open_family
from tests.encoders import write_clip
from tests.published.files import save, use_hub
from tests.published.test_folders import edit
from tests.running import ROOT, flags, offline, report

BASE, CLIP = "someone/base", "someone/clip"


@pytest.fixture(scope="module", autouse=True)
def repositories(hub_root, tiny_base):
    """Each file of these decides something, and the weights have an fp16 variant to fall back on by mistake."""
    base = shutil.copytree(tiny_base("sd2"), hub_root / BASE)
    write_clip(clip := hub_root / CLIP)
    for folder in (base / "tokenizer", clip):
        (folder / "tokenizer.json").unlink()
        published_layouts.write_clip_tokenizer(folder, pads_with_zero=folder != clip, real=False)
    for file in list(base.glob("*/*.safetensors")):
        save({name: value.half() for name, value in load_file(file).items()}, file.with_suffix(".fp16.safetensors"))
    for file in ("safety_checker/config.json", "safety_checker/model.safetensors"):
        (base / file).parent.mkdir(exist_ok=True)
        shutil.copy(clip / file.partition("/")[2], base / file)
    (base / "feature_extractor").mkdir()
    shutil.copy(clip / "preprocessor_config.json", base / "feature_extractor")
    checker = ["stable_diffusion", "StableDiffusionSafetyChecker"]
    edit(base / "model_index.json", safety_checker=checker, feature_extractor=["transformers", "CLIPImageProcessor"])


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The pauses that were asked for, by huggingface_hub. None is taken."""
    asked = []
    monkeypatch.setattr(time, "sleep", asked.append)
    return asked


def base_as_read(name=BASE):
    family = open_family(name)
    copied = {part: [file.name for file in files] for part, files in copied_files(family).items()}
    ids = Tokenizers(family, None)(["a dog"])["text_encoder"].tolist()
    return family.source.digest(*family.models, "tokenizer", "scheduler"), ids, copied


def clip_as_read(name=CLIP):
    encoder = Encoder(name)
    encoder.check(reads_text=True)
    return encoder.texts(["a dog", "a teapot"]).tolist(), encoder.images([Image.new("RGB", (40, 40), "red")]).tolist()


READERS = {BASE: base_as_read, CLIP: clip_as_read}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("kind", ["429", "503", CUT])
@pytest.mark.slow("503-*/base", "429-*/clip")
def test_a_fault_at_any_one_file_is_retried_and_then_named(hub, hub_root, name, kind, monkeypatch):
    read = READERS[name]
    expected = read(str(hub_root / name))
    assert read() == expected
    files = re.findall(r"GET \S+/resolve/\w+/(\S+)", "\n".join(hub.requests))
    assert len(files) > 5
    for number, file in enumerate(files):
        use_hub(hub.endpoint, hub.cache / str(number), monkeypatch.setattr)
        pattern = f"/resolve/\\w+/{re.escape(file)}$"
        hub.faults = [Fault(pattern, kind)]
        with pytest.raises(UserError, match=f"did not give {file} .*same command again"):
            read()
        hub.faults = [passing := Fault(pattern, kind, times=1)]
        assert read() == expected
        assert passing.times == 0


@pytest.mark.parametrize("request_for", ["/revision/", "/tree/"])
def test_a_busy_hub_is_never_taken_to_lack_a_file(hub, hub_root, request_for):
    hub.faults = [Fault(request_for, "503")]
    with pytest.raises(UserError, match=r"did not give model_index\.json .*HTTP 503.*same command again"):
        base_as_read()
    hub.faults = [Fault("/revision/", "429", times=1)]
    assert base_as_read() == base_as_read(str(hub_root / BASE))


def test_a_gated_file_names_the_terms_and_the_login(hub):
    hub.faults = [Fault("/resolve/", GATED)]
    with pytest.raises(UserError, match=r"someone/base is gated\. Accept its terms.*HF_TOKEN"):
        open_family(BASE)


def test_the_scorers_tokenizer_is_fetched_into_an_empty_cache(hub):
    dog, teapot = torch.tensor(clip_as_read()[0])
    assert dog @ teapot < 0.999


@pytest.mark.parametrize(
    ("removed", "said"), [("vocab.json", "lacks the vocabulary"), ("preprocessor_config.json", "lacks preprocessor")]
)
def test_a_scorer_that_lacks_a_file_is_refused(hub_root, tmp_path, removed, said):
    folder = shutil.copytree(hub_root / CLIP, tmp_path / "clip", ignore=shutil.ignore_patterns(removed))
    with pytest.raises(UserError, match=said):
        clip_as_read(str(folder))


def test_a_scorer_that_lacks_a_tensor_is_refused(hub_root, tmp_path):
    folder = shutil.copytree(hub_root / CLIP, tmp_path / "clip")
    tensors = load_file(hub_root / CLIP / "model.safetensors")
    del tensors["visual_projection.weight"]
    save(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks 1 of its model's tensors, such as visual_projection\.weight"):
        clip_as_read(str(folder))


@pytest.mark.parametrize("name", READERS)
def test_with_everything_cached_no_request_is_made(hub, waits, name):
    expected = READERS[name]()
    hub.requests.clear()
    assert READERS[name]() == expected
    assert (hub.requests, waits) == ([], [])


def refuse_connections(monkeypatch):
    def refuse(*_):
        raise ConnectionRefusedError

    monkeypatch.setattr(socket.socket, "connect", refuse)


def move_without_list(hub, monkeypatch):
    """Gives the base's folder in the moved cache. huggingface_hub remembers a list of files by its path."""
    cache = hub.cache.rename(hub.cache.with_name("moved"))
    use_hub(hub.endpoint, cache, monkeypatch.setattr)
    shutil.rmtree(cache / "models--someone--base/trees")
    return cache / "models--someone--base"


def test_the_list_of_files_that_release_0_2_kept_still_says_what_is_absent(hub, hub_root, monkeypatch):
    expected = base_as_read()
    folder = move_without_list(hub, monkeypatch)
    files = [str(file.relative_to(hub_root / BASE)) for file in (hub_root / BASE).rglob("*.*")]
    (folder / ".lit-dreambooth").mkdir()
    (folder / f".lit-dreambooth/{COMMIT}.json").write_text(json.dumps({"version": 1, "files": files}))
    hub.requests.clear()
    assert base_as_read() == expected and hub.requests == []
    (folder / f"snapshots/{COMMIT}/unet/diffusion_pytorch_model.safetensors").unlink()
    refuse_connections(monkeypatch)
    with pytest.raises(UserError, match=r"cannot be reached for unet/diffusion_pytorch_model\.safetensors"):
        base_as_read()


def test_a_cache_with_no_list_gets_one_and_then_needs_no_request(hub, hub_root, monkeypatch):
    open_family(BASE)
    move_without_list(hub, monkeypatch)
    expected = base_as_read(str(hub_root / BASE))
    assert base_as_read() == expected
    hub.requests.clear()
    assert base_as_read() == expected and hub.requests == []


def test_a_cache_that_another_program_filled_serves_with_no_network_and_no_pause(hub, hub_root, waits, monkeypatch):
    snapshot_download(BASE)
    move_without_list(hub, monkeypatch)
    refuse_connections(monkeypatch)
    assert base_as_read() == base_as_read(str(hub_root / BASE))
    assert waits == []


def test_a_partly_cached_model_with_no_network_names_fetch_with_no_pause(hub, waits, monkeypatch):
    open_family(BASE)
    refuse_connections(monkeypatch)
    with pytest.raises(UserError, match=r"cannot be reached.*lit-dreambooth fetch"):
        base_as_read()
    assert waits == []


def test_a_repository_that_does_not_exist_is_not_retried(hub, waits):
    with pytest.raises(UserError, match=r"someone/typo is no folder here.*Check the name"):
        open_family("someone/typo")
    assert waits == []


def test_after_fetch_a_run_with_validation_needs_no_network(hub_root, usual, validating, tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    scorers = {key: CLIP for key in validating if key.endswith("_encoder")}
    settings = (
        usual | validating | scorers | {"model.base": BASE, "output_dir": tmp_path / "run", "trainer.max_steps": 2}
    )
    command = [sys.executable, "-m", "lit_dreambooth"]
    offline(sys.executable, ROOT / "tools/rigs/hub_server.py", hub_root, *command, "fetch", *flags(settings))
    done = offline(*command, "fit", *flags(settings))
    assert "hub" not in done.stderr.replace(str(tmp_path), "")
    assert report(tmp_path / "run")["steps"] == 2
    assert (tmp_path / "run/model/safety_checker/model.safetensors").exists()
