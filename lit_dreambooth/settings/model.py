"""The `model` keys."""

import inspect
from typing import Annotated, Any, ClassVar, Literal, get_args

from lit_dreambooth.errors import UserError
from lit_dreambooth.settings.keys import Keys, plain
from lit_dreambooth.settings.ranges import (
    GUIDANCE,
    LEARNING_RATE,
    NEVER,
    SAMPLING_STEPS,
    SHARE_BELOW_ONE,
    Range,
)

DEFAULT_BASE = "stable-diffusion-v1-5/stable-diffusion-v1-5"
Schedule = Literal["constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"]
SCHEDULES = get_args(Schedule)
Auto = Literal["auto"]
Prior = Literal["images", "prediction"]
ADAPTER_DEFAULTS = {
    **dict.fromkeys(("lora_alpha", "lora_targets", "lora_conv_rank", "lora_conv_alpha", "lokr_factor")),
    **{"lora_dropout": 0.0, "lora_dora": False, "adapter": "lora"},
}
"""These keys mean nothing where all weights train."""


class ModelKeys(Keys):
    """What is trained, and how.

    Args:
        base: This is the model to train from: a hub name, a diffusers folder, or one .safetensors file of any family.
        base_config: This pipeline, by hub name or folder, gives a single file its configs, its tokenizers and the parts
            that it lacks. With null, the configs follow from the file, and the tokenizers come from the hub.
        vae: This VAE is used in place of the base's own. It is a .safetensors file, a folder or a hub name.
        text_encoders: These text encoders are used in place of the base's own, and may come in any order. Each is a
            .safetensors file, a folder or a hub name.
        prediction_type: This says what the base predicts. null believes its config, or a single file's marker. An SD 2
            file that has no marker needs it.
        train_text_encoder: The text encoders are trained too.
        lora_rank: A LoRA of this rank is trained. null trains all weights, or takes the rank of lora_init.
        lora_alpha: The LoRA acts with the strength alpha / rank. null takes the rank.
        lora_targets: The LoRA adapts the layers whose names end in one of these, in which * stands for anything. null
            takes those of the family's training script in diffusers.
        lora_dropout: This share of a LoRA's inputs is dropped. With it, the result depends on the devices and the
            micro-batches.
        lora_dora: Each output's magnitude is trained too, which makes the LoRA a DoRA.
        lora_init: Training starts from this LoRA: a run's folder, or a file or folder that diffusers, peft, kohya,
            OneTrainer or ai-toolkit wrote.
        frozen_lora: These LoRAs act in training, and are not trained, sampled with or exported. A de-distilling adapter
            is one. Each is what lora_init takes, or a file on the hub as owner/name/file.safetensors.
        train_distilled: A step-distilled base trains although it has no frozen_lora. It then needs more sampling steps,
            or its images blur.
        adapter: This kind of adapter is trained where lora_rank is set. A lokr is a Kronecker product, which has far
            fewer parameters than a lora. It takes the same rank, alpha and targets.
        lokr_factor: A LoKr's smaller matrix has at most so many rows and columns. A lower number gives it more
            parameters. null takes the fewest.
        lora_conv_rank: A UNet's 3 x 3 convolutions are adapted too, at this rank.
        lora_conv_alpha: Those convolutions act with the strength alpha / rank. null takes the other layers'.
        lora_start: A LoRA's down matrices start as in diffusers' scripts (gaussian, with the deviation 1 / rank), or as
            in kohya and most others (uniform, within 1 / sqrt(inputs)).
        lora_plus_ratio: A LoRA's up matrices learn this many times as fast as its down matrices (LoRA+).
        prior: This is what keeps the class as it was, once data.class_prompt is set. images trains on class images.
            prediction needs none: under the class prompt, the target is the frozen base's own prediction.
        prior_loss_weight: The prior's loss is multiplied by this weight.
        loss: An error counts with its square under mse. Under huber and smooth_l1 it counts linearly above a threshold,
            so that a few odd images weigh less. smooth_l1 is huber divided by the threshold.
        huber_c: This is the threshold, where huber_schedule is at its lowest.
        huber_schedule: The threshold is constant, or falls with the noise from 1 to huber_c: as the signal does under
            snr, and by the same factor in each timestep under exponential.
        clip_skip: SD 1.x and 2.x read the text at this layer from the encoder's end, as kohya and A1111 count. Many
            anime models want 2. null is 1, the last layer.
        min_snr_gamma: Timesteps are weighed by min(SNR, gamma), and 5 is a usual gamma. null weighs them equally.
        noise_offset: This much noise that is the same all over a channel is added. Usual values are 0.05 to 0.1.
        max_caption_tokens: Captions are read up to this many tokens, such as 150 or 225. null takes the usual length of
            the base's text encoders.
        timestep_sampling: A flow-matching model's timesteps, such as SD 3's and FLUX's, are drawn from this
            distribution. null draws them as the family's training script in diffusers does, or from logit_normal where
            logit_mean or logit_std is set.
        logit_mean: This is the mean of timestep_sampling: logit_normal. A value above 0 favours noisier timesteps.
        logit_std: This is the standard deviation of timestep_sampling: logit_normal.
        timestep_shift: This factor moves a flow-matching model's timesteps toward noise, and 1 leaves them. null shifts
            them as the base's sampler does, or as that script does where it also gives the distribution.
        flow_target: A flow-matching model is trained on the error of this quantity.
        guidance: A model that is told the guidance scale, such as FLUX, is told this one in training.
        quantize: A LoRA's frozen base is kept in this format. int8 and fp8 halve its memory, and nf4 leaves 28% of it.
            auto quantizes only where nothing else fits.
        quantized_matmul: An int8 or fp8 base is multiplied in 8 bits, which is faster and changes the model a little
            more. auto does so where quantize: auto chose int8, in a transformer that will be compiled.
        modulations_ahead: A LoRA's frozen modulations are computed for many steps at once, and their weights stay in
            RAM. That is a quarter to a third of FLUX.1, SD 3 and Qwen-Image. auto does so where it saves time. The
            result is the same.
        keep_attention: A checkpointed block keeps its attention's output, and does not compute that again. auto does
            so for a large transformer, where there is room. The result is the same.
        offload_blocks: Block swapping: this many blocks of a LoRA's frozen base stay in RAM, and the text encoders
            run a layer at a time. A number above the model's means all of them, and auto takes what is fastest and
            fits. The result is the same.
        weights_dtype: Where all weights train, they are kept in this type. bf16 halves them and their gradients, and
            rounds each update at random. auto takes bf16 only where nothing else fits.
        step_in_backward: Where all weights train, each is updated as soon as it has its gradient, so that the gradients
            take next to no memory. It needs one device and max_grad_norm: null. auto does so where it must and can.
        optimizer: The optimizer is adamw, adamw8bit, adafactor, prodigy, sgd, or the class path of a torch optimizer,
            such as schedulefree.AdamWScheduleFree. A class is tried at start-up, and is refused if it cannot train and
            resume.
        optimizer_args: These are more arguments for the optimizer, such as {weight_decay: 0.1, betas: [0.9, 0.99]}.
        learning_rate: The learning rate. null takes a sound value for the family, the method and the
            optimizer.
        text_encoder_learning_rate: This is the text encoders' learning rate. null takes half of learning_rate, or all
            of it for an optimizer whose default rate is 1, such as prodigy.
        lr_schedule: After the warm-up, the learning rate follows this schedule: constant, linear, cosine,
            cosine_with_restarts, polynomial, or the class path of a scheduler, such as torch.optim.lr_scheduler.StepLR.
            A scheduler counts optimizer steps.
        lr_schedule_args: These are the arguments of a scheduler class, such as {step_size: 100, gamma: 0.5}.
        warmup_steps: The learning rate rises over this many optimizer steps.
        warmup_share: The learning rate rises over this share of the run's steps, in place of warmup_steps.
        lr_cycles: The cosine_with_restarts schedule has this many cycles.
        lr_power: The polynomial schedule falls with this power.
        max_grad_norm: The gradient is clipped to this norm. null does not clip it.
        ema_decay: A moving average of the weights is kept with this decay, such as 0.999, and is written to model-ema/.
        gradient_checkpointing: Activations are recomputed in the backward pass, which takes much less memory and about
            a third more time. A number such as 0.5 does so for that share of the blocks, and auto takes the
            least share that fits. The result is the same.
        compile: The denoiser's blocks are compiled with torch.compile. null compiles those that the run is long enough
            to repay, and checks them against an eager pass.
        cuda_graphs: Steps are recorded as CUDA graphs and replayed, so that a fast GPU does not wait for the CPU. null
            does so where they work and are faster. The result is the same.
        channels_last: Convolutions use the channels-last memory format. null takes it where it is the faster one.
        class_image_steps: A class image is generated in this many sampling steps. null takes the family's 28 to 50, or
            the few of a distilled base.
        class_image_guidance_scale: Class images are generated with this guidance scale. null takes the usual one of the
            base.
    """

    section = "model"
    attribute_of: ClassVar[dict[str, str]] = {"compile": "compiles", "loss": "loss_kind"}

    def __init__(
        self,
        base: str = DEFAULT_BASE,
        base_config: str | None = None,
        prediction_type: Literal["epsilon", "v_prediction", "flow"] | None = None,
        train_text_encoder: bool = False,
        lora_rank: Annotated[int | None, Range(1, 8192)] = None,
        lora_alpha: Annotated[float | None, Range(0, 10**6, excludes_low=True)] = None,
        lora_targets: list[str] | None = None,
        lora_dropout: Annotated[float, SHARE_BELOW_ONE] = 0.0,
        lora_dora: bool = False,
        lora_init: str | None = None,
        prior_loss_weight: Annotated[float, Range(0, 10**6)] = 1.0,
        min_snr_gamma: Annotated[float | None, Range(0, NEVER, excludes_low=True)] = None,
        noise_offset: Annotated[float, Range(0, 100)] = 0.0,
        max_caption_tokens: Annotated[int | None, Range(1, 10_000)] = None,
        optimizer: str | dict[str, Any] = "adamw",
        optimizer_args: dict[str, Any] | None = None,
        learning_rate: Annotated[float | None, LEARNING_RATE] = None,
        text_encoder_learning_rate: Annotated[float | None, LEARNING_RATE] = None,
        lr_schedule: Schedule | str | dict[str, Any] = "constant",
        warmup_steps: Annotated[int, Range(0, NEVER)] = 0,
        lr_cycles: Annotated[int, Range(1, 10**6)] = 1,
        lr_power: Annotated[float, Range(0, 1000, excludes_low=True)] = 1.0,
        max_grad_norm: Annotated[float | None, Range(0, 1e30, excludes_low=True)] = 1.0,
        ema_decay: Annotated[float | None, SHARE_BELOW_ONE] = None,
        gradient_checkpointing: Annotated[bool | float | Auto, Range(0, 1)] = False,
        compile: bool | None = None,
        channels_last: bool | None = None,
        class_image_steps: Annotated[int | None, SAMPLING_STEPS] = None,
        class_image_guidance_scale: Annotated[float | None, GUIDANCE] = None,
        timestep_sampling: Literal["logit_normal", "uniform"] | None = None,
        logit_mean: Annotated[float, Range(-100, 100)] = 0.0,
        logit_std: Annotated[float, Range(0, 100, excludes_low=True)] = 1.0,
        timestep_shift: Annotated[float | None, Range(0, 1000, excludes_low=True)] = None,
        flow_target: Literal["velocity", "image"] = "velocity",
        guidance: Annotated[float, Range(-1000, 1000)] = 1.0,
        quantize: Literal["int8", "fp8", "nf4", "auto"] | None = None,
        vae: str | None = None,
        text_encoders: list[str] | None = None,
        lr_schedule_args: dict[str, Any] | None = None,
        cuda_graphs: bool | None = None,
        frozen_lora: list[str] | None = None,
        offload_blocks: Annotated[int | Auto, Range(0, NEVER)] = 0,
        weights_dtype: Literal["fp32", "bf16", "auto"] = "fp32",
        step_in_backward: bool | Auto = False,
        prior: Prior = "images",
        adapter: Literal["lora", "lokr"] = "lora",
        lokr_factor: Annotated[int | None, Range(1, 8192)] = None,
        lora_conv_rank: Annotated[int | None, Range(1, 8192)] = None,
        lora_conv_alpha: Annotated[float | None, Range(0, 10**6, excludes_low=True)] = None,
        lora_plus_ratio: Annotated[float, Range(0, 1000, excludes_low=True)] = 1.0,
        loss: Literal["mse", "huber", "smooth_l1"] = "mse",
        huber_c: Annotated[float, Range(0, 1000, excludes_low=True)] = 0.1,
        huber_schedule: Literal["snr", "exponential", "constant"] = "snr",
        clip_skip: Annotated[int | None, Range(1, 100)] = None,
        lora_start: Literal["gaussian", "uniform"] = "gaussian",
        warmup_share: Annotated[float | None, Range(0, 1)] = None,
        train_distilled: bool = False,
        quantized_matmul: bool | Auto = "auto",
        modulations_ahead: bool | Auto = "auto",
        keep_attention: bool | Auto = "auto",
    ) -> None:
        super().__init__()
        self.base = plain(base)
        self.base_config = plain(base_config)
        self.prediction_type = prediction_type
        self.train_text_encoder = train_text_encoder
        self.lora_rank = lora_rank
        self.lora_alpha = lora_alpha
        self.lora_targets = lora_targets
        self.lora_dropout = lora_dropout
        self.lora_dora = lora_dora
        self.lora_init = plain(lora_init)
        self.prior_loss_weight = prior_loss_weight
        self.min_snr_gamma = min_snr_gamma
        self.noise_offset = noise_offset
        self.max_caption_tokens = max_caption_tokens
        self.optimizer = plain(optimizer)
        self.optimizer_args = optimizer_args
        self.learning_rate = learning_rate
        self.text_encoder_learning_rate = text_encoder_learning_rate
        self.lr_schedule = plain(lr_schedule)
        self.warmup_steps = warmup_steps
        self.lr_cycles = lr_cycles
        self.lr_power = lr_power
        self.max_grad_norm = max_grad_norm
        self.ema_decay = ema_decay
        self.gradient_checkpointing = gradient_checkpointing
        self.compiles = compile  # `compile` is a method of torch's modules.
        self.channels_last = channels_last
        self.class_image_steps = class_image_steps
        self.class_image_guidance_scale = class_image_guidance_scale
        self.timestep_sampling = timestep_sampling
        self.logit_mean = logit_mean
        self.logit_std = logit_std
        self.timestep_shift = timestep_shift
        self.flow_target = flow_target
        self.guidance = guidance
        self.quantize = quantize
        self.vae = plain(vae)
        self.text_encoders = plain(text_encoders)
        self.lr_schedule_args = lr_schedule_args
        self.cuda_graphs = cuda_graphs
        self.frozen_lora = plain(frozen_lora)
        self.offload_blocks = offload_blocks
        self.weights_dtype = weights_dtype
        self.step_in_backward = step_in_backward
        self.prior = prior
        self.adapter = adapter
        self.lokr_factor = lokr_factor
        self.lora_conv_rank = lora_conv_rank
        self.lora_conv_alpha = lora_conv_alpha
        self.lora_plus_ratio = lora_plus_ratio
        self.loss_kind = loss  # A subclass may have a method of the key's name.
        self.huber_c = huber_c
        self.huber_schedule = huber_schedule
        self.clip_skip = clip_skip
        self.lora_start = lora_start
        self.warmup_share = warmup_share
        self.train_distilled = train_distilled
        self.quantized_matmul = quantized_matmul
        self.modulations_ahead = modulations_ahead
        self.keep_attention = keep_attention
        self._finish_init(inspect.currentframe())

    def check_keys(self) -> None:
        """Refuses what is wrong whatever the base is."""
        self.check_ranges()
        check_together(self)


def check_together(keys: Any) -> None:
    """Refuses what the types and the ranges let through. `keys` is a module, or a config's section."""
    schedule = keys.lr_schedule
    if isinstance(schedule, str) and schedule not in SCHEDULES and "." not in schedule:
        raise UserError(
            f"model.lr_schedule is {schedule!r}, but must be one of {', '.join(SCHEDULES)}, or a class path."
        )
    if keys.warmup_share and schedule not in SCHEDULES:
        raise UserError(
            "model.warmup_share is for the named schedules. With a scheduler's class, set model.warmup_steps."
        )
    if keys.lora_rank is None and keys.lora_init is None:
        for key, default in ADAPTER_DEFAULTS.items():
            if (getattr(keys, key) or default) != default:
                raise UserError(f"model.{key} is set, but all weights would train. Set model.lora_rank, such as 16.")
    if keys.lora_conv_alpha and not keys.lora_conv_rank:
        raise UserError("model.lora_conv_alpha is set, but model.lora_conv_rank is not. Set that too, such as 8.")
    if keys.adapter == "lokr":
        for key in ("lora_dropout", "lora_dora", "lora_init"):
            if getattr(keys, key):
                raise UserError(f"model.{key} is for a LoRA, and model.adapter is lokr. Remove one of the two.")
    elif keys.lokr_factor:
        raise UserError("model.lokr_factor is set, but a LoRA would train. Set model.adapter to lokr.")
