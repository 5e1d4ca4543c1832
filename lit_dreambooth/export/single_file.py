"""One .safetensors file with the original names, as ComfyUI and A1111 load a checkpoint."""

from collections.abc import Mapping

import torch

from lit_dreambooth.export.pipeline import component_weights
from lit_dreambooth.families import original_names
from lit_dreambooth.families.contract import Family
from lit_dreambooth.tensorfile import Lazy


def tensors(family: Family, trained: Mapping[str, Lazy], dtype: torch.dtype) -> dict[str, Lazy]:
    found: dict[str, Lazy] = {}
    for component in family.models:
        weights = {name: lazy.to(dtype) for name, lazy in component_weights(family, component, trained).items()}
        found |= original_names.to_original(family.original_prefixes[component], family.configs[component], weights)
    # Without these markers, other programs take any model for one that predicts the noise.
    markers = {
        "v_pred": family.prediction_type == "v_prediction",
        "ztsnr": family.scheduler_config.get("rescale_betas_zero_snr"),
    }
    return found | {name: Lazy.of(torch.zeros(0)) for name, holds in markers.items() if holds}
