"""ostris's ai-toolkit: a job's YAML or JSON."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any

from lit_dreambooth.convert import caption_files, kinds, shared
from lit_dreambooth.convert.draft import Draft, ForeignOptions, flattened, number, switch, unless_zero, whole
from lit_dreambooth.convert.kinds import Kind
from lit_dreambooth.errors import UserError

_TRAINERS = ("sd_trainer", "ui_trainer", "diffusion_trainer")
_ARCHITECTURES = {
    **dict.fromkeys(("sd1", "sd15", "sd2"), kinds.SD),
    **dict.fromkeys(("flux2", "flux2_klein_4b", "flux2_klein_9b"), kinds.FLUX2),
    **{"sdxl": kinds.SDXL, "sd3": kinds.SD3, "flux": kinds.FLUX, "qwen_image": kinds.QWEN_IMAGE},
    **{"zimage": kinds.Z_IMAGE, "krea2": kinds.KREA2, "flux3": kinds.FLUX3, "qwen_image_2": kinds.QWEN_IMAGE_21},
    **{"chroma": kinds.CHROMA, "anima": kinds.ANIMA, "flux_kontext": kinds.FLUX},
    **dict.fromkeys(("qwen_image_edit", "qwen_image_edit_plus"), kinds.QWEN_IMAGE),
}
_EDIT_MODELS = {"flux_kontext": kinds.KONTEXT, "qwen_image_edit": kinds.QWEN_EDIT}
_EDIT_MODELS["qwen_image_edit_plus"] = kinds.QWEN_EDIT_2509
_REPACKS = {
    "Comfy-Org/Qwen-Image-2.1": kinds.QWEN_IMAGE_21.base,
    "black-forest-labs/flux-3-image-klein-comfy": kinds.FLUX3.base,
    "lodestones/Chroma": kinds.CHROMA.base,
}
"""These repositories hold single files of the same models, and no pipeline."""
_LAYERS = {kinds.KREA2: ["*blocks.*"]}
"""ai-toolkit takes every layer with "blocks" in its name, and so those that fuse Krea 2's text too."""
_COUNTS_GUIDANCE_FROM_1 = (kinds.Z_IMAGE, kinds.KREA2)
"""Their pipelines take 0 for no guidance, and ai-toolkit subtracts 1 for them."""
_TEXTS = frozenset(
    {"name", "trigger_word", "default_caption", "prompt", "prompts", "diff_output_preservation_class"}
    | {"folder_path", "dataset_path", "mask_path", "training_folder", "name_or_path", "control_path"}
)
_KEEPS_ALL = 1_000_000
_FLAGS = {"is_v2": "sd2", "is_xl": "sdxl", "is_v3": "sd3", "is_flux": "flux"}
_FLAGS |= {f"is_{name}": name for name in ("pixart", "pixart_sigma", "auraflow", "lumina2", "ssd", "vega")}
_EPSILON = {"eps": 1e-6}
_OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "adamw": ("adamw", _EPSILON),
    "adam": ("torch.optim.Adam", _EPSILON),
    "adamw8bit": ("adamw8bit", _EPSILON),
    "adam8bit": ("bitsandbytes.optim.Adam8bit", _EPSILON),
    "lion8bit": ("bitsandbytes.optim.Lion8bit", {}),
    "lion": ("lion_pytorch.Lion", {}),
    "adagrad": ("torch.optim.Adagrad", {}),
    "prodigy": ("prodigy", _EPSILON),
    "dadaptation": ("dadaptation.DAdaptAdam", _EPSILON),
    "adafactor": ("adafactor", {"relative_step": False, "scale_parameter": False}),
}
_LOWEST_MULTIPLIER = 0.1
"""Below this, ai-toolkit gives an optimizer that finds its own rate the multiplier 1."""
DEFAULTS = {
    **{"train.steps": 1000, "train.lr": 1e-6, "train.optimizer": "adamw", "train.lr_scheduler": "constant"},
    **{"train.batch_size": 1, "train.gradient_accumulation_steps": 1, "train.gradient_accumulation": 1},
    **{"train.dtype": "fp32", "train.train_unet": True, "train.gradient_checkpointing": True, "train.max_grad_norm": 1},
    **{"train.timestep_type": "sigmoid", "train.content_or_style": "balanced", "train.loss_type": "mse"},
    **{"train.ema_config.ema_decay": 0.999, "train.reg_weight": 1, "train.diff_output_preservation_multiplier": 1},
    **{"train.max_denoising_steps": 999, "train.switch_boundary_every": 1, "train.cfg_scale": 1},
    **{
        "network.type": "lora",
        "network.linear": 4,
        "network.alpha": 1,
        "network.lokr_full_rank": True,
        "network.lokr_factor": -1,
    },
    **{"network.transformer_only": True, "model.qtype": "qfloat8", "save.save_every": 1000, "sample.sample_every": 100},
    **{"sample.guidance_scale": 7, "sample.sample_steps": 20},
}
DATA_DEFAULTS = {"resolution": 512, "num_repeats": 1, "caption_ext": "txt", "buckets": True, "network_weight": 1}
DATA_DEFAULTS |= {"num_frames": 1, "shrink_video_to_frames": True, "loss_multiplier": 1, "scale": 1}
NOT_NEEDED = {
    "device sqlite_db_path performance_log_every logging.* log_dir": "logs and devices are managed for you",
    "save.dtype save.save_format": "see `lit-dreambooth export`",
    "save.push_to_hub save.hf_*": "upload the run's model folder with `hf upload`",
    "sample.* train.skip_first_sample train.force_first_sample": "see samples.prompts, and `generate`",
    "train.unet_lr train.text_encoder_lr": "ai-toolkit does not use it, and trains all parts at train.lr",
    "train.noise_scheduler model.dtype": "it is read from the base",
    "train.xformers train.sdp train.attention_backend "
    "model.quantize_te model.qtype* model.low_vram model.layer_offloading_* model.te_* model.vae_d* model.compile_* "
    "cache_* num_workers": "the tuned path does this by itself",
    "model.model_kwargs.match_target_res": "a reference is always scaled with its result",
    "mask_min_value do_i2v fps train.diff_output_* train.ema_config.ema_decay": "it has no effect with these settings",
}
NOT_SUPPORTED = {
    "train.content_or_style train.m??_denoising_steps": "timesteps are uniform or logit-normal, and all of them train",
    "network.network_kwargs.*": "name the layers in model.lora_targets",
    "flip_y augment* random_scale": "the only augmentations are mirroring and crops",
}


def is_job(settings: Any) -> bool:
    return isinstance(settings, dict) and "job" in settings and isinstance(settings.get("config"), dict)


def _as_loaded(value: Any, key: str, job_name: str) -> Any:
    """ai-toolkit puts the job's name in place of [name], and stops at a number or a date where it needs a text."""
    if isinstance(value, dict):
        return {name: _as_loaded(inner, str(name), job_name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_as_loaded(inner, key, job_name) for inner in value]
    if isinstance(value, str):
        return value.replace("[name]", job_name)
    if value is not None and key in _TEXTS:
        raise UserError(
            f"{key} is read as {value}, which is no text, and ai-toolkit stops at it too. Put the value in quotes."
        )
    return value


def _process(config: Mapping[str, Any], job: str) -> dict[str, Any]:
    processes = config.get("process")
    if not (isinstance(processes, list) and len(processes) == 1 and isinstance(processes[0], dict)):
        raise UserError("An ai-toolkit job needs one entry under config.process. Convert one run at a time.")
    if processes[0].get("type") not in _TRAINERS:
        raise kinds.not_trained_here(f"ai-toolkit's {job} process {processes[0].get('type')}")
    return dict(processes[0])


def _architecture(given: ForeignOptions) -> str:
    flagged = [name for flag, name in _FLAGS.items() if given.get(f"model.{flag}", switch)]
    name = (given.get("model.arch") or next(iter(flagged), "sd1")).partition(":")[0]
    if name not in _ARCHITECTURES or given.given.get("train.bypass_guidance_embedding"):
        raise kinds.not_trained_here(name if name not in _ARCHITECTURES else "Flex, with its guidance bypassed")
    return str(name)


def _network(given: ForeignOptions, draft: Draft, kind: Kind) -> None:
    algorithm = given.get("network.type").lower()
    if algorithm not in ("lora", "locon", "dora", "lokr"):
        given.refuse("network.type", "a plain LoRA is trained in its place")
    rank = given.get("network.rank", whole)
    if rank is None:
        rank = given.get("network.linear", whole)
    alpha = given.get("network.linear_alpha", number)
    if alpha is None:
        alpha = given.get("network.alpha", number)
    is_lokr = algorithm == "lokr"
    conv_rank = given.get("network.conv", whole)
    if is_lokr and given.get("network.lokr_full_rank", switch):
        rank = conv_rank = shared.HIGHEST_RANK + 1
    source = given.source("network.linear", "network.rank", "network.linear_alpha")
    shared.adapter(
        draft,
        rank,
        rank if kind.is_flow or alpha == 0 else alpha,
        source + "; for a transformer alpha is the rank" * kind.is_flow,
        is_lokr,
    )
    if is_lokr:
        given.copy("model.lokr_factor", "network.lokr_factor", shared.lokr_factor)
    else:
        given.copy("model.lora_init", "network.pretrained_lora_path")
        draft.set("model.lora_dora", algorithm == "dora" or None, "network.type")
    layers = list(_LAYERS.get(kind, kind.block_layers))
    if only := given.get("network.network_kwargs.only_if_contains", list):
        layers = [
            f"*{part.removeprefix('transformer.').removeprefix('unet.').rstrip('.')}{'.' * part.endswith('.')}*"
            for part in only
        ]
    elif not kind.is_flow:
        layers += [*kinds.RESIDUAL_LAYERS, "linear_1", "linear_2", *(["conv_in", "conv_out"] if conv_rank else [])]
    if conv_rank and not kind.is_flow:
        shared.convolutions(draft, conv_rank, given.get("network.conv_alpha", number) or conv_rank, "network.conv")
    layers += kinds.TEXT_LAYERS if draft.get("model.train_text_encoder") else []
    draft.set("model.lora_targets", layers, "the layers that ai-toolkit adapts")
    given.ignore("network.conv* network.lokr_* network.linear")


def _optimizer(given: ForeignOptions, draft: Draft) -> None:
    name = given.get("train.optimizer").lower()
    arguments = given.get("train.optimizer_params", dict) or {}
    ours, usual = _OPTIMIZERS.get(name, ("adamw", {}))
    if name in _OPTIMIZERS:  # YAML 1.1 reads 1e-4 as text.
        typed = {key: number(value) if isinstance(value, str) else value for key, value in arguments.items()}
        shared.optimizer(draft, ours, usual | typed, given.source("train.optimizer"))
    rate = given.get("train.lr", number)
    if shared.finds_its_rate(draft) and rate < _LOWEST_MULTIPLIER:
        rate = 1.0
    shared.rates(draft, rate, rate, given.source("train.lr"), given.source("train.lr"))
    if name not in _OPTIMIZERS:
        shared.stand_in_optimizer(draft, f"train.optimizer {name}")
    given.copy("model.max_grad_norm", "train.max_grad_norm", lambda norm: None if name == "adafactor" else number(norm))


def _schedule(given: ForeignOptions, draft: Draft, steps: int) -> None:
    name = given.get("train.lr_scheduler")
    arguments = given.get("train.lr_scheduler_params", dict) or {}
    source = given.source("train.lr_scheduler", "train.lr_scheduler_params")
    classes = {"linear": ("LinearLR", "total_iters"), "cosine": ("CosineAnnealingLR", "T_max")}
    classes["cosine_with_restarts"] = ("CosineAnnealingWarmRestarts", "T_0")
    if name == "constant_with_warmup":
        draft.set("model.warmup_steps", whole(arguments.get("num_warmup_steps", 1000)), source)
    elif name in classes:
        typed = {key: number(value) if isinstance(value, str) else value for key, value in arguments.items()}
        draft.set("model.lr_schedule", f"torch.optim.lr_scheduler.{classes[name][0]}", source)
        draft.set("model.lr_schedule_args", typed | {classes[name][1]: steps}, source)
    elif name != "constant":
        given.refuse("train.lr_scheduler", "the rate is constant instead")


def _loss(given: ForeignOptions, draft: Draft, kind: Kind) -> None:
    given.copy("model.noise_offset", "train.noise_offset", number)
    if not kind.is_flow:
        given.copy("model.min_snr_gamma", "train.min_snr_gamma", unless_zero(number))
        given.ignore("train.timestep_type")
        return
    if kind.has_guidance:
        given.copy("model.guidance", "train.cfg_scale", number)
    sampling = given.get("train.timestep_type")
    weighs = [name for name in ("train.linear_timesteps", "train.linear_timesteps2") if given.get(name, switch)]
    source = given.source("train.timestep_type")
    if sampling == "sigmoid" and not weighs:
        shared.timesteps(draft, source, 1.0, deviation=1.0)
    else:
        shared.timesteps(draft, source, None if sampling.endswith("shift") and not weighs else 1.0)
    if weighs or sampling not in ("sigmoid", "linear", "shift", "flux_shift"):
        given.refuse(weighs[0] if weighs else "train.timestep_type", "timesteps are uniform here, and weigh the same")


def _control_paths(given: ForeignOptions) -> list[str | None]:
    """The numbered ones override `control_path`."""
    listed = given.get("control_path", lambda paths: paths if isinstance(paths, list) else [paths])
    numbered = [given.get(f"control_path_{number}") for number in (1, 2, 3)]
    return numbered if any(numbered) else listed or []


def _data(given: ForeignOptions, datasets: Any, trigger: str | None, draft: Draft, kind: Kind) -> bool:
    """Says whether there are class images."""
    if not (isinstance(datasets, list) and all(isinstance(one, dict) for one in datasets)):
        raise UserError("An ai-toolkit job needs a list under datasets. Give each folder as `- folder_path: ...`.")
    every = [ForeignOptions(draft, one, DATA_DEFAULTS) for one in datasets]
    classes = [one for one in every if one.get("is_reg", switch)]
    own = [one for one in every if one not in classes]
    caches_text = given.get("train.cache_text_embeddings", switch)
    caches_text = caches_text or any(one.get("cache_text_embeddings", switch) for one in every)
    # With no text encoder and no cache, every image trains with the job's trigger word alone.
    reads_captions = not given.get("train.unload_text_encoder", switch) or caches_text
    found = [
        {
            "instance_data": one.get("folder_path") or one.get("dataset_path"),
            "instance_prompt": one.get("default_caption"),
            "trigger": one.get("trigger_word") or trigger,
            "repeats": max(one.get("num_repeats", whole), 1),
            "mask_data": one.get("mask_path"),
            "reference_data": shared.references(draft, _control_paths(one)),
        }
        for one in own
    ]
    if not reads_captions:
        found = [subject | {"instance_prompt": trigger, "trigger": trigger} for subject in found]
    class_keys = [
        {
            "class_data": one.get("folder_path") or one.get("dataset_path"),
            "class_prompt": one.get("default_caption") or "a photo",
        }
        for one in classes
    ]
    shared.subjects(draft, found, "datasets, trigger_word", class_keys[1:])
    shared.plain_folders(draft, "ai-toolkit", subfolders=True)
    shared.captions_as_they_are(draft)

    def common(name: str, read: Any) -> Any:
        return shared.one_value(draft, name, [one.get(name, read) for one in own])

    sides = common("resolution", lambda value: [whole(one) for one in (value if isinstance(value, list) else [value])])
    shared.resolutions(draft, kind, sides or [], "resolution")
    draft.set("data.upscale", False, "ai-toolkit enlarges no image")
    draft.set("data.buckets", None if common("buckets", switch) is not False else False, "buckets")
    draft.set("data.caption_lines", "space", "ai-toolkit reads all of a caption's file")
    copied = {"caption_dropout": ("caption_dropout_rate", number), "tag_dropout": ("token_dropout_rate", number)}
    copied |= {"shuffle_tags": ("shuffle_tokens", switch), "keep_tags": ("keep_tokens", whole)}
    copied |= {"random_flip": ("flip_x", switch), "random_crop": ("random_crop", switch)}
    for key, (name, read) in copied.items():
        value = common(name, read)
        is_unused = (key == "tag_dropout" and caches_text) or (key == "caption_dropout" and not reads_captions)
        if value and not is_unused:
            draft.set(f"data.{key}", value, name)
    if draft.get("data.caption_dropout") and any(subject["trigger"] for subject in found):
        draft.differs("caption_dropout_rate", "there a dropped caption keeps the trigger word, and here it is empty")
    if common("alpha_mask", switch):
        draft.set("data.masks", "alpha", "alpha_mask")
    if any(
        one.get("mask_min_value", number) and (one.get("mask_path") or one.get("alpha_mask", switch)) for one in own
    ):
        draft.differs("mask_min_value", "a mask's black counts for nothing here")
    suffix = common("caption_ext", lambda name: str(name).lstrip("."))
    if reads_captions:
        caption_files.read_only(draft, suffix or "txt", "caption_ext")
    else:
        caption_files.read_none(draft, "train.unload_text_encoder is set, with no cache of the text")
    if classes:
        draft.set("data.class_data", class_keys[0]["class_data"], "is_reg")
        draft.set("data.class_prompt", class_keys[0]["class_prompt"], "for class images that have no caption")
        draft.set("data.num_class_images", 0, "ai-toolkit generates none")
        draft.differs("is_reg", "there class images have every second step. Here each step has both, in half the steps")
    for one in own:
        one.finish(NOT_NEEDED, NOT_SUPPORTED)
    return bool(classes)


def _prediction_prior(given: ForeignOptions, draft: Draft) -> None:
    name = "train.diff_output_preservation"
    if given.get(name, switch) and not draft.get("data.class_data"):
        draft.set("model.prior", "prediction", name)
        draft.set("data.class_prompt", given.get(f"{name}_class") or "a photo", f"{name}_class")
        given.copy("model.prior_loss_weight", f"{name}_multiplier", number)
        draft.differs(name, "there the class replaces the trigger in each caption, and here it is the whole prompt")


def _memory(given: ForeignOptions, draft: Draft) -> None:
    given.copy("model.gradient_checkpointing", "train.gradient_checkpointing", switch)
    given.copy("model.compile", "model.compile", switch)
    if given.get("model.quantize", switch):
        name = given.get("model.qtype")
        ours = "fp8" if "float8" in name else "int8" if "int8" in name else "nf4"
        shared.quantize(draft, ours, given.source("model.quantize", "model.qtype"))
        if ours == "nf4":
            given.refuse("model.qtype", "nf4 stands in, with no adapter that recovers its accuracy")
    if given.get("model.layer_offloading", switch):
        shared.saves_memory(draft, "model.layer_offloading")
    dtype = given.get("train.dtype").replace("float", "fp").replace("bfp", "bf")
    precision = {"bf16": "bf16-mixed", "fp16": "16-mixed"}.get(dtype, "32-true")
    draft.set("trainer.precision", precision, given.source("train.dtype"))


def _sample_references(sample: Mapping[str, Any], prompt: str) -> list[str]:
    in_prompt = re.search(r" --ctrl_img (.+?)(?= --|$)", prompt)
    first = sample.get("ctrl_img_1") or sample.get("ctrl_img") or (in_prompt and in_prompt[1].strip())
    return [str(path) for path in (first, sample.get("ctrl_img_2"), sample.get("ctrl_img_3")) if path]


def _samples(given: ForeignOptions, draft: Draft, kind: Kind, trigger: str | None) -> None:
    listed = given.get("sample.samples", lambda samples: [str(one["prompt"]) for one in samples])
    prompts = listed or given.get("sample.prompts", lambda prompts: list(map(str, prompts))) or []
    described = given.given.get("sample.samples") or [{}] * len(prompts)
    references = [_sample_references(*pair) for pair in zip(described, prompts, strict=False)]
    prompts = [prompt.partition(" --")[0].replace("[trigger]", trigger or "").strip() for prompt in prompts]
    if given.get("train.disable_sampling", switch):
        draft.set("samples.prompts", [], "train.disable_sampling")
    elif prompts:
        draft.set("samples.prompts", prompts, "sample.prompts")
        if any(references) and draft.takes_references:
            draft.set("samples.references", references, "the samples' ctrl_img")
        draft.set("samples.images_per_prompt", 1, "as there")
        given.copy("samples.every", "sample.sample_every", unless_zero(whole))
        given.copy("samples.steps", "sample.sample_steps", whole)
        guidance = given.get("sample.guidance_scale", number)
        source = given.source("sample.guidance_scale")
        if kind in _COUNTS_GUIDANCE_FROM_1:
            guidance = max(guidance - 1, 0.0)
            source += ", less 1 as in ai-toolkit"
        draft.set("samples.guidance_scale", guidance, source)


def convert(job: Mapping[str, Any], draft: Draft) -> None:
    name = str(job["config"].get("name") or "run")
    process = _process(_as_loaded(job["config"], "config", name), job["job"])
    datasets = process.pop("datasets", [])
    given = ForeignOptions(draft, flattened(process, whole=("optimizer_params", "lr_scheduler_params")), DEFAULTS)
    given.ignore("type")
    architecture = _architecture(given)
    kind = _ARCHITECTURES[architecture]
    if not given.get("train.train_unet", switch):
        raise UserError("train.train_unet is false, and here the denoiser always trains. Set it to true.")
    draft.set("output_dir", posixpath.join(given.get("training_folder") or "output", name), "training_folder, name")
    given.copy("seed_everything", "training_seed", whole)
    base = given.get("model.name_or_path")
    is_2511 = architecture == "qwen_image_edit_plus" and "2511" in str(base)
    edit_model = kinds.QWEN_EDIT_2511 if is_2511 else _EDIT_MODELS.get(architecture)
    shared.base(draft, kind, _REPACKS.get(base, base), "model.name_or_path", edit_model)
    if str(base).endswith(".safetensors") and given.given.get("model.extras_name_or_path") != base:
        given.copy("model.base_config", "model.extras_name_or_path")
    given.copy("model.vae", "model.vae_path")
    if given.get("model.is_v_pred", switch):
        draft.set("model.prediction_type", "v_prediction", "model.is_v_pred")
    elif given.get("model.is_v2", switch) or given.get("model.arch") == "sd2":
        draft.set("model.prediction_type", "epsilon", "SD 2, with no model.is_v_pred")
    if assistant := given.get("model.assistant_lora_path"):
        file = assistant if assistant.endswith(".safetensors") else f"{assistant}/pytorch_lora_weights.safetensors"
        draft.set("model.frozen_lora", [file], "model.assistant_lora_path")
    if kind.trains_text:
        given.copy("model.train_text_encoder", "train.train_text_encoder", switch)
    if process.get("network"):
        _network(given, draft, kind)
    trigger = given.get("trigger_word")
    has_class_images = _data(given, datasets, trigger, draft, kind)
    if has_class_images:
        given.copy("model.prior_loss_weight", "train.reg_weight", number)
    _prediction_prior(given, draft)
    accumulation = max(given.get("train.gradient_accumulation_steps", whole), 1)
    batch = given.get("train.batch_size", whole) * given.get("train.gradient_accumulation", whole) * accumulation
    draft.set("data.global_batch_size", batch, "train.batch_size x both kinds of accumulation")
    steps = given.get("train.steps", whole)
    if steps:
        steps = max(steps // accumulation // (2 if has_class_images else 1), 1)
    draft.set("trainer.max_steps", steps, given.source("train.steps"))
    _optimizer(given, draft)
    _schedule(given, draft, steps)
    _loss(given, draft, kind)
    if given.get("train.ema_config.use_ema", switch):
        shared.moving_average(draft, given.get("train.ema_config.ema_decay", number), "train.ema_config")
    _memory(given, draft)
    shared.checkpoints(given, draft, "save.save_every")
    given.copy("keep_checkpoints", "save.max_step_saves_to_keep", lambda count: whole(count) or _KEEPS_ALL)
    _samples(given, draft, kind, trigger)
    given.finish(NOT_NEEDED, NOT_SUPPORTED)
