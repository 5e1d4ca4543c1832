"""Checks that need no weights, made before any rank is started."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from jsonargparse import Namespace

from lit_dreambooth import checkpoint, shipped, storage
from lit_dreambooth.errors import UserError
from lit_dreambooth.families.flow import FlowFamily
from lit_dreambooth.job import Job
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.parallel import advice
from lit_dreambooth.parallel.ddp import DDP
from lit_dreambooth.parallel.deepspeed import DeepSpeed
from lit_dreambooth.run import CHECKPOINTS, CONFIG, EMA_MODEL, MODEL
from lit_dreambooth.settings import CONFIG_VERSION, DEFAULT_STEPS

NO_VALIDATION = "Set validation.every for scores while training, or samples.every for grids."
EVERY_STEP = "Every step is full, and trainer.max_steps or trainer.max_epochs ends the run."
REFUSED_TRAINER_KEYS = {
    "accumulate_grad_batches": "Set data.global_batch_size; the accumulation follows from data.micro_batch_size.",
    "gradient_clip_val": "Set model.max_grad_norm.",
    "gradient_clip_algorithm": "Gradients are clipped by their norm: set model.max_grad_norm.",
    "default_root_dir": "Set output_dir.",
    "enable_checkpointing": "Set checkpoint_every; null saves only at the end.",
    "enable_model_summary": "A summary is always printed at the start.",
    "fast_dev_run": "Set trainer.max_steps to 1, or run `lit-dreambooth doctor`.",
    "min_epochs": EVERY_STEP,
    "min_steps": EVERY_STEP,
    "limit_train_batches": EVERY_STEP,
    "overfit_batches": EVERY_STEP,
    "reload_dataloaders_every_n_epochs": EVERY_STEP,
    "limit_val_batches": NO_VALIDATION,
    "limit_test_batches": NO_VALIDATION,
    "limit_predict_batches": NO_VALIDATION,
    "val_check_interval": NO_VALIDATION,
    "check_val_every_n_epoch": NO_VALIDATION,
    "num_sanity_val_steps": NO_VALIDATION,
    "sync_batchnorm": "These models have no batch norm; `sync` sets how ranks exchange.",
    "barebones": "Set samples.prompts to [] and checkpoint_every to null.",
    "model_registry": "The model is written to output_dir.",
}
HARMLESS = {
    "enable_model_summary": False,
    "enable_checkpointing": True,
    "num_sanity_val_steps": 0,
    "limit_val_batches": 0,
}
RANGES: list[tuple[str, str, Callable[[float], bool]]] = [
    (
        "seed_everything model.prior_loss_weight model.noise_offset model.warmup_steps model.learning_rate "
        "model.text_encoder_learning_rate model.class_image_guidance_scale samples.guidance_scale",
        "at least 0",
        lambda value: value >= 0,
    ),
    (
        "sync_period sync_rank timeout checkpoint_every keep_checkpoints model.lora_rank model.max_caption_tokens "
        "model.lr_cycles model.class_image_steps samples.images_per_prompt samples.steps samples.every "
        "trainer.num_nodes trainer.log_every_n_steps validation.every validation.images_per_prompt "
        "validation.loss_draws validation.patience slurm.cpus_per_task slurm.notice_seconds vertex.disk_gb",
        "at least 1",
        lambda value: value >= 1,
    ),
    (
        "checkpoint_every_minutes model.lora_alpha model.min_snr_gamma model.max_grad_norm model.lr_power "
        "model.logit_std model.timestep_shift",
        "above 0, or null",
        lambda value: value > 0,
    ),
    ("model.lora_dropout model.ema_decay", "at least 0 and below 1", lambda value: 0 <= value < 1),
    ("validation.max_share", "above 0 and at most 1", lambda value: 0 < value <= 1),
    ("trainer.max_steps trainer.max_epochs", "at least 1", lambda value: value >= 1 or value == -1),
]


def check_values(config: Namespace, defaults: Namespace) -> None:
    if config.config_version > CONFIG_VERSION:
        raise UserError(f"This config has version {config.config_version}, from a later release. Upgrade.")
    for key, instead in REFUSED_TRAINER_KEYS.items():
        if config.trainer[key] not in (default := defaults.trainer[key], HARMLESS.get(key, default)):
            raise UserError(f"trainer.{key} is not used here. {instead}")
    for keys, wanted, holds in RANGES:
        for key in keys.split():
            if (value := config[key]) is not None and not (math.isfinite(value) and holds(value)):
                raise UserError(f"{key} is {value}, but must be {wanted}.")
    if not config.validation.every and (config.validation.patience or config.validation.data):
        raise UserError("validation.patience and validation.data need validation.every. Set it, such as to 100.")
    if config.model.lora_rank is None and config.model.lora_init is None:
        for key in ("lora_alpha", "lora_targets", "lora_dropout", "lora_dora"):
            if config.model[key]:
                raise UserError(f"model.{key} is set, but all weights would train. Set model.lora_rank, such as 16.")


def check_model(job: Job) -> None:
    model, family = job.model, job.model.family
    family.source.check_weights(family.models)
    for tokenizer in family.text_encoders.values():
        family.source.tokenizer_files(tokenizer)
    is_flow, usual = isinstance(family, FlowFamily), DreamBooth().timing
    for key in ["min_snr_gamma"] if is_flow else [key for key in usual._fields if key != "min_snr_gamma"]:
        if getattr(model.timing, key) != getattr(usual, key):
            raise UserError(f"model.{key} is not for the loss of {family.name}. Remove it.")
    if model.quantize and not model.lora:
        raise UserError("model.quantize is for the frozen base of a LoRA. Set model.lora_rank, such as 16.")
    values = model.resolved()
    model.optimizer_choice.build([{"params": [torch.zeros(1, requires_grad=True)], "lr": values["learning_rate"]}])
    if model.optimizer_choice.name == "prodigy" and len({v for k, v in values.items() if "learning_rate" in k}) > 1:
        raise UserError("prodigy takes one rate for all weights. Set model.text_encoder_learning_rate to null.")
    if model.lora and (existing := model.lora.existing):
        if existing.rank > model.lora.rank:
            raise UserError(f"model.lora_init has rank {existing.rank}. Set model.lora_rank to that or more, or null.")
        if not model.train_text_encoder and any(layer.component != family.denoiser for layer in existing.keys):
            raise UserError("model.lora_init also adapts the text encoder. Set model.train_text_encoder to true.")
    if model.lora and model.lora.targets:
        model.empty_network(torch.float32)


def check_tensor_parallel(job: Job, on_node: int) -> None:
    model, size = job.model, job.strategy.team_size(on_node)
    if not isinstance(model.family, FlowFamily):
        raise UserError(
            f"Tensor parallelism splits a transformer's heads, and {model.family.name} is a UNet. Use fsdp."
        )
    heads = model.family.configs[model.family.denoiser]["num_attention_heads"]
    if size < 1 or heads % size or on_node % size:
        sizes = ", ".join(str(n) for n in range(1, on_node + 1) if not heads % n and not on_node % n)
        raise UserError(f"tensor_parallel_size {size} must divide {heads} heads and {on_node} devices. Use {sizes}.")
    if model.quantize or (model.lora and (model.lora.dora or model.lora.dropout)):
        raise UserError("Tensor parallelism cannot split a DoRA, a LoRA's dropout or a quantized base. Use fsdp.")


def check_strategy(job: Job, on_node: int) -> None:
    strategy, model = job.strategy, job.model
    if strategy.team_size(on_node) != 1:
        check_tensor_parallel(job, on_node)
    if job.settings.sync not in ("exact", "auto") and strategy.shards_optimizer:
        raise UserError(
            f"sync: {job.settings.sync} needs whole gradients on each device, which {strategy.label} never has. "
            "Set trainer.strategy to ddp, or sync to exact."
        )
    elementwise = model.optimizer_choice.kind.elementwise
    if strategy.shards_optimizer and not elementwise:
        raise UserError(
            f"model.optimizer: {model.optimizer_choice.name} depends on whole tensors, so on the shards of "
            f"{strategy.label} it would train another model. Use adamw or sgd, or trainer.strategy: ddp."
        )
    if isinstance(strategy, DDP) and job.settings.sync == "local" and model.optimizer_choice.name == "prodigy":
        raise UserError("sync: local would let each rank's prodigy find another rate. Use adamw, or sync: powersgd.")
    if isinstance(strategy, DeepSpeed) and strategy.offload_parameters and strategy.stage != 3:
        raise UserError("DeepSpeed offloads parameters only in stage 3. Use deepspeed_stage_3_offload.")
    suits = (
        not isinstance(model.family, FlowFamily) and not strategy.shards_optimizer and (elementwise or bool(model.lora))
    )
    if model.channels_last and not suits:
        raise UserError(
            f"model.channels_last does not suit {strategy.label} with {model.optimizer_choice.name}. Set it to null."
        )
    if model.channels_last is None:  # Tensor cores want it in 16 bits. A CPU gains nothing.
        on_tensor_cores = strategy.root_device.type == "cuda" and strategy.mixed.dtype != torch.float32
        model.channels_last = suits and on_tensor_cores


def check_batch(job: Job, devices: int, nodes: int) -> None:
    devices //= max(job.strategy.team_size(devices // nodes), 1)
    images, steps = job.data.images_per_step, job.config.trainer.max_steps
    if images < devices:
        steps = steps if steps > 0 else None if job.config.trainer.max_epochs else DEFAULT_STEPS
        rate, scales = job.model.resolved()["learning_rate"], job.model.optimizer_choice.name != "prodigy"
        raise UserError(advice.too_few_images(images, job.data.global_batch_size, devices, steps, rate, scales))


def check_output(job: Job) -> None:
    run = job.run
    run.check_writable()
    if not run.exists(CONFIG) and (others := [name for name in (MODEL, CHECKPOINTS) if run.names(name)]):
        raise UserError(f"output_dir: {run.name} is no run, and its {others[0]}/ would be replaced. Choose another.")
    for source in [
        job.data.instance_data,
        job.data.class_data,
        *(one.instance_data for one in job.data.subjects or []),
    ]:
        is_local = source and not run.is_remote and not storage.is_url(source)
        if source and is_local and Path(run.root).resolve().is_relative_to(Path(shipped.resolve(source)).resolve()):
            raise UserError(f"output_dir lies in {source}, so sample grids would be trained on. Choose another.")
    if not run.is_remote and any(
        Path(job.model.base).resolve().is_relative_to(Path(run.root, name).resolve()) for name in (MODEL, EMA_MODEL)
    ):
        raise UserError(f"model.base is the model that {run.name} would replace. Choose a new --output_dir.")


def check_validation(job: Job) -> None:
    if job.settings.validation.every:
        job.scorer.check()
        if job.settings.validation.data:
            try:
                job.held_out().check()
            except UserError as error:
                raise UserError(str(error).replace("data.instance_data", "validation.data")) from error


def check(job: Job, devices: int, nodes: int, with_data: bool = True) -> None:
    if with_data:
        job.data.check()
    check_output(job)
    check_model(job)
    check_strategy(job, devices // nodes)
    check_validation(job)
    if with_data and not checkpoint.steps(job.run):  # A run that goes on keeps its batch, and idle devices do no harm.
        check_batch(job, devices, nodes)
