"""LoRA layers through peft, and the values that they start from."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.existing_lora import ExistingLora, adaptable_layers
from lit_dreambooth.families.lora_files import DOWN, MAGNITUDE, UP, Layer
from lit_dreambooth.storage.tensorfile import Lazy


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...] | None = None
    dropout: float = 0.0
    dora: bool = False
    existing: ExistingLora | None = None
    layers: frozenset[Layer] | None = None
    """Exactly the layers to adapt, where a checkpoint says which they are."""

    def add_to(self, family: Family, models: Mapping[str, nn.Module]) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        from lit_dreambooth.training.lora_layer import make_lean

        unmatched = set(self.targets or ())
        for component, model in models.items():
            layers = adaptable_layers(component, model)
            usual = family.lora_targets if component == family.denoiser else family.text_lora_targets
            named = {t: [x for x in layers if f".{x.path}".endswith(f".{t}")] for t in (*(self.targets or ()), *usual)}
            unmatched -= {target for target, found in named.items() if found}
            chosen = {layer for target in self.targets or () for layer in named[target]}
            chosen |= {layer for layer in layers if self.existing and layer in self.existing.keys}
            chosen = chosen or {layer for target in usual for layer in named[target]}
            if self.layers is not None:
                chosen = {layer for layer in layers if layer in self.layers}
            if not chosen:
                continue
            config = LoraConfig(
                r=self.rank,
                lora_alpha=self.alpha,
                target_modules=sorted(layer.path for layer in chosen),
                lora_dropout=self.dropout,
                use_dora=self.dora,
                init_lora_weights=False,
            )
            inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
            make_lean(model)
        if unmatched:
            raise UserError(
                f"model.lora_targets: no linear or convolution layer is named {', '.join(sorted(unmatched))}. Give the "
                "ends of layers' names, such as to_q, to_out.0, ff.net.2, conv1, or q_proj for a trained text encoder."
            )

    @staticmethod
    def casts_itself(network: nn.Module) -> bool:
        """Says whether all its layers are ours. peft's, for a DoRA or a convolution, need autocast for 16 bits."""
        from peft.tuners.lora import LoraLayer

        from lit_dreambooth.training.lora_layer import LeanLinear

        return all(isinstance(layer, LeanLinear) for layer in network.modules() if isinstance(layer, LoraLayer))

    def initial(self, name: str, shapes: Mapping[str, torch.Size], base: Mapping[str, Lazy], seed: int) -> Lazy:
        """A LoRA parameter's first value. It depends on its name and the seed, so every rank finds the same."""
        layer, part = Layer.of(name)
        stem = name.removesuffix(part)

        def value(part: str) -> Tensor:
            # Lightning builds the model with its device as the default, and what is read from files is on the host.
            tensor = torch.zeros(shapes[stem + part], dtype=torch.float32, device="cpu")
            old = self.existing.load(layer, part) if self.existing else None
            if part == MAGNITUDE:
                return magnitudes(old).view(tensor.shape)
            if part == DOWN:
                draws = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(tuple(tensor.shape))
                tensor.copy_(torch.from_numpy(draws) / self.rank)
            if self.existing and old is not None:
                # A lower rank fills the first rows; the rest start as new ones do, and add nothing yet.
                if part == DOWN:
                    tensor.flatten(1)[: len(old)] = old
                else:
                    tensor.flatten(1)[:, : old.shape[1]] = old * self.existing.strength(layer) * self.rank / self.alpha
            return tensor

        def magnitudes(old: Tensor | None) -> Tensor:
            if self.existing and old is not None and not self.existing.divides_by_base_norm:
                return old
            weight = base[f"{stem}base_layer.weight"].load().float().flatten(1)
            change = value(UP).flatten(1) @ value(DOWN).flatten(1) * self.alpha / self.rank
            norms = (weight + change).norm(dim=1)
            return norms if old is None else old * norms / weight.norm(dim=1)

        return Lazy(tuple(shapes[name]), torch.float32, partial(value, part))
