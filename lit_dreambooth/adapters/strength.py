"""A network's adapter at another strength, or switched off."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn


def adapted_layers(network: nn.Module) -> list[Any]:
    return [layer for layer in network.modules() if hasattr(layer, "base_layer")]


@contextmanager
def switched_off(layers: Sequence[Any]) -> Iterator[None]:
    """Meanwhile each layer is its base's. peft's own switch would also change which weights want a gradient."""
    for layer in layers:
        vars(layer)["forward"] = layer.base_layer
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _between(strength: float, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    plain: Tensor = layer.base_layer(*inputs)
    return plain.lerp(output.to(plain.dtype), strength)


@contextmanager
def at_strength(network: nn.Module, strength: float) -> Iterator[None]:
    """Meanwhile each layer's change is multiplied by that number, as in ComfyUI. It is for sampling."""
    with ExitStack() as stack:
        for layer in adapted_layers(network) if strength != 1 else ():
            if getattr(layer, "lora_variant", None):  # A DoRA's magnitudes change the layer too.
                stack.enter_context(layer.register_forward_hook(partial(_between, strength)))
            else:
                stack.callback(layer.scaling.update, dict(layer.scaling))
                layer.scaling.update({name: strength * scale for name, scale in layer.scaling.items()})
        yield
