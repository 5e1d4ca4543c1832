"""The LightningModule: DreamBooth's loss (Ruiz et al., arXiv 2208.12242), and one optimizer step."""

import math
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lit_dreambooth import storage
from lit_dreambooth.data.contract import MicroBatch, Step
from lit_dreambooth.errors import UserError
from lit_dreambooth.families import DEFAULT_BASE, open_family
from lit_dreambooth.families.components import build_empty
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.objectives import TimestepSettings
from lit_dreambooth.families.tokens import Tokenizers
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.quality.sampling import Sampler
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.training import state
from lit_dreambooth.training.compiling import compile_blocks
from lit_dreambooth.training.ema import MovingAverage
from lit_dreambooth.training.frozen import FrozenBase
from lit_dreambooth.training.lora import ExistingLora, Lora
from lit_dreambooth.training.network import Network
from lit_dreambooth.training.optimizers import OptimizerSpec, Schedule, is_well_known, schedule_factor

NOT_TRAINING_KEYS = frozenset(
    {"base", "base_config", "vae", "text_encoders", "lora_init", "gradient_checkpointing", "compile", "channels_last"}
)
"""Keys that a resume may alter. The base is compared by its content."""
OPTIMIZER_STREAM = 2**31
"""Keeps the optimizer's random numbers apart from the dropout's, which are keyed by the rank."""


def _seed_torch(*key: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


class DreamBooth(LightningModule):
    """What is trained, and how.

    Args:
        base: A hub name, a diffusers folder, or one .safetensors file of any family.
        base_config: A pipeline, by hub name or folder, that gives a single file its configs, its tokenizers and the
            parts that it lacks. With null, the configs follow from the file, and the tokenizers come from the hub.
        vae: A VAE to use in place of the base's own, as a .safetensors file, a folder or a hub name.
        text_encoders: Text encoders to use in place of the base's own, in any order. Each is a .safetensors file, a
            folder or a hub name.
        prediction_type: What the base predicts; null believes its config, or a single file's marker.
        train_text_encoder: Train the text encoders too.
        lora_rank: Train a LoRA of this rank; null trains all weights, or takes the rank of lora_init.
        lora_alpha: The LoRA acts with the strength alpha / rank; null takes the rank.
        lora_targets: The ends of the names of the layers to adapt; null takes the attention projections.
        lora_dropout: The share of a LoRA's inputs dropped. With it, the result depends on the devices and passes.
        lora_dora: Also train each output's magnitude (DoRA).
        lora_init: A LoRA to go on from: a run's folder, or a file or folder that diffusers, peft, kohya, OneTrainer or
            ai-toolkit wrote.
        prior_loss_weight: The weight of the class images' loss.
        min_snr_gamma: Weigh timesteps by min(SNR, gamma); 5 is usual. null weighs them equally.
        noise_offset: Add this much noise that is the same all over a channel; 0.05 to 0.1 is usual.
        max_caption_tokens: Read longer captions, such as 150 or 225 tokens; null takes CLIP's 75, or T5's usual length.
        timestep_sampling: How SD 3's and FLUX's timesteps are drawn.
        logit_mean: Of logit_normal. Above 0 favours noisier timesteps.
        logit_std: Of logit_normal.
        timestep_shift: Moves those timesteps toward noise; 1 does not, and null does as the base's sampler.
        flow_target: Whose error SD 3 and FLUX are trained on.
        guidance: The guidance scale that FLUX is told in training.
        quantize: Keep a LoRA's frozen base in 8 bits, which halves its memory.
        optimizer: adamw, adamw8bit, adafactor, prodigy, sgd, or the class path of a torch optimizer, such as
            schedulefree.AdamWScheduleFree. A class is tried at start-up, and is refused if it cannot train and resume.
        optimizer_args: More arguments for the optimizer, such as {weight_decay: 0.1, betas: [0.9, 0.99]}.
        learning_rate: null takes a sound value for the family, the method and the optimizer.
        text_encoder_learning_rate: The text encoders' rate. null takes half of learning_rate, or all of it for an
            optimizer whose default rate is 1, such as prodigy.
        lr_schedule: How the rate falls after the warm-up.
        warmup_steps: Optimizer steps over which the rate rises.
        lr_cycles: Of cosine_with_restarts.
        lr_power: Of polynomial.
        max_grad_norm: Clip the gradient to this norm; null does not clip.
        ema_decay: Also keep a moving average of the weights, such as 0.999, and write it to model-ema/.
        gradient_checkpointing: Recompute activations: much less memory, for about a third more time.
        compile: Compile the denoiser's blocks with torch.compile.
        channels_last: The memory format of convolutions; null takes it where it is the faster one.
        class_image_steps: Sampling steps for a generated class image.
        class_image_guidance_scale: Their guidance; null takes the family's.
    """

    def __init__(
        self,
        base: str = DEFAULT_BASE,
        base_config: str | None = None,
        prediction_type: Literal["epsilon", "v_prediction", "flow"] | None = None,
        train_text_encoder: bool = False,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_targets: list[str] | None = None,
        lora_dropout: float = 0.0,
        lora_dora: bool = False,
        lora_init: str | None = None,
        prior_loss_weight: float = 1.0,
        min_snr_gamma: float | None = None,
        noise_offset: float = 0.0,
        max_caption_tokens: int | None = None,
        optimizer: str | dict[str, Any] = "adamw",
        optimizer_args: dict[str, Any] | None = None,
        learning_rate: float | None = None,
        text_encoder_learning_rate: float | None = None,
        lr_schedule: Schedule = "constant",
        warmup_steps: int = 0,
        lr_cycles: int = 1,
        lr_power: float = 1.0,
        max_grad_norm: float | None = 1.0,
        ema_decay: float | None = None,
        gradient_checkpointing: bool = False,
        compile: bool = False,
        channels_last: bool | None = None,
        class_image_steps: int = 30,
        class_image_guidance_scale: float | None = None,
        timestep_sampling: Literal["logit_normal", "uniform"] = "logit_normal",
        logit_mean: float = 0.0,
        logit_std: float = 1.0,
        timestep_shift: float | None = None,
        flow_target: Literal["velocity", "image"] = "velocity",
        guidance: float = 1.0,
        quantize: Literal["int8"] | None = None,
        vae: str | None = None,
        text_encoders: list[str] | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.base, self.base_config, self.prediction_type = base, base_config, prediction_type
        self.vae = vae
        self.text_encoders = text_encoders
        self.train_text_encoder, self.max_caption_tokens = train_text_encoder, max_caption_tokens
        self.lora_rank, self.lora_alpha, self.lora_targets = lora_rank, lora_alpha, lora_targets
        self.lora_dropout, self.lora_dora, self.lora_init = lora_dropout, lora_dora, lora_init
        self.prior_loss_weight, self.noise_offset, self.guidance = prior_loss_weight, noise_offset, guidance
        self.timing = TimestepSettings(
            min_snr_gamma, timestep_sampling, logit_mean, logit_std, timestep_shift, flow_target
        )
        self.quantize = quantize
        self.optimizer, self.optimizer_args, self.max_grad_norm = optimizer, optimizer_args, max_grad_norm
        self.learning_rate, self.text_encoder_learning_rate = learning_rate, text_encoder_learning_rate
        self.lr_schedule, self.warmup_steps, self.ema_decay = lr_schedule, warmup_steps, ema_decay
        self.lr_cycles, self.lr_power = lr_cycles, lr_power
        self.gradient_checkpointing, self.compiles, self.channels_last = gradient_checkpointing, compile, channels_last
        self.class_image_steps, self.class_image_guidance_scale = class_image_steps, class_image_guidance_scale

        self.seed, self.cache_root = 0, storage.cache_root()
        self.resumes: Checkpoint | None = None

    # ---- The loss and the step ----

    def errors(self, images: MicroBatch, noise_offset: float = 0.0) -> tuple[Tensor, Tensor]:
        """Each image's mean squared error, and its timestep's weight."""
        moments = self.frozen.moments(images.pixels) if images.pixels is not None else images.moments
        assert moments is not None
        latents = self.family.draw_latents(moments, images.latent_draw)
        noise = images.noise + noise_offset * images.offset_draw if noise_offset else images.noise
        noisy, timesteps, target, time_weight = self.objective.add_noise(latents, noise, images.time_draw)

        text = images.text or images.tokens
        assert text is not None
        if images.text is None and not self.train_text_encoder:
            text = self.frozen.embed(text)
        conditions = self.family.conditions(images.geometry, self.guidance)
        error = (self.parallel.forward(self.network, noisy, timesteps, text, conditions) - target).square()
        if images.mask is not None:
            error = error * images.mask
        return error.mean(dim=(1, 2, 3)), time_weight

    def losses(self, images: MicroBatch) -> Tensor:
        """Each image's share of the step's loss. Over a step they add up to mean(instance) + weight * mean(class)."""
        errors, time_weight = self.errors(images, self.noise_offset)
        return errors * time_weight * torch.where(images.is_prior, self.prior_loss_weight, 1.0) * images.weights

    def training_step(self, step: Step) -> dict[str, Any]:
        """One item is this rank's whole optimizer step, so steps count the same on any number of devices."""
        if self.network.has_dropout:
            _seed_torch(self.seed, step.number, self.parallel.dp_rank)
        instance_loss = prior_loss = torch.zeros((), device=self.device)
        for images in step.micro_batches:
            with self.parallel.one_pass(last=images is step.micro_batches[-1]):
                losses = self.losses(images)
                self.manual_backward(losses.sum() * self.parallel.loss_factor)
                instance_loss = instance_loss + torch.where(images.is_prior, 0.0, losses.detach()).sum()
                prior_loss = prior_loss + torch.where(images.is_prior, losses.detach(), 0.0).sum()

        rate = schedule_factor(
            self.lr_schedule, step.number, self.warmup_steps, self.trainer.max_steps, self.lr_cycles, self.lr_power
        )
        rate *= self.parallel.rate_factor if self.optimizer_choice.kind.normalises else 1.0
        for group in self.parallel.optimizer.param_groups:
            group["lr"] = group["full_lr"] * rate
        if self.average:
            self.average.step = step.number
        if not is_well_known(type(self.parallel.optimizer)):
            # If it draws random numbers, they must be the same on every rank and after a resume.
            _seed_torch(self.seed, step.number, OPTIMIZER_STREAM)
        norm = self.optimizers().step(max_norm=self.max_grad_norm)  # type: ignore[union-attr]
        figures = torch.stack([instance_loss, prior_loss, norm.to(self.device)])
        return {"figures": figures, "lr": self.parallel.optimizer.param_groups[0]["lr"]}

    def rehearse(self, step: Step) -> None:
        """A step's passes, with no exchange and no update, to time them."""
        for images in step.micro_batches:
            self.losses(images).sum().backward()

    # ---- Building. Nothing loads weights before `configure_model`. ----

    @cached_property
    def family(self) -> Family:
        return open_family(
            self.base, self.base_config, self.prediction_type, self.max_caption_tokens, self.vae, self.text_encoders
        )

    @cached_property
    def optimizer_choice(self) -> OptimizerSpec:
        return OptimizerSpec(self.optimizer, self.optimizer_args)

    @cached_property
    def lora(self) -> Lora | None:
        existing = None
        if self.lora_init:
            parts = (self.family.denoiser, *self.family.trainable_encoders)
            existing = ExistingLora(
                self.lora_init, self.family, {name: build_empty(self.family, name) for name in parts}
            )
        rank = self.lora_rank or (existing.rank if existing else None)
        if rank is None:
            return None
        targets = tuple(self.lora_targets) if self.lora_targets else None
        dora = self.lora_dora or bool(existing and existing.is_dora)
        return Lora(rank, self.lora_alpha or rank, targets, self.lora_dropout, dora, existing)

    @property
    def parallel(self) -> Parallel:
        if not isinstance(strategy := self.trainer.strategy, Parallel):
            raise UserError(
                "DreamBooth needs the trainer that `lit-dreambooth fit` builds. Call lit_dreambooth.cli.fit."
            )
        return strategy

    @cached_property
    def frozen(self) -> FrozenBase:
        sampler = Sampler(self.family, self.class_image_steps, self.resolved()["class_image_guidance_scale"])
        tokenizers = Tokenizers(self.family, self.max_caption_tokens)
        return FrozenBase(
            self.family, tokenizers, sampler, self.parallel.mixed.dtype, self.train_text_encoder, bool(self.quantize)
        )

    def resolved(self) -> dict[str, Any]:
        """The values in force for the keys that may be null."""
        family, kind, lora = self.family, self.optimizer_choice.kind, self.lora
        rate = self._given_rate("learning_rate")
        if rate is None:
            rate = kind.rate(family.lora_learning_rate if lora else family.full_learning_rate)
        guidance = self.class_image_guidance_scale
        values = {
            "prediction_type": family.prediction_type,
            "learning_rate": rate,
            "class_image_guidance_scale": family.guidance_scale if guidance is None else guidance,
        }
        if self.train_text_encoder:
            usual = rate if math.isclose(kind.rate(0.0), 1.0) else rate / 2
            given = self._given_rate("text_encoder_learning_rate")
            values["text_encoder_learning_rate"] = usual if given is None else given
        if lora:
            values |= {"lora_rank": lora.rank, "lora_alpha": float(lora.alpha), "lora_dora": lora.dora}
        return values

    def _given_rate(self, key: str) -> float | None:
        """A class's default rate is not ours to keep fixed, so a run that goes on keeps the rate that it had."""
        if getattr(self, key) is None and self.resumes and not self.optimizer_choice.is_named:
            return self.resumes.manifest["config"].get(f"model.{key}")
        return getattr(self, key)

    def rates(self) -> dict[str, float]:
        """Gives the learning rate of each component that may train, the denoiser's first."""
        values = self.resolved()
        rates = {self.family.denoiser: values["learning_rate"]}
        if self.train_text_encoder:
            rates |= dict.fromkeys(self.family.text_encoders, values["text_encoder_learning_rate"])
        return rates

    def empty_network(self, dtype: torch.dtype) -> Network:
        return Network(self.family, self.train_text_encoder, self.lora, dtype, bool(self.quantize))

    def configure_model(self) -> None:
        parallel = self.parallel
        network = self.empty_network(parallel.mixed.dtype)
        weights = network.initial_weights(self.seed)
        if self.resumes:
            weights |= state.section(self.resumes, "weights", parallel)
        weights = network.prepare(weights, parallel.root_device)
        if self.gradient_checkpointing:
            network.recompute_activations()
        if self.compiles:
            compile_blocks(network.blocks(self.family.repeated_blocks), self.cache_root / "compiled")
        parallel.load(network, weights, network.blocks(self.family.sharded_blocks))
        if self.channels_last:
            # An optimizer of another package may take its weights for contiguous.
            takes_any_layout = is_well_known(self.optimizer_choice.load_class())
            for parameter in network.parameters():
                if parameter.ndim == 4 and (takes_any_layout or not parameter.requires_grad):
                    parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        self.network = network
        self.objective = self.family.objective(self.timing, parallel.root_device)

    def configure_optimizers(self) -> Optimizer:
        optimizer = self.optimizer_choice.build_for(self.network.trained(), self.rates())
        self.average = MovingAverage(optimizer, self.ema_decay) if self.ema_decay else None
        return optimizer
