"""diffusers' train_dreambooth*.py and train_text_to_image*.py."""

import os
from collections.abc import Mapping
from typing import Any

from lit_dreambooth.convert import caption_files, kinds, launcher, shared
from lit_dreambooth.convert.draft import Draft, ForeignOptions, is_off, number, switch, text, unless_zero, whole
from lit_dreambooth.settings.model import SCHEDULES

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
    "logit_mean": 0.0,
    "logit_std": 1.0,
}
LATER = {
    "learning_rate": 1e-4,
    "text_encoder_lr": 5e-6,
    "adam_weight_decay": 1e-4,
    "adam_weight_decay_text_encoder": 1e-3,
}
SD3 = {
    **LATER,
    "output_dir": "sd3-dreambooth",
    "max_sequence_length": 77,
    "weighting_scheme": "logit_normal",
    "precondition_outputs": 1,
}
FLUX = {**LATER, "max_sequence_length": 77, "weighting_scheme": "none", "guidance_scale": 3.5}
_JOINT = [f"attn.{name}" for name in (*kinds.ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")]
_FLUX_LORA = {**FLUX, "output_dir": "flux-dreambooth-lora", "max_sequence_length": 512, "rank": 4, "lora_alpha": 4}
_FLUX_LAYERS = [*_JOINT, "ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2"]
_FLUX2_LORA = {**_FLUX_LORA, "text_encoder_out_layers": [10, 20, 30]}
_FLUX2_LAYERS = [*kinds.ATTENTION, "to_qkv_mlp_proj", "single_transformer_blocks.*.attn.to_out"]
_KREA2_LAYERS = [*kinds.ATTENTION, "to_gate", "ff.up", "ff.down", "img_in", "final_layer.linear", "time_mod_proj"]
_KREA2_LAYERS += ["text_fusion.projector", "txt_in.linear_*", "time_embed.linear_*"]
_FINE_TUNING = {
    "output_dir": "sd-model-finetuned",
    "learning_rate": 1e-4,
    "train_batch_size": 16,
    "num_train_epochs": 100,
}
_FINE_TUNING_LORA = {**_FINE_TUNING, "output_dir": "sd-model-finetuned-lora", "rank": 4}
_ADVANCED = {**LATER, "adam_weight_decay_text_encoder": None, "output_dir": "lora-dreambooth-model", "rank": 4}
_FRACTIONS = {"train_text_encoder_frac": 1, "train_transformer_frac": 1}
_TEXT_OUT_LAYERS = {
    "train_dreambooth_lora_flux2.py": [10, 20, 30],
    "train_dreambooth_lora_flux2_klein.py": [9, 18, 27],
    "train_dreambooth_lora_flux3_klein.py": list(range(4, 33, 4)),
}
"""The models' pipelines read the text at these layers."""
LAYERS = {
    **dict.fromkeys(("train_dreambooth_lora_flux.py", "train_dreambooth_lora_flux_advanced.py"), _FLUX_LAYERS),
    **dict.fromkeys(("train_dreambooth_lora_flux2.py", "train_dreambooth_lora_flux2_klein.py"), _FLUX2_LAYERS),
    **dict.fromkeys(("train_dreambooth_lora_z_image.py", "train_dreambooth_lora_qwen_image.py"), kinds.ATTENTION),
    "train_dreambooth_lora_krea2.py": _KREA2_LAYERS,
    "train_dreambooth_lora_flux3_klein.py": [*kinds.ATTENTION, "ff.linear_in", "ff.linear_out"],
    "train_dreambooth_lora_qwenimage21.py": kinds.ATTENTION,
}
"""These scripts adapt other layers than we do by default."""
DEFAULTS: dict[str, dict[str, Any]] = {
    "train_dreambooth.py": {},
    "train_dreambooth_lora.py": {"output_dir": "lora-dreambooth-model", "learning_rate": 5e-4, "rank": 4},
    "train_dreambooth_lora_sdxl.py": {**LATER, "output_dir": "lora-dreambooth-model", "resolution": 1024, "rank": 4},
    "train_dreambooth_sd3.py": SD3,
    "train_dreambooth_lora_sd3.py": {**SD3, "rank": 4},
    "train_dreambooth_flux.py": {**FLUX, "output_dir": "flux-dreambooth"},
    "train_dreambooth_lora_flux.py": _FLUX_LORA,
    "train_dreambooth_lora_flux2.py": _FLUX2_LORA,
    "train_dreambooth_lora_flux2_klein.py": _FLUX2_LORA,
    "train_dreambooth_lora_flux3_klein.py": {**_FLUX_LORA, "guidance_scale": None},
    "train_dreambooth_lora_qwenimage21.py": _FLUX_LORA
    | {"output_dir": "hidream-dreambooth-lora", "rank": 16, "lora_alpha": 16, "max_sequence_length": None},
    "train_dreambooth_lora_z_image.py": {**_FLUX_LORA, "output_dir": "z-image-dreambooth-lora"},
    "train_dreambooth_lora_qwen_image.py": {**_FLUX_LORA, "output_dir": "qwen-image-dreambooth-lora"},
    "train_dreambooth_lora_krea2.py": _FLUX_LORA
    | {"output_dir": "krea2-dreambooth-lora", "rank": 32, "lora_alpha": 32, "learning_rate": 3e-4},
    "train_dreambooth_lora_sd15_advanced.py": _ADVANCED | _FRACTIONS,
    "train_dreambooth_lora_sdxl_advanced.py": {**_ADVANCED, **_FRACTIONS, "resolution": 1024},
    "train_dreambooth_lora_flux_advanced.py": _FLUX_LORA | _FRACTIONS,
    "train_text_to_image.py": _FINE_TUNING,
    "train_text_to_image_sdxl.py": {**_FINE_TUNING, "output_dir": "sdxl-model-finetuned", "resolution": 1024},
    "train_text_to_image_lora.py": _FINE_TUNING_LORA,
    "train_text_to_image_lora_sdxl.py": {**_FINE_TUNING_LORA, "resolution": 1024},
}
"""These are each script's own defaults, where they differ from COMMON."""
_OFFSET_NOISE = 0.1
_EMA_DECAY = 0.9999
"""The scripts have no option for these two values, only a switch."""
_PRODIGY_OPTIONS = {"beta3": number, "decouple": switch, "use_bias_correction": switch, "safeguard_warmup": switch}
NOT_NEEDED = {
    "enable_xformers_memory_efficient_attention set_grads_to_none pre_compute_text_embeddings cache_latents "
    "foreach_ema dataloader_num_workers sample_batch_size "
    "prior_generation_precision offload *_text_encoder_embeds remote_text_encoder fsdp_text_encoder "
    "enable_npu_flash_attention": "the tuned path does this by itself",
    "resume_from_checkpoint": "the same command resumes",
    "local_rank logging_dir": "the run's folder and its ranks are managed for you",
    "output_kohya_format upcast_before_saving skip_save_text_encoder": "all is saved in fp32, in both formats",
    "validation_scheduler validation_model_path validation_*_steps": "see the `samples` keys",
    "validation_guidance_scale *final_*": "see the `samples` keys",
    "validation_epochs": "grids come every so many steps: set samples.every",
    "push_to_hub hub_model_id": "upload the run's model folder with `hf upload`",
    "dataset_name dataset_config_name cache_dir": "save the data set to a folder first",
    "offload_ema": "trainer.strategy fsdp_offload keeps the average in RAM",
    "token_abstraction num_new_tokens_per_abstraction guidance_scale debug_loss": "it has no effect here",
    "allow_tf32": "trainer.precision bf16-mixed is faster still",
    "image_column image_interpolation_mode": "images are found by their files, and scaled with Lanczos",
    "lr_warmup_steps": "that script ignores it under the constant schedule",
    "class_data_dir class_prompt num_class_images prior_loss_weight": "--with_prior_preservation is not given",
    "num_train_epochs": "--max_train_steps overrides it",
    "text_encoder_lr adam_weight_decay_text_encoder": "no text encoder trains",
    "lr_num_cycles lr_power logit_mean logit_std mode_scale prodigy_beta3 prodigy_decouple prodigy_use_bias_correction "
    "prodigy_safeguard_warmup": "it has no effect with these settings",
}
NOT_SUPPORTED = {
    "max_train_samples": "all of the folder's images train",
    "train_text_encoder_ti* enable_t5_ti initializer_concept": "token embeddings do not train here",
    "train_*_frac": "each part trains for all steps, or for none",
    "timestep_bias_*": "timesteps are uniform",
    "do_fp8_training bnb_quantization_config_path": "the base is not quantized. model.quantize takes int8, fp8 and nf4",
    "aspect_ratio_buckets": "the buckets follow from data.resolution",
    "revision variant non_ema_revision tokenizer_name": "download that version, and give its folder as model.base",
    "lora_unet_blocks use_blora": "name the layers in model.lora_targets",
    "do_edm_style_training dream_training dream_detail_preservation input_perturbation": "that loss is not implemented",
    "text_encoder_use_attention_mask tokenizer_max_length class_labels_conditioning "
    "validation_images": "it is for DeepFloyd IF",
}


def _images(given: ForeignOptions, draft: Draft, script: str) -> None:
    """--instance_data_dir is a flat folder of images alone. The datasets library reads the others, with captions."""
    folder = given.get("instance_data_dir") or given.get("train_data_dir")
    data_set = str(given.given.get("dataset_name") or "")
    if not folder and (data_set.startswith((".", "/", "~")) or os.path.isdir(data_set)):
        folder = given.get("dataset_name")
    draft.set("data.instance_data", folder, given.source("instance_data_dir", "train_data_dir", "dataset_name"))
    given.copy("data.instance_prompt", "instance_prompt")
    is_dreambooth = "dreambooth" in script
    is_flat = is_dreambooth and not data_set
    shared.plain_folders(draft, "that script", subfolders=not is_flat)
    column = given.get("caption_column")
    if is_flat:
        return
    if column is None and is_dreambooth and "flux3" not in script:
        caption_files.read_none(draft, "No --caption_column is given")
        return
    # A data set from the hub is yet to be saved, and its captions may then be in .txt files.
    if folder or column not in (None, "text"):
        draft.set("data.caption_field", column or "text", given.source("caption_column"))
    shared.captions_as_they_are(draft)


def _data(given: ForeignOptions, draft: Draft, processes: int) -> None:
    given.copy("data.caption_dropout", "caption_dropout", number)
    given.copy("data.caption_dropout", "proportion_empty_prompts", number)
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
    if given.get("use_aspect_ratio_buckets", switch):
        draft.set("data.upscale", False, "--use_aspect_ratio_buckets")
    else:
        draft.set("data.buckets", False, "that script cuts every image square; true keeps their shapes")
    draft.set("data.random_crop", not given.get("center_crop", switch), given.source("center_crop"))
    given.copy("data.random_flip", "random_flip", switch)
    batch = given.get("train_batch_size", whole)
    accumulation = given.get("gradient_accumulation_steps", whole)
    source = f"--train_batch_size {batch} x --gradient_accumulation_steps {accumulation} x {processes} processes"
    draft.set("data.global_batch_size", batch * accumulation * processes, source)
    micro_batch = 2 * batch if has_prior else batch  # The scripts add a class image for each instance image.
    draft.set("data.micro_batch_size", micro_batch, "as many in a pass as there; it never changes the result")


def _trains_text(given: ForeignOptions, script: str) -> bool:
    if not given.get("train_text_encoder", switch):
        return False
    if given.given.get("train_text_encoder_frac") in ("0", "0.0"):
        given.ignore("train_text_encoder_frac")
        return False
    # The other scripts take the denoiser's rate in place of a 0.
    return not (script.endswith("flux_advanced.py") and given.get("text_encoder_lr", number) == 0)


def _optimizer(given: ForeignOptions, draft: Draft, script: str) -> None:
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
    if given.get("learning_rate", number) == 0:
        raise shared.frozen_denoiser("--learning_rate")
    draft.set("model.learning_rate", rate, given.source("learning_rate", "scale_lr"))
    if _trains_text(given, script):
        draft.set("model.train_text_encoder", True, "--train_text_encoder")
        own = None if is_prodigy else given.get("text_encoder_lr", number)
        draft.set("model.text_encoder_learning_rate", own or rate, given.source("text_encoder_lr"))
        decay = given.get("adam_weight_decay_text_encoder", number)
        if decay and decay != arguments["weight_decay"]:
            given.refuse("adam_weight_decay_text_encoder", "the text encoders have the denoiser's weight decay")
    given.copy("model.max_grad_norm", "max_grad_norm", number)
    if given.get("lr_scheduler") not in SCHEDULES:
        given.refuse("lr_scheduler", "the rate is constant instead")
        return
    schedule = given.copy("model.lr_schedule", "lr_scheduler")
    if schedule != "constant":
        given.copy("model.warmup_steps", "lr_warmup_steps", whole)
    elif is_off(given.given.get("lr_warmup_steps")):
        given.ignore("lr_warmup_steps")
    if schedule in ("cosine_with_restarts", "polynomial"):
        given.copy("model.lr_cycles", "lr_num_cycles", whole)
        given.copy("model.lr_power", "lr_power", number)


def _flow(given: ForeignOptions, draft: Draft, script: str) -> None:
    scheme = given.get("weighting_scheme")
    # A script applies its scheduler's shift only where that is one number for all sizes.
    has_one_shift = any(name in script for name in ("sd3", "z_image", "flux3"))
    shift = None if has_one_shift else 1.0
    if scheme == "logit_normal":
        mean = given.get("logit_mean", number)  # The scripts count from the noisy end.
        source = given.source("weighting_scheme", "logit_mean", "logit_std")
        shared.timesteps(draft, source, shift, -mean, given.get("logit_std", number))
    else:
        shared.timesteps(draft, given.source("weighting_scheme"), shift)
    if scheme not in ("logit_normal", "none"):
        given.refuse("weighting_scheme", "timesteps are uniform or logit-normal, and weigh the same")
    if not has_one_shift:
        draft.set("model.timestep_shift", 1.0, "that script shifts no timesteps; null shifts by the image's size")
    if given.get("precondition_outputs", whole):
        draft.set("model.flow_target", "image", given.source("precondition_outputs"))
    given.copy("model.max_caption_tokens", "max_sequence_length", whole)
    if "flux" in script:
        given.copy("model.guidance", "guidance_scale", number)
    layers = given.get("text_encoder_out_layers", lambda numbers: list(map(whole, numbers)))
    if layers and layers != _TEXT_OUT_LAYERS.get(script):
        given.refuse("text_encoder_out_layers", "the text is read at the layers that the model's pipeline reads")


def convert(script: str, settings: Mapping[str, Any], draft: Draft, processes: int) -> None:
    given = ForeignOptions(draft, settings, COMMON | DEFAULTS[script], "--")
    given.copy("seed_everything", "seed", whole)
    given.copy("output_dir", "output_dir")
    shared.checkpoints(given, draft, "checkpointing_steps")
    given.copy("keep_checkpoints", "checkpoints_total_limit", whole)
    given.copy("model.base", "pretrained_model_name_or_path")
    given.copy("model.prediction_type", "prediction_type")
    if "fp16-fix" in str(given.get("pretrained_vae_model_name_or_path")):
        draft.skip("--pretrained_vae_model_name_or_path", "the base's own VAE runs in fp32, so it cannot overflow")
    else:
        given.copy("model.vae", "pretrained_vae_model_name_or_path")
    if "lora" in script:
        given.copy("model.lora_rank", "rank", whole)
        given.copy("model.lora_alpha", "lora_alpha", number)
        given.copy("model.lora_dropout", "lora_dropout", number)
        given.copy("model.lora_dora", "use_dora", switch)
        draft.set("model.lora_targets", LAYERS.get(script), "the layers that this script adapts")
        given.copy("model.lora_targets", "lora_layers", lambda names: [name.strip() for name in names.split(",")])
        if blocks := given.get("lora_blocks", lambda numbers: [whole(block) for block in numbers.split(",")]):
            layers = draft.get("model.lora_targets") or _JOINT
            chosen = [f"transformer_blocks.{block}.{layer}" for block in blocks for layer in layers]
            draft.set("model.lora_targets", chosen, given.source("lora_blocks", "lora_layers"))
    _images(given, draft, script)
    _data(given, draft, processes)
    _optimizer(given, draft, script)
    if "weighting_scheme" in given.defaults:
        _flow(given, draft, script)
    if given.copy("model.min_snr_gamma", "snr_gamma", number) and draft.get("data.class_prompt"):
        draft.differs("--snr_gamma", "it weighs the class images too here, and there only the instance images")
    noise_offset = _OFFSET_NOISE if given.get("offset_noise", switch) else given.get("noise_offset", number)
    draft.set("model.noise_offset", noise_offset, given.source("offset_noise", "noise_offset"))
    if given.get("use_ema", switch):
        shared.moving_average(draft, _EMA_DECAY, "--use_ema")
    given.copy("model.gradient_checkpointing", "gradient_checkpointing", switch)
    given.copy("samples.prompts", "validation_prompt", lambda prompt: [text(prompt)])
    given.copy(
        "samples.prompts",
        "validation_prompts",
        lambda prompts: [prompts] if isinstance(prompts, str) else list(prompts),
    )
    given.copy("samples.images_per_prompt", "num_validation_images", unless_zero(whole))
    given.copy("samples.every", "validation_steps", unless_zero(whole))
    if given.get("report_to") in ("wandb", "all"):
        draft.set(
            "wandb.project",
            given.get("tracker_project_name") or "dreambooth",
            given.source("report_to", "tracker_project_name"),
        )
    elif "report_to" in settings:
        draft.skip("--report_to", "metrics.csv and report.html are always written; trainer.logger adds others")
    launcher.precision(given, draft)
    if given.copy("trainer.max_steps", "max_train_steps", whole) is None:
        given.copy("trainer.max_epochs", "num_train_epochs", whole)
        if draft.get("data.class_prompt"):
            draft.differs(
                "--num_train_epochs",
                "an epoch passes over the instance images here, and there over the class images. Multiply "
                "trainer.max_epochs by class images / instance images",
            )
    given.finish(NOT_NEEDED, NOT_SUPPORTED)
