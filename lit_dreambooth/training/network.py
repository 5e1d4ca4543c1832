"""The models that training runs through: the denoiser, and the text encoders if they train."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_dreambooth.families import components
from lit_dreambooth.families.contract import Family, Text
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.training.lora import Lora
from lit_dreambooth.training.quantized import Int8Linear
from lit_dreambooth.training.upsampling import ResizingConv, fold_upsamplers
from lit_dreambooth.training.winograd import use_winograd

if TYPE_CHECKING:
    from lit_dreambooth.training.joined_lora import JoinedLora

NOISE_DEVIATION = 0.02
"""Random weights of this size keep activations finite."""


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed, cache_enabled=False)


def _is_lora(name: str) -> bool:
    return ".lora_" in name


class Network(nn.Module):
    """It is built with no weights. Trained parameters are fp32, and frozen ones have the type that is computed in."""

    def __init__(
        self, family: Family, train_text: bool, lora: Lora | None, dtype: torch.dtype, quantized: bool = False
    ) -> None:
        super().__init__()
        self.family = family
        self.lora = lora
        self.compute_dtype = dtype
        self.quantized = quantized
        self._is_settled = False
        self._joined_lora: JoinedLora | None = None
        self.encoders = tuple(family.text_encoders) if train_text else ()
        for component in (family.denoiser, *self.encoders):
            self.add_module(component, components.build_empty(family, component))
        if lora:
            lora.add_to(family, self._trainable_models())
        fold_upsamplers(self.denoiser)
        use_winograd(self.denoiser)
        for component, model in self.named_children():
            frozen_dtype = family.frozen_dtype(component, dtype)
            for name, parameter in model.named_parameters():
                trains = self._trains(component, name)
                parameter.data = torch.empty_like(parameter, dtype=torch.float32 if trains else frozen_dtype)
                parameter.requires_grad_(trains)
        self.is_plain = lora is not None and lora.casts_itself(self)
        """This says that it computes in its frozen weights' type throughout, with no autocast."""
        self.train()

    def _is_trainable(self, component: str) -> bool:
        return component == self.family.denoiser or self.family.text.trains(component)

    def _trainable_models(self) -> dict[str, nn.Module]:
        return {component: model for component, model in self.named_children() if self._is_trainable(component)}

    def _trains(self, component: str, name: str) -> bool:
        if not self._is_trainable(component) or name.startswith(self.family.unused(component)):
            return False
        return self.lora is None or _is_lora(name)

    def freeze(self) -> Self:
        """Readies the empty network for sampling alone: nothing trains, and all weights take their frozen types."""
        for component, model in self.named_children():
            components.cast(model, self.family.frozen_dtype(component, self.compute_dtype))
        self.is_plain = True
        return self.requires_grad_(False)

    def settle(self) -> Self:
        """Works out what is constant. Call it once the weights are loaded, and only if they are whole on the device."""
        self._is_settled = True
        for layer in self.modules():
            if isinstance(layer, ResizingConv):
                layer.set_constant(not layer.weight.requires_grad)
        if self.lora:
            from lit_dreambooth.training.joined_lora import JoinedLora  # It imports peft, which is slow.

            self._joined_lora = JoinedLora(self, self.family.same_input, self.compute_dtype)
        return self

    def unsettle(self) -> None:
        """Lets go of the joined weights, until the next `settle`."""
        self._joined_lora = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What is constant follows the weights to another device."""
        before = next(self.parameters()).device
        super()._apply(fn, recurse)
        has_moved = next(self.parameters()).device != before
        return self.settle() if self._is_settled and has_moved else self

    def one_pass(self) -> AbstractContextManager[None]:
        """Holds a forward pass and its backward pass. Inside it, a LoRA takes far fewer operators."""
        return self._joined_lora.one_pass() if self._joined_lora else nullcontext()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for component, model in self.named_children():
            if not self._is_trainable(component):  # A frozen text encoder may have dropout.
                model.eval()
        return self

    def forward(
        self, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor, text_mask: Tensor | None = None
    ) -> Tensor:
        """Gives the prediction. `text` holds token ids if the encoders are here, and else embeddings.

        `text_mask` is 0 for each image whose text is ignored.
        """
        dtype = self.compute_dtype
        with autocast(noisy.device, torch.float32 if self.is_plain else dtype):
            if self.encoders:
                text = self.family.embed({name: self.get_submodule(name) for name in self.encoders}, text)
            if text_mask is not None:
                text = {name: value * text_mask.view(-1, *[1] * (value.ndim - 1)) for name, value in text.items()}
            if self.is_plain:
                noisy = noisy.to(dtype)
            if self.is_plain or not self.encoders:
                text = {name: value.to(dtype) if value.is_floating_point() else value for name, value in text.items()}
            return self.family.predict(self.denoiser, noisy, timesteps, text, conditions).float()

    @property
    def denoiser(self) -> nn.Module:
        return self.get_submodule(self.family.denoiser)

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def blocks(self, kinds: Iterable[str]) -> list[nn.Module]:
        """Gives the modules of those classes, inner ones first."""
        return [module for module in reversed(list(self.modules())) if type(module).__name__ in kinds]

    def initial_weights(self, seed: int) -> dict[str, Lazy]:
        """Gives each parameter's value before the first step."""
        weights: dict[str, Lazy] = {}
        for component, model in self.named_children():
            # peft puts a level of its own into the name of each layer that it adapts.
            names = {name.replace(".base_layer.", "."): name for name, _ in model.named_parameters()}
            shapes = {plain: model.get_parameter(name).shape for plain, name in names.items() if not _is_lora(name)}
            stored = components.whole_weights(self.family, component, shapes | components.stored_buffers(model))
            weights |= {f"{component}.{names[plain]}": stored[plain] for plain in shapes}
        shapes = components.shapes_of(self)
        if self.lora:
            weights |= {name: self.lora.initial(name, shapes, weights, seed) for name in shapes if name not in weights}
        return weights

    def prepare(self, weights: dict[str, Lazy], device: torch.device) -> dict[str, Lazy]:
        """Loads all that is no parameter, and gives the weights that are left to load."""
        for component, model in self.named_children():
            buffers = components.base_weights(self.family, component, components.stored_buffers(model))
            components.fill_buffers(model, buffers)
        self.quantize(weights, device)
        return {name: weights[name] for name, _ in self.named_parameters()}

    def quantize(self, weights: Mapping[str, Lazy] | None, device: torch.device) -> None:
        """Puts the frozen linear layers of the denoiser's blocks in 8 bits. With no weights, they are noise."""
        if not self.quantized:
            return

        def value(name: str) -> Tensor:
            if weights:
                return weights[name].load().to(device)
            return NOISE_DEVIATION * torch.randn_like(self.get_parameter(name), device=device)

        in_blocks = {layer for block in self.blocks(self.family.repeated_blocks) for layer in block.modules()}
        for path, layer in list(self.named_modules()):
            if isinstance(layer, nn.Linear) and layer in in_blocks and not _is_lora(path):
                weight = value(f"{path}.weight")
                bias = None if layer.bias is None else value(f"{path}.bias")
                self.set_submodule(path, Int8Linear(weight, bias, self.compute_dtype))

    def recompute_activations(self) -> None:
        # Keeping the random state costs the host time in each block, and cannot be recorded in a CUDA graph.
        recompute = partial(checkpoint, use_reentrant=False, preserve_rng_state=self.has_dropout)
        self.denoiser.enable_gradient_checkpointing(recompute)  # type: ignore[operator]

    @property
    def has_dropout(self) -> bool:
        configs = (self.family.configs[component] for component in self._trainable_models())
        in_base = any(config.get("dropout") or config.get("attention_dropout") for config in configs)
        return in_base or bool(self.lora and self.lora.dropout)
