"""Small programs that run on the null GPU. Each gives figures, and all are printed as JSON."""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import null_gpu
from lit_dreambooth.model.transforms.compiling import compile_blocks
from lit_dreambooth.model.transforms.eight_bit import RotatedLinear
from lit_dreambooth.model.transforms.quantized import Int8Linear
from lit_dreambooth.parallel.strategy import SingleDevice
from lit_dreambooth.step import graphs
from lit_dreambooth.system import gpu
from null_gpu import libraries

GPU = torch.device("cuda", 0)
MB = 2**20


def the_rig_sees_faults():
    heads = torch.empty(1, 2, 64, 32, device=GPU, dtype=torch.bfloat16)
    nn.functional.scaled_dot_product_attention(heads, heads, heads)
    fused = len(libraries.math_attention)
    with sdpa_kernel(SDPBackend.MATH):
        nn.functional.scaled_dot_product_attention(heads, heads, heads)
    other = torch.cuda.Stream()
    with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        with torch.cuda.stream(other):
            heads.zero_()
        torch.cuda.current_stream().synchronize()
    counts = [null_gpu.counter(name) for name in ("illegal_calls", "stray_launches")]
    return [fused, len(libraries.math_attention), *counts]


def kept_by_a_quantized_mlp():
    """Gives the MB that it keeps for the backward pass, eager and compiled."""
    layers = [Int8Linear(torch.empty(4096, 4096, device=GPU), None, torch.bfloat16) for _ in range(2)]
    mlp = nn.Sequential(layers[0], nn.GELU(), layers[1])
    tokens = torch.empty(1, 256, 4096, device=GPU, dtype=torch.bfloat16, requires_grad=True)

    def kept():
        mlp(tokens).sum().backward()
        before = torch.cuda.memory_allocated()
        loss = mlp(tokens).sum()
        held = torch.cuda.memory_allocated() - before
        loss.backward()
        return held / MB

    eager = kept()
    compile_blocks([mlp], "unused")
    return [eager, kept()]


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__.startswith(("_int_mm", "_scaled_mm")):
            left, right = args[:2]
            self.seen.append([str(left.dtype), left.stride(1), right.stride(0)])
        return func(*args, **(kwargs or {}))


def a_compiled_8_bit_mlp():
    """Gives its products' types and the strides of their summed axes, and the MB kept for the backward pass."""
    weight = torch.empty(4096, 4096, device=GPU)
    layers = [RotatedLinear(weight, None, torch.bfloat16, kind) for kind in ("int8", "fp8")]
    for layer in layers:
        layer.in_8_bits = True
    mlp = nn.Sequential(layers[0], nn.GELU(), layers[1])
    compile_blocks([mlp], "unused")
    tokens = torch.empty(1, 256, 4096, device=GPU, dtype=torch.bfloat16, requires_grad=True)
    with Products() as products:
        mlp(tokens).sum().backward()
        products.seen.clear()
        before = torch.cuda.memory_allocated()
        loss = mlp(tokens).sum()
        held = torch.cuda.memory_allocated() - before
        loss.backward()
    return [products.seen, held / MB]


@dataclass
class Batch:
    noise: torch.Tensor
    weights: torch.Tensor
    follows_base: None = None
    reference_moments: None = None


def _pool_for(rows, most_bytes=float("inf")):
    """Gives the MB that graphs hold after passes of those sizes, and how many of the sizes are replayed."""
    network = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.GELU()))).to(GPU)
    network.trained = lambda: dict(network.named_parameters())
    strategy = SingleDevice(GPU)
    strategy.optimizers = [torch.optim.RMSprop(network.parameters())]

    def one_pass(images):
        losses = network(images.noise).mean(dim=(1, 2))
        losses.sum().backward()
        return losses.detach()

    step_graphs = graphs.StepGraphs(network, strategy, one_pass, 1000, graphs.Worth(most_bytes=most_bytes))
    batches = [Batch(torch.empty(1, count, 512, device=GPU), torch.empty(1, device=GPU)) for count in rows]
    one_pass(batches[0])
    gpu.empty_cache()
    before = torch.cuda.memory_reserved()
    for number, images in enumerate(batches * 5):
        step_graphs.prepare(SimpleNamespace(micro_batches=[images], number=number), (), lambda: None)
    gpu.empty_cache()
    found = (torch.cuda.memory_reserved() - before) / MB, sum(step_graphs.replay(one) is not None for one in batches)
    step_graphs.release()
    return found


def graph_pools():
    rising = [15_000, 16_000, 17_000, 18_000]
    return [_pool_for(rising[-1:]), _pool_for(rising), _pool_for([8000, 18_000], most_bytes=500 * MB)]


def the_cap():
    """Gives the GB that may be planned with, and whether a tensor that would leave nothing free is refused."""
    gpu.cap_allocator(GPU)
    free = torch.cuda.mem_get_info()[0]
    try:
        torch.empty(free - 10 * MB, dtype=torch.uint8, device=GPU)
        is_refused = False
    except torch.OutOfMemoryError:
        is_refused = True
    gpu.lift_cap(GPU)
    return [gpu.usable_memory(GPU) / 2**30, is_refused, torch.cuda.get_per_process_memory_fraction(GPU)]


if __name__ == "__main__":
    libraries.install()
    programs = (the_cap, kept_by_a_quantized_mlp, a_compiled_8_bit_mlp, graph_pools, the_rig_sees_faults)
    json.dump({program.__name__: program() for program in programs}, sys.stdout)
