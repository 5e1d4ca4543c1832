"""What the trainer may ask of any family: what `FamilySpec` supplies, its defaults, and what follows from both."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.clip import CLIP_BLOCKS, ClipAndT5Encoding, ClipEncoding
from lit_dreambooth.families.objectives import Diffusion, FlowMatching, TimestepSettings
from lit_dreambooth.families.original_format import LdmFormat, ModelSpec, OriginalFormat
from lit_dreambooth.families.spec import FamilySpec
from lit_dreambooth.families.tensor_plan import TensorPlan
from lit_dreambooth.families.text import Text, TextEncoding
from lit_dreambooth.families.vae import USUAL_CHANNELS, ScaledVae, Vae
from lit_dreambooth.settings import USUAL_SAMPLING_STEPS
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.doubts import Doubt
from lit_dreambooth.weights.source import ModelSource

log = logging.getLogger(__name__)

USUAL_CELLS = 64
"""A denoiser whose config has no `sample_size` is taken to be made for latents with this side."""


class Family(FamilySpec):
    """One base model of a family. The defaults are those of a UNet that reads CLIP and is trained by diffusion."""

    predictions: ClassVar[tuple[str, ...]] = ("epsilon", "v_prediction")
    packing: ClassVar[int] = 1
    """The denoiser has so many input channels for each of a latent's."""
    repeated_blocks: ClassVar[tuple[str, ...]] = ("ResnetBlock2D", "BasicTransformerBlock")
    sharded_blocks: ClassVar[tuple[str, ...]] = (
        *repeated_blocks,
        "Transformer2DModel",
        "Upsample2D",
        "Downsample2D",
        *CLIP_BLOCKS,
    )
    """These classes, of the denoiser and of the text encoders beside it, are gathered one by one."""
    tensor_plan: ClassVar[TensorPlan | None] = None
    """Without a plan, tensor parallelism is refused."""
    split_attentions: ClassVar[dict[str, tuple[str, ...]]] = {}
    """The attentions whose paths match a pattern read these streams of `splitting.py`. With none, it is refused."""
    modulations: ClassVar[dict[str, str]] = {}
    """These layers of a block read `embed_time` alone, each through that SiLU. So they can be computed ahead."""
    closing_layers: ClassVar[tuple[str, ...]] = ()
    """What these layers of a block give is only gated and added to its result, so a checkpoint leaves them out."""
    gates: ClassVar[tuple[str, ...]] = ()
    """These parts of a block make that gate, if `modulations` do not. Where they train, nothing is left out."""
    same_input: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("to_q", "to_k", "to_v"),
        ("add_q_proj", "add_k_proj", "add_v_proj"),
        ("q_proj", "k_proj", "v_proj"),
    )
    """Sibling layers of these names read the same input, so a LoRA computes them as one."""

    tokenizer_of: ClassVar[dict[str, str]] = {"text_encoder": "tokenizer"}
    """It holds each text encoder's folder, with its tokenizer's."""
    t5_tokens: ClassVar[int] = 0
    in_denoisers_file: ClassVar[dict[str, str]] = {}
    """A single file of the denoiser also holds these text encoders, each under its prefix."""

    overflows_fp16: ClassVar[bool] = False
    """If this holds, the published denoiser's activations are known to exceed fp16's range."""
    sampling_steps: ClassVar[int] = USUAL_SAMPLING_STEPS
    """A model that is not distilled is sampled in so many steps, but on a CPU."""
    class_image_steps: ClassVar[int | None] = None
    """None takes `sampling_steps`."""
    distilled_steps: ClassVar[int] = 4
    no_guidance: ClassVar[float] = 1.0
    """At this guidance scale, the family's pipeline takes the prompt's prediction as it is."""

    lora_learning_rate: ClassVar[float] = 1e-4
    lora_targets: ClassVar[tuple[str, ...]] = ("to_q", "to_k", "to_v", "to_out.0")
    conv_lora_targets: ClassVar[tuple[str, ...]] = ("conv1", "conv2", "conv")
    """`model.lora_conv_rank` adds the denoiser's convolutions of these names."""
    text_lora_targets: ClassVar[tuple[str, ...]] = ("q_proj", "k_proj", "v_proj", "out_proj")
    kohya_prefixes: ClassVar[dict[str, str]] = {"unet": "lora_unet", "text_encoder": "lora_te"}
    kohya_uses_original_names: ClassVar[bool] = True

    fixed_clip_skip: ClassVar[int] = 1
    """A family whose `embed` does not follow `model.clip_skip` reads its text as with this value."""

    spare_tokenizers: ClassVar[tuple[str, ...]] = ()
    """The pipeline also needs these folders, which training does not read."""

    most_references: ClassVar[int] = 0
    """An edit model's `predict` takes the clean latents of up to so many references, after its other arguments."""
    enlarges_references: ClassVar[bool] = True
    """Its pipeline enlarges a small reference to the model's resolution."""
    calls_every_block = False
    """A sharded run whose passes may differ in having references sets this, since all ranks gather each block."""

    skipped_layers = 0
    """The text is read so many layers before its encoder's end."""

    def __init__(
        self, source: ModelSource, prediction_type: str | None = None, caption_tokens: int | None = None
    ) -> None:
        self.source = source
        self.doubts = list(source.doubts)
        self.t5_length = caption_tokens or self.t5_tokens
        self.text = self.make_text()
        self.text_encoders = {
            encoder: tokenizer
            for encoder, tokenizer in self.tokenizer_of.items()
            if not self.text.is_optional(encoder) or source.has(encoder)
        }
        self.models = (self.denoiser, *self.text_encoders, "vae")
        self.configs = {component: source.config(component) for component in self.models}
        self.scheduler_config = source.config("scheduler")
        self.repair_configs()
        self._check_noise_levels()
        self.vae = self.make_vae()
        self.original_format = self.make_original_format()
        self.prediction_type = prediction_type or self.scheduler_config.get("prediction_type", self.predictions[0])
        if self.prediction_type != "flow":
            self.scheduler_config["prediction_type"] = self.prediction_type
        self._check_prediction()
        self._check_widths()
        if not prediction_type and source.prediction_is_guessed:
            self.doubts.append(
                Doubt(
                    f"{source.name} is an SD 2 model that does not say what it predicts.",
                    "Set model.prediction_type to v_prediction for the 768 px kind. For the 512 px kind, set it to "
                    "epsilon, and data.resolution to 512.",
                )
            )

    # ---- Defaults that a family may override ----

    def make_text(self) -> TextEncoding:
        return ClipAndT5Encoding(self) if self.t5 else ClipEncoding(self)

    def make_vae(self) -> Vae:
        return ScaledVae(self)

    def make_original_format(self) -> OriginalFormat | None:
        return LdmFormat(self, self.original_prefixes) if self.original_prefixes else None

    @property
    def resolution(self) -> int:
        size = self.configs[self.denoiser].get("sample_size") or USUAL_CELLS
        return int(size if isinstance(size, int) else size[0]) * self.downscale

    def conditions(self, geometry: Tensor, guidance: float) -> Tensor:
        """Gives what `predict` is told of each image. `geometry` has its original size, crop corner and final size."""
        return geometry

    def embed_time(self, denoiser: Any, timesteps: Tensor, pooled: Tensor, conditions: Tensor) -> Tensor:
        """A family with `modulations` gives here what its blocks get as `temb`. `pooled` has the denoiser's type."""
        raise NotImplementedError

    @property
    def usual_timesteps(self) -> TimestepSettings:
        """Timesteps are drawn like this where the keys leave it open."""
        return TimestepSettings()

    def objective(self, settings: TimestepSettings, device: torch.device) -> Diffusion | FlowMatching:
        return Diffusion(self.scheduler_config, settings.min_snr_gamma, device)

    def text_widths(self) -> list[tuple[int | None, int | None]]:
        """Gives, for each input that text fills, the width that the encoders give and the one that is read."""
        return []

    def repair_configs(self) -> None:
        """Mends what old configs are known to get wrong. The base's digest is of the configs as they were stored."""

    def adapt_denoiser(self, denoiser: nn.Module) -> None:
        """Changes the empty denoiser before it is filled. Its weights must keep their names."""

    def tensor_plan_for(self, block: nn.Module) -> TensorPlan | None:
        return self.tensor_plan

    def skip_layers(self, count: int) -> None:
        """Sets `skipped_layers`, in a family whose `embed` follows it."""
        if count + 1 != self.fixed_clip_skip:
            cause = f"model.clip_skip is {count + 1}, which has no effect: {self.name} reads its text at set layers."
            self.doubts.append(Doubt(cause, "Remove it.", needs_new_run=False))

    def unused(self, component: str) -> tuple[str, ...]:
        """Gives the prefixes of the component's parameters that get no gradient."""
        return ()

    # ---- Defaults for editing ----

    @property
    def references_are_at_time_zero(self) -> bool:
        """If this holds, a family with `modulations` embeds a second row for each image, with the timestep 0."""
        return False

    def embed_instruction(self, states: Tensor, is_picture: Tensor) -> Text:
        """Where the text encoder sees references, this makes an embedding, with no batch axis, of what `look` gave."""
        raise NotImplementedError

    def instruction_shapes(self, tokens: int, references: Sequence[tuple[int, int]]) -> dict[str, tuple[int, ...]]:
        """Gives `embedding_shapes` for a caption that comes with references of those sizes."""
        return self.embedding_shapes(tokens)

    # ---- Defaults for sampling ----

    @property
    def guides_itself(self) -> bool:
        """If this holds, sampling needs no pass with the negative prompt."""
        return False

    def needs_negative(self, guidance_scale: float) -> bool:
        """Says whether sampling at that scale needs a pass with the negative prompt."""
        return not self.guides_itself

    @property
    def is_distilled(self) -> bool:
        """If this holds, the model was distilled to sample in `distilled_steps`, with no guidance."""
        return False

    @property
    def usual_steps(self) -> int | None:
        """This is the default number of sampling steps, for a model that is made for a certain one."""
        return self.distilled_steps if self.is_distilled else None

    @property
    def usual_guidance(self) -> float:
        return self.no_guidance if self.is_distilled and not self.guides_itself else self.guidance_scale

    def step_conditions(self, conditions: Tensor, next_timestep: Tensor) -> Tensor:
        """Gives the `conditions` for a sampler's step that leads to that timestep."""
        return conditions

    @property
    def blank_is_zeros(self) -> bool:
        """If this holds, guidance steers away from zeros, and not from the empty prompt."""
        return False

    def start_sampling(self, steps: int, cells: int, device: torch.device) -> Any:
        """Gives a sampler that is set for a latent of so many cells."""
        scheduler = self.scheduler()
        scheduler.set_timesteps(steps, device=device)
        return scheduler

    def start_noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Draws one latent as the family's pipeline does, so that a seed gives the same image in both."""
        return torch.randn(shape, generator=generator)

    def guide(self, negative: Tensor, positive: Tensor, scale: float) -> Tensor:
        """Joins the predictions for the negative prompt and for the prompt."""
        return negative + scale * (positive - negative)

    # ---- Defaults for other programs' files ----

    @classmethod
    def base_config_for(cls, tensors: Mapping[str, Lazy], file_name: str) -> str | None:
        """Gives the default `model.base_config` for a single file's denoiser, or None if it is not of this family.

        A distilled model may have its base's tensors, so that only the file's name, in lower case, tells them apart.
        """
        return None

    @property
    def exported_pipeline(self) -> str:
        return self.pipelines[0]

    @property
    def original_prefixes(self) -> dict[str, str]:
        """An `LdmFormat` puts each component under this prefix."""
        return {}

    @property
    def model_spec(self) -> ModelSpec:
        own_name = self.name.lower().replace(" ", "-")
        return ModelSpec(architecture=own_name, kohya_version=own_name)

    # ---- What follows from the parts ----

    @property
    def trainable_encoders(self) -> list[str]:
        """`model.train_text_encoder` trains these text encoders."""
        return [encoder for encoder in self.text_encoders if self.text.trains(encoder)]

    @property
    def fp16_unsafe_encoders(self) -> dict[str, str]:
        """These text encoders overflow in fp16. Each has the name that users know it by."""
        return self.text.fp16_unsafe

    def frozen_dtype(self, component: str, computed_in: torch.dtype) -> torch.dtype:
        """Gives the type of a component's frozen weights."""
        if component == "vae":  # SDXL's overflows in fp16. Each image is encoded once, so fp32 costs little for any.
            return torch.float32
        return self.text.dtype(component, computed_in) if component in self.text_encoders else computed_in

    @property
    def attention_heads(self) -> int | None:
        """Tensor parallelism may split so many heads. It is None for a family that has no `tensor_plan`."""
        return self.configs[self.denoiser]["num_attention_heads"] if self.tensor_plan else None

    @property
    def mlp_width(self) -> int:
        """Tensor parallelism must divide this too. It is 0 where it is a multiple of the number of heads."""
        return 0

    @property
    def latent_channels(self) -> int:
        return self.vae.channels

    @property
    def downscale(self) -> int:
        return self.vae.downscale

    @property
    def size_multiple(self) -> int:
        return self.downscale * self.patch

    def draw_latents(self, moments: Tensor, draw: Tensor) -> Tensor:
        return self.vae.draw(moments, draw)

    def weights(self, component: str) -> dict[str, Lazy]:
        """Gives the base's stored tensors, by diffusers' or transformers' names."""
        stored = self.source.weights(component)
        return self.original_format.read(stored) if self.original_format and component == self.denoiser else stored

    def scheduler(self) -> Any:
        """Gives a new sampler of the base's own kind."""
        return self._scheduler_class.from_config(self.scheduler_config)

    @cached_property
    def _scheduler_class(self) -> Any:
        import diffusers

        name = self.scheduler_config.get("_class_name", "")
        kind = getattr(diffusers, name) if "Scheduler" in name and hasattr(diffusers, name) else diffusers.DDIMScheduler
        lacking = getattr(kind, "_backends", None) if "dummy" in kind.__module__ else None
        if not lacking:
            return kind
        packages = " ".join(name for name in lacking if name != "torch")
        log.warning(f"Sampling with Euler's method. For the base's own {kind.__name__}, run: pip install {packages}")
        return diffusers.EulerDiscreteScheduler

    # ---- Checks ----

    def check_settings(self, settings: TimestepSettings) -> None:
        """Refuses the keys that this family's loss would ignore."""
        usual = TimestepSettings()
        is_flow = self.prediction_type == "flow"
        for key in usual._fields:
            is_for_flow = key != "min_snr_gamma"
            if is_for_flow != is_flow and getattr(settings, key) != getattr(usual, key):
                raise UserError(f"model.{key} is not for the loss of {self.name}. Remove it.")

    def need_original_format(self) -> OriginalFormat:
        if self.original_format is None:
            raise UserError(
                f"{self.name} has only diffusers' names for its weights here. Use --format diffusers or diffusers-lora."
            )
        return self.original_format

    def check_text_training(self) -> None:
        """Refuses `model.train_text_encoder` where it would train nothing."""
        if not self.trainable_encoders:
            raise UserError(f"model.train_text_encoder: {self.name} has no text encoder that trains. Set it to false.")

    def _check_noise_levels(self) -> None:
        scheduler = self.scheduler_config.get("_class_name", "")
        if "EDM" in scheduler or self.scheduler_config.get("timestep_type") == "continuous":
            raise self.other_noise_levels()
        if scheduler.startswith("FlowMatch") and "flow" not in self.predictions:
            raise UserError(
                f"model.base: {self.source.name} is a UNet that was trained by flow matching. It cannot be trained "
                f"here. Use a model made from {self.name} itself."
            )

    def _check_prediction(self) -> None:
        if self.prediction_type not in self.predictions:
            raise UserError(
                f"model.base predicts '{self.prediction_type}', which cannot be trained here. "
                f"If that is wrong, set model.prediction_type to {' or '.join(self.predictions)}."
            )

    def _check_widths(self) -> None:
        if self.configs[self.denoiser].get("in_channels", USUAL_CHANNELS) != self.packing * self.latent_channels:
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
