"""Models a LoRA's step at true size, from the kernels that the null GPU sees. Nothing here is timed.

    PATH=.venv-cuda/bin:$PATH tools/benchmark modelled_step WORK_FOLDER [--recipes flux-lora] [--gpu RTX4090]

Each kernel takes the longer of its arithmetic and its memory traffic, at the same ratings for all contestants.

exact, fast      The recipe with the plan that `auto` takes on that GPU, and the same with `--config fast`.
eager_peer       diffusers' blocks with peft's LoRA under autocast, each block checkpointed.
compiled_peer    The same with each block compiled inside its checkpoint.
int8_peer        That with our rotated int8 layers for its base.

A peer is granted that its block swapping costs nothing.
"""

import argparse
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import null_gpu
import peak_memory
import true_size
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.doctor.speed import UPDATE_TRAFFIC
from lit_dreambooth.families.blocks import find_blocks
from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.model.network import Network
from lit_dreambooth.model.transforms import modulations
from lit_dreambooth.model.transforms.compiling import compile_blocks
from lit_dreambooth.model.transforms.eight_bit import RotatedLinear
from lit_dreambooth.planning import cards, roofline, trial
from lit_dreambooth.planning.choosing import Choice, Chooser, Room
from lit_dreambooth.planning.pace import LINK_BYTES_PER_SECOND
from lit_dreambooth.planning.planner import Sizing
from lit_dreambooth.weights.components import build_empty
from null_gpu import libraries

RECIPES = ("flux-lora", "flux2-klein-lora", "z-image-lora", "qwen-image-lora")
CONTESTANTS = ("exact", "fast", "eager_peer", "compiled_peer", "int8_peer")
SIZE = (1024, 1024)
HOST_BYTES = 64 << 30
GPU = torch.device("cuda", 0)
KINDS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}


class Prices(TorchDispatchMode):
    """Sees torch's own kernels as operators, and the compiler's as they are launched."""

    def __init__(self, card: cards.Card) -> None:
        super().__init__()
        self.card = card
        self.seconds: Counter[tuple[str, str]] = Counter()
        self.launches = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def add(self, kind: str, name: str, flops: float, moved: float) -> None:
        self.launches += 1
        seconds = max(flops / self.card.flops, moved / self.card.bytes_per_second)
        self.seconds[kind, name] += max(seconds, roofline.LEAST_KERNEL_SECONDS)

    def watch_compiled_kernels(self) -> None:
        from torch._inductor import config
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        config.benchmark_kernel = True  # Each kernel then notes the bytes that it reads and writes.
        launch = CachingAutotuner.run

        def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            self.add("other", kernel.inductor_meta["kernel_name"], 0, 1e9 * kernel.inductor_meta["kernel_num_gb"])
            return launch(kernel, *args, **kwargs)

        CachingAutotuner.run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        tensors = [one for one in tree_leaves((args, result)) if isinstance(one, Tensor) and one.is_cuda]
        if func.is_view or not tensors or name.startswith(("empty", "new_empty", "_unsafe_view", "_reinterpret")):
            return result
        moved = sum(min(one.nbytes, one.untyped_storage().nbytes()) for one in tensors)
        if name.startswith("_scaled_dot_product"):
            query, key = args[1:3] if "backward" in name else args[:2]
            passes = roofline.ATTENTION_BACKWARD if "backward" in name else 1
            self.add("attention", name, roofline.ATTENTION_SLOWDOWN * passes * 4 * query.numel() * key.shape[-2], 0)
        elif name in ("mm", "addmm", "addmm_", "_int_mm", "_scaled_mm"):
            left, right = args[1:3] if name.startswith("add") else args[:2]
            gain = self.card.gain_in(KINDS[left.dtype]) if left.dtype in KINDS else 1
            if name == "addmm" and args[0].ndim == 2:  # torch first copies it into the result.
                moved += 2 * result.nbytes
            shape = f"{name} {tuple(left.shape)} x {right.shape[1]}"
            self.add("products", shape, 2 * left.numel() * right.shape[1] / gain, moved)
        else:
            formula = flop_registry.get(func.overloadpacket)
            self.add("other", name, formula(*args, **kwargs, out_val=result) if formula else 0, moved)
        return result

    def total(self, kind: str) -> float:
        return sum(seconds for (own, _), seconds in self.seconds.items() if own == kind)


def multiply_in_8_bits(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, RotatedLinear):
            layer.in_8_bits = True


def ours(sizing: Sizing, choice: Choice, inputs: Inputs, cache: Path) -> Callable[[], None]:
    network = trial.noise_network(sizing.model, choice.plan).settle()
    multiply_in_8_bits(network)
    compile_blocks(network.blocks(network.family.repeated_blocks), cache, is_transformer=True)

    def one_pass() -> None:
        with network.one_pass():
            network(inputs).square().mean().backward()

    return one_pass


def peer(sizing: Sizing, name: str, inputs: Inputs) -> Callable[[], None]:
    family = sizing.model.family
    lora = sizing.model.spec.lora
    denoiser = build_empty(family, family.denoiser)
    adapted = Network(family, False, lora, torch.bfloat16).denoiser.named_modules()
    targets = [path for path, layer in adapted if hasattr(layer, "base_layer")]
    inject_adapter_in_model(LoraConfig(r=lora.rank, target_modules=targets), denoiser, low_cpu_mem_usage=True)
    shared = torch.empty(max(weight.numel() for weight in denoiser.parameters()), dtype=torch.bfloat16, device=GPU)
    for path, weight in list(denoiser.named_parameters()):
        owner, _, attribute = path.rpartition(".")
        value = shared[: weight.numel()].view(weight.shape)
        value = nn.Parameter(value.float()) if "lora_" in path else nn.Parameter(value, requires_grad=False)
        setattr(denoiser.get_submodule(owner), attribute, value)
    denoiser.to(GPU).enable_gradient_checkpointing()
    torch._dynamo.config.recompile_limit = 128
    for block in find_blocks(denoiser, family.repeated_blocks).values():
        for path, layer in list(block.named_modules()) if name == "int8_peer" else ():
            if type(layer) is nn.Linear and "lora_" not in path and path not in family.modulations:
                block.set_submodule(path, RotatedLinear(layer.weight, layer.bias, torch.bfloat16, "int8"))
        if name != "eager_peer":
            block.compile(dynamic=False)
    multiply_in_8_bits(denoiser)

    def one_pass() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            prediction = inputs.predict(family, denoiser)
        prediction.float().square().mean().backward()
        denoiser.zero_grad()

    return one_pass


def model_one(args: argparse.Namespace, recipe: str, name: str) -> None:
    libraries.install()
    card = cards.of_name(args.gpu)
    layout = peak_memory.layout_of(recipe)
    base = true_size.write(layout, args.work / f"{layout}-{os.getpid()}", stored_as="BF16")
    configs = [f"--config={recipe}", *(["--config=fast"] if name == "fast" else [])]
    arguments = [*configs, f"--model.base={base}", "--trainer.precision=bf16-mixed"]
    sizing = DreamBoothCLI(arguments).build_elsewhere().sizing
    sizing.model.parallel._root_device = GPU
    choice = Chooser(sizing, Room("cuda", card.memory, HOST_BYTES, card=card), SIZE).choose()
    inputs = sizing.noise(1, SIZE, GPU)
    is_ours = not name.endswith("peer")
    one_pass = ours(sizing, choice, inputs, args.work / "compiled") if is_ours else peer(sizing, name, inputs)
    prices = Prices(card)
    prices.watch_compiled_kernels()
    with prices:
        one_pass()
        prices.seconds.clear()
        prices.launches = 0
        one_pass()
    parts = [prices.total(kind) for kind in ("products", "attention", "other")]
    seconds = sum(parts) + UPDATE_TRAFFIC * choice.footprint.trained / card.bytes_per_second
    if is_ours:
        seconds = max(seconds, 2 * choice.footprint.offloaded_bytes(choice.placement) / LINK_BYTES_PER_SECOND)
    if is_ours and choice.plan.modulations_ahead:
        seconds += sum(choice.footprint.modulation_bytes) / LINK_BYTES_PER_SECOND / modulations.MOST_ROWS
    shown = " + ".join(f"{part:.3f}" for part in parts)
    plan = choice.plan.in_use() if is_ours else ""
    print(f"| {recipe} | {name} | {seconds:.3f} | {shown} | {prices.launches:,} | {plan} |", flush=True)
    for (kind, kernel), spent in prices.seconds.most_common(args.profile):
        print(f"    {1000 * spent:7.1f} ms  {kind}: {kernel}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    parser.add_argument("--gpu", default="RTX4090")
    parser.add_argument("--profile", type=int, default=0, help="list so many of the costliest kernels")
    args = parser.parse_args()
    args.work = args.work.absolute()
    if "NULL_GPU_NAME" in os.environ:
        return model_one(args, *args.recipes, *args.contestants)
    if reason := null_gpu.why_unavailable():
        sys.exit(f"Cannot run: {reason}. `tools/test-null-gpu` makes such an environment.")
    environment = os.environ | null_gpu.environment(null_gpu.Machine(args.gpu, is_unbacked=True))
    environment |= {"TORCHINDUCTOR_CACHE_DIR": str(args.work / "compiled"), "HF_HUB_OFFLINE": "1"}
    print("| recipe | contestant | s a step | products + attention + other | kernels | plan |", flush=True)
    for recipe in args.recipes:
        for name in args.contestants:
            command = [sys.executable, *sys.argv, f"--recipes={recipe}", f"--contestants={name}"]
            subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
