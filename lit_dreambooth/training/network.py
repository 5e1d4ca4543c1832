"""The models that training runs through: the denoiser, and the text encoders if they train."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lit_dreambooth.families.components import base_weights, build_empty
from lit_dreambooth.families.contract import Family, Text
from lit_dreambooth.tensorfile import Lazy
from lit_dreambooth.training.lora import Lora


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed, cache_enabled=False)


class Network(nn.Module):
    """Built with no weights. Trained parameters are fp32, and frozen ones have the type that is computed in."""

    def __init__(self, family: Family, train_text: bool, lora: Lora | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.family, self.lora, self.compute_dtype = family, lora, dtype
        self.encoders = tuple(family.text_encoders) if train_text else ()
        for component in (family.denoiser, *self.encoders):
            self.add_module(component, build_empty(family, component))
        if lora:
            lora.add_to(family, dict(self.named_children()))
        for component, model in self.named_children():
            for name, parameter in model.named_parameters():
                trains = (lora is None or ".lora_" in name) and not name.startswith(family.unused(component))
                parameter.data = torch.empty_like(parameter, dtype=torch.float32 if trains else dtype)
                parameter.requires_grad_(trains)
        self.train()

    def forward(
        self, noisy: Tensor, timesteps: Tensor, text: Text, geometry: Tensor, heard: Tensor | None = None
    ) -> Tensor:
        """`text` holds token ids if the encoders are here, and else embeddings. `heard` is 0 where text is ignored."""
        with autocast(noisy.device, self.compute_dtype):
            if self.encoders:
                text = self.family.embed({name: self.get_submodule(name) for name in self.encoders}, text)
            if heard is not None:
                text = {name: value * heard.view(-1, *[1] * (value.ndim - 1)) for name, value in text.items()}
            return self.family.predict(self.denoiser, noisy, timesteps, text, geometry).float()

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
            for plain, lazy in base_weights(self.family, component, shapes).items():
                weights[f"{component}.{names[plain]}"] = lazy
        shapes = {name: parameter.shape for name, parameter in self.named_parameters()}
        if self.lora:
            weights |= {name: self.lora.initial(name, shapes, weights, seed) for name in shapes if name not in weights}
        return weights

    def recompute_activations(self) -> None:
        self.denoiser.enable_gradient_checkpointing()  # type: ignore[operator]

    def compile_blocks(self) -> None:
        """Blocks of one class share their compiled code, and one graph with symbolic sizes serves every bucket."""
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
        for block in self.blocks(self.family.repeated_blocks):
            block.compile()

    @property
    def has_dropout(self) -> bool:
        configs = (self.family.configs[name] for name, _ in self.named_children())
        in_base = any(config.get("dropout") or config.get("attention_dropout") for config in configs)
        return in_base or bool(self.lora and self.lora.dropout)
