"""What a family supplies, and what follows from its configs."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.objectives import Diffusion, FlowMatching, TimestepSettings
from lit_dreambooth.families.source import ModelSource
from lit_dreambooth.storage.tensorfile import Lazy

log = logging.getLogger(__name__)

Text = dict[str, Tensor]
"""Token ids by text encoder, or embeddings by the family's own names. Batch first."""


class Family(ABC):
    pipelines: ClassVar[tuple[str, ...]]
    """diffusers' pipeline classes that hold this family; the first is the one we export."""
    tokenizer_of: ClassVar[dict[str, str]]
    """Each text encoder's folder, with its tokenizer's."""
    kohya_prefixes: ClassVar[dict[str, str]]
    kohya_uses_original_names: ClassVar[bool]
    full_learning_rate: ClassVar[float]
    guidance_scale: ClassVar[float]

    denoiser: ClassVar[str] = "unet"
    predictions: ClassVar[tuple[str, ...]] = ("epsilon", "v_prediction")
    t5: ClassVar[str] = ""
    """The text encoder that never trains."""
    t5_tokens: ClassVar[int] = 0
    patch: ClassVar[int] = 1
    """Latent cells along one side of what the denoiser takes as one."""
    packing: ClassVar[int] = 1
    """The denoiser's input channels for each of a latent's."""
    guides_itself: ClassVar[bool] = False
    """Whether the denoiser is told the guidance scale, and needs no pass with the negative prompt."""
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

    @abstractmethod
    def embed(self, encoders: Mapping[str, nn.Module], tokens: Text) -> Text: ...

    @abstractmethod
    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        """Of what `embed` gives for one caption."""

    @abstractmethod
    def predict(
        self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor
    ) -> Tensor: ...

    def conditions(self, geometry: Tensor, guidance: float) -> Tensor:
        """What `predict` is told of each image. `geometry` holds its original size, crop corner and final size."""
        return geometry

    @property
    def original_prefixes(self) -> dict[str, str]:
        """Where each component of a UNet family lies in a single file."""
        return {}

    def text_widths(self) -> list[tuple[int | None, int | None]]:
        """For each input that text fills: the width that the encoders give, and the one that the denoiser reads."""
        return []

    def weights(self, component: str) -> dict[str, Lazy]:
        """The base's stored tensors, by diffusers' or transformers' names."""
        return self.source.weights(component)

    def repair_configs(self) -> None:  # noqa: B027
        """Mends what old configs are known to get wrong. The base's digest is of the configs as they were stored."""

    def unused(self, component: str) -> tuple[str, ...]:
        """Prefixes of the component's parameters that get no gradient."""
        return ()

    @property
    def blank_is_zeros(self) -> bool:
        """Whether guidance steers away from zeros, and not from the empty prompt."""
        return False

    # ---- The rest follows from the base's configs ----

    def __init__(
        self, source: ModelSource, prediction_type: str | None = None, caption_tokens: int | None = None
    ) -> None:
        self.source, self.t5_length = source, caption_tokens or self.t5_tokens
        self.text_encoders = {
            name: words for name, words in self.tokenizer_of.items() if name != self.t5 or source.has(name)
        }
        self.clips = [name for name in self.text_encoders if name != self.t5]
        self.models = (self.denoiser, *self.text_encoders, "vae")
        self.configs = {component: source.config(component) for component in self.models}
        self.scheduler_config = source.config("scheduler")
        self.repair_configs()
        self._check_noise_levels()
        self.prediction_type = prediction_type or self.scheduler_config.get("prediction_type", self.predictions[0])
        if self.prediction_type != "flow":
            self.scheduler_config["prediction_type"] = self.prediction_type
        if self.prediction_type not in self.predictions:
            raise UserError(
                f"model.base predicts '{self.prediction_type}', which cannot be trained here. "
                f"If that is wrong, set model.prediction_type to {' or '.join(self.predictions)}."
            )
        if self.configs[self.denoiser].get("in_channels", 4) != self.packing * self.latent_channels:
            raise UserError(
                "model.base is an inpainting or image-to-image model, or model.vae was made for another family. "
                "Use a text-to-image model, with a VAE of its family."
            )
        for given, read in self.text_widths():
            if isinstance(given, int) and isinstance(read, int) and given != read:
                raise UserError(
                    f"The text encoders give {given} channels, but the {self.denoiser} of model.base reads {read}. "
                    f"Set model.text_encoders to those of {self.name}."
                )

    def _check_noise_levels(self) -> None:
        """Some models have a family's network, and were trained on other noise levels or latents."""
        scheduler = self.scheduler_config.get("_class_name", "")
        is_edm = "EDM" in scheduler or self.scheduler_config.get("timestep_type") == "continuous"
        if is_edm or self.configs["vae"].get("latents_mean"):
            raise UserError(
                f"model.base: {self.source.name} was trained on EDM's noise levels or on normalised latents, as "
                f"Playground 2.5 and CosXL were. It cannot be trained here. Use a model made from {self.name} itself."
            )
        if scheduler.startswith("FlowMatch") and "flow" not in self.predictions:
            raise UserError(
                f"model.base: {self.source.name} is a UNet that was trained by flow matching. It cannot be trained "
                f"here. Use a model made from {self.name} itself."
            )

    @property
    def trainable_encoders(self) -> list[str]:
        """The text encoders that model.train_text_encoder trains."""
        return self.clips

    @property
    def fp16_unsafe_encoders(self) -> dict[str, str]:
        """The text encoders that overflow in fp16, each with the name that users know it by."""
        return {self.t5: "T5"} if self.t5 in self.text_encoders else {}

    @property
    def attention_heads(self) -> int | None:
        """The heads that tensor parallelism may split, or None if it cannot split this denoiser."""
        return self.configs[self.denoiser]["num_attention_heads"] if "flow" in self.predictions else None

    def check_settings(self, settings: TimestepSettings) -> None:
        """Refuses the keys that this family's loss would ignore."""
        usual = TimestepSettings()
        is_flow = self.prediction_type == "flow"
        for key in usual._fields:
            is_for_flow = key != "min_snr_gamma"
            if is_for_flow != is_flow and getattr(settings, key) != getattr(usual, key):
                raise UserError(f"model.{key} is not for the loss of {self.name}. Remove it.")

    @property
    def latent_channels(self) -> int:
        return int(self.configs["vae"].get("latent_channels", 4))

    @property
    def downscale(self) -> int:
        return int(2 ** (len(self.configs["vae"]["block_out_channels"]) - 1))

    @property
    def size_multiple(self) -> int:
        return self.downscale * self.patch

    @property
    def resolution(self) -> int:
        size = self.configs[self.denoiser].get("sample_size") or 64
        return int(size if isinstance(size, int) else size[0]) * self.downscale

    @cached_property
    def latent_scale(self) -> float:
        return float(self.configs["vae"].get("scaling_factor", 0.18215))

    @cached_property
    def latent_shift(self) -> float:
        return float(self.configs["vae"].get("shift_factor") or 0.0)

    def draw_latents(self, moments: Tensor, draw: Tensor) -> Tensor:
        mean, log_variance = moments.chunk(2, dim=1)
        return (mean + (0.5 * log_variance.clamp(-30, 20)).exp() * draw - self.latent_shift) * self.latent_scale

    def objective(self, settings: TimestepSettings, device: torch.device) -> Diffusion | FlowMatching:
        return Diffusion(self.scheduler_config, settings.min_snr_gamma, device)

    def start_sampling(self, steps: int, cells: int, device: torch.device) -> Any:
        """A sampler that is set for a latent of so many cells."""
        scheduler = self.scheduler()
        scheduler.set_timesteps(steps, device=device)
        return scheduler

    def scheduler(self) -> Any:
        """A new sampler of the base's own kind."""
        return self._scheduler_class.from_config(self.scheduler_config)

    @cached_property
    def _scheduler_class(self) -> Any:
        import diffusers

        kind = getattr(diffusers, self.scheduler_config.get("_class_name", ""), diffusers.DDIMScheduler)
        lacking = getattr(kind, "_backends", None) if "dummy" in kind.__module__ else None
        if not lacking:
            return kind
        packages = " ".join(name for name in lacking if name != "torch")
        log.warning(f"Sampling with Euler's method. For the base's own {kind.__name__}, run: pip install {packages}")
        return diffusers.EulerDiscreteScheduler
