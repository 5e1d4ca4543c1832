"""Sets the keys whose rules are the same for every other trainer."""

from collections.abc import Mapping, Sequence
from typing import Any

from lit_dreambooth.convert.draft import Draft
from lit_dreambooth.convert.kinds import Kind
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


def base(draft: Draft, kind: Kind, name: str | None, source: str) -> None:
    draft.set(
        "model.base", name or kind.base, source if name else f"no base is named; this is the usual one of {kind.title}"
    )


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
    if alpha and rank <= HIGHEST_RANK:
        draft.set("model.lora_alpha", float(alpha), source)
    if is_lokr:
        draft.set("model.adapter", "lokr", source)
    else:
        draft.set("model.lora_start", "uniform", "as that trainer starts a LoRA")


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


def subjects(draft: Draft, found: Sequence[Mapping[str, Any]], source: str) -> None:
    """Each subject has our keys. One alone needs no list."""
    kept = [{key: value for key, value in one.items() if value and (key, value) != ("repeats", 1)} for one in found]
    kept = [one | ({"repeats": min(one["repeats"], MAX_REPEATS)} if "repeats" in one else {}) for one in kept]
    kept = [one for one in kept if "instance_data" in one]
    if len(kept) > 1:
        draft.set("data.subjects", kept, source)
    for key, value in kept[0].items() if len(kept) == 1 else ():
        draft.set(f"data.{key}", value, source)


def one_value(draft: Draft, option: str, values: Sequence[Any]) -> Any:
    """Gives the first data set's value of a setting that holds for all images here."""
    if any(value != values[0] for value in values):
        draft.differs(option, "one value holds for all data sets: the first")
    return values[0] if values else None


def timesteps(
    draft: Draft, source: str, shift: float | None, mean: float = 0.0, deviation: float | None = None
) -> None:
    """They are logit-normal with a `deviation`, and else uniform. With no `shift`, they shift as the base samples."""
    draft.set("model.timestep_sampling", "logit_normal" if deviation else "uniform", source)
    if deviation and mean:
        draft.set("model.logit_mean", mean, source)
    if deviation and deviation != 1:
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
