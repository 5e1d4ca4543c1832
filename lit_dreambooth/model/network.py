"""The models that training runs through: the denoiser, and the text encoders if they train."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from lit_dreambooth.adapters import strength
from lit_dreambooth.adapters.adapter import Adapter
from lit_dreambooth.families.blocks import find_blocks
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.model.memory_plan import MemoryPlan
from lit_dreambooth.model.transforms import modulations, offloading
from lit_dreambooth.model.transforms.checkpointing import Checkpointing, recomputed_count
from lit_dreambooth.model.transforms.eight_bit import FIRST_WITH, RotatedLinear
from lit_dreambooth.model.transforms.modulations import Modulations
from lit_dreambooth.model.transforms.offloading import Offloader, is_lora
from lit_dreambooth.model.transforms.quantized import LAYERS, QuantizedLinear, format_of
from lit_dreambooth.model.transforms.upsampling import ResizingConv, fold_upsamplers
from lit_dreambooth.model.transforms.winograd import use_winograd
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.system import gpu
from lit_dreambooth.weights import components

if TYPE_CHECKING:
    from lit_dreambooth.adapters.joined_lora import JoinedLora

NOISE_DEVIATION = 0.02
"""Random weights of this size keep activations finite."""


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed, cache_enabled=False)


def _noise(like: Tensor, device: torch.device) -> Tensor:
    return NOISE_DEVIATION * torch.randn_like(like, device=device)


class Network(nn.Module):
    """It is built with no weights. Frozen parameters have the type that is computed in."""

    def __init__(
        self,
        family: Family,
        train_text: bool,
        lora: Adapter | None,
        dtype: torch.dtype,
        quantized: bool | str = False,
        offloaded: int = 0,
        trained_dtype: torch.dtype = torch.float32,
    ) -> None:
        """`quantized` names a format, or is True for int8. `offloaded` blocks wait on the host."""
        super().__init__()
        self.family = family
        self.lora = lora
        self.compute_dtype = dtype
        self.quantized = quantized
        self.offloaded = offloaded
        self.offloader: Offloader | None = None
        self.rotates = False
        """Its quantized layers are stored so that they can multiply in 8 bits."""
        self.modulates_ahead = False
        self.modulations: Modulations | None = None
        self._checkpointing: Checkpointing | None = None
        self._is_settled = False
        self._joined_lora: JoinedLora | None = None
        self.encoders = tuple(family.text_encoders) if train_text else ()
        for component in (family.denoiser, *self.encoders):
            self.add_module(component, components.build_empty(family, component))
        if lora:
            lora.add_to(family, self._trainable_models())
        self.adapted_layers = strength.adapted_layers(self)
        fold_upsamplers(self.denoiser)
        use_winograd(self.denoiser)
        for component, model in self.named_children():
            frozen_dtype = family.frozen_dtype(component, dtype)
            for name, parameter in model.named_parameters():
                trains = self._trains(component, name)
                parameter.data = torch.empty_like(parameter, dtype=trained_dtype if trains else frozen_dtype)
                parameter.requires_grad_(trains)
        self.is_plain = lora.casts_itself(self) if lora else trained_dtype != torch.float32
        """This says that it computes in the type of the base's weights throughout, with no autocast."""
        self.train()

    @classmethod
    def planned(
        cls, family: Family, train_text: bool, lora: Adapter | None, dtype: torch.dtype, plan: MemoryPlan
    ) -> Self:
        trained_dtype = dtype if plan.has_bf16_weights and not lora else torch.float32
        network = cls(family, train_text, lora, dtype, plan.quantize or False, plan.offload_blocks, trained_dtype)
        network.rotates = plan.quantized_matmul and plan.quantize in FIRST_WITH
        network.modulates_ahead = plan.modulations_ahead
        return network

    @property
    def is_transformer(self) -> bool:
        return self.family.denoiser != "unet"

    def _is_trainable(self, component: str) -> bool:
        return component == self.family.denoiser or self.family.text.trains(component)

    def _trainable_models(self) -> dict[str, nn.Module]:
        return {component: model for component, model in self.named_children() if self._is_trainable(component)}

    def _trains(self, component: str, name: str) -> bool:
        if not self._is_trainable(component) or name.startswith(self.family.unused(component)):
            return False
        return self.lora is None or is_lora(name)

    def freeze(self) -> Self:
        """Readies the empty network for sampling alone: nothing trains, and all weights take their frozen types."""
        for component, model in self.named_children():
            components.cast(model, self.family.frozen_dtype(component, self.compute_dtype))
        self.is_plain = True
        self.rotates = False
        return self.requires_grad_(False)

    def settle(self) -> Self:
        """Works out what is constant. Call it once the weights are loaded, and only if they are whole on the device."""
        self._is_settled = True
        self._spare_recomputing()
        for layer in self.modules():
            if isinstance(layer, ResizingConv):
                layer.set_constant(not layer.weight.requires_grad)
        if self.lora:
            from lit_dreambooth.adapters.joined_lora import JoinedLora  # It imports peft, which is slow.

            # Offloaded layers cannot be joined, and blocks that differ in that would each be compiled.
            same_input = () if self.offloader else self.family.same_input
            self._joined_lora = JoinedLora(self, same_input, self.compute_dtype)
            gpu.empty_cache()  # The joined weights have left their old places.
        return self

    def unsettle(self) -> None:
        """Lets go of the joined weights, until the next `settle`."""
        self._joined_lora = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What is constant follows the weights to another device."""
        before = next(self.parameters()).device
        if self.offloader:  # `fn` would make a whole copy of each weight that waits.
            self.offloader.release()
        super()._apply(fn, recurse)
        now = next(self.parameters()).device
        if self.offloader:
            self.offloader.place(now)
        return self.settle() if self._is_settled and now != before else self

    def one_pass(self) -> AbstractContextManager[list[Tensor]]:
        """Holds a forward pass and its backward pass. Inside it, a LoRA takes far fewer operators."""
        return self._joined_lora.one_pass() if self._joined_lora else nullcontext([])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for component, model in self.named_children():
            if not self._is_trainable(component):  # A frozen text encoder may have dropout.
                model.eval()
        return self

    def forward(self, inputs: Inputs) -> Tensor:
        """Gives the prediction, in fp32."""
        dtype = self.compute_dtype
        noisy, text, references = inputs.noisy, inputs.text, inputs.references
        with autocast(noisy.device, torch.float32 if self.is_plain else dtype):
            if self.encoders:
                text = self.family.embed({name: self.get_submodule(name) for name in self.encoders}, text)
            if (mask := inputs.text_mask) is not None:
                text = {name: value * mask.view(-1, *[1] * (value.ndim - 1)) for name, value in text.items()}
            ahead = self.modulations.given_to(inputs._replace(text=text)) if self.modulations else nullcontext()
            if self.is_plain:
                noisy, references = noisy.to(dtype), tuple(reference.to(dtype) for reference in references)
            if self.is_plain or not self.encoders:
                text = {name: value.to(dtype) if value.is_floating_point() else value for name, value in text.items()}
            with ahead:
                inputs = inputs._replace(noisy=noisy, text=text, references=references)
                return inputs.predict(self.family, self.denoiser).float()

    @property
    def denoiser(self) -> nn.Module:
        return self.get_submodule(self.family.denoiser)

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def blocks(self, kinds: Collection[str]) -> list[nn.Module]:
        """Gives the modules of those classes, inner ones first."""
        return list(find_blocks(self, kinds).values())[::-1]

    def initial_weights(self, seed: int) -> dict[str, Lazy]:
        """Gives each parameter's value before the first step."""
        weights: dict[str, Lazy] = {}
        for component, model in self.named_children():
            # peft puts a level of its own into the name of each layer that it adapts.
            names = {name.replace(".base_layer.", "."): name for name, _ in model.named_parameters()}
            shapes = {plain: model.get_parameter(name).shape for plain, name in names.items() if not is_lora(name)}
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
        self.load_blocks(weights, device)
        return {name: weights[name] for name, parameter in self.named_parameters() if parameter.is_meta}

    def _repeated_blocks(self) -> dict[str, nn.Module]:
        return find_blocks(self, self.family.repeated_blocks)

    def offloadable_blocks(self) -> dict[str, nn.Module]:
        return {path: block for path, block in self._repeated_blocks().items() if offloading.can_wait(block)}

    def resident_blocks(self) -> list[nn.Module]:
        """Gives the blocks that could wait on the host, and do not."""
        blocks = self.offloadable_blocks().values()
        return [block for block in blocks if not any(map(offloading.is_waiting, block.modules()))]

    def waiting_names(self) -> set[str]:
        """Names the parameters and buffers that wait on the host."""
        resident = self.resident_blocks()
        blocks = {path: block for path, block in self.offloadable_blocks().items() if block not in resident}
        return {f"{path}.{name}" for path, block in blocks.items() for name in offloading.waiting_tensors(block)}

    def _hand_over(self, block: nn.Module, device: torch.device) -> None:
        self.offloader = self.offloader or Offloader()
        self.offloader.take(block, list(self.offloadable_blocks().values()).index(block), device)

    def offload(self, blocks: Iterable[nn.Module]) -> None:
        """Has more blocks of the loaded network wait on the host."""
        device = next(self.parameters()).device
        self.unsettle()
        for block in blocks:
            self._hand_over(block, device)
        self.to(device).settle()

    def _value(self, name: str, weights: Mapping[str, Lazy] | None, device: torch.device) -> Tensor:
        if weights:
            return weights[name].load()
        return _noise(self.get_parameter(name), device)

    def load_blocks(self, weights: Mapping[str, Lazy] | None, device: torch.device) -> None:
        """Loads the matrices that are quantized or that wait on the host. With no weights, they are noise.

        The network can run once it has been moved to the device.
        """
        self.take_modulations(weights, device)
        waiting = offloading.spread(list(self.offloadable_blocks().items()), self.offloaded)
        for path, block in waiting:  # One at a time, since they do not all fit on the device.
            if self.quantized:
                self._quantize_block(path, weights, device)
            else:
                for name in offloading.waiting_tensors(block):
                    value = self._value(f"{path}.{name}", weights, device)
                    components.fill(block, {name: Lazy.of(value)}, torch.device("cpu"))
            self._hand_over(block, device)
        self.quantize(weights, device)

    def modulating_paths(self) -> list[str]:
        """Gives the paths of the denoiser's parts that make its modulations."""
        return [modulations.EMBEDDER, *modulations.layer_paths(self.family, self.denoiser)]

    def take_modulations(self, weights: Mapping[str, Lazy] | None, device: torch.device) -> None:
        """Moves the modulation layers to the host, if the plan has them computed ahead."""
        if not self.modulates_ahead:
            return
        paths = [f"{self.family.denoiser}.{path}" for path in modulations.layer_paths(self.family, self.denoiser)]
        empty = {path: self.get_submodule(path) for path in paths}
        self.modulations = Modulations(self.family, self.denoiser, self.compute_dtype)
        for path, layer in empty.items() if device.type != "meta" else ():
            values = {
                name: weights[f"{path}.{name}"].load() if weights else _noise(weight, device)
                for name, weight in layer.named_parameters()
            }
            if self.quantized and not path.endswith(tuple(modulations.LAST)):
                weight, bias = (values[name].to(device) if name in values else None for name in ("weight", "bias"))
                assert weight is not None
                layer = self.quantized_layer(weight, bias, path)
            else:
                components.fill(layer, {name: Lazy.of(value) for name, value in values.items()}, torch.device("cpu"))
            self.modulations.take(layer, device)

    def quantize(self, weights: Mapping[str, Lazy] | None, device: torch.device) -> None:
        """Quantizes the frozen linear layers of the denoiser's blocks. With no weights, they are noise."""
        for path in self._repeated_blocks() if self.quantized else ():
            self._quantize_block(path, weights, device)

    def _quantize_block(self, block: str, weights: Mapping[str, Lazy] | None, device: torch.device) -> None:
        for path, layer in list(self.get_submodule(block).named_modules(prefix=block)):
            if isinstance(layer, nn.Linear) and not is_lora(path):
                weight = self._value(f"{path}.weight", weights, device).to(device)
                bias = None if layer.bias is None else self._value(f"{path}.bias", weights, device).to(device)
                self.set_submodule(path, self.quantized_layer(weight, bias, path))

    def quantized_layer(self, weight: Tensor, bias: Tensor | None, path: str) -> QuantizedLinear:
        kind = format_of(self.quantized) or "int8"
        is_modulation = any(path.removesuffix(".base_layer").endswith(f".{name}") for name in self.family.modulations)
        if self.rotates and not is_modulation:
            return RotatedLinear(weight, bias, self.compute_dtype, kind)
        return LAYERS[kind](weight, bias, self.compute_dtype)

    def skipped_in_checkpoints(self) -> tuple[str, ...]:
        """Names a block's layers whose outputs no gradient needs. A trained gate's would, and fp16's clip."""
        if not self.lora or self.lora.dora or self.encoders or self.compute_dtype == torch.float16:
            return ()
        blocks = tuple(f"{path}." for path in self._repeated_blocks())
        gates = [f".{name}." for name in (*self.family.modulations, *self.family.gates)]
        are_frozen = all(name.startswith(blocks) and not any(gate in name for gate in gates) for name in self.trained())
        return self.family.closing_layers if are_frozen else ()

    def recompute_activations(self, share: float = 1.0, keeps_attention: bool = False) -> None:
        """That share of the blocks is computed again in the backward pass."""
        blocks = list(self._repeated_blocks().values())
        kept = set(blocks[recomputed_count(share, len(blocks)) :])
        self._checkpointing = Checkpointing(kept, keeps_attention, self.has_dropout)
        self.denoiser.enable_gradient_checkpointing(self._checkpointing)  # type: ignore[operator]
        if self._is_settled:
            self._spare_recomputing()

    def _spare_recomputing(self) -> None:
        if self._checkpointing and self.is_transformer:
            self._checkpointing.is_whole_transformer = True
            self._checkpointing.closing_layers = self.skipped_in_checkpoints()

    @property
    def has_dropout(self) -> bool:
        configs = (self.family.configs[component] for component in self._trainable_models())
        in_base = any(config.get("dropout") or config.get("attention_dropout") for config in configs)
        return in_base or bool(self.lora and self.lora.dropout)
