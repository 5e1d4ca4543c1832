"""The LoKr of LyCORIS (Yeh et al., arXiv 2309.14859) as an adapter: a layer's change is a Kronecker product."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_dreambooth.adapters.adapter import Adapter, Weights, generator_for
from lit_dreambooth.export import merge
from lit_dreambooth.export.card import Card
from lit_dreambooth.families.contract import Family
from lit_dreambooth.run import Run
from lit_dreambooth.run.names import KOHYA_FILE
from lit_dreambooth.storage import tensorfile
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.components import build_empty
from lit_dreambooth.weights.loras.layers import LOKR_DOWN, LOKR_LARGE, LOKR_SMALL, LOKR_UP, Layer


@dataclass(frozen=True)
class Lokr(Adapter):
    """As in LyCORIS and ComfyUI, alpha / rank acts only on a layer whose large matrix is split in two."""

    factor: int | None = field(default=None, kw_only=True)

    @property
    def title(self) -> str:
        return "LoKr"

    def inject(self, model: nn.Module, options: dict[str, Any]) -> None:
        from peft import LoKrConfig, inject_adapter_in_model

        from lit_dreambooth.adapters.lokr_layer import make_lean

        config = LoKrConfig(alpha=self.alpha, decompose_factor=self.factor or -1, **options)
        inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
        make_lean(model)

    def casts_itself(self, network: nn.Module) -> bool:
        from peft.tuners.lokr import Conv2d

        return not any(isinstance(layer, Conv2d) for layer in network.modules())

    def initial(self, name: str, shapes: Mapping[str, torch.Size], base: Weights, seed: int) -> Lazy:
        """The large matrix starts at zero, and the others as a linear layer's weights do."""
        shape = tuple(shapes[name])

        def value() -> Tensor:
            if name.endswith((LOKR_LARGE, LOKR_DOWN)):
                return torch.zeros(shape, dtype=torch.float32, device="cpu")
            return torch.from_numpy(generator_for(name, seed).uniform(-1, 1, shape) / math.sqrt(shape[1])).float()

        return Lazy(shape, torch.float32, value)

    def _alpha_of(self, weight_shape: tuple[int, ...]) -> float:
        return self.rank_and_alpha(math.prod(weight_shape[2:]) > 1)[1]

    def _merged_layer(self, base: Lazy, parts: Weights) -> Tensor:
        loaded = {part: lazy.load().float() for part, lazy in parts.items()}
        if LOKR_LARGE in loaded:
            large = loaded[LOKR_LARGE].flatten(1)
        else:
            large = loaded[LOKR_UP] @ loaded[LOKR_DOWN] * self._alpha_of(base.shape) / len(loaded[LOKR_DOWN])
        return base.load().float() + torch.kron(loaded[LOKR_SMALL], large.contiguous()).view(base.shape)

    def merged(self, family: Family, trained: Weights) -> dict[str, Lazy]:
        return {
            f"{layer.component}.{layer.path}.weight": Lazy(
                base.shape, parts[LOKR_SMALL].dtype, partial(self._merged_layer, base, parts)
            )
            for layer, base, parts in merge.adapted_layers(family, trained)
        }

    def tensors(self, family: Family, trained: Weights) -> dict[str, Lazy]:
        """Gives the file's tensors. Products cannot be joined, so a transformer's layers keep diffusers' names."""
        denoiser = build_empty(family, family.denoiser)
        is_transformer = family.denoiser != "unet"
        tensors = {}
        for name, lazy in trained.items():
            layer, part = Layer.of(name)
            in_denoiser = layer.component == family.denoiser
            is_by_diffusers = in_denoiser and is_transformer
            stem = f"lycoris_{layer.path.replace('.', '_')}" if is_by_diffusers else layer.kohya_name(family)
            shape = denoiser.get_parameter(f"{layer.path}.weight").shape if in_denoiser else ()
            tensors[f"{stem}.{part.removesuffix('.default')}"] = lazy
            tensors[f"{stem}.alpha"] = Lazy.of(torch.tensor(float(self._alpha_of(shape))))
        return tensors

    def write(self, run: Run, folder: str, family: Family, trained: Weights, card: Card) -> None:
        self.write_file(run, f"{folder}/{KOHYA_FILE}", "kohya", family, trained, card)

    def write_file(self, run: Run, name: str, kind: str, family: Family, trained: Weights, card: Card) -> None:
        metadata = {
            "ss_network_module": "lycoris.kohya",
            "ss_network_dim": str(self.rank),
            "ss_network_alpha": str(float(self.alpha)),
            **card.metadata(family, is_lora=True, original_names=family.denoiser == "unet"),
        }
        with run.create(name) as file:
            tensorfile.write(file, self.tensors(family, trained), metadata)
