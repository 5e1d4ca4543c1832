"""kohya's sd-scripts: its training TOML, or the same options on a command line."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from lit_dreambooth.convert import kohya_data, launcher
from lit_dreambooth.convert.draft import Draft, ForeignOptions, number, switch, whole

SCRIPTS = ("train_db.py", "train_network.py", "fine_tune.py", "sdxl_train.py", "sdxl_train_network.py")
DEFAULTS = {
    "learning_rate": 2e-6,
    "max_train_steps": 1600,
    "max_grad_norm": 1.0,
    "lr_scheduler": "constant",
    "network_dim": 4,
    "network_alpha": 1,
    "optimizer_type": "AdamW",
    **kohya_data.DEFAULTS,
}
OPTIMIZERS = {
    "adamw": "adamw",
    "adamw8bit": "adamw8bit",
    "pagedadamw8bit": "adamw8bit",
    "prodigy": "prodigy",
    "adafactor": "adafactor",
    "sgdnesterov": "sgd",
}
SCHEDULES = ("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial")
UNET_LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "proj_in", "proj_out"]
CONVOLUTIONS = ["conv1", "conv2", "conv_shortcut", "time_emb_proj", "conv"]
TEXT_LAYERS = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
NOT_NEEDED = {
    "cache_latents cache_latents_to_disk cache_text_encoder_outputs cache_text_encoder_outputs_to_disk sdpa xformers "
    "mem_eff_attn diffusers_xformers vae_batch_size max_data_loader_n_workers persistent_data_loader_workers lowram "
    "highvram skip_cache_check ddp_gradient_as_bucket_view ddp_static_graph": "the tuned path does this by itself",
    "no_half_vae": "the VAE always runs in fp32",
    "v2 tokenizer_cache_dir": "it is read from the base",
    "resume save_state save_state_on_train_end": "every checkpoint can be resumed, by the same command",
    "output_name save_model_as save_precision use_safetensors no_metadata "
    "training_comment": "see `lit-dreambooth export`",
    "logging_dir log_prefix log_config log_with sample_sampler sample_at_first": "the run's folder has these",
    "masked_loss": "masks are used where there are any",
    "max_train_steps": "max_train_epochs overrides it",
    "lr_warmup_steps lr_scheduler_num_cycles lr_scheduler_power prior_loss_weight text_encoder_lr learning_rate_te "
    "learning_rate_te1 network_dim network_alpha dynamo_backend": "it has no effect with these settings",
    **kohya_data.NOT_NEEDED,
}
NOT_SUPPORTED = {
    "clip_skip": "text encoders are read where diffusers' pipelines read them",
    "vae": "the base's own VAE is used",
    "full_fp16 full_bf16": "trained weights stay in fp32, since an update is smaller than 16 bits can hold",
    "save_every_n_epochs save_last_n_epochs save_last_n_steps "
    "save_n_epoch_ratio": "set checkpoint_every and keep_checkpoints",
    "sample_every_n_epochs sample_prompts": "set samples.every and samples.prompts",
    "learning_rate_te2 block_lr": "there is one rate for the denoiser, and one for the text encoders",
    "fused_backward_pass fused_optimizer_groups blocks_to_swap": "`lit-dreambooth doctor` names settings that fit",
    "multires_noise_iterations multires_noise_discount adaptive_noise_scale ip_noise_gamma "
    "noise_offset_random_strength "
    "zero_terminal_snr min_timestep max_timestep loss_type huber_c huber_schedule debiased_estimation_loss "
    "v_pred_like_loss scale_v_pred_loss_like_noise_pred scale_weight_norms "
    "weighted_captions": "that loss is not implemented",
    **kohya_data.NOT_SUPPORTED,
}


def _pairs(words: Any) -> dict[str, Any]:
    """Reads a list like ["weight_decay=0.1", "betas=(0.9, 0.99)"] as a dict."""
    found = {}
    for word in [words] if isinstance(words, str) else words:
        name, value = word.split("=", 1)
        try:
            literal = ast.literal_eval(value.strip())
            found[name.strip()] = list(literal) if isinstance(literal, tuple) else literal
        except (ValueError, SyntaxError):
            found[name.strip()] = value
    return found


def _fine_tuning(given: ForeignOptions, draft: Draft, script: str | None) -> None:
    """train_db.py trains the text encoder unless it is told to stop. The other scripts do so only when asked."""
    if script is None:
        base = str(draft.get("model.base")).lower()
        is_sdxl = re.search(r"xl|pony", base) or "train_text_encoder" in given.given
        script = "sdxl_train.py" if is_sdxl else "train_db.py"
    stop = given.get("stop_text_encoder_training", whole)
    if stop is not None and stop > 0:
        given.refuse("stop_text_encoder_training", "the text encoder trains for all steps, or for none")
    is_stopped = stop is not None and stop <= 0
    trains_text = not is_stopped if script == "train_db.py" else bool(given.get("train_text_encoder", switch))
    source = given.source("train_text_encoder", "stop_text_encoder_training")
    draft.set("model.train_text_encoder", trains_text, f"{source}, for {script}")


def _lora(given: ForeignOptions, draft: Draft) -> None:
    trains_text = not given.get("network_train_unet_only", switch)
    draft.set("model.train_text_encoder", trains_text, given.source("network_train_unet_only"))
    if given.get("network_module") != "networks.lora":
        given.refuse("network_module", "a plain LoRA is trained in its place")
    rank = given.copy("model.lora_rank", "network_dim", whole)
    given.copy("model.lora_alpha", "network_alpha", number)
    given.copy("model.lora_dropout", "network_dropout", number)
    given.copy("model.lora_init", "network_weights")
    network_args = given.get("network_args", _pairs) or {}
    layers = list(UNET_LAYERS)
    if "conv_dim" in network_args:
        layers += CONVOLUTIONS
    if trains_text:
        layers += TEXT_LAYERS
    draft.set("model.lora_targets", layers, "network_module adapts all layers of the transformer blocks")
    for name, value in network_args.items():
        if name != "conv_dim" or value != rank:
            draft.skip(f"network_args {name}", "every layer has one rank, alpha and rate", matters=True)


def _first_rate(value: Any) -> float:
    """kohya takes a rate for each text encoder."""
    return number(value[0] if isinstance(value, list) else value)


def _optimizer(given: ForeignOptions, draft: Draft) -> None:
    name = "adamw8bit" if given.get("use_8bit_adam", switch) else given.get("optimizer_type").lower()
    name = name or "adamw"
    arguments = given.get("optimizer_args", _pairs) or {}
    if name not in OPTIMIZERS:
        given.refuse("optimizer_type", "AdamW stands in. model.optimizer also takes any optimizer's class path")
        arguments = {}
    if name == "sgdnesterov":
        arguments = {"momentum": 0.9, "nesterov": True, **arguments}
    draft.set("model.optimizer", OPTIMIZERS.get(name, "adamw"), given.source("optimizer_type", "use_8bit_adam"))
    draft.set("model.optimizer_args", arguments or None, given.source("optimizer_args"))
    rate = given.get("learning_rate", number)
    draft.set("model.learning_rate", given.get("unet_lr", number) or rate, given.source("learning_rate", "unet_lr"))
    if draft.get("model.train_text_encoder"):
        names = ("text_encoder_lr", "learning_rate_te", "learning_rate_te1")
        text_rates = [given.get(name, _first_rate) for name in names]
        text_rate = next((one for one in text_rates if one is not None), rate)
        draft.set("model.text_encoder_learning_rate", text_rate, given.source(*names))
    given.copy("model.max_grad_norm", "max_grad_norm", lambda norm: number(norm) or None)


def _warmup(given: ForeignOptions, draft: Draft, processes: int, steps: int | None) -> None:
    warmup = given.get("lr_warmup_steps", number)
    if not warmup:
        return
    if warmup >= 1:
        source = f"lr_warmup_steps / {processes} processes, as in kohya"
        draft.set("model.warmup_steps", round(warmup / processes), source)
    elif steps:
        draft.set("model.warmup_steps", round(warmup * steps), "lr_warmup_steps, as a share of the steps")
    else:
        given.refuse("lr_warmup_steps", "a share needs the number of steps. Set model.warmup_steps")


def _schedule(given: ForeignOptions, draft: Draft, processes: int, steps: int | None) -> None:
    schedule = given.get("lr_scheduler")
    if schedule not in SCHEDULES:
        given.refuse("lr_scheduler", "the rate is constant instead")
        return
    given.copy("model.lr_schedule", "lr_scheduler")
    if schedule != "constant":
        _warmup(given, draft, processes, steps)
    if schedule in ("cosine_with_restarts", "polynomial"):
        given.copy("model.lr_cycles", "lr_scheduler_num_cycles", whole)
        given.copy("model.lr_power", "lr_scheduler_power", number)


def convert(
    settings: Mapping[str, Any], data_set: Mapping[str, Any] | None, draft: Draft, processes: int, script: str | None
) -> None:
    shared, subsets = kohya_data.merge(data_set, draft) if data_set else ({}, [])
    given = ForeignOptions(draft, {**settings, **shared}, DEFAULTS)
    given.copy("seed_everything", "seed", whole)
    given.copy("output_dir", "output_dir")
    given.copy("checkpoint_every", "save_every_n_steps", whole)
    given.copy("timeout", "ddp_timeout", lambda minutes: 60 * whole(minutes))
    given.copy("model.base", "pretrained_model_name_or_path")
    given.copy("model.prediction_type", "v_parameterization", lambda value: "v_prediction" if switch(value) else None)
    stretch = kohya_data.convert(given, subsets, draft, processes)
    steps = None
    if not given.copy("trainer.max_epochs", "max_train_epochs", whole):
        steps = given.copy("trainer.max_steps", "max_train_steps", lambda count: round(whole(count) * stretch))
    if given.get("network_module"):
        _lora(given, draft)
    else:
        _fine_tuning(given, draft, script)
    _optimizer(given, draft)
    _schedule(given, draft, processes, steps)
    given.copy("model.noise_offset", "noise_offset", number)
    given.copy("model.min_snr_gamma", "min_snr_gamma", lambda gamma: number(gamma) or None)
    given.copy("model.max_caption_tokens", "max_token_length", whole)
    given.copy("model.gradient_checkpointing", "gradient_checkpointing", switch)
    given.copy("model.compile", "torch_compile", switch)
    given.copy("model.quantize", "fp8_base", lambda value: "int8" if switch(value) else None)
    given.copy("samples.every", "sample_every_n_steps", whole)
    if settings.get("log_with") in ("wandb", "all") and given.get("log_with"):
        draft.set(
            "wandb.project", given.get("log_tracker_name") or "dreambooth", given.source("log_with", "log_tracker_name")
        )
        given.copy("wandb.name", "wandb_run_name")
    launcher.precision(given, draft)
    given.finish(NOT_NEEDED, NOT_SUPPORTED)
