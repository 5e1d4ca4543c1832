"""The defaults of a transformer that is trained by flow matching."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from lit_dreambooth.families.attention import kept_fused
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.fused_format import FusedFormat
from lit_dreambooth.families.objectives import FlowMatching, TimestepSettings
from lit_dreambooth.families.original_format import Fused, OriginalFormat
from lit_dreambooth.families.text import Text

T5_XXL_WIDTH = 4096
SHIFT_DEFAULTS = {"base_image_seq_len": 256, "max_image_seq_len": 4096, "base_shift": 0.5, "max_shift": 1.15}
"""diffusers takes these where a scheduler's config lacks them."""


def joint_attention(block: str, side: str) -> Fused:
    """Gives the layers of a block's image or text stream, by their part in it."""
    image = {"qkv": "attn.to_q attn.to_k attn.to_v", "out": "attn.to_out.0", "norm_q": "attn.norm_q"}
    image |= {"norm_k": "attn.norm_k", "modulation": "norm1.linear", "up": "ff.net.0.proj", "down": "ff.net.2"}
    text = {"qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj", "out": "attn.to_add_out"}
    text |= {"norm_q": "attn.norm_added_q", "norm_k": "attn.norm_added_k", "modulation": "norm1_context.linear"}
    text |= {"up": "ff_context.net.0.proj", "down": "ff_context.net.2"}
    stream = image if side == "image" else text
    return {part: [block + name for name in names.split()] for part, names in stream.items()}


class FlowFamily(Family):
    """`predict` gets timesteps from 0 for the image to 1000 for noise, and gives the noise minus the image."""

    denoiser = "transformer"
    predictions = ("flow",)
    patch = 2
    full_learning_rate = 1e-5
    lora_targets = tuple(
        f"attn.{name}"
        for name in ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
    )
    kohya_prefixes: ClassVar = {"transformer": "lora_unet"}
    kohya_uses_original_names = True

    def __init_subclass__(cls, **arguments: Any) -> None:
        """A transformer is sharded by its repeated blocks, unless its family says otherwise."""
        super().__init_subclass__(**arguments)
        if "repeated_blocks" in vars(cls) and "sharded_blocks" not in vars(cls):
            cls.sharded_blocks = cls.repeated_blocks

    # ---- Noise levels ----

    timestep_sampling: ClassVar[str] = "logit_normal"
    """The family's training script draws from this distribution."""

    @property
    def usual_timesteps(self) -> TimestepSettings:
        """diffusers' scripts that draw uniformly apply the scheduler's shift only where it is one for all sizes."""
        is_unshifted = self.timestep_sampling == "uniform" and self.scheduler_config.get("use_dynamic_shifting")
        return TimestepSettings(timestep_sampling=self.timestep_sampling, timestep_shift=1.0 if is_unshifted else None)

    def shift(self, cells: int) -> float:
        """Says how far the base's sampler moves its timesteps toward noise, for a latent of so many cells."""
        config = SHIFT_DEFAULTS | self.scheduler_config
        if not config.get("use_dynamic_shifting"):
            return float(config.get("shift", 1.0))
        rise = config["max_shift"] - config["base_shift"]
        span = config["max_image_seq_len"] - config["base_image_seq_len"]
        beyond_base = cells / self.patch**2 - config["base_image_seq_len"]
        return math.exp(config["base_shift"] + rise * beyond_base / span)

    def objective(self, settings: TimestepSettings, device: torch.device) -> FlowMatching:
        return FlowMatching(settings, self.shift)

    def start_sampling(self, steps: int, cells: int, device: torch.device) -> Any:
        scheduler = self.scheduler()
        scheduler.set_timesteps(steps, mu=math.log(self.shift(cells)), device=device)
        return scheduler

    def evenly_spaced_sampler(self, steps: int, log_shift: float, device: torch.device) -> Any:
        """Gives a sampler whose noise levels fall from 1 in equal steps before they are shifted, as FLUX's do."""
        scheduler = self.scheduler()
        if steps == 1:  # A lone noise level cannot be stretched to end at another.
            scheduler.register_to_config(shift_terminal=None)
        scheduler.set_timesteps(sigmas=np.linspace(1.0, 1 / steps, steps), mu=log_shift, device=device)
        return scheduler

    # ---- Text ----

    @property
    def text_width(self) -> int:
        """The transformer reads text of this width."""
        return int(self.configs[self.denoiser].get("joint_attention_dim", T5_XXL_WIDTH))

    def text_widths(self) -> list[tuple[int | None, int | None]]:
        return [(self.configs[self.t5].get("d_model"), self.text_width)] if self.t5 in self.configs else []

    def embed_t5(self, encoders: Mapping[str, nn.Module], tokens: Text) -> Tensor:
        """Runs the encoder that `t5` names, in a family that has one."""
        ids = tokens[self.t5][:, 0]
        # It overflows fp16, so its weights' type decides.
        with torch.autocast(ids.device.type, enabled=False), kept_fused(ids.device):
            return encoders[self.t5](ids).last_hidden_state

    # ---- The original file format ----

    transformer_prefix: ClassVar[str] = ""
    """This goes before each of the transformer's names in a single file."""
    single_file_has_vae: ClassVar[bool] = False

    def make_original_format(self) -> OriginalFormat | None:
        return FusedFormat(self) if self.original_layers() else None

    def original_layers(self) -> Fused:
        """Gives each layer of the original model but its last two, with diffusers' layers whose outputs it joins."""
        return {}

    @property
    def swapped_layers(self) -> tuple[str, ...]:
        """The original model has these layers' two halves, scale and shift, the other way round."""
        return ("norm_out.linear",)

    def fused_layers(self) -> Fused:
        return self.original_layers() | {
            "final_layer.linear": ["proj_out"],
            "final_layer.adaLN_modulation.1": ["norm_out.linear"],
        }
