"""The models that training runs through: the denoiser, and the text encoders if they train."""

from collections.abc import Iterable, Mapping
from typing import Self

import torch
from torch import Tensor, nn

from lit_dreambooth.families.components import base_weights, build_empty, stored_buffers, whole_weights
from lit_dreambooth.families.contract import Family, Text
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.training.lora import Lora
from lit_dreambooth.training.quantized import Int8Linear
from lit_dreambooth.training.upsampling import fold_upsamplers


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed, cache_enabled=False)


def frozen_dtype(family: Family, component: str, dtype: torch.dtype) -> torch.dtype:
    """T5 overflows fp16, and transformers would clamp its values in silence. So it takes bf16 in that place."""
    return torch.bfloat16 if component == family.t5 and dtype == torch.float16 else dtype


class Network(nn.Module):
    """Built with no weights. Trained parameters are fp32, and frozen ones have the type that is computed in."""

    def __init__(
        self, family: Family, train_text: bool, lora: Lora | None, dtype: torch.dtype, quantized: bool = False
    ) -> None:
        super().__init__()
        self.family, self.lora, self.compute_dtype, self.quantized = family, lora, dtype, quantized
        self.encoders = tuple(family.text_encoders) if train_text else ()
        for component in (family.denoiser, *self.encoders):
            self.add_module(component, build_empty(family, component))
        if lora:
            lora.add_to(family, {name: model for name, model in self.named_children() if name != family.t5})
        fold_upsamplers(self.denoiser)
        for component, model in self.named_children():
            frozen = frozen_dtype(family, component, dtype)
            for name, parameter in model.named_parameters():
                trains = (lora is None or ".lora_" in name) and not name.startswith(family.unused(component))
                trains = trains and component != family.t5
                parameter.data = torch.empty_like(parameter, dtype=torch.float32 if trains else frozen)
                parameter.requires_grad_(trains)
        self.train()

    def freeze(self) -> Self:
        """Readies the empty network for sampling alone: nothing trains, and all weights take their frozen types."""
        for component, model in self.named_children():
            nn.Module.to(model, frozen_dtype(self.family, component, self.compute_dtype))
        return self.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.family.t5 in self.encoders:  # It is frozen, and has dropout.
            self.get_submodule(self.family.t5).eval()
        return self

    def forward(
        self, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor, text_mask: Tensor | None = None
    ) -> Tensor:
        """`text` holds token ids if the encoders are here, and else embeddings.

        `text_mask` is 0 for each image whose text is ignored.
        """
        with autocast(noisy.device, self.compute_dtype):
            if self.encoders:
                text = self.family.embed({name: self.get_submodule(name) for name in self.encoders}, text)
            if text_mask is not None:
                text = {name: value * text_mask.view(-1, *[1] * (value.ndim - 1)) for name, value in text.items()}
            return self.family.predict(self.denoiser, noisy, timesteps, text, conditions).float()

    @property
    def denoiser(self) -> nn.Module:
        return self.get_submodule(self.family.denoiser)

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def blocks(self, kinds: Iterable[str]) -> list[nn.Module]:
        """The modules of those classes, inner ones first."""
        return [module for module in reversed(list(self.modules())) if type(module).__name__ in kinds]

    def initial_weights(self, seed: int) -> dict[str, Lazy]:
        weights = {}
        for component, model in self.named_children():
            names = {name.replace(".base_layer.", "."): name for name, _ in model.named_parameters()}
            shapes = {plain: model.get_parameter(name).shape for plain, name in names.items() if ".lora_" not in name}
            for plain, lazy in whole_weights(self.family, component, shapes | stored_buffers(model)).items():
                if plain in names:
                    weights[f"{component}.{names[plain]}"] = lazy
        shapes = {name: parameter.shape for name, parameter in self.named_parameters()}
        if self.lora:
            weights |= {name: self.lora.initial(name, shapes, weights, seed) for name in shapes if name not in weights}
        return weights

    def prepare(self, weights: dict[str, Lazy], device: torch.device) -> dict[str, Lazy]:
        """Loads all that is no parameter, and gives the weights that are left to load."""
        for name, lazy in base_weights(self.family, self.family.denoiser, stored_buffers(self.denoiser)).items():
            self.denoiser.get_buffer(name).copy_(lazy.load())
        self.quantize(weights, device)
        return {name: weights[name] for name, _ in self.named_parameters()}

    def quantize(self, weights: Mapping[str, Lazy] | None, device: torch.device) -> None:
        """Puts the frozen linear layers of the denoiser's blocks in 8 bits. With no weights, they are noise."""
        blocks = self.blocks(self.family.repeated_blocks) if self.quantized else []
        layers = {layer for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)}
        for path, layer in list(self.named_modules()):
            if layer in layers and ".lora_" not in path:
                values = {
                    name: weights[f"{path}.{name}"].load().to(device)
                    if weights
                    else 0.02 * torch.randn_like(empty, device=device)
                    for name, empty in layer.named_parameters()
                }
                self.set_submodule(path, Int8Linear(values["weight"], values.get("bias"), self.compute_dtype))

    def recompute_activations(self) -> None:
        self.denoiser.enable_gradient_checkpointing()  # type: ignore[operator]

    @property
    def has_dropout(self) -> bool:
        configs = (self.family.configs[name] for name, _ in self.named_children() if name != self.family.t5)
        in_base = any(config.get("dropout") or config.get("attention_dropout") for config in configs)
        return in_base or bool(self.lora and self.lora.dropout)
