"""Takes a network's frozen weights off the device, to be read from the base's files again."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from lit_dreambooth.model.network import Network
from lit_dreambooth.model.transforms.offloading import is_waiting
from lit_dreambooth.model.transforms.quantized import QuantizedLinear
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.system import gpu


def _quantized_layers(network: Network) -> dict[str, QuantizedLinear]:
    layers = network.named_modules()
    return {path: layer for path, layer in layers if isinstance(layer, QuantizedLinear) and not is_waiting(layer)}


def free_frozen_weights(network: Network) -> None:
    """Frees their memory on the device, whoever still refers to the network."""
    network.unsettle()
    if network.offloader:
        network.offloader.release()
    for weight in network.parameters():
        if not weight.requires_grad:
            weight.data = weight.new_empty(0)
    for layer in _quantized_layers(network).values():
        layer.levels = layer.levels.new_empty(0)
    gpu.empty_cache()


@contextmanager
def parked(network: Network, weights: Mapping[str, Lazy]) -> Iterator[None]:
    """The network must not be sharded. Afterwards its weights have the same values, at other addresses."""
    device = next(network.parameters()).device
    waiting = network.waiting_names()
    frozen = {name: one for name, one in network.named_parameters() if not one.requires_grad and name not in waiting}
    layouts = {name: (weight.shape, weight.stride()) for name, weight in frozen.items()}
    free_frozen_weights(network)
    try:
        yield
    finally:
        with torch.inference_mode(False), torch.no_grad():
            for name, weight in frozen.items():
                weight.data = weight.new_empty_strided(*layouts[name]).copy_(weights[name].load())
            for path, layer in _quantized_layers(network).items():
                layer.levels = network.quantized_layer(weights[f"{path}.weight"].load().to(device), None, path).levels
            if network.offloader:
                network.offloader.place(device)
            network.settle()
