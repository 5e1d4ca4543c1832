"""A LoRA's change, added to the base's weights."""

from collections.abc import Iterator, Mapping
from functools import partial

from torch import Tensor

from lit_dreambooth.families.contract import Family
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.components import base_weights, build_empty, shapes_of
from lit_dreambooth.weights.loras.layers import DOWN, MAGNITUDE, UP, Layer


def change(parts: Mapping[str, Lazy], alpha: float) -> Tensor:
    """What a layer's LoRA adds to its weight, with one row for each output."""
    down = parts[DOWN].load().float().flatten(1)
    up = parts[UP].load().float().flatten(1)
    return alpha / len(down) * up @ down


def _merge(base: Lazy, parts: Mapping[str, Lazy], alpha: float) -> Tensor:
    weight = base.load().float().flatten(1) + change(parts, alpha)
    if MAGNITUDE in parts:
        weight *= parts[MAGNITUDE].load().view(-1, 1) / weight.norm(dim=1, keepdim=True)
    return weight.view(base.shape)


def adapted_layers(family: Family, trained: Mapping[str, Lazy]) -> Iterator[tuple[Layer, Lazy, dict[str, Lazy]]]:
    """Each adapted layer, with its weight in the base and its LoRA's parts."""
    layers: dict[Layer, dict[str, Lazy]] = {}
    for name, lazy in trained.items():
        layer, part = Layer.of(name)
        layers.setdefault(layer, {})[part] = lazy
    components = {layer.component for layer in layers}
    bases = {name: base_weights(family, name, shapes_of(build_empty(family, name))) for name in components}
    for layer, parts in layers.items():
        yield layer, bases[layer.component][f"{layer.path}.weight"], parts


def merged(family: Family, trained: Mapping[str, Lazy], alpha: float) -> dict[str, Lazy]:
    """The adapted layers' whole weights, by the names that they have when all weights train."""
    return {
        f"{layer.component}.{layer.path}.weight": Lazy(base.shape, parts[UP].dtype, partial(_merge, base, parts, alpha))
        for layer, base, parts in adapted_layers(family, trained)
    }
