"""ComfyUI's int8 files and GGUF files give the weights that they stand for, or say what is wrong."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lit_dreambooth.errors import UserError
from lit_dreambooth.model.transforms.eight_bit import RotatedLinear
from lit_dreambooth.weights import parts
from lit_dreambooth.weights.opening import open_family
from tests.running import disagreement

pytestmark = pytest.mark.usefixtures("hub")

CONVROT = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}
FOUR = np.array([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]])
Kind = gguf.GGMLQuantizationType


def weights():
    return 0.02 * torch.randn(32, 512, generator=torch.Generator().manual_seed(0))


def apart(found, wanted):
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())


def in_int8(layer, weight, description=None, group=1):
    """Gives a layer's tensors as ComfyUI stores them."""
    matrix = np.ones((1, 1))
    while len(matrix) < group:
        matrix = np.kron(matrix, FOUR / 2)
    turned = (weight.float().unflatten(1, (-1, group)) @ torch.tensor(matrix).float().T).flatten(1)
    scale = turned.abs().amax(dim=1, keepdim=True) / 127
    tensors = {f"{layer}.weight": (turned / scale).round().to(torch.int8), f"{layer}.weight_scale": scale}
    if description is not None:
        tensors[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
    return tensors


def read(tensors, path, metadata=None):
    save_file(tensors, path / "model.safetensors", metadata)
    return parts.read_file(str(path / "model.safetensors"), "model.base")[0]


@pytest.mark.parametrize(
    ("description", "group", "is_in_header"),
    [
        (CONVROT, 16, False),
        (CONVROT, 16, True),
        ({"format": "int8_tensorwise"}, 1, False),
        ({"format": "int8_tensorwise", "params": {"convrot": True}}, 256, False),
    ],
)
def test_int8_is_scaled_and_rotated_back(tmp_path, description, group, is_in_header):
    tensors = in_int8("diffusion_model.a.b", weights(), None if is_in_header else description, group)
    header = {"_quantization_metadata": json.dumps({"layers": {"a.b": description}})} if is_in_header else None
    (found,) = read(tensors, tmp_path, header).values()
    assert 0 < apart(found.load(), weights()) < 0.01


def test_8_bit_products_take_a_convrot_files_own_levels(tmp_path):
    tensors = in_int8("a", weights(), CONVROT | {"convrot_groupsize": 256}, 256)
    layer = RotatedLinear(read(tensors, tmp_path)["a.weight"].load(), None, torch.bfloat16, "int8")
    assert layer.levels.equal(tensors["a.weight"])


@pytest.mark.parametrize(
    ("description", "said"),
    [
        (None, "does not say whether that was rotated"),
        (CONVROT | {"convrot_groupsize": 32}, "rotated in groups of 32"),
        (["int8"], "damaged description"),
    ],
)
def test_int8_that_can_be_read_in_two_ways_is_refused(tmp_path, description, said):
    with pytest.raises(UserError, match=said):
        read(in_int8("a", weights(), description), tmp_path)


def write_gguf(path, tensors, kind, reshaped=()):
    writer = gguf.GGUFWriter(path, "flux")
    for name, tensor in tensors.items():
        values = tensor.float().numpy()
        if name in reshaped:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(values.shape))
            values = values.reshape(-1, 256)
        own = kind if values.ndim == 2 and not values.shape[1] % 32 else Kind.F32
        writer.add_tensor(name, gguf.quants.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


@pytest.mark.parametrize("kind", [Kind.F16, Kind.BF16, Kind.Q8_0, Kind.Q5_1, Kind.Q4_0], ids=lambda kind: kind.name)
def test_gguf_gives_what_its_own_package_expands(tmp_path, kind):
    tensors = {"a.weight": weights(), "b.weight": weights().view(64, 16, 4, 4), "b.bias": torch.arange(5.0)}
    found, _ = parts.read_file(write_gguf(tmp_path / "m.gguf", tensors, kind, ["b.weight"]), "model.base")
    wanted = torch.tensor(gguf.quants.dequantize(gguf.quants.quantize(weights().numpy(), kind), kind))
    assert {name: lazy.shape for name, lazy in found.items()} == {name: one.shape for name, one in tensors.items()}
    assert apart(found["a.weight"].load(), wanted) < 2e-3
    assert apart(found["b.weight"].load().view(32, 512), wanted) < 2e-3
    assert found["b.bias"].load().equal(tensors["b.bias"])


@pytest.mark.parametrize("length", [0, 10, 100, -100])
def test_a_gguf_file_that_is_cut_off_is_refused(tmp_path, length):
    path = tmp_path / "m.gguf"
    write_gguf(path, {"a.weight": weights()}, Kind.Q8_0)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match="Download or copy it again"):
        parts.read_file(str(path), "model.base")


def test_a_gguf_text_encoder_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"text encoder in llama\.cpp's names"):
        parts.at(write_gguf(tmp_path / "t5.gguf", {"token_embd.weight": weights()}, Kind.Q8_0), "model.text_encoders")


@pytest.mark.parametrize("kind", ["gguf", "int8"])
def test_flux_trains_from_such_a_file(single_files, fit_here, tmp_path, kind):
    keys = single_files("flux")
    tensors = load_file(keys["base"])
    if kind == "gguf":
        base = write_gguf(tmp_path / "flux1-dev-Q8_0.gguf", tensors, Kind.Q8_0)
    else:
        for name, weight in list(tensors.items()):
            if "blocks" in name and weight.ndim == 2:
                tensors |= in_int8(name.removesuffix(".weight"), weight, CONVROT, 16)
        save_file(tensors, base := str(tmp_path / "flux1-dev-int8-convrot.safetensors"))
    found, wanted = (open_family(**keys | {"base": one}).weights("transformer") for one in (base, keys["base"]))
    errors = [apart(found[name].load(), lazy.load()) for name, lazy in wanted.items() if len(lazy.shape) > 1]
    assert 0 < max(errors) < 0.01
    settings = {f"model.{key}": value for key, value in keys.items()} | {"model.lora_rank": 2, "model.optimizer": "sgd"}
    settings |= {"data.class_prompt": None, "data.resolution": 64, "trainer.max_steps": 1}
    settings |= {"model.max_caption_tokens": 8, "data.global_batch_size": 1}
    assert disagreement(fit_here(settings), fit_here(settings | {"model.base": base})) < 0.1
