"""SimpleTuner: config.json, its data backends' JSON, and its LyCORIS JSON."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lit_dreambooth.convert import caption_files, kinds, launcher, shared
from lit_dreambooth.convert.draft import Draft, ForeignOptions, number, switch, unless_zero, whole
from lit_dreambooth.convert.kinds import Kind
from lit_dreambooth.convert.kohya_optimizer import pairs
from lit_dreambooth.errors import UserError

MARK = "model_family"
_BLACK_FOREST = "black-forest-labs/FLUX"
_FAMILIES: dict[str, tuple[Kind, dict[str, str]]] = {
    "sd1x": (kinds.SD, {"dreamshaper": "Lykon/dreamshaper-8", "1.5": kinds.SD.base}),
    "sd2x": (kinds.SD, {"pseudoflex-v2": "bghira/pseudo-flex-v2", "2.1": "stabilityai/stable-diffusion-2-1"}),
    "sdxl": (kinds.SDXL, {"base-1.0": kinds.SDXL.base}),
    "sd3": (kinds.SD3, {"medium": kinds.SD3.base, "large": "stabilityai/stable-diffusion-3.5-large"}),
    "flux": (
        kinds.FLUX,
        {"krea": f"{_BLACK_FOREST}.1-Krea-dev", "dev": kinds.FLUX.base, "schnell": f"{_BLACK_FOREST}.1-schnell"},
    ),
    "flux2": (
        kinds.FLUX2,
        {f"klein-{size}b": f"{_BLACK_FOREST}.2-klein-base-{size}B" for size in (9, 4)} | {"dev": kinds.FLUX2.base},
    ),
    "qwen_image": (kinds.QWEN_IMAGE, {"v2.0": "Qwen/Qwen-Image-2512", "v1.0": kinds.QWEN_IMAGE.base}),
    "z_image": (
        kinds.Z_IMAGE,
        dict.fromkeys(("turbo-ostris-v2", "turbo"), f"{kinds.Z_IMAGE.base}-Turbo") | {"base": kinds.Z_IMAGE.base},
    ),
    "krea2": (kinds.KREA2, {"raw": kinds.KREA2.base, "turbo": "krea/Krea-2-Turbo"}),
    "chroma": (kinds.CHROMA, {"base": "lodestones/Chroma1-Base", "hd": kinds.CHROMA.base}),
    "anima": (kinds.ANIMA, dict.fromkeys(("release", "base-v1.0"), kinds.ANIMA.base)),
}
"""Each family has its flavours' bases, the default flavour's first. Anima's default there is a preview."""
_EDIT_MODELS = {"kontext": kinds.KONTEXT, "edit-v1": kinds.QWEN_EDIT, "edit-v3": kinds.QWEN_EDIT_2511}
_EDIT_MODELS |= dict.fromkeys(("edit-v2", "edit-v2+"), kinds.QWEN_EDIT_2509)
_ASSISTANTS = {"turbo": "v1", "turbo-ostris-v2": "v2"}
_CONTEXT = ["add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
_FEED_FORWARD = ["ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2", "proj_mlp", "proj_out"]
_FLUX_TARGETS = {
    "all": [*kinds.ATTENTION, *_CONTEXT],
    "context": _CONTEXT,
    "all+ffs": [*kinds.ATTENTION, *_CONTEXT, *_FEED_FORWARD],
}
_ADAM = {"betas": [0.9, 0.999], "weight_decay": 1e-2, "eps": 1e-6}
_OPTIMI = {"betas": [0.9, 0.99], "weight_decay": 0.0}
_OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "adamw_bf16": ("adamw", _ADAM),
    "torch-adamw": ("adamw", {**_ADAM, "eps": 1e-8}),
    "bnb-adamw8bit": ("adamw8bit", _ADAM),
    "bnb-lion8bit": ("bitsandbytes.optim.Lion8bit", _OPTIMI),
    "optimi-adamw": ("adamw", {**_OPTIMI, "eps": 1e-6}),
    "optimi-lion": ("lion_pytorch.Lion", _OPTIMI),
    "optimi-stableadamw": ("optimi.StableAdamW", {**_ADAM, "betas": [0.9, 0.99]}),
    "adamw_schedulefree": ("schedulefree.AdamWScheduleFree", {**_ADAM, "eps": 1e-8}),
    "prodigy": ("prodigyplus.ProdigyPlusScheduleFree", _OPTIMI),
}
DEFAULTS = {
    **{
        "model_type": "full",
        "output_dir": "simpletuner-results",
        "mixed_precision": "bf16",
        "base_model_precision": "no_change",
    },
    **{
        "lora_type": "standard",
        "lora_rank": 16,
        "lora_dropout": 0.1,
        "flux_lora_target": "all",
        "lora_init_type": "default",
    },
    **{"optimizer": "adamw_bf16", "learning_rate": 4e-7, "lr_scheduler": "constant_with_warmup", "lr_power": 0.8},
    **{"max_grad_norm": 2.0, "grad_clip_method": "value", "train_batch_size": 4, "gradient_accumulation_steps": 1},
    **{"num_train_epochs": 1, "gradient_checkpointing": True, "ema_decay": 0.995, "caption_dropout_probability": 0.1},
    **{"flow_schedule_shift": 3, "flow_sigmoid_scale": 1, "flux_guidance_mode": "constant", "flux_guidance_value": 1},
    **{"loss_type": "l2", "huber_schedule": "snr", "huber_c": 0.1, "noise_offset": 0.1, "lr_num_cycles": 1},
    **{"resolution": 1024, "resolution_type": "pixel_area", "caption_strategy": "filename"},
}
_INHERITED = (
    "resolution",
    "resolution_type",
    "caption_strategy",
    "instance_prompt",
    "prepend_instance_prompt",
    "only_instance_prompt",
)
"""A data set takes these from the main config, where it does not have them."""
NOT_NEEDED = {
    "push_* hub_model_id model_card_*": "upload the run's model folder with `hf upload`",
    "resume_from_checkpoint": "the same command resumes",
    "validation_* num_validation_images num_eval_images": "see the `samples` and `validation` keys",
    "eval* disable_benchmark user_prompt_library": "see the `samples` and `validation` keys",
    "report_to tracker_* logging_dir": "metrics.csv and report.html are always written",
    "*cache* vae_* quantize_via sdnq_* attention_mechanism dynamo_* fuse_qkv_projections disable_bucket_pruning "
    "aspect_bucket_* skip_file_discovery offload_* *group_offload* ramtorch* text_encoder_?_precision allow_* "
    "gradient_checkpointing_* ema_device ema_cpu_only strict_epoch_limit ignore_final_epochs metadata_backend "
    "write_batch_size base_model_default_dtype": "the tuned path does this by itself",
    "lora_format": "see `lit-dreambooth export`",
}
NOT_SUPPORTED = {
    "conditioning": "no control images are generated here. Save them to a folder",
    "tread_config": "no tokens are routed past blocks here",
    "m??imum_image_size target_downsample_size": "every image trains, scaled to its bucket",
    "probability": "a data set's share follows from its images and its repeats",
}


def _kind_and_base(given: ForeignOptions, draft: Draft) -> Kind:
    family = given.get(MARK).replace("-", "_")
    if given.get("controlnet", switch) or given.get("control", switch):
        raise kinds.not_trained_here("a ControlNet")
    if family not in _FAMILIES:
        raise kinds.not_trained_here(family)
    kind, bases = _FAMILIES[family]
    flavour = given.get("model_flavour") or next(iter(bases))
    named = given.get("pretrained_model_name_or_path")
    edit_model = _EDIT_MODELS.get(flavour)
    if not (flavour in bases or edit_model) and (not named or flavour.startswith(("edit", "refiner"))):
        raise kinds.not_trained_here(f"{family} in the flavour {flavour}")
    source = given.source("pretrained_model_name_or_path", "model_flavour")
    shared.base(draft, kind, named or edit_model or bases[flavour], source, edit_model)
    given.copy("model.vae", "pretrained_vae_model_name_or_path")
    if kind is kinds.Z_IMAGE and flavour in _ASSISTANTS and not given.get("disable_assistant_lora", switch):
        repository = given.get("assistant_lora_path") or "ostris/zimage_turbo_training_adapter"
        file = (
            given.get("assistant_lora_weight_name")
            or f"zimage_turbo_training_adapter_{_ASSISTANTS[flavour]}.safetensors"
        )
        draft.set("model.frozen_lora", [f"{repository}/{file}"], "that flavour's assistant LoRA")
    return kind


def _lycoris(settings: Mapping[str, Any], draft: Draft, kind: Kind) -> None:
    given = ForeignOptions(
        draft, settings, {"algo": "lora", "multiplier": 1, "linear_dim": 4, "linear_alpha": 1}, "lycoris "
    )
    algorithm = given.get("algo").replace("locon", "lora")
    if algorithm not in ("lora", "lokr"):
        given.refuse("algo", "a plain LoRA is trained in its place")
    rank = shared.HIGHEST_RANK + 1 if given.get("full_matrix", switch) else given.get("linear_dim", whole)
    shared.adapter(
        draft,
        rank,
        given.get("linear_alpha", unless_zero(number)),
        "lycoris linear_dim, linear_alpha",
        algorithm == "lokr",
    )
    preset = given.get("apply_preset", dict) or {}
    modules = preset.get("target_module") or ["Attention"]
    layers = {"Attention": ["attn*.*", "attention.*"][kind is kinds.Z_IMAGE], "FeedForward": "ff*.*"}
    known = [name for name in layers if any(module.endswith(name) for module in modules)]
    if not preset or len(known) < len(modules):
        draft.differs(
            "lycoris apply_preset", "only attention and feed-forward layers are adapted. See model.lora_targets"
        )
    draft.set("model.lora_targets", [layers[name] for name in known or layers], "lycoris target_module")
    usual = given.get("factor", whole) or -1
    factors = [(preset.get("module_algo_map") or {}).get(module, {}).get("factor", usual) for module in modules]
    if algorithm == "lokr":
        draft.set("model.lokr_factor", factors[0] if factors[0] > 0 else None, "lycoris factor")
        if len(set(factors)) > 1:
            draft.differs("lycoris module_algo_map", "all layers have the first module's factor")
    given.finish({"bypass_mode": "it changes no result"}, {})


def _lora(given: ForeignOptions, draft: Draft, kind: Kind) -> None:
    shared.adapter(
        draft, given.get("lora_rank", whole), given.get("lora_alpha", number), given.source("lora_rank", "lora_alpha")
    )
    start = given.get("lora_init_type")
    if start == "gaussian":
        del draft.values["model.lora_start"]
    elif start != "default":
        given.refuse("lora_init_type", "the LoRA starts as peft's default does")
    given.copy("model.lora_dropout", "lora_dropout", number)
    given.copy("model.lora_dora", "use_dora", switch)
    given.copy("model.lora_init", "init_lora")
    layers = [*kinds.ATTENTION, *(["to_qkv_mlp_proj"] if kind is kinds.FLUX2 else [])]
    choice = given.get("flux_lora_target")
    if kind is kinds.FLUX:
        layers = _FLUX_TARGETS.get(choice, kind.block_layers)
    if choice not in (_FLUX_TARGETS if kind is kinds.FLUX else ("all",)):
        given.refuse("flux_lora_target", "name those layers in model.lora_targets")
    draft.set(
        "model.lora_targets",
        given.get("peft_lora_target_modules", list) or layers,
        "the layers that SimpleTuner adapts",
    )


def _optimizer(given: ForeignOptions, draft: Draft) -> None:
    """Call it once data.global_batch_size is set."""
    scale = draft.get("data.global_batch_size") if given.get("lr_scale", switch) else 1
    if given.get("lr_scale_sqrt", switch):
        scale = math.sqrt(scale)
    name = given.get("optimizer")
    if name in _OPTIMIZERS:
        ours, usual = _OPTIMIZERS[name]
        arguments = given.get("optimizer_config", lambda words: pairs(words.split(","))) or {}
        shared.optimizer(draft, ours, usual | arguments, given.source("optimizer", "optimizer_config"))
    shared.rates(
        draft,
        scale * given.get("learning_rate", number),
        given.get("text_encoder_lr", number),
        given.source("learning_rate", "lr_scale", "lr_scale_sqrt"),
        "text_encoder_lr",
    )
    if name not in _OPTIMIZERS:
        shared.stand_in_optimizer(draft, f"optimizer {name}")
    limit = given.get("max_grad_norm", number)
    by_value = given.get("grad_clip_method") == "value"
    draft.set(
        "model.max_grad_norm", None if by_value else limit or None, given.source("grad_clip_method", "max_grad_norm")
    )
    if by_value and limit:
        draft.differs("grad_clip_method value", f"no gradient is cut at {limit:g}. model.max_grad_norm clips the norm")
    schedule = given.get("lr_scheduler")
    if schedule not in ("constant", "constant_with_warmup", "linear", "polynomial"):
        given.refuse("lr_scheduler", "SimpleTuner's own schedule is not here, and the rate is constant instead")
    elif schedule != "constant":
        given.copy("model.lr_schedule", "lr_scheduler")
        given.copy("model.warmup_steps", "lr_warmup_steps", whole)
    if schedule == "polynomial":
        given.copy("model.lr_power", "lr_power", number)
    given.ignore("lr_warmup_steps lr_power lr_num_cycles")


def _loss(given: ForeignOptions, draft: Draft, kind: Kind) -> None:
    if given.get("loss_type") != "l2":
        for name in ("loss_type", "huber_schedule", "huber_c"):
            given.copy(f"model.{name.removesuffix('_type')}", name, number if name == "huber_c" else str)
    if given.get("offset_noise", switch):
        given.copy("model.noise_offset", "noise_offset", number)
        draft.differs("offset_noise", "every image has the offset here, and there only some")
    if kind.is_flow:
        shift = given.get("flow_schedule_shift", number)
        follows_size = given.get("flow_schedule_auto_shift", switch) and not shift
        deviation = None if given.get("flow_use_uniform_schedule", switch) else given.get("flow_sigmoid_scale", number)
        shared.timesteps(
            draft, given.source("flow_schedule_shift"), None if follows_size else shift or 1.0, 0.0, deviation
        )
    else:
        given.copy("model.min_snr_gamma", "snr_gamma", unless_zero(number))
    if kind.has_guidance:
        given.copy("model.guidance", "flux_guidance_value", number)
    given.ignore("huber_* noise_offset* flow_schedule_* snr_gamma")


def _conditioning(
    given: ForeignOptions, images: ForeignOptions, by_id: Mapping[str, ForeignOptions], draft: Draft
) -> dict[str, Any]:
    """Gives a data set's references and masks, which are data sets of their own there."""
    folders: dict[str, list[str]] = {"mask": [], "reference_strict": [], "reference_loose": []}
    folders["reference_loose"] = folders["reference_strict"]  # Here each reference's shape decides.
    for name in images.get("conditioning_data", lambda names: names if isinstance(names, list) else [names]) or ():
        if name not in by_id:
            raise UserError(f"conditioning_data is {name}, but no conditioning data set has that id. Correct it.")
        kind = by_id[name].get("conditioning_type") or "controlnet"
        if kind not in folders:
            raise kinds.not_trained_here(f"a model with the conditioning_type {kind}")
        folder = by_id[name].get("instance_data_dir")
        if not folder:
            raise UserError(f"The data set {name} has no instance_data_dir. Name a folder with its images.")
        folders[kind].append(folder)
    references = folders["reference_strict"]
    if given.get("conditioning_multidataset_sampling") != "combined" and references[1:]:
        draft.differs("conditioning_multidataset_sampling random", "each image always has its first folder's reference")
        del references[1:]
    return {"reference_data": shared.references(draft, references), "mask_data": next(iter(folders["mask"]), None)}


def _data(given: ForeignOptions, backends: Sequence[Any], draft: Draft, kind: Kind) -> None:
    inherited = {name: given.get(name, lambda value: value) for name in _INHERITED}
    every = [
        ForeignOptions(draft, one, inherited | {"probability": 1}, "data set ")
        for one in backends
        if isinstance(one, dict)
    ]
    types = {one: one.get("dataset_type") or "image" for one in every if not one.get("disabled", switch)}
    if {"video", "audio"} & set(types.values()):
        raise kinds.not_trained_here("a model on video or audio")
    conditioning = {one.get("id"): one for one, name in types.items() if name == "conditioning"}
    own = [one for one, name in types.items() if name == "image" and one.get("probability", number) != 0]
    for one in list(own):
        if one.get("is_regularisation_data", switch) or one.get("is_regularization_data", switch):
            draft.differs("is_regularisation_data", "that data set is left out. model.prior: prediction is the nearest")
            own.remove(one)
        elif one.get("type") != "local":
            draft.skip(f"data set type {one.get('type')}", "save its images to a folder first")
    found = [
        {
            "instance_data": one.get("instance_data_dir"),
            "instance_prompt": one.get("instance_prompt"),
            "trigger": one.get("instance_prompt") if one.get("prepend_instance_prompt", switch) else None,
            "repeats": (one.get("repeats", whole) or 0) + 1,
            **_conditioning(given, one, conditioning, draft),
        }
        for one in own
    ]
    sides: dict[str, set[int]] = {}
    for one, subject in zip(own, found, strict=True):
        sides.setdefault(str(subject), set()).add(_side(one, draft))
    if any(some != next(iter(sides.values())) for some in sides.values()):
        draft.differs("resolution", "each image trains at each of the data sets' resolutions")
    shared.resolutions(draft, kind, sorted(set().union(*sides.values())) or [_side(given, draft)], "resolution")
    shared.subjects(
        draft, list({str(one): one for one in found}.values()), "the data sets; there, repeats count from 0"
    )
    if not draft.get("data.instance_data") and not draft.get("data.subjects") and found:
        draft.set("data.instance_prompt", found[0]["instance_prompt"], "instance_prompt")
    _treatment(own, draft)
    for one in own:
        one.ignore("caption_strategy id dataset_name split *_column streaming crop_* huggingface")
        one.finish(NOT_NEEDED, NOT_SUPPORTED)


def _side(given: ForeignOptions, draft: Draft) -> int:
    resolution = given.get("resolution", number)
    unit = given.get("resolution_type")
    if unit == "pixel" and not (given.given.get("crop") and given.given.get("crop_aspect", "square") == "square"):
        draft.differs("resolution_type pixel", "the resolution gives an image's area here, and not its shorter side")
    return round(1000 * resolution**0.5 if unit == "area" else resolution)


def _treatment(own: Sequence[ForeignOptions], draft: Draft) -> None:
    def common(name: str, read: Any = str) -> Any:
        return shared.one_value(draft, f"data set {name}", [one.get(name, read) for one in own])

    shared.plain_folders(draft, "SimpleTuner", subfolders=True)
    shared.captions_as_they_are(draft)
    strategies = [
        "instanceprompt" if one.get("only_instance_prompt", switch) else one.get("caption_strategy") for one in own
    ]
    if "instanceprompt" in strategies and "textfile" in strategies:
        # Reading the files serves both, unless the folder that is meant for its prompt has captions too.
        draft.differs("data set caption_strategy", "an image that has a .txt file trains with that, in every data set")
        strategy = "textfile"
    else:
        strategy = shared.one_value(draft, "data set caption_strategy", strategies)
    if strategy == "textfile":
        captioned = [one for one, its in zip(own, strategies, strict=True) if its == "textfile"]
        caption_files.refuse_uncaptioned(
            draft, "SimpleTuner", "txt", [one.get("instance_data_dir") for one in captioned]
        )
        draft.set("data.caption_field", "txt", "caption_strategy: only these files are captions")
        if common("disable_multiline_split", switch):
            draft.set("data.caption_lines", "space", "disable_multiline_split")
        else:
            draft.set("data.caption_lines", "random", "each line of a file is a caption of its own")
    elif strategy == "instanceprompt":
        caption_files.read_none(draft, "caption_strategy is instanceprompt, or only_instance_prompt is set")
    elif strategy:
        draft.differs(
            f"caption_strategy {strategy}", "captions come from .txt files or metadata.jsonl beside the images"
        )
    if common("crop", switch):
        draft.set("data.buckets", False if common("crop_aspect") in (None, "square") else None, "crop_aspect")
        draft.set("data.random_crop", common("crop_style") in (None, "random") or None, "crop_style")


def convert(
    settings: Mapping[str, Any],
    backends: Sequence[Any],
    lycoris: Mapping[str, Any] | None,
    draft: Draft,
    processes: int,
) -> None:
    given = ForeignOptions(draft, settings, DEFAULTS)
    kind = _kind_and_base(given, draft)
    given.copy("seed_everything", "seed", lambda seed: whole(seed) if whole(seed) > 0 else None)  # 0 and -1 draw one.
    given.copy("output_dir", "output_dir")
    if kind.trains_text and given.get("text_encoder_lr", number) == 0:
        given.ignore("train_text_encoder")
    elif kind.trains_text:
        given.copy("model.train_text_encoder", "train_text_encoder", switch)
    is_lycoris = given.get("lora_type").lower() == "lycoris"
    if given.get("model_type") == "lora" and is_lycoris:
        _lycoris(lycoris or {}, draft, kind)
    elif given.get("model_type") == "lora":
        _lora(given, draft, kind)
    given.ignore("lora_rank lora_alpha lora_dropout flux_lora_target")
    _data(given, backends, draft, kind)
    given.copy("data.caption_dropout", "caption_dropout_probability", number)
    processes = given.get("num_processes", whole) or processes
    draft.set(
        "trainer.devices", processes if processes > 1 and not draft.get("trainer.devices") else None, "num_processes"
    )
    batch = given.get("train_batch_size", whole) * given.get("gradient_accumulation_steps", whole) * processes
    draft.set("data.global_batch_size", batch, f"train_batch_size x accumulation x {processes} processes")
    if not given.copy("trainer.max_steps", "max_train_steps", unless_zero(whole)):
        given.copy("trainer.max_epochs", "num_train_epochs", whole)
    _optimizer(given, draft)
    _loss(given, draft, kind)
    if given.get("use_ema", switch):
        given.copy("model.ema_decay", "ema_decay", number)
    given.copy("model.gradient_checkpointing", "gradient_checkpointing", switch)
    precision = given.get("base_model_precision")
    if precision != "no_change":
        shared.quantize(
            draft, "fp8" if "fp8" in precision else "int8" if "int8" in precision else "nf4", "base_model_precision"
        )
    shared.checkpoints(
        given, draft, "checkpointing_steps" if "checkpointing_steps" in settings else "checkpoint_step_interval"
    )
    given.copy("keep_checkpoints", "checkpoints_total_limit", unless_zero(whole))
    given.copy("samples.prompts", "validation_prompt", lambda prompt: [str(prompt)])
    given.copy(
        "samples.every",
        "validation_step_interval" if "validation_step_interval" in settings else "validation_steps",
        unless_zero(whole),
    )
    launcher.precision(given, draft)
    given.ignore("num_train_epochs ema_*")
    given.finish(NOT_NEEDED, NOT_SUPPORTED)
