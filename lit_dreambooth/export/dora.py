"""A DoRA's magnitudes as ComfyUI reads them.

peft, OneTrainer and we scale each output by magnitude / norm(base + change). ComfyUI scales it by
magnitude / norm(base), so the same model needs other magnitudes there.
"""

from collections.abc import Mapping
from functools import partial

from torch import Tensor

from lit_dreambooth.export import merge
from lit_dreambooth.families.contract import Family
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.loras.layers import MAGNITUDE


def _rescaled(base: Lazy, parts: Mapping[str, Lazy], alpha: float) -> Tensor:
    weight = base.load().float().flatten(1)
    adapted = weight + merge.change(parts, alpha)
    return parts[MAGNITUDE].load().flatten() * weight.norm(dim=1) / adapted.norm(dim=1)


def for_comfyui(family: Family, trained: Mapping[str, Lazy], alpha: float) -> dict[str, Lazy]:
    """The trained tensors with those magnitudes. A plain LoRA comes back as it is."""
    converted = dict(trained)
    for layer, base, parts in merge.adapted_layers(family, trained):
        if MAGNITUDE in parts:
            old = parts[MAGNITUDE]
            name = f"{layer.component}.{layer.path}.{MAGNITUDE}"
            converted[name] = Lazy(old.shape, old.dtype, partial(_rescaled, base, parts, alpha))
    return converted
