"""A LoRA's change, added to the base's weights."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor

from lit_dreambooth.families.components import base_weights, build_empty, shapes_of
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.lora_files import DOWN, MAGNITUDE, UP, Layer
from lit_dreambooth.tensorfile import Lazy


def _merge(base: Lazy, parts: Mapping[str, Lazy], alpha: float) -> Tensor:
    down, up = parts[DOWN].load().flatten(1), parts[UP].load().flatten(1)
    weight = base.load().float().flatten(1) + alpha / len(down) * up @ down
    if MAGNITUDE in parts:
        weight *= parts[MAGNITUDE].load().view(-1, 1) / weight.norm(dim=1, keepdim=True)
    return weight.view(base.shape)


def merged(family: Family, trained: Mapping[str, Lazy], alpha: float) -> dict[str, Lazy]:
    """The adapted layers' whole weights, by the names that they have when all weights train."""
    layers: dict[Layer, dict[str, Lazy]] = {}
    for name, lazy in trained.items():
        layer, part = Layer.of(name)
        layers.setdefault(layer, {})[part] = lazy
    components = {layer.component for layer in layers}
    bases = {name: base_weights(family, name, shapes_of(build_empty(family, name))) for name in components}
    weights = {}
    for layer, parts in layers.items():
        base = bases[layer.component][f"{layer.path}.weight"]
        weights[f"{layer.component}.{layer.path}.weight"] = Lazy(
            base.shape, parts[UP].dtype, partial(_merge, base, parts, alpha)
        )
    return weights
