"""Takes a network's frozen weights off the device, to be read from the base's files again."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from lit_dreambooth.process import gpu
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.training.network import Network
from lit_dreambooth.training.quantized import Int8Linear


def free_frozen_weights(network: Network) -> None:
    """Frees their memory, whoever still refers to the network."""
    network.unsettle()
    for weight in network.parameters():
        if not weight.requires_grad:
            weight.data = weight.new_empty(0)
    for layer in network.modules():
        if isinstance(layer, Int8Linear):
            layer.levels = layer.levels.new_empty(0)
    gpu.empty_cache()


@contextmanager
def parked(network: Network, weights: Mapping[str, Lazy]) -> Iterator[None]:
    """The network must be whole on its device. Afterwards its weights have the same values, at other addresses."""
    frozen = {name: weight for name, weight in network.named_parameters() if not weight.requires_grad}
    layouts = {name: (weight.shape, weight.stride()) for name, weight in frozen.items()}
    free_frozen_weights(network)
    try:
        yield
    finally:
        with torch.inference_mode(False), torch.no_grad():
            for name, weight in frozen.items():
                weight.data = weight.new_empty_strided(*layouts[name]).copy_(weights[name].load())
            for path, layer in network.named_modules():
                if isinstance(layer, Int8Linear):
                    whole = weights[f"{path}.weight"].load().to(layer.scale.device)
                    layer.levels = Int8Linear(whole, None, network.compute_dtype).levels
            network.settle()
