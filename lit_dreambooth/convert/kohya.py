"""kohya's sd-scripts and musubi-tuner: a training TOML, or the same options on a command line."""

import math
import re
from collections.abc import Mapping
from typing import Any

from lit_dreambooth.convert import kinds, kohya_data, kohya_loss, kohya_network, kohya_optimizer, launcher, shared
from lit_dreambooth.convert.draft import Draft, ForeignOptions, switch, unless_zero, whole
from lit_dreambooth.convert.kinds import Kind

_KINDS = {
    **dict.fromkeys(("train_db.py", "train_network.py", "fine_tune.py"), kinds.SD),
    **{
        f"{name}_train{end}.py": kind
        for name, kind in {"sdxl": kinds.SDXL, "flux": kinds.FLUX, "sd3": kinds.SD3}.items()
        for end in ("", "_network")
    },
}
_MUSUBI_KINDS = {"flux_2": kinds.FLUX2, "qwen_image": kinds.QWEN_IMAGE, "zimage": kinds.Z_IMAGE, "krea2": kinds.KREA2}
MUSUBI_SCRIPTS = {f"{name}_train{end}.py": kind for name, kind in _MUSUBI_KINDS.items() for end in ("", "_network")}
_KONTEXT_SCRIPT = "flux_kontext_train_network.py"
MUSUBI_SCRIPTS[_KONTEXT_SCRIPT] = kinds.FLUX
_QWEN_EDITS = {"edit": kinds.QWEN_EDIT, "edit-2509": kinds.QWEN_EDIT_2509, "edit-2511": kinds.QWEN_EDIT_2511}
SCRIPTS = (*_KINDS, *MUSUBI_SCRIPTS)
DEFAULTS = {
    **{"learning_rate": 2e-6, "max_train_steps": 1600, "max_grad_norm": 1.0, "optimizer_type": "AdamW"},
    **{"lr_scheduler": "constant", "lr_scheduler_num_cycles": 1, "lr_scheduler_power": 1},
    **{"network_dim": 4, "network_alpha": 1, "prior_loss_weight": 1, "max_timestep": 1000, "model_type": "flux"},
    **{"loss_type": "l2", "huber_schedule": "snr", "huber_c": 0.1, "huber_scale": 1},
    **{"weighting_scheme": "uniform", "logit_mean": 0, "logit_std": 1, "training_shift": 1, "guidance_scale": 3.5},
    **{
        "timestep_sampling": "sigma",
        "sigmoid_scale": 1,
        "discrete_flow_shift": 3,
        "model_prediction_type": "sigma_scaled",
    },
    **kohya_data.DEFAULTS,
}
MUSUBI_DEFAULTS = {**DEFAULTS, "discrete_flow_shift": 1, "resolution": [960, 544], "bucket_reso_steps": 16}
NOT_NEEDED = {
    "cache_latents* cache_text_encoder_outputs* sdpa xformers mem_eff_* diffusers_xformers *_batch_size *_attn flash3 "
    "max_data_loader_n_workers persistent_data_loader_workers lowram highvram skip_*_check ddp_* disable_*map* cuda_* "
    "compile_* dynamo_* use_32bit_attention t5xxl_d* use_pinned_memory_for_block_swap block_swap_* "
    "fp8_vl fp8_llm fp8_t5 fp8_text_encoder img_in_txt_in_offloading": "the tuned path does this by itself",
    "no_half_vae vae_dtype": "the VAE always runs in fp32",
    "v2 tokenizer_cache_dir num_layers": "it is read from the base",
    "resume save_state save_state_on_train_end": "every checkpoint can be resumed, by the same command",
    "output_name save_model_as save_precision use_safetensors no_metadata metadata_* save_clip save_t5xxl "
    "training_comment": "see `lit-dreambooth export`",
    "huggingface_* *_huggingface async_upload": "upload the run's model folder with `hf upload`",
    "logging_dir log_* wandb_run_name sample_sampler sample_at_first": "the run's folder has these",
    "save_every_n_epochs save_last_n_* save_n_epoch_ratio": "set checkpoint_every and keep_checkpoints",
    "sample_every_n_epochs sample_prompts turbo_dit*": "set samples.every, samples.prompts and samples.base",
    "validate_every_* max_validation_steps": "set validation.every",
    "masked_loss": "masks are used where there are any",
    "max_train_steps": "max_train_epochs overrides it",
    "full_fp16 full_bf16": "trained weights stay in fp32, which loses less",
    "fused_optimizer_groups blockwise_fused_optimizers": "`lit-dreambooth doctor` names settings that fit",
    "*cpu_offload* split_mode": "`lit-dreambooth doctor` names settings that fit",
    "prior_loss_weight network_dim network_alpha": "it has no effect with these settings",
    **kohya_data.NOT_NEEDED,
}
NOT_SUPPORTED = {
    "block_lr num_last_block_to_freeze": "there is one rate for the denoiser, and one for the text encoders",
    "train_t5xxl learning_rate_te3": "that encoder never trains here",
    "base_weights*": "a frozen LoRA acts at full strength here. Merge these into the base",
    "apply_*_attn_mask": "the padding is attended to, as in diffusers' pipelines",
    "*_dropout_rate": "data.caption_dropout drops a caption for all text encoders together",
    "*_timestep preserve_distribution_shape": "all timesteps train",
    "adaptive_noise_scale ip_noise_gamma* noise_offset_random_strength": "that noise is not implemented",
    "zero_terminal_snr": "that schedule is not implemented",
    "scale_weight_norms": "a LoRA's norms are not limited",
    "debiased_estimation_loss v_pred_like_loss scale_v_pred_loss_like_noise_pred": "that loss is not implemented",
    "weighted_captions": "a caption's words have no weights here",
    **kohya_data.NOT_SUPPORTED,
}
_OTHER_MODELS = {"controlnet_model_name_or_path": "a ControlNet", "token_string": "a textual inversion"}
_OTHER_MODELS["train_inpainting"] = "an inpainting model"
_LARGE_SIDE = 1024


def _kind_of(given: ForeignOptions, script: str | None) -> tuple[Kind, bool]:
    """Gives the kind of base, and whether the trainer is musubi-tuner. A TOML does not name its script."""
    options = {name: value for name, value in given.given.items() if value}
    for name, what in _OTHER_MODELS.items():
        if name in options:
            raise kinds.not_trained_here(what)
    if str(given.get("model_version")).lower() == "layered":
        raise kinds.not_trained_here("the model version layered")
    if given.get("model_type") == "chroma":
        given.ignore("apply_t5_attn_mask clip_l")
        return kinds.CHROMA, False
    if given.get("model_type") != "flux":
        raise kinds.not_trained_here(options["model_type"])
    if script:
        return {**_KINDS, **MUSUBI_SCRIPTS}[script], script in MUSUBI_SCRIPTS
    module = str(options.get("network_module", ""))
    model = module.partition("networks.lora_")[2]
    if model in _MUSUBI_KINDS:
        return _MUSUBI_KINDS[model], True
    if model == "flux" and options.keys() >= {"dit", "text_encoder1"}:
        return kinds.FLUX, True
    if model not in ("", "fa", "flux", "sd3") or options.keys() & {"dit", "gemma2", "byt5", "qwen3"}:
        raise kinds.not_trained_here(f"the model of {module}" if model else "a model that only its command would name")
    if model == "sd3" or "clip_g" in options or "training_shift" in options:
        return kinds.SD3, False
    if model == "flux" or options.keys() & {"ae", "t5xxl", "timestep_sampling"}:
        return kinds.FLUX, False
    base = str(options.get("pretrained_model_name_or_path", "")).lower()
    is_large = (given.get("resolution", kohya_data.side) or 0) >= _LARGE_SIDE
    has_sdxl_options = options.keys() & {"learning_rate_te1", "learning_rate_te2", "cache_text_encoder_outputs"}
    return (
        kinds.SDXL if re.search(r"xl|pony|illustrious|noob", base) or is_large or has_sdxl_options else kinds.SD
    ), False


def _edit_model(given: ForeignOptions, kind: Kind, is_musubi: bool) -> str | None:
    """musubi-tuner's only FLUX.1 is Kontext."""
    if kind is not kinds.QWEN_IMAGE:
        return kinds.KONTEXT if kind is kinds.FLUX and is_musubi else None
    flagged = [version for flag, version in (("edit_plus", "edit-2509"), ("edit", "edit")) if given.get(flag, switch)]
    return _QWEN_EDITS.get((given.get("model_version") or next(iter(flagged), "")).lower())


def _base(given: ForeignOptions, draft: Draft, kind: Kind, is_musubi: bool) -> None:
    names = ("pretrained_model_name_or_path", "dit")
    name = given.get(names[0]) or given.get(names[1])
    shared.base(draft, kind, name, given.source(*names), _edit_model(given, kind, is_musubi))
    draft.set("model.vae", given.get("vae") or given.get("ae") or None, given.source("vae", "ae"))
    others = ("clip_l", "clip_g", "t5xxl", "text_encoder", "text_encoder1", "text_encoder2")
    parts = ("t5xxl",) if kind is kinds.CHROMA else others
    draft.set("model.text_encoders", list(filter(None, map(given.get, parts))) or None, given.source(*parts))
    if kind is kinds.SD:
        given.copy("model.clip_skip", "clip_skip", lambda skip: whole(skip) if whole(skip) > 1 else None)
    elif (given.get("clip_skip", whole) or 1) > 1:
        draft.skip("clip_skip", "kohya does not use it for this model")
    given.ignore("max_token_length")
    given.copy(
        "model.max_caption_tokens", "t5xxl_max_token_length" if kind.is_flow else "max_token_length", unless_zero(whole)
    )


def _base_weights(given: ForeignOptions, draft: Draft) -> None:
    strengths = given.given.get("base_weights_multiplier", [])
    if given.given.get("base_weights") and all(str(strength) in ("1", "1.0") for strength in _listed(strengths)):
        given.ignore("base_weights_multiplier")
        given.copy("model.frozen_lora", "base_weights", _listed)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _trains_text(given: ForeignOptions, draft: Draft, kind: Kind, script: str | None) -> None:
    """A network and train_db.py train the text encoder unless told otherwise. The other scripts do so when asked."""
    stop = given.get("stop_text_encoder_training", whole)
    if given.get("network_module"):
        trains = not given.get("network_train_unet_only", switch)
        given.ignore("train_text_encoder")
    elif script == "train_db.py" or (
        script is None and kind is kinds.SD and not given.given.keys() & {"in_json", "train_text_encoder"}
    ):
        trains = stop is None or stop > 0
        if trains and stop:
            given.refuse("stop_text_encoder_training", "the text encoder trains for all steps, or for none")
    else:
        trains = bool(given.get("train_text_encoder", switch)) and kind is not kinds.FLUX
    rates = kohya_optimizer.text_rates(given, kind)
    trains = trains and kind.trains_text and any(rates)
    if trains and not all(rates):
        raise shared.one_frozen_encoder(given.source("text_encoder_lr", "learning_rate_te1", "learning_rate_te2"))
    if trains and len(set(rates)) > 1:
        draft.differs("the text encoders' rates", "all text encoders have the first one's rate")
    names = ("network_train_unet_only", "train_text_encoder", "stop_text_encoder_training", "text_encoder_lr")
    if kind.trains_text:
        draft.set("model.train_text_encoder", trains, given.source(*names))


def _memory(given: ForeignOptions, draft: Draft) -> None:
    given.copy("model.gradient_checkpointing", "gradient_checkpointing", switch)
    given.copy("model.compile", "compile" if "compile" in given.given else "torch_compile", switch)
    in_8_bits = [name for name in ("fp8_base", "fp8_base_unet", "fp8_scaled") if given.get(name, switch)]
    if in_8_bits:
        shared.quantize(draft, "fp8", ", ".join(in_8_bits))
    saving = [
        name for name in ("blocks_to_swap", "double_blocks_to_swap", "single_blocks_to_swap") if given.get(name, whole)
    ]
    if not given.get("network_module"):
        saving += ["full_bf16"] if given.get("full_bf16", switch) else []
        if given.get("fused_backward_pass", switch):
            draft.set("model.step_in_backward", "auto", "fused_backward_pass; auto does so where it must and can")
    if saving:
        shared.saves_memory(draft, ", ".join(saving))
    given.ignore("fused_backward_pass")


def _logging(given: ForeignOptions, draft: Draft, kind: Kind) -> None:
    shared.checkpoints(given, draft, "save_every_n_steps")
    given.copy("samples.every", "sample_every_n_steps", unless_zero(whole))
    if not kind.is_flow and "sample_sampler" in given.given:
        given.copy("samples.sampler", "sample_sampler", shared.SAMPLERS.get)
    if given.given.get("log_with") in ("wandb", "all") and given.get("log_with"):
        project = given.get("log_tracker_name") or "dreambooth"
        draft.set("wandb.project", project, given.source("log_with", "log_tracker_name"))
        given.copy("wandb.name", "wandb_run_name")


def convert(
    settings: Mapping[str, Any], data_set: Mapping[str, Any] | None, draft: Draft, processes: int, script: str | None
) -> None:
    for_all, subsets = kohya_data.merge(data_set, draft, settings) if data_set else ({}, [])
    given = ForeignOptions(draft, {**settings, **for_all}, DEFAULTS)
    kind, is_musubi = _kind_of(given, script)
    if not script and settings:
        draft.notes.append(f"A TOML does not name its script. This one is read as training {kind.title}.")
    given.defaults = MUSUBI_DEFAULTS if is_musubi else DEFAULTS
    given.copy("seed_everything", "seed", whole)
    given.copy("output_dir", "output_dir")
    given.copy("timeout", "ddp_timeout", lambda minutes: 60 * whole(minutes) or None)
    _base(given, draft, kind, is_musubi)
    stretch = kohya_data.convert(given, subsets, draft, processes, kind, is_musubi)
    if given.copy("trainer.max_epochs", "max_train_epochs", whole) is None:
        given.copy("trainer.max_steps", "max_train_steps", lambda count: math.ceil(whole(count) * stretch))
    rate = kohya_optimizer.denoiser_rate(given)
    if not is_musubi:
        _trains_text(given, draft, kind, script)
    if given.get("network_module"):
        kohya_network.convert(given, draft, kind)
        _base_weights(given, draft)
    kohya_optimizer.convert(given, draft, processes, kind, rate)
    if shared.finds_its_rate(draft) and "model.lora_plus_ratio" in draft.values:
        del draft.values["model.lora_plus_ratio"]
        draft.differs("network_args loraplus", "this optimizer takes one rate for all weights")
    kohya_loss.convert(given, draft, kind, is_musubi)
    _memory(given, draft)
    _logging(given, draft, kind)
    launcher.precision(given, draft)
    given.finish(NOT_NEEDED, NOT_SUPPORTED)
