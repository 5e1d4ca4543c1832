"""What the transformer families have in common: flow matching, T5, and layers that the original models fuse."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lit_dreambooth.families.contract import Family, Text
from lit_dreambooth.families.objectives import FlowMatching, TimestepSettings
from lit_dreambooth.storage.tensorfile import Lazy

Fused = dict[str, list[str]]
"""Each layer of the original model, with diffusers' layers whose outputs it joins."""


def joint_attention(block: str, side: str) -> Fused:
    """The layers of a block's image or text stream, by their part in it."""
    image = {"qkv": "attn.to_q attn.to_k attn.to_v", "out": "attn.to_out.0", "norm_q": "attn.norm_q"}
    image |= {"norm_k": "attn.norm_k", "modulation": "norm1.linear", "up": "ff.net.0.proj", "down": "ff.net.2"}
    text = {"qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj", "out": "attn.to_add_out"}
    text |= {"norm_q": "attn.norm_added_q", "norm_k": "attn.norm_added_k", "modulation": "norm1_context.linear"}
    text |= {"up": "ff_context.net.0.proj", "down": "ff_context.net.2"}
    return {
        part: [block + name for name in names.split()] for part, names in (image if side == "image" else text).items()
    }


def _rows(whole: Lazy, start: int, end: int) -> Lazy:
    count = len(range(whole.shape[0])[start:end])
    return Lazy((count, *whole.shape[1:]), whole.dtype, lambda: whole.load()[start:end].clone())


def _halves_swapped(whole: Lazy) -> Lazy:
    return Lazy(whole.shape, whole.dtype, lambda: whole.load().roll(whole.shape[0] // 2, dims=0))


class FlowFamily(Family):
    transformer_prefix: ClassVar[str]
    single_file_has_vae: ClassVar[bool]

    denoiser = "transformer"
    predictions = ("flow",)
    patch = 2
    kohya_uses_original_names = True
    full_learning_rate = 1e-5
    lora_targets = tuple(
        f"attn.{name}"
        for name in ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
    )

    @abstractmethod
    def original_layers(self) -> Fused: ...

    @property
    def swapped_layers(self) -> tuple[str, ...]:
        """The original model has their two halves, scale and shift, the other way round."""
        return ("norm_out.linear",)

    def fused_layers(self) -> Fused:
        return self.original_layers() | {
            "final_layer.linear": ["proj_out"],
            "final_layer.adaLN_modulation.1": ["norm_out.linear"],
        }

    @property
    def text_width(self) -> int:
        return int(self.configs["transformer"].get("joint_attention_dim", 4096))

    def text_widths(self) -> list[tuple[int | None, int | None]]:
        return [(self.configs[self.t5].get("d_model"), self.text_width)] if self.t5 in self.configs else []

    def weights(self, component: str) -> dict[str, Lazy]:
        stored = super().weights(component)
        is_original = component == self.denoiser and "final_layer.linear.weight" in stored
        return self._unfused(stored) if is_original else stored

    def _unfused(self, original: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """A tensor that has no place in diffusers' model keeps its name, so that it is noticed as left over."""
        config = self.configs[self.denoiser]
        width = config["num_attention_heads"] * config["attention_head_dim"]
        fused = self.fused_layers()
        weights = {}
        for name, lazy in original.items():
            layer, _, ending = name.rpartition(".")
            if name in fused:
                weights[fused[name][0]] = lazy
            elif layer in fused:
                ending = "weight" if ending == "scale" else ending
                *first, last = fused[layer]
                if last in self.swapped_layers:
                    lazy = _halves_swapped(lazy)
                # q, k and v have the model's width, and the last layer takes the rest.
                for number, ours in enumerate(first):
                    weights[f"{ours}.{ending}"] = _rows(lazy, number * width, (number + 1) * width)
                weights[f"{last}.{ending}"] = _rows(lazy, len(first) * width, lazy.shape[0]) if first else lazy
            else:
                weights[name] = lazy
        return weights

    def embed_t5(self, encoders: Mapping[str, nn.Module], tokens: Text) -> Tensor:
        ids = tokens[self.t5][:, 0]
        with torch.autocast(ids.device.type, enabled=False):  # It overflows fp16, so its weights' type decides.
            return encoders[self.t5](ids).last_hidden_state

    def shift(self, cells: int) -> float:
        """How far the base's sampler moves its timesteps toward noise, for a latent of so many cells."""
        config = self.scheduler_config
        if not config.get("use_dynamic_shifting"):
            return float(config.get("shift", 1.0))
        least, most = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
        low, high = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
        return math.exp(low + (high - low) * (cells / self.patch**2 - least) / (most - least))

    def objective(self, settings: TimestepSettings, device: torch.device) -> FlowMatching:
        return FlowMatching(settings, self.shift)

    def start_sampling(self, steps: int, cells: int, device: torch.device) -> Any:
        scheduler = self.scheduler()
        scheduler.set_timesteps(steps, mu=math.log(self.shift(cells)), device=device)
        return scheduler
