"""Counts a config's peak memory over the whole run at true size, with torch's memory tracker on fake tensors.

    python tools/peak_memory.py [--card GIB] [--host GIB] [--devices N] MODEL CONFIG...

MODEL is sd15, sdxl, sd35, flux or a name in language_layouts.py. Nothing is downloaded, and no GPU is needed. The
planner chooses the keys that are `auto` for that card and host. Then each stage runs the package's own code in bf16,
and its tensors are counted, with none of the planner's constants. CUDA's context and the allocator's gaps come on top.
Sharded strategies hold 1/N of the state, and two of the largest block beside it.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

import language_layouts
import true_size
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.families.components import build_empty, cast
from lit_dreambooth.fitting.base import RunTrainer
from lit_dreambooth.quality.sampling import images_at_once
from lit_dreambooth.sizing.choosing import Choice, Chooser, Room
from lit_dreambooth.training import offloading
from lit_dreambooth.training.frozen import TILE_CELLS
from lit_dreambooth.training.layered import layers_of
from lit_dreambooth.training.model import Model
from lit_dreambooth.training.network import Network
from lit_dreambooth.training.piecewise import Piecewise

GIB = 2**30
CPU = torch.device("cpu")
SPARE_BYTES = GIB
"""A stage fits a card if its tensors leave this much for CUDA's context and the allocator's gaps."""
ENCODERS_BYTES = 4 * (22e6 + 151e6 + 15e6) + 0.6e9
"""DINO ViT-S/16, CLIP ViT-B/32 and VGG-16's features in fp32, with LPIPS's activations."""
FLAGS = ["--validation.every=100", "--model.frozen_lora=null"]
"""Each run is scored. A frozen LoRA is left out, since only its file has its shapes."""


class Tracker(MemTracker):
    """Without its figures for each module, which cannot hook frozen weights and take minutes at these sizes."""

    def _pre_fw_hook(self, *_: object) -> None:
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook


def _size(module: nn.Module) -> int:
    """Tensors that share their memory count once."""
    storages = (tensor.untyped_storage() for tensor in (*module.parameters(), *module.buffers()))
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def _faked(module: nn.Module) -> nn.Module:
    uses_autocast = not getattr(module, "is_plain", False)
    for owner in module.modules():
        # CUDA's autocast runs them in fp32, and the CPU's does not.
        if uses_autocast and isinstance(owner, nn.GroupNorm | nn.LayerNorm):
            owner.float().register_forward_pre_hook(lambda _, inputs: (inputs[0].float(),))
        for name, weight in list(owner.named_parameters(recurse=False)):
            setattr(owner, name, nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad))
        for name, buffer in list(owner.named_buffers(recurse=False)):
            setattr(owner, name, torch.empty(buffer.shape, dtype=buffer.dtype))
    return module


def _beyond(module: nn.Module, work: Callable[[], object]) -> int:
    """The most bytes that the work holds at once, beside the module's own."""
    tracker = Tracker()
    tracker.track_external(module)
    with tracker:
        work()
    return sum(device["Total"] for device in tracker.get_tracker_snapshot("peak").values()) - _size(module)


def _offload(blocks: Iterable[nn.Module]) -> int:
    """Has the blocks wait on the host, and gives the bytes that they take there."""
    offloader = offloading.Offloader()
    held = 0
    for position, block in enumerate(blocks):
        held += offloading.waiting_bytes(block)
        offloader.take(block, position, CPU)
    offloader.place(CPU)
    return held


def _stepped(model: Model, shapes: Iterable[torch.Size], dtype: torch.dtype) -> tuple[torch.optim.Optimizer, int]:
    """Makes two real steps of weights of those shapes. Gives the optimizer, and the temporaries of the second."""
    weights = nn.ParameterList(torch.ones(shape, dtype=dtype) for shape in shapes)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    named = {f"all.{name}": weight for name, weight in weights.named_parameters()}
    optimizer = model.optimizer_choice.build_for(named, {"all": 1e-3}, 0 if model.memory_plan.is_piecewise else None)
    optimizer.step()
    return optimizer, _beyond(weights, optimizer.step) - sum(weight.nbytes for weight in weights)


def _state_bytes(model: Model, weights: list[Tensor], dtype: torch.dtype) -> int:
    """Counts what the optimizer and the moving average keep, for one real weight of each shape."""
    total = 0
    for shape, count in Counter(weight.shape for weight in weights).items():
        (state,) = _stepped(model, [shape], dtype)[0].state.values()
        total += count * sum(value.nbytes for value in state.values() if isinstance(value, Tensor))
    return total + (torch.float32.itemsize * sum(weight.numel() for weight in weights) if model.ema_decay else 0)


class _Unmoved(Piecewise):
    """Frees the gradients when the real one would. Its update needs values, which fake tensors lack."""

    def _step_piece(self, *_: object) -> None:
        pass

    def largest_piece(self) -> list[torch.Size]:
        largest = max(self._pieces, key=lambda piece: sum(weight.numel() for weight in piece.weights))
        return [weight.shape for weight in largest.weights]


@dataclass
class Count:
    choice: Choice
    stages: dict[str, float]
    """The most that each stage's tensors take of the card."""
    host_bytes: int
    """The most that waits on the host for one device."""

    @property
    def peak(self) -> float:
        return max(self.stages.values())


def count(trainer: RunTrainer, devices: int, card: float, host: float) -> Count:
    model = trainer.module
    choice = Chooser(trainer.sizing, Room("cuda", int(card), int(host), devices), model.square).choose()
    plan, placement = choice.plan, choice.placement
    model.follow(plan)
    dtype = torch.bfloat16
    family = model.family
    side = model.square[0]
    network = Network.planned(family, model.train_text_encoder, model.lora, dtype, plan)
    network.quantize(None, torch.device("meta"))
    if plan.gradient_checkpointing:
        network.recompute_activations(plan.gradient_checkpointing)
    vae = build_empty(family, "vae")
    encoders = [cast(build_empty(family, name), dtype) for name in family.text_encoders if name not in network.encoders]
    cells, images = side // family.downscale, min(placement.micro_batch_size, placement.images)
    sharded = trainer.parallel.shards_optimizer
    tokens = trainer.sizing.caption_tokens
    shapes = family.embedding_shapes(tokens)

    def run(count: int) -> torch.Tensor:
        ids = {name: torch.zeros(count, 1, tokens, dtype=torch.long) for name in network.encoders}
        words = ids or {name: torch.empty(count, *shape, dtype=dtype) for name, shape in shapes.items()}
        return network(
            torch.empty(count, family.latent_channels, cells, cells), torch.empty(count), words, torch.empty(count, 6)
        )

    kept_as = next(iter(network.trained().values())).dtype
    if sharded:  # A block is gathered in 16 bits for its turn, so autocast keeps no copy of it.
        cast(network, dtype)
    with FakeTensorMode(allow_non_fake_inputs=True):
        _faked(network), _faked(vae)
        blocks_on_host = _offload(offloading.spread(network.resident_blocks(), plan.offload_blocks))
        is_layered = plan.offload_blocks > 0
        text_on_host = sum(_offload(layers_of(one).values() if is_layered else ()) for one in map(_faked, encoders))
        with torch.no_grad():
            encode = _size(vae) + _beyond(vae, lambda: family.vae.encode(vae, torch.empty(1, 3, side, side)))
            whole, tiled = (
                _size(vae)
                + _beyond(vae, lambda n=n: family.vae.decode(vae, torch.empty(1, family.latent_channels, n, n)))
                for n in (cells, TILE_CELLS)
            )
            sample = _beyond(
                network, lambda: run(images_at_once(model.square) * (1 + family.needs_negative(family.usual_guidance)))
            )
        trained = list(network.trained().values())
        keeps_gradients = sharded or devices > 1 or images < placement.images
        for weight in trained if keeps_gradients else ():
            weight.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
        pieces = _Unmoved([{"params": trained}], torch.optim.SGD, 0) if plan.is_piecewise else None
        with pieces.in_backward() if pieces and plan.step_in_backward and not keeps_gradients else nullcontext():
            passing = _beyond(network, lambda: run(images).sum().backward())

    if pieces:
        passing += _stepped(model, pieces.largest_piece(), kept_as)[1]
    trained_count = sum(map(Tensor.numel, trained))
    untrained = _size(network) - sum(weight.nbytes for weight in trained)
    resting = (
        untrained + _state_bytes(model, trained, kept_as) + kept_as.itemsize * trained_count * (1 + keeps_gradients)
    )
    if sharded:
        shard = 0 if placement.traits.offloads else resting / devices
        resting = shard + 2 * choice.footprint.largest_block * (dtype.itemsize + torch.float32.itemsize)

    def decoding(held: float) -> float:
        """The run turns to tiles when a whole image does not fit."""
        return whole if held + whole + SPARE_BYTES < card else tiled

    frozen = untrained + (0 if model.lora else dtype.itemsize * trained_count)
    stages = {
        "class images": frozen + max(sample + _size(vae), decoding(frozen)),
        "caching": sum(map(_size, encoders)) + encode,
        "training": resting + passing,
        "sampling": resting + max(sample + _size(vae), decoding(resting)),
        "scoring": resting + ENCODERS_BYTES,
        "export": resting,
    }
    return Count(choice, stages, max(text_on_host, blocks_on_host * (2 if trainer.settings.samples.base else 1)))


def trainer_for(model: str, configs: Iterable[str], folder: Path) -> RunTrainer:
    flags = [*(f"--config={name}" for name in configs), f"--model.base={true_size.write(model, folder)}", *FLAGS]
    return DreamBoothCLI(flags).build_elsewhere()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=["sd15", "sdxl", "sd35", "flux", *language_layouts.LAYOUTS])
    parser.add_argument("configs", nargs="+", metavar="CONFIG")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--card", type=float, nargs="+", default=[80], help="its GiB; give several for a line each")
    parser.add_argument("--host", type=float, default=32, help="its GiB")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(args.model, args.configs, Path(folder))
        for card in args.card:
            found = count(trainer, args.devices, card * GIB, args.host * GIB)
            stages = ", ".join(f"{name} {size / GIB:.1f}" for name, size in found.stages.items())
            verdict = "fits" if found.peak + SPARE_BYTES < card * GIB else "does not fit"
            print(
                f"{card:g} GiB: {found.choice.plan.in_use()} {verdict}. Peak {found.peak / GIB:.1f}, predicted with "
                f"the context {found.choice.peak / GIB:.1f}, on the host {found.host_bytes / GIB:.1f} ({stages})",
                flush=True,
            )


if __name__ == "__main__":
    main()
