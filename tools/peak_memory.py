"""Computes a config's peak GPU memory over the whole run at true size, with torch's memory tracker on fake tensors.

    python tools/peak_memory.py [--devices N] MODEL CONFIG...

MODEL is sd15, sdxl, flux or a name in language_layouts.py. Nothing is downloaded, and no GPU is needed. Each stage runs
the package's own code in bf16. Sharded strategies hold 1/N of the state, and two of the largest block beside it.
"""

import argparse
import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

import language_layouts
import true_size
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.families.components import build_empty
from lit_dreambooth.fitting.base import RunTrainer
from lit_dreambooth.quality.sampling import images_at_once
from lit_dreambooth.sizing.memory import RESERVED_BYTES, SLACK
from lit_dreambooth.training.frozen import TILE_CELLS
from lit_dreambooth.training.network import Network

ENCODERS_BYTES = 4 * (22e6 + 151e6 + 15e6) + 0.6e9
"""DINO ViT-S/16, CLIP ViT-B/32 and VGG-16's features in fp32, with LPIPS's activations."""


class Tracker(MemTracker):
    """Without its figures for each module, which cannot hook frozen weights and take minutes at these sizes."""

    def _pre_fw_hook(self, *_: object) -> None:
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook


def _size(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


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


def stages(trainer: RunTrainer, devices: int, card: float = math.inf) -> dict[str, float]:
    """Bytes of the card in each stage, with CUDA's context and the allocator's gaps."""
    model = trainer.module
    dtype = torch.bfloat16
    family = model.family
    side = model.square[0]
    footprint = trainer.sizing.footprint("cuda", model.square)
    placement = trainer.sizing.placement(devices, 1)
    network = Network(family, False, model.lora, dtype, bool(model.quantize))
    network.quantize(None, torch.device("meta"))
    if model.gradient_checkpointing:
        network.recompute_activations()
    vae = build_empty(family, "vae")
    text = sum(2 * weight.numel() for name in family.text_encoders for weight in build_empty(family, name).parameters())
    cells, images = side // family.downscale, min(placement.micro_batch_size, placement.images)
    sharded = trainer.parallel.shards_optimizer

    def run(count: int) -> torch.Tensor:
        shapes = family.embedding_shapes(trainer.sizing.caption_tokens)
        words = {name: torch.empty(count, *shape, dtype=dtype) for name, shape in shapes.items()}
        return network(
            torch.empty(count, family.latent_channels, cells, cells), torch.empty(count), words, torch.empty(count, 6)
        )

    with FakeTensorMode(allow_non_fake_inputs=True):
        _faked(network), _faked(vae)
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
        keeps_gradients = sharded or devices > 1 or images < placement.images
        for weight in network.trained().values() if keeps_gradients else ():
            weight.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
        passing = _beyond(network, lambda: run(images).sum().backward())

    trained = footprint.trained
    if model.train_text_encoder:
        raise SystemExit("Trained text encoders are not tracked. Use `lit-dreambooth doctor`.")
    resting = _size(network) + trained * (placement.state_bytes + 4 * keeps_gradients)
    if sharded:
        shard = 0 if placement.traits.offloads else resting / devices
        resting = shard + 2 * footprint.largest_block * (2 + 4)

    def total(held: float) -> float:
        return RESERVED_BYTES["cuda"] + SLACK["cuda"] * held

    def decoding(held: float) -> float:
        """The run turns to tiles when a whole image does not fit."""
        return whole if total(held + whole) < card else tiled

    frozen = _size(network) - 4 * trained + 2 * trained * (not model.lora)
    found = {
        "class images": frozen + max(sample, decoding(frozen)),
        "caching": text + encode,
        "training": resting + passing,
        "sampling": resting + max(sample + _size(vae), decoding(resting)),
        "scoring": resting + ENCODERS_BYTES,
        "export": resting,
    }
    return {name: total(held) for name, held in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=["sd15", "sdxl", "flux", *language_layouts.LAYOUTS])
    parser.add_argument("configs", nargs="+", metavar="CONFIG")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--card", type=float, default=math.inf, help="its GiB, which decide how images are decoded")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        base = true_size.write(args.model, Path(folder))
        flags = [*(f"--config={name}" for name in args.configs), f"--model.base={base}"]
        trainer = DreamBoothCLI(flags).build_elsewhere()
        for name, size in stages(trainer, args.devices, args.card * 2**30).items():
            print(f"{name:<14}{size / 2**30:5.1f} GiB")


if __name__ == "__main__":
    main()
