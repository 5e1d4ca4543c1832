"""The optimizer and the schedule of kohya's sd-scripts, which musubi-tuner shares."""

import ast
from typing import Any

from lit_dreambooth.convert import kinds, shared
from lit_dreambooth.convert.draft import Draft, ForeignOptions, number, switch, unless_zero, whole
from lit_dreambooth.convert.kinds import Kind
from lit_dreambooth.settings.model import SCHEDULES

_8BIT = "bitsandbytes.optim"
OPTIMIZERS = {
    **dict.fromkeys(("adamw", "pagedadamw", "pagedadamw32bit"), "adamw"),
    **dict.fromkeys(("adamw8bit", "pagedadamw8bit"), "adamw8bit"),
    **dict.fromkeys(("lion8bit", "pagedlion8bit"), f"{_8BIT}.Lion8bit"),
    **dict.fromkeys(("dadaptation", "dadaptadampreprint"), "dadaptation.experimental.DAdaptAdamPreprint"),
    **{f"dadapt{name}".lower(): f"dadaptation.DAdapt{name}" for name in ("AdaGrad", "Adam", "Adan", "Lion", "SGD")},
    **{f"{name}schedulefree".lower(): f"schedulefree.{name}ScheduleFree" for name in ("RAdam", "AdamW", "SGD")},
    "dadaptadanip": "dadaptation.experimental.DAdaptAdanIP",
    "lion": "lion_pytorch.Lion",
    "prodigy": "prodigy",
    "adafactor": "adafactor",
    "sgdnesterov": "sgd",
    "sgdnesterov8bit": f"{_8BIT}.SGD8bit",
}
"""Paging moves an optimizer's state and changes no result. Any other name is a class of torch's, or a class path."""
_TEXT_RATES = ("text_encoder_lr", "learning_rate_te", "learning_rate_te1")


def pairs(words: Any) -> dict[str, Any]:
    """Reads a list like ["weight_decay=0.1", "betas=(0.9, 0.99)"] as a dict."""
    found = {}
    for word in filter(None, [words] if isinstance(words, str) else words):
        name, value = word.split("=", 1)
        try:
            literal = ast.literal_eval(value.strip())
            found[name.strip()] = list(literal) if isinstance(literal, tuple) else literal
        except (ValueError, SyntaxError):
            found[name.strip()] = value
    return found


def _numbers(value: Any) -> list[float]:
    return [number(one) for one in (value if isinstance(value, list) else [value])]


def denoiser_rate(given: ForeignOptions) -> float:
    name = "learning_rate" if given.get("unet_lr", number) is None else "unet_lr"
    rate: float = given.get(name, number)
    if rate == 0:
        raise shared.frozen_denoiser(name)
    return rate


def text_rates(given: ForeignOptions, kind: Kind) -> list[float]:
    """Gives the rate of each text encoder that can train here. One that is 0 keeps its encoder frozen."""
    usual = given.get("learning_rate", number)
    listed = [rate for name in _TEXT_RATES for rate in given.get(name, _numbers) or ()]
    second = given.get("learning_rate_te2", number)
    first = listed[0] if listed else usual
    if kind not in (kinds.SDXL, kinds.SD3):
        return [first]
    if not given.get("network_module"):
        return [first, usual if second is None else second]
    if kind is kinds.SD3 and len(listed) > 1:  # An SDXL network reads only the first of the list.
        return listed[:2]
    return [first, first]


def _class_and_arguments(given: ForeignOptions) -> tuple[str, dict[str, Any]]:
    typed = given.get("optimizer_type") or "AdamW"
    if given.get("use_8bit_adam", switch):
        typed = "AdamW8bit"
    if given.get("use_lion_optimizer", switch):
        typed = "Lion"
    arguments = given.get("optimizer_args", pairs) or {}
    if typed.lower().startswith("sgdnesterov"):
        arguments = {"momentum": 0.9, "nesterov": True, **arguments}
    if typed.lower() == "adafactor" and arguments.get("warmup_init"):
        arguments["relative_step"] = True
    return OPTIMIZERS.get(typed.lower()) or (typed if "." in typed else f"torch.optim.{typed}"), arguments


def _warmup(given: ForeignOptions, draft: Draft, processes: int) -> None:
    warmup = given.get("lr_warmup_steps", number)
    if warmup and warmup >= 1:
        source = f"lr_warmup_steps / {processes} processes, as in kohya"
        draft.set("model.warmup_steps", round(warmup / processes), source)
    elif warmup:
        draft.set("model.warmup_share", warmup, "lr_warmup_steps, as a share of the steps")


def _schedule(given: ForeignOptions, draft: Draft, processes: int) -> None:
    if kind := given.get("lr_scheduler_type"):
        draft.set("model.lr_schedule", kind if "." in kind else f"torch.optim.lr_scheduler.{kind}", "lr_scheduler_type")
        given.copy("model.lr_schedule_args", "lr_scheduler_args", pairs)
        if processes > 1:
            draft.differs("lr_scheduler_type", "kohya steps a scheduler once for each process, and here it steps once")
        return
    schedule = given.get("lr_scheduler")
    if schedule not in SCHEDULES:
        stand_in = "cosine" if schedule.startswith("cosine") else "constant_with_warmup"
        given.refuse("lr_scheduler", f"the {stand_in} schedule stands in")
        schedule = stand_in
    draft.set("model.lr_schedule", schedule, given.source("lr_scheduler"))
    if schedule != "constant":
        _warmup(given, draft, processes)
    if schedule == "cosine_with_restarts":
        given.copy("model.lr_cycles", "lr_scheduler_num_cycles", lambda cycles: max(whole(cycles), 1))
    if schedule == "polynomial":
        given.copy("model.lr_power", "lr_scheduler_power", number)


def convert(given: ForeignOptions, draft: Draft, processes: int, kind: Kind, rate: float) -> None:
    """Call it once model.train_text_encoder is set."""
    name, arguments = _class_and_arguments(given)
    shared.optimizer(draft, name, arguments, given.source("optimizer_type", "use_8bit_adam", "use_lion_optimizer"))
    given.copy("model.max_grad_norm", "max_grad_norm", unless_zero(number))
    if name == "adafactor" and arguments.get("relative_step", True):
        draft.notes.append(
            "With relative steps Adafactor sets its own rate, so no rate or schedule is given, as in kohya."
        )
        given.ignore("lr_*")
        return
    shared.rates(
        draft,
        rate,
        text_rates(given, kind)[0],
        given.source("learning_rate", "unet_lr"),
        given.source(*_TEXT_RATES, "learning_rate_te2"),
    )
    if "schedulefree" not in name.lower():  # kohya gives those no schedule.
        _schedule(given, draft, processes)
    given.ignore("lr_*")
