"""What a family supplies, and what follows from its configs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.objectives import PREDICTION_TYPES, Diffusion
from lit_dreambooth.families.source import Source

Text = dict[str, Tensor]
"""Token ids by text encoder, or embeddings by the family's own names. Batch first."""


class Family(ABC):
    pipelines: ClassVar[tuple[str, ...]]
    """diffusers' pipeline classes that hold this family; the first is the one we export."""
    text_encoders: ClassVar[dict[str, str]]
    """Each text encoder's folder, with its tokenizer's."""
    kohya_prefixes: ClassVar[dict[str, str]]
    kohya_uses_original_names: ClassVar[bool]
    full_learning_rate: ClassVar[float]
    guidance_scale: ClassVar[float]

    denoiser: ClassVar[str] = "unet"
    lora_learning_rate: ClassVar[float] = 1e-4
    lora_targets: ClassVar[tuple[str, ...]] = ("to_q", "to_k", "to_v", "to_out.0")
    text_lora_targets: ClassVar[tuple[str, ...]] = ("q_proj", "k_proj", "v_proj", "out_proj")
    repeated_blocks: ClassVar[tuple[str, ...]] = ("ResnetBlock2D", "BasicTransformerBlock")
    """The denoiser's classes that are compiled and checkpointed one by one."""
    sharded_blocks: ClassVar[tuple[str, ...]] = (
        *repeated_blocks,
        *("Transformer2DModel", "Upsample2D", "Downsample2D", "CLIPEncoderLayer", "CLIPTextEmbeddings"),
    )

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def original_prefixes(self) -> dict[str, str]:
        """Where each component lies in a single file."""

    @abstractmethod
    def embed(self, encoders: Mapping[str, nn.Module], tokens: Text) -> Text: ...

    @abstractmethod
    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        """Of what `embed` gives for one caption."""

    @abstractmethod
    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, geometry: Tensor) -> Tensor:
        """`geometry` holds each image's original size, crop corner and final size."""

    def unused(self, component: str) -> tuple[str, ...]:
        """Prefixes of the component's parameters that get no gradient."""
        return ()

    @property
    def blank_is_zeros(self) -> bool:
        """Whether guidance steers away from zeros, and not from the empty prompt."""
        return False

    # ---- The rest follows from the base's configs ----

    def __init__(self, source: Source, prediction_type: str | None = None) -> None:
        self.source = source
        self.models = (self.denoiser, *self.text_encoders, "vae")
        self.configs = {component: source.config(component) for component in self.models}
        self.scheduler_config = source.config("scheduler")
        self.scheduler_config["prediction_type"] = prediction_type or self.scheduler_config.get(
            "prediction_type", "epsilon"
        )
        if self.prediction_type not in PREDICTION_TYPES:
            raise UserError(
                f"model.base predicts '{self.prediction_type}', which cannot be trained here. "
                f"If that is wrong, set model.prediction_type to {' or '.join(PREDICTION_TYPES)}."
            )
        if self.configs[self.denoiser].get("in_channels", 4) != self.latent_channels:
            raise UserError("model.base is an inpainting or image-to-image model. Use a text-to-image one.")

    @property
    def prediction_type(self) -> str:
        return str(self.scheduler_config["prediction_type"])

    @property
    def latent_channels(self) -> int:
        return int(self.configs["vae"].get("latent_channels", 4))

    @property
    def downscale(self) -> int:
        return int(2 ** (len(self.configs["vae"]["block_out_channels"]) - 1))

    @property
    def resolution(self) -> int:
        size = self.configs[self.denoiser].get("sample_size") or 64
        return int(size if isinstance(size, int) else size[0]) * self.downscale

    @cached_property
    def latent_scale(self) -> float:
        return float(self.configs["vae"].get("scaling_factor", 0.18215))

    def draw_latents(self, moments: Tensor, draw: Tensor) -> Tensor:
        mean, log_variance = moments.chunk(2, dim=1)
        return (mean + (0.5 * log_variance.clamp(-30, 20)).exp() * draw) * self.latent_scale

    def objective(self, min_snr_gamma: float | None, device: torch.device) -> Diffusion:
        return Diffusion(self.scheduler_config, min_snr_gamma, device)

    def scheduler(self) -> Any:
        """A new sampler of the base's own kind."""
        import diffusers

        kind = getattr(diffusers, self.scheduler_config.get("_class_name", ""), diffusers.DDIMScheduler)
        return kind.from_config(self.scheduler_config)
