"""`model.quantized_matmul`: a quantized base that is multiplied in 8 bits."""

import json

import pytest
import torch
from diffusers import Flux2KleinPipeline, Flux2Transformer2DModel

import random_language_flows
from lit_dreambooth import load_run
from lit_dreambooth.errors import UserError
from lit_dreambooth.model.transforms import eight_bit
from lit_dreambooth.model.transforms.eight_bit import RotatedLinear
from lit_dreambooth.step import eight_bit_trial
from tests.running import disagreement
from tests.test_compile import needs_compiler

FAST = {"model.quantize": "int8", "model.quantized_matmul": True}
ERRORS = {"int8": 0.02, "fp8": 0.06}


def layer_of(kind, dtype=torch.float32):
    torch.manual_seed(0)
    weight, bias = 0.02 * torch.randn(96, 512), 0.1 * torch.randn(96)
    layer = RotatedLinear(weight, bias, dtype, kind).to(dtype)
    layer.in_8_bits = True
    return layer, weight, bias


def apart(found, wanted):
    return float((found - wanted).detach().norm() / wanted.detach().norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ERRORS)
def test_both_products_are_near_the_plain_ones_despite_an_outlier(kind, dtype):
    layer, weight, bias = layer_of(kind, dtype)
    inputs = torch.randn(2, 300, 512)
    inputs[..., 7] *= 100
    inputs.requires_grad_()
    gradient = torch.randn(2, 300, 96)
    found, wanted = layer(inputs), torch.nn.functional.linear(inputs, weight, bias)
    assert found.dtype == dtype and apart(found, wanted) < ERRORS[kind]
    ours, theirs = (torch.autograd.grad(one, inputs, gradient.to(one.dtype))[0] for one in (found, wanted))
    assert apart(ours, theirs) < ERRORS[kind] and apart(layer.weight, weight) < ERRORS[kind]
    with torch.no_grad():
        assert 1e-3 < apart(layer(inputs), found) < ERRORS[kind]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [11, 601])
@pytest.mark.parametrize("kind", ERRORS)
def test_a_gpus_kernels_give_the_same_products_eager_and_compiled(kind, rows):
    if not (torch.cuda.is_available() and eight_bit.can_multiply(kind, torch.device("cuda"))):
        pytest.skip(f"needs a GPU that multiplies in {kind}")
    layer, weight, bias = (one.cuda() for one in layer_of(kind, torch.bfloat16))
    inputs = torch.randn(1, rows, 512, device="cuda", requires_grad=True)
    wanted = torch.nn.functional.linear(inputs, weight, bias)
    (gradient,) = torch.autograd.grad(wanted, inputs, wanted)
    for found in (layer(inputs), torch.compile(layer)(inputs)):
        assert apart(found, wanted) < ERRORS[kind]
        assert apart(torch.autograd.grad(found, inputs, wanted.to(found.dtype))[0], gradient) < ERRORS[kind]


def test_a_token_does_not_depend_on_the_others_and_zeros_stay_zeros():
    layer, _, bias = layer_of("int8")
    inputs = torch.randn(600, 512)
    inputs[0] = 0
    inputs[5] *= 1e4
    assert apart(layer(inputs[:3]), layer(inputs)[:3]) < 1e-3 and layer(inputs)[0].equal(bias)


@pytest.fixture(scope="module")
def settings(lora_of, tmp_path_factory):
    """Its widths are multiples of 16."""
    folder = tmp_path_factory.mktemp("klein")
    pipeline = random_language_flows.tiny("flux2-klein")
    pipeline.transformer = Flux2Transformer2DModel.from_config(pipeline.transformer.config, num_attention_heads=8)
    pipeline.save_pretrained(folder)
    return {**lora_of("flux2-klein"), "model.base": folder, "data.class_prompt": None}


@pytest.fixture(scope="module")
def fast(fit_here, settings):
    return fit_here({**settings, **FAST})


def manifest_of(run):
    return max(run.glob("checkpoints/*/manifest.json"))


def plain_layers(run):
    return json.loads(manifest_of(run).read_text())["plain_layers"]


def test_it_trains_nearly_the_same_lora_which_diffusers_loads(fit_here, settings, fast):
    assert plain_layers(fast) == [] and 1e-4 < disagreement(fit_here(settings), fast) < 0.1
    Flux2KleinPipeline.from_pretrained(settings["model.base"]).load_lora_weights(fast / "model")
    assert len(load_run(fast).generate("a thing", steps=1)) == 1


def test_checkpointing_and_offloading_change_nothing(fit_here, settings, fast):
    lean = {"model.gradient_checkpointing": True, "model.keep_attention": True, "model.offload_blocks": 3}
    assert disagreement(fast, fit_here({**settings, **FAST, **lean})) == 0


def test_ranks_that_split_an_image_make_one_choice_and_nearly_one_model(fit, fit_here, settings):
    one_image = {**settings, **FAST, "data.global_batch_size": 1}
    result = fit(one_image, ranks=2)
    assert "16 of the blocks' 16 layers multiply in int8" in result.stderr
    assert disagreement(fit_here(one_image), result.run) < 0.01


@pytest.mark.parametrize("direction", ["forward_product", "backward_product"])
def test_a_layer_that_fails_stays_in_16_bits_also_after_a_resume(fit_here, settings, fast, monkeypatch, direction):
    product = getattr(eight_bit, direction)

    def faulty(tokens, levels, *others):
        return product(tokens, levels, *others) * (1.2 if levels.shape == (64, 256) else 1)

    with monkeypatch.context() as patch:
        patch.setattr(eight_bit, direction, faulty)
        whole = fit_here({**settings, **FAST})
        stopped = fit_here({**settings, **FAST, "trainer.max_steps": 1})
    wanted = [f"transformer.single_transformer_blocks.{number}.attn.to_out.base_layer" for number in range(2)]
    assert plain_layers(whole) == wanted and 0 < disagreement(fast, whole) < 0.05
    assert disagreement(whole, fit_here({**settings, **FAST}, stopped)) == 0


def test_outliers_that_the_rotation_cannot_spread_fail_the_check(fit_here, settings, tmp_path):
    pipeline = Flux2KleinPipeline.from_pretrained(settings["model.base"])
    mlp = pipeline.transformer.transformer_blocks[0].ff
    mlp.linear_in.weight.data[-1] *= 1e4
    mlp.linear_out.weight.data[:, -1] /= 1e4
    pipeline.save_pretrained(tmp_path)
    run = fit_here({**settings, **FAST, "model.base": tmp_path, "trainer.max_steps": 1})
    assert "transformer.transformer_blocks.0.ff.linear_out" in plain_layers(run)
    assert not any("single" in path for path in plain_layers(run))


def test_a_run_goes_on_under_fsdp_which_could_not_begin_it(fit, settings, fast):
    sharded = {**settings, **FAST, "trainer.strategy": "fsdp"}
    assert "quantized_matmul does not work under fsdp" in fit(sharded, ranks=2, status=2).stderr
    stopped = fit({**settings, **FAST, "trainer.max_steps": 1}).run
    assert disagreement(fast, fit({**sharded, "output_dir": stopped}, ranks=2).run) < 0.01


@needs_compiler
@pytest.mark.slow
def test_generated_kernels_give_the_same_products(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    layer, _, _ = layer_of("int8")
    inputs = torch.randn(2, 40, 512, requires_grad=True)
    found, wanted = torch.compile(layer, fullgraph=True)(inputs), layer(inputs)
    ours, theirs = (torch.autograd.grad(one, inputs, wanted)[0] for one in (found, wanted))
    assert apart(found, wanted) < 1e-3 and apart(ours, theirs) < 1e-3


def test_a_run_from_before_the_key_goes_on_without_it(fit_here, settings, monkeypatch):
    monkeypatch.setattr(eight_bit_trial, "_failing", None)
    quantized = {**settings, "model.quantize": "int8"}
    stopped = fit_here({**quantized, "trainer.max_steps": 1})
    manifest = json.loads(manifest_of(stopped).read_text())
    assert manifest["config"]["model.quantized_matmul"] is False
    with pytest.raises(UserError, match=r"quantized_matmul is true, but the run .* was trained with false"):
        fit_here({**settings, **FAST}, stopped)
    resumed = fit_here({**settings, "model.quantize": "auto"}, stopped)
    assert disagreement(fit_here(quantized), resumed) == 0


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_another_format_is_refused(fit_here, settings, quantize):
    with pytest.raises(UserError, match=r"needs model\.quantize int8 or fp8|needs bitsandbytes"):
        fit_here({**settings, **FAST, "model.quantize": quantize})
