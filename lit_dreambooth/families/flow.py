"""The defaults of a transformer that is trained by flow matching."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from lit_dreambooth.families.attention import kept_fused
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.objectives import FlowMatching, TimestepSettings
from lit_dreambooth.families.text import Text

T5_XXL_WIDTH = 4096
SHIFT_DEFAULTS = {"base_image_seq_len": 256, "max_image_seq_len": 4096, "base_shift": 0.5, "max_shift": 1.15}
"""diffusers takes these where a scheduler's config lacks them."""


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

    # ---- Images as sequences ----

    def to_sequence(self, *latents: Tensor) -> Tensor:
        """Gives a token for each patch, row by row. An edit's references may follow its image."""
        parts = [pixel_unshuffle(one, self.patch).flatten(2).transpose(1, 2) for one in latents]
        return torch.cat(parts, dim=1) if parts[1:] else parts[0]

    def from_sequence(self, sequence: Tensor, like: Tensor) -> Tensor:
        """The tokens that follow the image's own are dropped."""
        rows, columns = self.grid(like)
        return pixel_shuffle(sequence[:, : rows * columns].transpose(1, 2).unflatten(2, (rows, columns)), self.patch)

    def grid(self, latents: Tensor) -> tuple[int, int]:
        """Counts the rows and the columns of patches."""
        height, width = latents.shape[2:]
        return height // self.patch, width // self.patch

    def places(self, latents: Tensor) -> Tensor:
        """Gives each patch's row and column, as (patches, 2)."""
        rows, columns = (torch.arange(side, device=latents.device) for side in self.grid(latents))
        return torch.cartesian_prod(rows, columns).float()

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
