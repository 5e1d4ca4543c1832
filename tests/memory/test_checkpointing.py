"""A checkpoint computes again only what the backward pass reads, eager or compiled, and gives the same gradient."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lit_dreambooth.adapters.lora import Lora
from lit_dreambooth.families import rotary
from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.model.network import Network
from lit_dreambooth.model.transforms.compiling import compile_blocks
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.components import fill
from lit_dreambooth.weights.opening import open_family
from tests.language_flows import pipelines
from tests.running import disagreement
from tests.test_compile import needs_compiler

CPU = torch.device("cpu")
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # The compiler wraps an attention that it computes again, to keep its random state.
        inner = next((one for one in (func, *args[:2]) if isinstance(one, torch._ops.OpOverload)), None)
        if inner:
            self.counts[inner.overloadpacket.__name__.removeprefix("add").removesuffix("_")] += 1
        return func(*args, **(kwargs or {}))


def one_pass(base, share, keeps=False, targets=None, compiles_in=None):
    """Gives the network, the LoRA's gradient, and the operators that ran."""
    torch.manual_seed(0)
    family = open_family(str(base))
    network = Network(family, False, Lora(2, 2, targets=targets), torch.float32)
    weights = network.initial_weights(0)
    weights |= {name: Lazy.of(0.1 * torch.randn(one.shape)) for name, one in network.trained().items()}
    if share:
        network.recompute_activations(share, keeps)
    fill(network, network.prepare(weights, CPU), CPU)
    if compiles_in:
        compile_blocks(network.blocks(family.repeated_blocks), compiles_in, is_transformer=True)
    inputs = Inputs.stand_in(family, 1, (32, 32), 8, torch.float32, CPU)
    with Operators() as operators, network.settle().one_pass():
        network(inputs).square().mean().backward()
    gradients = [weight.grad.flatten() for weight in network.trained().values() if weight.grad is not None]
    return network, torch.cat(gradients), operators.counts


@pytest.mark.parametrize("name", ["sd3", "flux", *pipelines.CLASSES])
def test_attention_and_the_closing_layers_are_not_computed_again(tiny_base, name, monkeypatch):
    _, wanted, plain = one_pass(tiny_base(name), 0)
    network, found, lean = one_pass(tiny_base(name), 1, keeps=True)
    torch.testing.assert_close(found, wanted)
    closing_layers = network.family.closing_layers
    monkeypatch.setattr(type(network.family), "closing_layers", ())
    _, _, whole = one_pass(tiny_base(name), 1)
    assert lean[ATTENTION] == plain[ATTENTION] < whole[ATTENTION]
    assert (lean["mm"] < whole["mm"]) == bool(closing_layers)


@pytest.mark.parametrize(
    ("name", "target"), [("flux", "norm1.linear"), ("flux2-klein", "single_stream_modulation.linear")]
)
def test_a_lora_that_adapts_the_modulations_gets_its_gradient(tiny_base, name, target):
    wanted, found = (one_pass(tiny_base(name), share, True, ("to_q", target))[1] for share in (0, 1))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("name", ["sd3", "flux", *pipelines.CLASSES])
@pytest.mark.parametrize("keeps", [True, False])
@pytest.mark.slow(but=["False-qwen-image", "True-z-image"])
def test_every_block_compiles_whole_with_its_checkpoint_inside(tiny_base, name, keeps, tmp_path, monkeypatch):
    compile, calls, graphs = torch.compile, [], []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager_decomp_partition")(graph, inputs)

    def counted(call, **_):
        compiled = compile(call, backend=backend, fullgraph=True)
        return lambda *args, **kwargs: calls.append(call) or compiled(*args, **kwargs)

    monkeypatch.setattr(torch, "compile", counted)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    _, wanted, plain = one_pass(tiny_base(name), 0)
    network, found, lean = one_pass(tiny_base(name), 1, keeps, compiles_in=tmp_path)
    torch._dynamo.reset()
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-6)
    blocks = network.blocks(network.family.repeated_blocks)
    assert len(calls) == sum(any(weight.requires_grad for weight in block.parameters()) for block in blocks)
    assert (lean[ATTENTION] == plain[ATTENTION]) == keeps
    assert all("tag_activation_checkpoint" in graph and "complex" not in graph for graph in graphs)


KEEPING = {"model.gradient_checkpointing": True, "model.keep_attention": True}


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_stage_3", "tensor_parallel", "pipeline"])
@pytest.mark.slow(but=["fsdp"])
def test_attention_is_kept_under_a_sharded_strategy(fit, lora_of, plain, strategy):
    run = fit({**lora_of("flux"), **KEEPING, "trainer.strategy": strategy}, ranks=2).run
    assert disagreement(plain("flux"), run) < 1e-4


@needs_compiler
@pytest.mark.slow
def test_generated_kernels_with_every_exact_saving_give_the_same_model(fit, lora_of, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.running.PATIENCE", 1800)
    settings = {**lora_of("qwen-image"), "data.cache_dir": tmp_path, "data.micro_batch_size": 1}
    savings = {**KEEPING, "model.compile": True, "model.modulations_ahead": True, "model.offload_blocks": 2}
    assert disagreement(fit(settings).run, fit({**settings, **savings}).run) < 1e-4


def test_the_compilers_rotation_is_the_complex_product(monkeypatch):
    heads = torch.randn(2, 5, 3, 8)
    table = rotary.rotations(torch.rand(5, 2) * 9, (4, 4), 100.0)
    wanted = rotary.rotate(heads, table)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    torch.testing.assert_close(rotary.rotate(heads, table), wanted)
    assert not torch.allclose(wanted, heads)
