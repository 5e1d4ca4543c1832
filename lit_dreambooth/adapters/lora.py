"""The LoRA and the DoRA as adapters: their layers through peft, the values that they start from, and their files."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_dreambooth.adapters.adapter import Adapter, Weights, generator_for
from lit_dreambooth.export import lora as files
from lit_dreambooth.export import merge
from lit_dreambooth.export.card import Card
from lit_dreambooth.families.contract import Family
from lit_dreambooth.run import Run
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.loras.layers import DOWN, MAGNITUDE, UP, Layer


def _has_kernel(down_shape: tuple[int, ...]) -> bool:
    return any(side > 1 for side in down_shape[2:])


@dataclass(frozen=True)
class Lora(Adapter):
    starts_uniform: bool = field(default=False, kw_only=True)

    @property
    def title(self) -> str:
        return "DoRA" if self.dora else "LoRA"

    def inject(self, model: nn.Module, options: dict[str, Any]) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        from lit_dreambooth.adapters.lora_layer import make_lean

        config = LoraConfig(
            lora_alpha=self.alpha, lora_dropout=self.dropout, use_dora=self.dora, init_lora_weights=False, **options
        )
        inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
        make_lean(model)

    def casts_itself(self, network: nn.Module) -> bool:
        """peft's own layers, for a DoRA or a convolution, need autocast for 16 bits."""
        from peft.tuners.lora import LoraLayer

        from lit_dreambooth.adapters.lora_layer import LeanLinear

        return all(isinstance(layer, LeanLinear) for layer in network.modules() if isinstance(layer, LoraLayer))

    def initial(self, name: str, shapes: Mapping[str, torch.Size], base: Weights, seed: int) -> Lazy:
        layer, part = Layer.of(name)
        stem = name.removesuffix(part)
        rank, alpha = self.rank_and_alpha(_has_kernel(shapes[stem + DOWN]))

        def value(part: str) -> Tensor:
            # Lightning builds the model with its device as the default, and what is read from files is on the host.
            tensor = torch.zeros(shapes[stem + part], dtype=torch.float32, device="cpu")
            old = self.existing.load(layer, part) if self.existing else None
            if part == MAGNITUDE:
                return magnitudes(old).view(tensor.shape)
            if part == DOWN and self.starts_uniform:
                draws = generator_for(name, seed).uniform(-1, 1, tuple(tensor.shape))
                tensor.copy_(torch.from_numpy(draws) / math.sqrt(tensor[0].numel()))
            elif part == DOWN:
                tensor.copy_(torch.from_numpy(generator_for(name, seed).standard_normal(tuple(tensor.shape))) / rank)
            if self.existing and old is not None:
                # A lower rank fills the first rows; the rest start as new ones do, and add nothing yet.
                if part == DOWN:
                    tensor.flatten(1)[: len(old)] = old
                else:
                    tensor.flatten(1)[:, : old.shape[1]] = old * self.existing.strength(layer) * rank / alpha
            return tensor

        def magnitudes(old: Tensor | None) -> Tensor:
            if self.existing and old is not None and not self.existing.divides_by_base_norm:
                return old
            weight = base[f"{stem}base_layer.weight"].load().float().flatten(1)
            change = value(UP).flatten(1) @ value(DOWN).flatten(1) * alpha / rank
            norms = (weight + change).norm(dim=1)
            return norms if old is None else old * norms / weight.norm(dim=1)

        return Lazy(tuple(shapes[name]), torch.float32, partial(value, part))

    def _with_one_alpha(self, trained: Weights) -> Weights:
        """Gives the same model as weights for which `alpha` holds in every layer, as the exports take them."""
        factor = self.rank_and_alpha(is_wide_convolution=True)[1] / self.alpha
        scaled = dict(trained)
        for name, up in trained.items():
            if factor != 1 and name.endswith(UP) and _has_kernel(trained[name.replace(UP, DOWN)].shape):
                scaled[name] = Lazy(up.shape, up.dtype, partial(lambda one: one.load() * factor, up))
        return scaled

    def merged(self, family: Family, trained: Weights) -> dict[str, Lazy]:
        return merge.merged(family, self._with_one_alpha(trained), self.alpha)

    def write(self, run: Run, folder: str, family: Family, trained: Weights, card: Card) -> None:
        files.write(run, folder, family, self._with_one_alpha(trained), self.alpha, card)

    def write_file(self, run: Run, name: str, kind: str, family: Family, trained: Weights, card: Card) -> None:
        write = files.write_kohya if kind == "kohya" else files.write_comfyui
        write(run, name, family, self._with_one_alpha(trained), self.alpha, card)
