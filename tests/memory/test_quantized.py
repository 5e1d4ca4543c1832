"""A frozen base in 8 or 4 bits."""

from importlib.util import find_spec

import pytest
import torch

from lit_dreambooth.errors import UserError
from lit_dreambooth.model import memory_rules
from lit_dreambooth.model.transforms.quantized import LAYERS
from tests.running import disagreement

needs_bitsandbytes = pytest.mark.skipif(find_spec("bitsandbytes") is None, reason="needs the 8bit extra")
NF4 = pytest.param("nf4", marks=needs_bitsandbytes)
BITS = {"int8": 8.1, "fp8": 8.1, "nf4": 4.5}
ERRORS = {"int8": 0.01, "fp8": 0.03, "nf4": 0.1}
"""What each format loses of normally distributed weights. QLoRA's paper gives 9% for NF4."""


def weights():
    return 0.02 * torch.randn(96, 512, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["int8", "fp8", NF4])
def test_a_layer_is_small_and_near_its_weights_whatever_casts_it(name, dtype):
    layer = LAYERS[name](weights(), None, dtype).to(dtype)
    assert layer.weight.dtype == dtype
    assert 8 * sum(buffer.nbytes for buffer in layer.buffers()) <= BITS[name] * weights().numel()
    assert (layer.weight.float() - weights()).norm() < ERRORS[name] * weights().norm()


@pytest.mark.parametrize("name", ["int8", "fp8", NF4])
def test_a_layer_computes_with_its_weights_and_keeps_no_wide_copy_of_them(name):
    bias = torch.randn(96)
    layer = LAYERS[name](weights(), bias, torch.float32)
    inputs = torch.randn(2, 3, 512, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one.nbytes) or one, lambda one: one):
        ours = layer(inputs)
    theirs = torch.nn.functional.linear(inputs, layer.weight, bias)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(one.square().sum(), inputs)[0] for one in (ours, theirs)))
    assert 0 < max(kept) <= weights().numel()


@needs_bitsandbytes
def test_nf4_is_that_of_bitsandbytes():
    from bitsandbytes.functional import dequantize_nf4, quantize_nf4

    assert LAYERS["nf4"](weights(), None, torch.float32).weight.equal(dequantize_nf4(*quantize_nf4(weights())))


@pytest.mark.parametrize("name", ["fp8", NF4])
def test_it_trains_nearly_the_same_lora_and_the_same_on_two_ranks(fit, lora_of, plain, name):
    assert 0 < disagreement(plain("flux"), plain("flux", name)) < 5 * ERRORS[name]
    sharded = fit({**lora_of("flux"), "model.quantize": name, "trainer.strategy": "fsdp"}, ranks=2).run
    assert disagreement(plain("flux", name), sharded) < 1e-4


def test_nf4_without_bitsandbytes_names_the_extra(fit_here, lora_of, monkeypatch):
    monkeypatch.setattr(memory_rules, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"nf4 needs bitsandbytes.*8bit extra"):
        fit_here({**lora_of("flux"), "model.quantize": "nf4"})
