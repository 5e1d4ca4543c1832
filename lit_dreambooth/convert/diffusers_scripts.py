"""diffusers' train_dreambooth*.py and train_text_to_image.py."""

from collections.abc import Mapping
from typing import Any

from lit_dreambooth.convert import launcher
from lit_dreambooth.convert.draft import Draft, ForeignOptions, number, switch, text, whole

COMMON = {
    "output_dir": "dreambooth-model",
    "resolution": 512,
    "train_batch_size": 4,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 1,
    "num_class_images": 100,
    "checkpointing_steps": 500,
    "learning_rate": 5e-6,
    "lr_scheduler": "constant",
    "lr_warmup_steps": 500,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_weight_decay": 1e-2,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 1.0,
}
LATER = {"learning_rate": 1e-4, "text_encoder_lr": 5e-6, "adam_weight_decay": 1e-4}
SD3 = {
    **LATER,
    "output_dir": "sd3-dreambooth",
    "max_sequence_length": 77,
    "weighting_scheme": "logit_normal",
    "precondition_outputs": 1,
}
FLUX = {**LATER, "max_sequence_length": 77, "weighting_scheme": "none", "guidance_scale": 3.5}
DEFAULTS: dict[str, dict[str, Any]] = {
    "train_dreambooth.py": {},
    "train_dreambooth_lora.py": {"output_dir": "lora-dreambooth-model", "learning_rate": 5e-4, "rank": 4},
    "train_dreambooth_lora_sdxl.py": {**LATER, "output_dir": "lora-dreambooth-model", "resolution": 1024, "rank": 4},
    "train_dreambooth_sd3.py": SD3,
    "train_dreambooth_lora_sd3.py": {**SD3, "rank": 4},
    "train_dreambooth_flux.py": {**FLUX, "output_dir": "flux-dreambooth"},
    "train_dreambooth_lora_flux.py": {
        **FLUX,
        "output_dir": "flux-dreambooth-lora",
        "max_sequence_length": 512,
        "rank": 4,
        "lora_alpha": 4,
    },
    "train_text_to_image.py": {
        "output_dir": "sd-model-finetuned",
        "learning_rate": 1e-4,
        "train_batch_size": 16,
        "num_train_epochs": 100,
    },
}
"""These are each script's own defaults, where they differ from COMMON."""
_OFFSET_NOISE = 0.1
_EMA_DECAY = 0.9999
"""The scripts have no option for these two values, only a switch."""
_PRODIGY_OPTIONS = {"beta3": number, "decouple": switch, "use_bias_correction": switch, "safeguard_warmup": switch}
NOT_NEEDED = {
    "enable_xformers_memory_efficient_attention set_grads_to_none pre_compute_text_embeddings cache_latents "
    "foreach_ema dataloader_num_workers sample_batch_size "
    "prior_generation_precision": "the tuned path does this by itself",
    "resume_from_checkpoint": "the same command resumes",
    "local_rank logging_dir": "the run's folder and its ranks are managed for you",
    "output_kohya_format upcast_before_saving skip_save_text_encoder": "all is saved in fp32, in both formats",
    "pretrained_vae_model_name_or_path": "the base's own VAE runs in fp32, so it cannot overflow",
    "validation_scheduler": "grids use the base's own sampler",
    "allow_tf32": "trainer.precision bf16-mixed is faster still",
    "image_column image_interpolation_mode": "images are found by their files, and scaled with Lanczos",
    "lr_warmup_steps": "that script ignores it under the constant schedule",
    "class_data_dir class_prompt num_class_images prior_loss_weight": "--with_prior_preservation is not given",
    "num_train_epochs": "--max_train_steps overrides it",
    "text_encoder_lr adam_weight_decay_text_encoder": "it has no effect of its own here",
    "lr_num_cycles lr_power logit_mean logit_std mode_scale prodigy_beta3 prodigy_decouple prodigy_use_bias_correction "
    "prodigy_safeguard_warmup": "it has no effect with these settings",
}
NOT_SUPPORTED = {
    "push_to_hub hub_model_id": "upload the run's model folder with `hf upload`",
    "dataset_name dataset_config_name cache_dir max_train_samples": "save the data set to a folder first",
    "revision variant non_ema_revision tokenizer_name": "download that version, and give its folder as model.base",
    "validation_epochs": "grids come every so many steps: set samples.every",
    "offload_ema": "trainer.strategy fsdp_offload keeps the average on the host",
    "lora_blocks": "name the layers in model.lora_targets",
    "do_edm_style_training dream_training dream_detail_preservation input_perturbation": "that loss is not implemented",
    "text_encoder_use_attention_mask tokenizer_max_length class_labels_conditioning "
    "validation_images": "it is for DeepFloyd IF",
}


def _data(given: ForeignOptions, draft: Draft, processes: int) -> None:
    draft.set(
        "data.instance_data",
        given.get("instance_data_dir") or given.get("train_data_dir"),
        given.source("instance_data_dir", "train_data_dir"),
    )
    given.copy("data.instance_prompt", "instance_prompt")
    given.copy("data.caption_field", "caption_column")
    given.copy("data.repeats", "repeats", whole)
    has_prior = given.get("with_prior_preservation", switch)
    if has_prior:
        draft.set(
            "data.class_prompt", given.get("class_prompt"), given.source("with_prior_preservation", "class_prompt")
        )
        given.copy("data.class_data", "class_data_dir")
        given.copy("data.num_class_images", "num_class_images", whole)
        given.copy("model.prior_loss_weight", "prior_loss_weight", number)
    given.copy("data.resolution", "resolution", whole)
    draft.set("data.buckets", False, "that script cuts every image square; true keeps their shapes")
    draft.set("data.random_crop", not given.get("center_crop", switch), given.source("center_crop"))
    given.copy("data.random_flip", "random_flip", switch)
    batch = given.get("train_batch_size", whole)
    accumulation = given.get("gradient_accumulation_steps", whole)
    source = f"--train_batch_size {batch} x --gradient_accumulation_steps {accumulation} x {processes} processes"
    draft.set("data.global_batch_size", batch * accumulation * processes, source)
    micro_batch = 2 * batch if has_prior else batch  # The scripts add a class image for each instance image.
    draft.set("data.micro_batch_size", micro_batch, "as many in a pass as there; it never changes the result")


def _optimizer(given: ForeignOptions, draft: Draft) -> None:
    is_prodigy = str(given.get("optimizer")).lower() == "prodigy"
    if is_prodigy:
        name = "prodigy"
    elif given.get("use_8bit_adam", switch):
        name = "adamw8bit"
    else:
        name = "adamw"
    draft.set("model.optimizer", name, given.source("optimizer", "use_8bit_adam"))
    names = ["adam_beta1", "adam_beta2", "adam_weight_decay", "adam_epsilon"]
    arguments = {
        "betas": [given.get("adam_beta1", number), given.get("adam_beta2", number)],
        "weight_decay": given.get("adam_weight_decay", number),
        "eps": given.get("adam_epsilon", number),
    }
    if is_prodigy:
        for key, kind in _PRODIGY_OPTIONS.items():
            value = given.get(f"prodigy_{key}", kind)
            if value is not None:
                arguments[key] = value
                names.append(f"prodigy_{key}")
    draft.set("model.optimizer_args", arguments, given.source(*names))
    factor = draft.get("data.global_batch_size") if given.get("scale_lr", switch) else 1
    rate = factor * given.get("learning_rate", number)
    draft.set("model.learning_rate", rate, given.source("learning_rate", "scale_lr"))
    if given.copy("model.train_text_encoder", "train_text_encoder", switch):
        own = None if is_prodigy else given.get("text_encoder_lr", number)
        draft.set("model.text_encoder_learning_rate", own or rate, given.source("text_encoder_lr"))
    given.copy("model.max_grad_norm", "max_grad_norm", number)
    schedule = given.copy("model.lr_schedule", "lr_scheduler")
    if schedule != "constant":
        given.copy("model.warmup_steps", "lr_warmup_steps", whole)
    if schedule in ("cosine_with_restarts", "polynomial"):
        given.copy("model.lr_cycles", "lr_num_cycles", whole)
        given.copy("model.lr_power", "lr_power", number)


def _flow(given: ForeignOptions, draft: Draft, is_flux: bool) -> None:
    scheme = given.get("weighting_scheme")
    draft.set(
        "model.timestep_sampling",
        "logit_normal" if scheme == "logit_normal" else "uniform",
        given.source("weighting_scheme"),
    )
    if scheme == "logit_normal":
        mean = given.get("logit_mean", number)
        draft.set("model.logit_mean", mean and -mean, "--logit_mean, which counts from the noisy end")
        given.copy("model.logit_std", "logit_std", number)
    elif scheme != "none":
        given.refuse("weighting_scheme", "timesteps are uniform or logit-normal, and weigh the same")
    given.copy("model.max_caption_tokens", "max_sequence_length", whole)
    if is_flux:
        given.copy("model.guidance", "guidance_scale", number)
        draft.set("model.timestep_shift", 1.0, "that script shifts no timesteps; null shifts by the image's size")
    elif given.get("precondition_outputs", whole):
        draft.set("model.flow_target", "image", given.source("precondition_outputs"))


def convert(script: str, settings: Mapping[str, Any], draft: Draft, processes: int) -> None:
    given = ForeignOptions(draft, settings, COMMON | DEFAULTS[script], "--")
    given.copy("seed_everything", "seed", whole)
    given.copy("output_dir", "output_dir")
    given.copy("checkpoint_every", "checkpointing_steps", whole)
    given.copy("keep_checkpoints", "checkpoints_total_limit", whole)
    given.copy("model.base", "pretrained_model_name_or_path")
    given.copy("model.prediction_type", "prediction_type")
    if "lora" in script:
        given.copy("model.lora_rank", "rank", whole)
        given.copy("model.lora_alpha", "lora_alpha", number)
        given.copy("model.lora_dropout", "lora_dropout", number)
        given.copy("model.lora_dora", "use_dora", switch)
        given.copy("model.lora_targets", "lora_layers", lambda names: [name.strip() for name in names.split(",")])
    _data(given, draft, processes)
    _optimizer(given, draft)
    if "weighting_scheme" in given.defaults:
        _flow(given, draft, is_flux="flux" in script)
    if given.copy("model.min_snr_gamma", "snr_gamma", number) and draft.get("data.class_prompt"):
        draft.notes.append("Min-SNR weighs the class images too here. That script weighs only the instance images.")
    noise_offset = _OFFSET_NOISE if given.get("offset_noise", switch) else given.get("noise_offset", number)
    draft.set("model.noise_offset", noise_offset, given.source("offset_noise", "noise_offset"))
    if given.get("use_ema", switch):
        draft.set("model.ema_decay", _EMA_DECAY, "--use_ema; it is written to model-ema/")
    given.copy("model.gradient_checkpointing", "gradient_checkpointing", switch)
    given.copy("samples.prompts", "validation_prompt", lambda prompt: [text(prompt)])
    given.copy(
        "samples.prompts",
        "validation_prompts",
        lambda prompts: [prompts] if isinstance(prompts, str) else list(prompts),
    )
    given.copy("samples.images_per_prompt", "num_validation_images", whole)
    given.copy("samples.every", "validation_steps", whole)
    if given.get("report_to") in ("wandb", "all"):
        draft.set(
            "wandb.project",
            given.get("tracker_project_name") or "dreambooth",
            given.source("report_to", "tracker_project_name"),
        )
    elif "report_to" in settings:
        draft.skip("--report_to", "metrics.csv and report.html are always written; trainer.logger adds others")
    launcher.precision(given, draft)
    if not given.copy("trainer.max_steps", "max_train_steps", whole):
        given.copy("trainer.max_epochs", "num_train_epochs", whole)
        if draft.get("data.class_prompt"):
            draft.notes.append(
                "An epoch here passes once over the instance images. With prior preservation that script's passes "
                "over the class images, so multiply trainer.max_epochs by class images / instance images."
            )
    given.finish(NOT_NEEDED, NOT_SUPPORTED)
