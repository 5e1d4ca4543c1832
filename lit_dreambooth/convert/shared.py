"""Sets the keys whose rules are the same for every other trainer."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from lit_dreambooth.convert.draft import Draft, ForeignOptions, whole
from lit_dreambooth.convert.kinds import Kind, not_trained_here
from lit_dreambooth.errors import UserError
from lit_dreambooth.settings.data import MAX_REPEATS

HIGHEST_RANK = 8192
PACKAGES = {
    "lion_pytorch": "lion-pytorch",
    "dadaptation": "dadaptation",
    "schedulefree": "schedulefree",
    "prodigyplus": "prodigy-plus-schedule-free",
    "optimi": "torch-optimi",
    "bitsandbytes": "bitsandbytes",
}
AS_IN_THE_LIBRARY: dict[str, dict[str, Any]] = {
    "prodigy": {"weight_decay": 0.0, "use_bias_correction": False, "safeguard_warmup": False},
    "adafactor": {"scale_parameter": True, "relative_step": True},
}
"""Our named optimizers have other defaults than their classes, which the other trainers call as they are."""
SAMPLERS = {
    **{name: name for name in ("ddim", "euler", "euler_a")},
    **{"k_euler": "euler", "k_euler_a": "euler_a", "dpmsolver++": "dpmpp_2m"},
}
_DISTILLED = re.compile(r"turbo|schnell|klein(?!.*base)", re.I)


def base(draft: Draft, kind: Kind, name: str | None, source: str, edit_model: str | None = None) -> None:
    """`edit_model` is the one that the settings ask for. A single file's tensors would not tell it."""
    usual = f"no base is named; this is the usual one of {kind.title}"
    draft.set("model.base", name or edit_model or kind.base, source if name else usual)
    draft.takes_references = kind.edits or edit_model is not None
    if name and name.lower().endswith((".safetensors", ".sft", ".gguf")):
        draft.set("model.base_config", edit_model, "the edit model that these settings train")


def references(draft: Draft, folders: Sequence[str | None]) -> str | list[str] | None:
    """Gives a subject's `reference_data`. Call it once the base is set."""
    named = list(filter(None, folders))
    if named and not draft.takes_references:
        raise not_trained_here("a model with control images that is no edit model")
    return named[0] if len(named) == 1 else named or None


def distilled_base(draft: Draft) -> None:
    """The other trainers train a step-distilled base as it is. Only its name can tell one here."""
    name = re.split(r"[/\\]", str(draft.get("model.base")).rstrip("/\\"))[-1]
    if _DISTILLED.search(name) and not draft.get("model.frozen_lora"):
        why = "that trainer trains a distilled base as it is, which wears its few steps away"
        draft.set("model.train_distilled", True, why)


def frozen_denoiser(source: str) -> UserError:
    return UserError(
        f"{source} is 0, which leaves the denoiser frozen there, and here the denoiser always trains. "
        "Give it a rate above 0."
    )


def one_frozen_encoder(source: str) -> UserError:
    return UserError(
        f"With {source}, one text encoder trains and the other is frozen. Here both train, or neither. "
        "Set the two alike."
    )


def checkpoints(given: ForeignOptions, draft: Draft, name: str) -> None:
    steps = given.get(name, whole)
    if steps is not None:
        draft.values["checkpoint_every"] = steps or None, given.source(name)


def optimizer(draft: Draft, name: str, arguments: Mapping[str, Any], source: str) -> None:
    """`name` is ours, or a class path. `arguments` are those that the other trainer gives that class."""
    draft.set("model.optimizer", name, source)
    all_arguments = {**AS_IN_THE_LIBRARY.get(name, {}), **arguments}
    draft.set("model.optimizer_args", all_arguments or None, f"{source}, with that trainer's arguments")
    package = name.partition(".")[0]
    if "." in name and package != "torch":
        draft.notes.append(f"The optimizer needs a package: pip install {PACKAGES.get(package, package)}")


def stand_in_optimizer(draft: Draft, option: str) -> None:
    """Its rate may be one that AdamW cannot take, so that is left to be chosen."""
    draft.differs(option, "AdamW stands in, at its usual rate. model.optimizer also takes any optimizer's class path")
    for key in ("model.learning_rate", "model.text_encoder_learning_rate"):
        draft.values.pop(key, None)


def rates(draft: Draft, rate: float, text_rate: float | None, source: str, text_source: str) -> None:
    """Call it once the optimizer and model.train_text_encoder are set."""
    if rate == 0:
        raise frozen_denoiser(f"The learning rate ({source})")
    draft.set("model.learning_rate", rate, source)
    if not draft.get("model.train_text_encoder"):
        return
    text_rate = rate if text_rate is None else text_rate
    if text_rate != rate and finds_its_rate(draft):
        draft.differs(text_source, "this optimizer takes one rate, so the text encoders have the denoiser's")
        text_rate = rate
    draft.set("model.text_encoder_learning_rate", text_rate, text_source)


def finds_its_rate(draft: Draft) -> bool:
    return str(draft.get("model.optimizer")).startswith(("prodigy", "dadaptation"))


def adapter(draft: Draft, rank: int, alpha: float | None, source: str, is_lokr: bool = False) -> None:
    """A rank beyond ours only asks a LoKr for whole matrices, on which alpha does not act."""
    draft.set("model.lora_rank", min(rank, HIGHEST_RANK) if is_lokr else rank, source)
    if alpha is not None and rank <= HIGHEST_RANK:
        draft.set("model.lora_alpha", float(alpha), source)
    if is_lokr:
        draft.set("model.adapter", "lokr", source)
    else:
        draft.set("model.lora_start", "uniform", "as that trainer starts a LoRA")


def lokr_factor(factor: Any) -> int | None:
    """The other trainers write -1 for the fewest parameters, which is null here."""
    return whole(factor) if whole(factor) > 0 else None


def convolutions(draft: Draft, rank: int, alpha: float | None, source: str) -> None:
    draft.set("model.lora_conv_rank", min(rank, HIGHEST_RANK), source)
    if alpha and rank <= HIGHEST_RANK:
        draft.set("model.lora_conv_alpha", float(alpha), source)


def resolutions(draft: Draft, kind: Kind, sides: Sequence[int], source: str) -> None:
    """Each is rounded to what the model can take."""
    multiple = kind.size_multiple
    rounded = sorted({max(round(side / multiple), 1) * multiple for side in sides})
    if len(rounded) == 1:
        draft.set("data.resolution", rounded[0], source)
    elif rounded:
        draft.set("data.resolutions", rounded, source)


def subjects(
    draft: Draft, found: Sequence[Mapping[str, Any]], source: str, classes: Sequence[Mapping[str, Any]] = ()
) -> None:
    """Each subject has our keys. One alone needs no list.

    `classes` are folders of class images beside data.class_data. Each needs a subject to hold it.
    """
    kept = []
    for subject in found:
        if not subject.get("instance_data") or subject.get("repeats") == 0:
            continue
        keys = {key: value for key, value in subject.items() if value not in (None, "")}
        if keys.get("repeats", 1) > 1:
            keys["repeats"] = min(keys["repeats"], MAX_REPEATS)
        else:
            keys.pop("repeats", None)
        kept.append(keys)
    for keys, class_keys in zip(kept, classes, strict=False):
        keys.update(class_keys)
    for class_keys in classes[len(kept) :]:
        draft.differs(f"is_reg {class_keys['class_data']}", "it is left out. Move its images to data.class_data")
    if len(kept) > 1 or (kept and classes):
        draft.set("data.subjects", kept, source)
    elif kept:
        for key, value in kept[0].items():
            draft.set(f"data.{key}", value, source)


def plain_folders(draft: Draft, trainer: str, subfolders: bool | None) -> None:
    """`subfolders` is None where the subjects say it."""
    draft.set("data.kohya_folders", False, f"{trainer} reads nothing in a folder's name")
    draft.set("data.subfolders", subfolders, f"{trainer} reads {'the' if subfolders else 'no'} subfolders")


def captions_as_they_are(draft: Draft) -> None:
    """Call it once any trigger is set. The other trainers use a prompt only for an image that has no caption."""
    if not draft.get("data.trigger"):
        draft.set("data.trigger", "", "that trainer adds no words to a caption")


def one_value(draft: Draft, option: str, values: Sequence[Any]) -> Any:
    """Gives the first data set's value of a setting that holds for all images here."""
    if any(value != values[0] for value in values):
        draft.differs(option, "one value holds for all data sets: the first")
    return values[0] if values else None


def timesteps(
    draft: Draft, source: str, shift: float | None, mean: float = 0.0, deviation: float | None = None
) -> None:
    """They are logit-normal with a `deviation`, and else uniform. With no `shift`, they shift as the base samples."""
    if deviation is None:
        draft.set("model.timestep_sampling", "uniform", source)
    else:
        draft.set("model.timestep_sampling", "logit_normal", source)
        draft.set("model.logit_mean", mean + 0.0, source)  # The sum turns -0.0 into 0.0.
        draft.set("model.logit_std", deviation, source)
    draft.set("model.timestep_shift", shift, source if shift else f"{source}: as the base's sampler shifts them")


def saves_memory(draft: Draft, source: str) -> None:
    """Another trainer's count of blocks is not ours, so the least that fits is taken."""
    key = "model.offload_blocks" if draft.get("model.lora_rank") else "model.weights_dtype"
    draft.set(key, "auto", f"{source}; auto saves memory only where it must")


def quantize(draft: Draft, name: str, source: str) -> None:
    if draft.get("model.lora_rank") or draft.get("model.lora_init"):
        draft.set("model.quantize", name, source)
    else:
        draft.differs(source, "only a LoRA's frozen base is quantized")


def moving_average(draft: Draft, decay: float, source: str) -> None:
    draft.set("model.ema_decay", decay, source)
    draft.notes.append("That trainer saves the moving average as its model. Here that is model-ema/, beside model/.")
