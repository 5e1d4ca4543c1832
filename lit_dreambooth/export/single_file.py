"""One .safetensors file with the original names, as ComfyUI and A1111 load a checkpoint."""

from collections.abc import Mapping

import torch

from lit_dreambooth.errors import UserError
from lit_dreambooth.export import fused
from lit_dreambooth.export.pipeline import component_weights
from lit_dreambooth.families import original_names
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.flow import FlowFamily
from lit_dreambooth.storage.tensorfile import Lazy


def tensors(family: Family, trained: Mapping[str, Lazy], dtype: torch.dtype) -> dict[str, Lazy]:
    found: dict[str, Lazy] = {}
    prefixes = family.original_prefixes

    def weights(component: str) -> dict[str, Lazy]:
        return {name: lazy.to(dtype) for name, lazy in component_weights(family, component, trained).items()}

    if isinstance(family, FlowFamily):
        if any(not name.startswith(family.denoiser) for name in trained):
            raise UserError(
                f"A single file of {family.name} holds no text encoders, and they were trained. Use --format diffusers."
            )
        found = fused.weights(family, weights(family.denoiser))
        prefixes = {"vae": original_names.VAE} if family.single_file_has_vae else {}
    for component, prefix in prefixes.items():
        found |= original_names.to_original(prefix, family.configs[component], weights(component))
    # Without these markers, other programs take any model for one that predicts the noise.
    markers = {
        "v_pred": family.prediction_type == "v_prediction",
        "ztsnr": family.scheduler_config.get("rescale_betas_zero_snr"),
    }
    return found | {name: Lazy.of(torch.zeros(0)) for name, holds in markers.items() if holds}
