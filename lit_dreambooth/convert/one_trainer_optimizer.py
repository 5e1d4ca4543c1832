"""OneTrainer's optimizer and schedule."""

import math
from typing import Any

from lit_dreambooth.convert import shared
from lit_dreambooth.convert.draft import Draft, ForeignOptions, number, switch, whole

DEFAULTS = {
    **{"optimizer.optimizer": "ADAMW", "learning_rate": 3e-6, "learning_rate_scheduler": "CONSTANT"},
    **{"learning_rate_warmup_steps": 200, "learning_rate_cycles": 1, "learning_rate_scaler": "NONE"},
}
_ADAM = {"betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 1e-2}
_FINDS_RATE = {**_ADAM, "weight_decay": 0.0, "use_bias_correction": False, "d0": 1e-6}
_OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ADAMW": ("adamw", _ADAM),
    "ADAMW_8BIT": ("adamw8bit", _ADAM),
    "ADAM": ("torch.optim.Adam", {**_ADAM, "weight_decay": 0.0}),
    "SGD": ("sgd", {"momentum": 0.0, "weight_decay": 0.0, "nesterov": False}),
    "LION": ("lion_pytorch.Lion", {"betas": [0.9, 0.99], "weight_decay": 0.0}),
    "PRODIGY": ("prodigy", {**_FINDS_RATE, "decouple": True, "safeguard_warmup": False, "d_coef": 1.0, "slice_p": 11}),
    "DADAPT_ADAM": ("dadaptation.DAdaptAdam", {**_FINDS_RATE, "decouple": False}),
    "SCHEDULE_FREE_ADAMW": ("schedulefree.AdamWScheduleFree", _ADAM),
    "ADAFACTOR": (
        "adafactor",
        {"clip_threshold": 1.0, "decay_rate": -0.8, "weight_decay": 0.0}
        | dict.fromkeys(("scale_parameter", "relative_step", "warmup_init"), False),
    ),
}
"""Each has our name, and the arguments that OneTrainer's window starts with."""
_SCHEDULES = {
    "CONSTANT": "constant",
    "LINEAR": "linear",
    "COSINE": "cosine",
    "COSINE_WITH_HARD_RESTARTS": "cosine_with_restarts",
}


def _argument(given: ForeignOptions, optimizer: str, name: str, usual: Any) -> Any:
    """A preset may keep an optimizer's arguments under optimizer_defaults alone."""
    if name == "betas":
        return [_argument(given, optimizer, f"beta{n + 1}", beta) for n, beta in enumerate(usual)]
    read: Any = switch if isinstance(usual, bool) else whole if isinstance(usual, int) else number
    found = (given.get(f"{place}.{name}", read) for place in ("optimizer", f"optimizer_defaults.{optimizer}"))
    return next((value for value in found if value is not None), usual)


def _schedule(given: ForeignOptions, draft: Draft, is_schedule_free: bool) -> None:
    name = "CONSTANT" if is_schedule_free else given.get("learning_rate_scheduler")
    if name not in _SCHEDULES and name != "ADAFACTOR":
        given.refuse("learning_rate_scheduler", "the cosine schedule stands in")
    if name not in ("CONSTANT", "ADAFACTOR"):
        draft.set("model.lr_schedule", _SCHEDULES.get(name, "cosine"), "learning_rate_scheduler")
        if given.get("learning_rate_min_factor", number):
            given.refuse("learning_rate_min_factor", "the schedule falls to 0")
    if name == "COSINE_WITH_HARD_RESTARTS":
        given.copy("model.lr_cycles", "learning_rate_cycles", whole)
    warmup = given.get("learning_rate_warmup_steps", number)
    source = given.source("learning_rate_warmup_steps")
    if warmup > 1:
        draft.set("model.warmup_steps", int(warmup / given.get("gradient_accumulation_steps", whole)), source)
    elif warmup > 0:
        draft.set("model.warmup_share", warmup, source)


def convert(given: ForeignOptions, draft: Draft, rate: float, text_rate: float | None) -> None:
    name = given.get("optimizer.optimizer")
    if name in _OPTIMIZERS:
        ours, usual = _OPTIMIZERS[name]
        arguments = {key: _argument(given, name, key, value) for key, value in usual.items()}
        shared.optimizer(draft, ours, arguments, given.source("optimizer.optimizer"))
    scaler = given.get("learning_rate_scaler")
    factors = {
        "BATCH": given.get("batch_size", whole),
        "GRADIENT_ACCUMULATION": given.get("gradient_accumulation_steps", whole),
    }
    scale = math.sqrt(
        math.prod(value for part, value in factors.items() if scaler.removeprefix("GLOBAL_") in (part, "BOTH"))
    )
    source = given.source("learning_rate", "unet.learning_rate", "transformer.learning_rate", "learning_rate_scaler")
    shared.rates(draft, scale * rate, text_rate and scale * text_rate, source, "text_encoder.learning_rate")
    if name not in _OPTIMIZERS:
        shared.stand_in_optimizer(draft, f"optimizer {name}")
    is_unclipped = "clip_grad_norm" in given.given and given.given["clip_grad_norm"] is None
    given.copy("model.max_grad_norm", "clip_grad_norm", lambda norm: None if is_unclipped else number(norm))
    _schedule(given, draft, is_schedule_free=name.startswith("SCHEDULE_FREE"))
    given.ignore("optimizer.* learning_rate_* scheduler_params custom_learning_rate_scheduler")
