"""One .safetensors file with the original names, as ComfyUI and A1111 load a checkpoint."""

from collections.abc import Mapping

import torch

from lit_dreambooth.export.pipeline import component_weights
from lit_dreambooth.families.contract import Family
from lit_dreambooth.storage.tensorfile import Lazy


def tensors(family: Family, trained: Mapping[str, Lazy], dtype: torch.dtype) -> dict[str, Lazy]:
    def weights_of(component: str) -> dict[str, Lazy]:
        return {name: lazy.to(dtype) for name, lazy in component_weights(family, component, trained).items()}

    trained_components = {name.partition(".")[0] for name in trained}
    return family.need_original_format().single_file(weights_of, trained_components)
