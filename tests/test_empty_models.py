"""An empty model costs no arithmetic, and ends up with the buffers that its constructor or its file gives it."""

import pytest
import torch
from diffusers import SD3Transformer2DModel
from diffusers.models import embeddings

from lit_dreambooth.weights import components
from lit_dreambooth.weights.opening import open_family


@pytest.fixture(scope="module")
def family(tiny_base):
    return open_family(str(tiny_base("sd3")))


@pytest.fixture
def tables(monkeypatch):
    """Holds the device of each table of positions that is computed."""
    devices = []
    compute = embeddings.get_2d_sincos_pos_embed

    def noted(*args, **kwargs):
        table = compute(*args, **kwargs)
        devices.append(table.device.type)
        return table

    monkeypatch.setattr(embeddings, "get_2d_sincos_pos_embed", noted)
    return devices


def test_a_run_of_sd3_never_computes_its_table_of_positions(fit_here, tiny_base, family, tables):
    fit_here({"model.base": tiny_base("sd3"), "trainer.max_steps": 1, "data.micro_batch_size": None})
    assert set(tables) == {"meta"}


def test_a_loaded_model_has_its_files_table(tiny_base, family):
    loaded = components.load_frozen(family, "transformer", torch.float32, torch.device("cpu"))
    wanted = SD3Transformer2DModel.from_pretrained(tiny_base("sd3") / "transformer").pos_embed.pos_embed
    assert wanted.any() and torch.equal(loaded.pos_embed.pos_embed, wanted)
