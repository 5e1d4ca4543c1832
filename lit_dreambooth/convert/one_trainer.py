"""OneTrainer: a config's or a preset's JSON, and its concepts."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_dreambooth.convert import caption_files, kinds, one_trainer_optimizer, shared
from lit_dreambooth.convert.draft import Draft, ForeignOptions, flattened, number, switch, whole
from lit_dreambooth.convert.kinds import Kind
from lit_dreambooth.errors import UserError

MARKS = frozenset({"training_method", "base_model_name"})
_KINDS = {
    **{f"STABLE_DIFFUSION_{version}": kinds.SD for version in ("15", "20", "20_BASE", "21", "21_BASE")},
    **{"STABLE_DIFFUSION_XL_10_BASE": kinds.SDXL, "STABLE_DIFFUSION_3": kinds.SD3, "STABLE_DIFFUSION_35": kinds.SD3},
    **{"FLUX_DEV_1": kinds.FLUX, "FLUX_2": kinds.FLUX2, "QWEN": kinds.QWEN_IMAGE, "Z_IMAGE": kinds.Z_IMAGE},
    "KREA_2": kinds.KREA2,
}
_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")
_ENCODER_COUNTS = {kinds.SDXL: (2, 2), kinds.SD3: (3, 2), kinds.FLUX: (2, 1), kinds.SD: (1, 1)}
"""A kind has so many text encoders, of which so many can train here. Any other has one, which cannot."""
_FILTER_PRESETS = {"attn-only": "attn", "blocks": "transformer_block"}
_REGEX_FILTERS = {
    "^(?=.*attention)(?!.*refiner).*": "layers.*.attention.*",
    "^(?=.*feed_forward)(?!.*refiner).*": "layers.*.feed_forward.*",
}
DEFAULTS = {
    **{"training_method": "FINE_TUNE", "model_type": "STABLE_DIFFUSION_15", "workspace_dir": "workspace/run"},
    **{
        "epochs": 100,
        "batch_size": 1,
        "gradient_accumulation_steps": 1,
        "resolution": "512",
        "train_dtype": "FLOAT_16",
    },
    **{"aspect_ratio_bucketing": True, "ema": "OFF", "ema_decay": 0.999, "ema_update_step_interval": 5},
    **{"mse_strength": 1, "vb_loss_strength": 1, "loss_weight_fn": "CONSTANT", "loss_weight_strength": 5},
    **{"max_noising_strength": 1, "timestep_distribution": "UNIFORM", "timestep_shift": 1, "clip_grad_norm": 1},
    **{"peft_type": "LORA", "lora_rank": 16, "lora_alpha": 1, "lokr_dim": 16, "layer_filter_preset": "full"},
    **{"unmasked_probability": 0.1, "unmasked_weight": 0.1, "unet.train": True, "transformer.train": True},
    **{f"{part}.gradient_checkpointing": True for part in ("unet", "transformer")},
    **{f"{part}.train": True for part in _ENCODERS},
    **{f"{part}.stop_training_after": 30 for part in _ENCODERS},
    **{f"{part}.stop_training_after_unit": "EPOCH" for part in _ENCODERS},
    **one_trainer_optimizer.DEFAULTS,
}
CONCEPT_DEFAULTS = {
    **{"enabled": True, "type": "STANDARD", "balancing": 1, "balancing_strategy": "REPEATS", "loss_weight": 1},
    **{"image.enable_crop_jitter": True, "text.prompt_source": "sample", "text.tag_delimiter": ","},
    **{"text.keep_tags_count": 1, "text.tag_dropout_mode": "FULL", "include_subdirectories": False},
}
_UNUSED = (
    "__version debug_* tensorboard* cloud.* secrets.* optimizer_defaults* prior.* decoder* effnet_encoder.* embedding* "
    "unconditional_transformer.* text_encoder_4* preserve_embedding_norm bundle_additional_embeddings oft_* "
    "lokr_* lora_* peft_type frames layer_filter* quantization.* *.train_embedding *.include *.guidance_scale "
    "unet.* transformer.* vae.* "
    "huber_delta ema_* unmasked_* normalize_masked_area_loss masked_prior_preservation_weight text_encoder*_length "
    "concept_file_name loss_weight_strength device_indexes timestep_* noising_* text_encoder*_layer_skip"
)
"""What is left of these has no effect, once the settings that they belong to are read."""
NOT_NEEDED = {
    "output_* save_* include_train_config prevent_overwrites": "see `lit-dreambooth export`",
    "*backup* validat* sample* non_ema_sampling": "set checkpoint_every, validation.every and the `samples` keys",
    "*cache* *_caching offline_mode dataloader_threads *_device attention_mechanism fallback_train_dtype weight_dtype "
    "*gradient_reduce* *offload* gradient_checkpointing text_encoder*.weight_dtype "
    "text_encoder*.gradient_checkpointing": "the tuned path does this by itself",
}
NOT_SUPPORTED = {
    "additional_embeddings": "token embeddings do not train here",
    "m??_noising_strength": "all timesteps train",
    "mse_strength mae_strength log_cosh_strength huber_strength loss_scaler": "the loss is the mean squared error",
    "image.*": "the only augmentations are mirroring and crops",
}


def _denoiser(kind: Kind) -> str:
    return "transformer" if kind.is_flow else "unet"


def _rate(given: ForeignOptions, part: str) -> float:
    own = given.get(f"{part}.learning_rate", number)
    return float(given.get("learning_rate", number) if own is None else own)


def _encoder_trains(given: ForeignOptions, part: str) -> bool:
    unit = given.get(f"{part}.stop_training_after_unit")
    stops_at_once = unit == "ALWAYS" or (unit != "NEVER" and given.get(f"{part}.stop_training_after", number) == 0)
    return bool(given.get(f"{part}.train", switch)) and not stops_at_once and _rate(given, part) != 0


def _text_encoders(given: ForeignOptions, draft: Draft, kind: Kind) -> float | None:
    """Gives their learning rate."""
    count, trainable = _ENCODER_COUNTS.get(kind, (1, 0))
    parts = _ENCODERS[:count]
    training = [part for part in parts if _encoder_trains(given, part)]
    trains = bool(set(training) & set(parts[:trainable]))
    if trains and not set(parts[:trainable]) <= set(training):
        raise shared.one_frozen_encoder("the settings of text_encoder and text_encoder_2")
    draft.set("model.train_text_encoder", trains or None, given.source(*(f"{part}.train" for part in parts)))
    if training and training != list(parts[:trainable]):
        trained_here = f"the first {trainable} train" if trains else "none trains"
        draft.differs(", ".join(f"{part}.train" for part in training), f"of the text encoders, {trained_here} here")
    for part in training:
        unit = given.get(f"{part}.stop_training_after_unit")
        after = given.get(f"{part}.stop_training_after", number)
        if unit != "NEVER" and not (unit == "EPOCH" and after >= given.get("epochs", whole)):
            given.refuse(f"{part}.stop_training_after", "a text encoder trains for all steps, or for none")
    rates = [_rate(given, part) for part in training]
    if len(set(rates)) > 1:
        draft.differs("text_encoder.learning_rate", "all text encoders have the first one's rate")
    given.copy("data.caption_dropout", "text_encoder.dropout_probability", number)
    if kind is kinds.SD:
        given.copy("model.clip_skip", "text_encoder_layer_skip", lambda skip: whole(skip) + 1 if whole(skip) else None)
    elif given.get("text_encoder_layer_skip", whole):
        given.refuse("text_encoder_layer_skip", "this model's text is read at set layers")
    given.ignore("text_encoder*.stop_* text_encoder*.train text_encoder*.learning_rate")
    given.ignore(" ".join(f"{part}.*" for part in _ENCODERS[count:]))
    return rates[0] if rates else None


def _layers(given: ForeignOptions, draft: Draft, kind: Kind) -> list[str]:
    preset = given.get("layer_filter_preset")
    of_preset = "attentions" if preset == "attn-mlp" and not kind.is_flow else _FILTER_PRESETS.get(preset, "")
    parts = [part.strip() for part in (given.get("layer_filter") or of_preset).split(",") if part.strip()]
    if not given.get("layer_filter_regex", switch):
        layers = [f"*{part}*" for part in parts] or ["*"]
    elif set(parts) <= _REGEX_FILTERS.keys():
        layers = [_REGEX_FILTERS[part] for part in parts] or ["*"]
    else:
        given.refuse(
            "layer_filter_regex", "the transformer blocks are adapted instead. Name layers in model.lora_targets"
        )
        layers = list(kind.block_layers)
    return layers + (kinds.TEXT_LAYERS if draft.get("model.train_text_encoder") and layers != ["*"] else [])


def _adapter(given: ForeignOptions, draft: Draft, kind: Kind) -> None:
    algorithm = given.get("peft_type")
    if algorithm not in ("LORA", "LOKR"):
        given.refuse("peft_type", "a plain LoRA is trained in its place")
    alpha = given.get("lora_alpha", number)
    if algorithm == "LOKR":
        rank = shared.HIGHEST_RANK + 1 if given.get("lokr_full_matrix", switch) else given.get("lokr_dim", whole)
        shared.adapter(draft, rank, alpha, given.source("lokr_dim", "lora_alpha"), is_lokr=True)
        given.copy("model.lokr_factor", "lokr_decompose_factor", shared.lokr_factor)
        for name in ("lokr_decompose_both", "lokr_use_tucker", "lokr_weight_decompose"):
            if given.get(name, switch):
                given.refuse(name, "a plain LoKr is trained")
    else:
        shared.adapter(draft, given.get("lora_rank", whole), alpha, given.source("lora_rank", "lora_alpha"))
        given.copy("model.lora_init", "lora_model_name")
        if given.copy("model.lora_dora", "lora_decompose", switch) and not given.get(
            "lora_decompose_output_axis", switch
        ):
            draft.differs("lora_decompose", "a DoRA has a magnitude for each output here, and there one for each input")
        if given.copy("model.lora_dropout", "dropout_probability", number):
            draft.differs("dropout_probability", "there it drops the rank's units, and here the layer's inputs")
    draft.set("model.lora_targets", _layers(given, draft, kind), given.source("layer_filter", "layer_filter_preset"))


def _loss(given: ForeignOptions, draft: Draft, kind: Kind) -> None:
    given.copy("model.noise_offset", "offset_noise_weight", number)
    given.copy("model.prediction_type", "force_v_prediction", lambda value: "v_prediction" if switch(value) else None)
    weighing = given.get("loss_weight_fn")
    if weighing == "MIN_SNR_GAMMA" and not kind.is_flow:
        given.copy("model.min_snr_gamma", "loss_weight_strength", number)
    elif weighing != "CONSTANT":
        given.refuse("loss_weight_fn", "all timesteps weigh the same")
    distribution = given.get("timestep_distribution")
    shift = None if given.get("dynamic_timestep_shifting", switch) else given.get("timestep_shift", number)
    source = given.source("timestep_distribution", "timestep_shift", "dynamic_timestep_shifting")
    if kind.is_flow and distribution == "LOGIT_NORMAL":
        mean, widening = (given.get(f"noising_{name}", number) or 0.0 for name in ("bias", "weight"))
        shared.timesteps(draft, source, shift, mean, 1 + widening)
    elif kind.is_flow:
        shared.timesteps(draft, source, shift)
    if distribution not in ("UNIFORM", "LOGIT_NORMAL" if kind.is_flow else "") or (
        not kind.is_flow and shift not in (1, None)
    ):
        draft.differs(source, "timesteps are uniform here")
    if kind.has_guidance:
        given.copy("model.guidance", "transformer.guidance_scale", number)
    if not given.get("masked_training", switch):
        draft.set("data.masks", "none", "masked_training is off")
    elif given.get("unmasked_probability", number) or given.get("unmasked_weight", number):
        draft.differs(
            "unmasked_probability, unmasked_weight", "a mask always holds here, and its black counts for nothing"
        )


def _one_prompt(concept: ForeignOptions) -> str | None:
    """Gives the prompt of a concept that takes it from one file, if that file is here and has one line."""
    path = Path(concept.get("text.prompt_path") or "")
    if concept.get("text.prompt_source") == "concept" and os.path.isfile(path):
        with suppress(OSError, ValueError):
            lines = path.read_text(encoding="utf-8-sig").strip().splitlines()
            return lines[0] if len(lines) == 1 else None
    return None


def _subjects(own: Sequence[ForeignOptions], draft: Draft) -> None:
    prompts = [_one_prompt(concept) for concept in own]
    has_only_prompts = bool(own) and all(prompts)
    reads_subfolders = [concept.get("include_subdirectories", switch) for concept in own]
    are_alike = len(set(reads_subfolders)) <= 1
    found = []
    for concept, prompt, subfolders in zip(own, prompts, reads_subfolders, strict=True):
        balancing = concept.get("balancing", number)
        counts_repeats = concept.get("balancing_strategy") == "REPEATS"
        if not counts_repeats or not balancing.is_integer():
            concept.refuse("balancing", "an image has a whole number of repeats here")
        if concept.get("text.prompt_source") != "sample" and not has_only_prompts:
            concept.refuse("text.prompt_source", "captions come from .txt files, or from data.instance_prompt")
        found.append(
            {
                "instance_data": concept.get("path"),
                "instance_prompt": prompt,
                "repeats": math.ceil(balancing) if counts_repeats else 1,
                "subfolders": None if are_alike else subfolders,
            }
        )
    shared.subjects(draft, found, "the concepts' path and balancing")
    shared.plain_folders(draft, "OneTrainer", subfolders=None)
    if are_alike and own:
        draft.set("data.subfolders", reads_subfolders[0], "include_subdirectories")
    if has_only_prompts:
        caption_files.read_none(draft, "text.prompt_source is concept")
    else:
        caption_files.read_only(draft, "txt", "The ending of OneTrainer's captions")
    shared.captions_as_they_are(draft)


def _concepts(concepts: Sequence[Any], draft: Draft) -> None:
    if not all(isinstance(one, dict) for one in concepts):
        raise UserError("OneTrainer's concepts must be a list of objects. Give the file that it saved.")
    every = [ForeignOptions(draft, flattened(one, ["concept_stats"]), CONCEPT_DEFAULTS, "concept ") for one in concepts]
    enabled = [one for one in every if one.get("enabled", switch) and one.get("balancing", number) != 0]
    own = [one for one in enabled if one.get("type") == "STANDARD"]
    for one in enabled:
        if one not in own and one.get("type") != "VALIDATION":
            one.refuse("type", "this concept is left out. model.prior: prediction is the nearest")
    _subjects(own, draft)
    draft.set("data.caption_lines", "random", "OneTrainer draws one of a caption's lines")

    def common(name: str, read: Any = switch) -> Any:
        return shared.one_value(draft, f"concept {name}", [one.get(name, read) for one in own])

    copied = {
        "random_crop": "image.enable_crop_jitter",
        "random_flip": "image.enable_random_flip",
        "shuffle_tags": "text.enable_tag_shuffling",
    }
    for key, name in copied.items():
        draft.set(f"data.{key}", common(name) or None, name)
    if common("text.tag_dropout_enable"):
        draft.set("data.tag_dropout", common("text.tag_dropout_probability", number), "text.tag_dropout_probability")
        if common("text.tag_dropout_mode", str) != "RANDOM":
            draft.differs("text.tag_dropout_mode", "each tag is dropped by itself, as under RANDOM")
    if draft.get("data.shuffle_tags") or draft.get("data.tag_dropout"):
        draft.set("data.keep_tags", common("text.keep_tags_count", whole), "text.keep_tags_count")
    for one in own:
        one.ignore("__version *.__version name seed *_variations concept_stats")
        one.ignore("text.tag_dropout_* text.keep_tags_count text.caps_randomize_[mpl]*")
        one.ignore("image.random_* image.resolution_override")
        one.finish({}, NOT_SUPPORTED)


def _memory(given: ForeignOptions, draft: Draft, kind: Kind) -> None:
    part = _denoiser(kind)
    given.copy("model.gradient_checkpointing", f"{part}.gradient_checkpointing", switch)
    given.copy("model.compile", "compile", switch)
    dtype = str(given.get(f"{part}.weight_dtype"))
    quantized = (
        "nf4" if dtype.endswith("_4") else "int8" if dtype.startswith("INT") else "fp8" if dtype.endswith("8") else None
    )
    if quantized:
        shared.quantize(draft, quantized, f"{part}.weight_dtype")
    is_full_in_bf16 = dtype == "BFLOAT_16" and not draft.get("model.lora_rank")
    if given.get(f"{part}.offload_fraction", number) or is_full_in_bf16:
        shared.saves_memory(draft, given.source(f"{part}.offload_fraction", f"{part}.weight_dtype"))
    precision = {"FLOAT_16": "16-mixed", "BFLOAT_16": "bf16-mixed"}.get(given.get("train_dtype"), "32-true")
    draft.set("trainer.precision", precision, given.source("train_dtype"))


def _batch_and_length(given: ForeignOptions, draft: Draft, kind: Kind) -> None:
    devices = len([one for one in (given.get("device_indexes") or "").split(",") if one.strip()])
    is_parallel = given.get("multi_gpu", switch)
    if is_parallel and devices:
        draft.set("trainer.devices", devices, "device_indexes")
    elif is_parallel:
        draft.differs("multi_gpu", "the number of GPUs is not given, so the batch is one GPU's")
    batch = given.get("batch_size", whole) * given.get("gradient_accumulation_steps", whole)
    draft.set("data.global_batch_size", batch * ((is_parallel and devices) or 1), "batch_size x accumulation x GPUs")
    sizes = [size.lower().split("x") for size in given.get("resolution").split(",")]
    sides = ForeignOptions(draft, {"resolution": sizes}, {}).get("resolution", _sides)
    shared.resolutions(draft, kind, sides, given.source("resolution"))
    if any(len(set(size)) > 1 for size in sizes):
        given.refuse("resolution", "each image keeps its own shape, at the same area")
    given.copy("data.buckets", "aspect_ratio_bucketing", lambda value: None if switch(value) else False)
    epochs = max(round(given.get("epochs", whole) / len(set(sides))), 1)
    draft.set(
        "trainer.max_epochs", epochs, given.source("epochs") + ", over the number of resolutions" * (len(sides) > 1)
    )


def _sides(sizes: Sequence[Sequence[str]]) -> list[int]:
    return [round(math.sqrt(whole(size[0]) * whole(size[-1]))) for size in sizes]


def convert(settings: Mapping[str, Any], concepts: Sequence[Any] | None, draft: Draft) -> None:
    flat = flattened({name: value for name, value in settings.items() if name != "concepts"})
    given = ForeignOptions(draft, flat, DEFAULTS)
    model_type = given.get("model_type")
    method = given.get("training_method")
    if model_type not in _KINDS or method not in ("LORA", "FINE_TUNE"):
        raise kinds.not_trained_here(f"OneTrainer's {model_type if model_type not in _KINDS else method}")
    kind = _KINDS[model_type]
    part = _denoiser(kind)
    if not given.get(f"{part}.train", switch):
        raise UserError(f"{part}.train is false, and here the denoiser always trains. Set it to true.")
    given.copy("output_dir", "workspace_dir")
    shared.base(draft, kind, given.get("base_model_name"), "base_model_name")
    if model_type.startswith("STABLE_DIFFUSION_2") and draft.get("model.base").endswith(".safetensors"):
        draft.set("model.prediction_type", "epsilon" if model_type.endswith("BASE") else "v_prediction", "model_type")
    given.copy("model.vae", "vae.model_name")
    denoiser_file = given.get(f"{part}.model_name") or ""
    if denoiser_file.endswith(".safetensors") and not str(draft.get("model.base")).endswith(".safetensors"):
        draft.set("model.base_config", draft.get("model.base"), "base_model_name")
        draft.set("model.base", denoiser_file, f"{part}.model_name")
    elif denoiser_file:
        given.refuse(f"{part}.model_name", "the base's own is trained. Give that file as model.base")
    text_rate = _text_encoders(given, draft, kind)
    if method == "LORA":
        _adapter(given, draft, kind)
    elif given.get("layer_filter"):
        given.refuse("layer_filter", "all weights train")
    _concepts(settings.get("concepts") or concepts or [], draft)
    _batch_and_length(given, draft, kind)
    one_trainer_optimizer.convert(given, draft, _rate(given, part), text_rate)
    _loss(given, draft, kind)
    if given.get("ema") != "OFF":  # It is updated only every so many steps.
        decay = given.get("ema_decay", number) ** (1 / given.get("ema_update_step_interval", whole))
        shared.moving_average(draft, decay, "ema_decay, for each step")
    _memory(given, draft, kind)
    given.ignore(_UNUSED)
    given.finish(NOT_NEEDED, NOT_SUPPORTED)
