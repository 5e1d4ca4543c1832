import shutil
from functools import cache

import pytest

import published_layouts
import random_models
from hub_server import Hub
from lit_dreambooth.weights.published import T5_TOKENIZER
from tests.published import files


@pytest.fixture(scope="session")
def hub_root(tmp_path_factory):
    """It starts with the repositories that single files take their tokenizers from."""
    root = tmp_path_factory.mktemp("hub")
    published_layouts.write_clip_tokenizer(root / published_layouts.REPOSITORIES["sd15"] / "tokenizer")
    sdxl = root / published_layouts.REPOSITORIES["sdxl"]
    published_layouts.write_clip_tokenizer(sdxl / "tokenizer")
    published_layouts.write_clip_tokenizer(sdxl / "tokenizer_2", pads_with_zero=True)
    random_models.t5_tokenizer().save_pretrained(root / T5_TOKENIZER.repository)
    yield root
    shutil.rmtree(root)


@pytest.fixture(scope="session")
def published(hub_root):
    """published("sd15"), "sd21", "sdxl", "sd35" or "flux": the folder of that layout at a small width, on the hub."""
    return cache(lambda name: published_layouts.write(name, hub_root / published_layouts.REPOSITORIES[name]))


@pytest.fixture(scope="session")
def single_files(published, tmp_path_factory):
    """single_files(name): the `model` keys that give the same model from single files."""
    root = tmp_path_factory.mktemp("single")
    yield cache(lambda name: files.write_single_files(published(name), root / name))
    shutil.rmtree(root)


@pytest.fixture
def hub(hub_root, tmp_path, monkeypatch):
    """This process uses the stand-in hub, with an empty cache."""
    with Hub(hub_root) as server:
        server.cache = tmp_path / "hub-cache"
        files.use_hub(server.endpoint, server.cache, monkeypatch.setattr)
        yield server


@pytest.fixture(scope="session")
def shared_facts():
    if not files.SHARED.is_dir():
        pytest.skip("needs the published configs and key lists in ../shared/published")
    return files.SHARED
