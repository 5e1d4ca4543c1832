"""From an empty network to one that runs: every transform, in its order."""

from pathlib import Path

import torch

from lit_dreambooth.model.network import Network
from lit_dreambooth.model.spec import Spec
from lit_dreambooth.model.transforms.compiling import compile_blocks
from lit_dreambooth.optim.optimizers import is_well_known
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.components import fill


def for_training(
    network: Network, weights: dict[str, Lazy], spec: Spec, parallel: Parallel, cache: Path, channels_last: bool
) -> None:
    """The empty network has its adapter already. No weight is ever on the device in a larger form than its last."""
    device = parallel.root_device

    # 1. Take out the modulations, quantize and offload, one block at a time as it is read.
    weights = network.prepare(weights, device)

    # 2. Add the frozen LoRAs, which wrap the layers in their final form.
    if spec.frozen_loras:
        spec.frozen_loras.attach(network.denoiser, parallel.mixed.dtype, device)

    # 3. Checkpoint.
    if share := spec.memory_plan.gradient_checkpointing:
        network.recompute_activations(share, spec.memory_plan.keep_attention)

    # 4. Compile, where that is asked for. Otherwise step/compile_trial.py does it, with a real step to check against.
    if spec.keys.compiles:
        compile_blocks(network.blocks(network.family.repeated_blocks), cache, network.is_transformer)

    # 5. Shard, and read the other weights.
    parallel.load(network, weights, network.blocks(network.family.sharded_blocks))

    # 6. Lay out a UNet's kernels. An optimizer of another package may take its weights for contiguous.
    if channels_last:
        takes_any_layout = is_well_known(spec.optimizer_choice.load_class())
        for parameter in network.parameters():
            if parameter.ndim == 4 and (takes_any_layout or not parameter.requires_grad):
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)

    # 7. Join a LoRA's sibling layers, which needs them whole.
    if not parallel.shards_optimizer:
        network.settle()


def for_sampling(network: Network, weights: dict[str, Lazy], device: torch.device) -> None:
    """A frozen network is quantized, offloaded and joined, and is whole on each device."""
    fill(network, network.prepare(weights, device), device)
    network.to(device).settle()
