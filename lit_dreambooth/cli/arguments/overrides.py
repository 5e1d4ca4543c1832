"""Says where a recipe or a default wins over something that the user typed."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jsonargparse import Namespace

from lit_dreambooth.cli.arguments.sources import Setting
from lit_dreambooth.settings import DEFAULT_STEPS


class Need(NamedTuple):
    """Keys that do nothing by themselves."""

    keys: tuple[str, ...]
    condition: str
    holds: Callable[[Namespace], Any]


def _has_prior(config: Namespace) -> bool:
    return bool(config.data.class_prompt or any(subject.class_prompt for subject in config.data.subjects or []))


def _has_several_devices(config: Namespace) -> bool:
    return str(config.trainer.devices) != "1" or config.trainer.num_nodes > 1


NEEDS = [
    Need(("sync",), "trainer.devices or trainer.num_nodes is above 1", _has_several_devices),
    Need(("sync_period",), "sync is local, sparse or auto", lambda config: config.sync in ("local", "sparse", "auto")),
    Need(("sync_rank",), "sync is powersgd or auto", lambda config: config.sync in ("powersgd", "auto")),
    Need(
        ("model.lr_cycles",),
        "model.lr_schedule is cosine_with_restarts",
        lambda config: config.model.lr_schedule == "cosine_with_restarts",
    ),
    Need(
        ("model.lr_power",), "model.lr_schedule is polynomial", lambda config: config.model.lr_schedule == "polynomial"
    ),
    Need(
        ("model.logit_mean", "model.logit_std"),
        "model.timestep_sampling is logit_normal",
        lambda config: config.model.timestep_sampling == "logit_normal",
    ),
    Need(
        ("model.text_encoder_learning_rate",),
        "model.train_text_encoder is true",
        lambda config: config.model.train_text_encoder,
    ),
    Need(("model.prior_loss_weight", "data.num_class_images"), "data.class_prompt is set", _has_prior),
    Need(("model.prior",), "data.class_prompt is set", _has_prior),
    Need(
        ("data.num_class_images", "data.class_data", "model.class_image_steps", "model.class_image_guidance_scale"),
        "model.prior is images",
        lambda config: config.model.prior == "images",
    ),
    Need(
        ("model.huber_c", "model.huber_schedule"),
        "model.loss is huber or smooth_l1",
        lambda config: config.model.loss != "mse",
    ),
    Need(
        ("model.lora_plus_ratio",),
        "a LoRA trains",
        lambda config: (config.model.lora_rank or config.model.lora_init) and config.model.adapter == "lora",
    ),
    Need(("data.resolution",), "data.resolutions is null", lambda config: not config.data.resolutions),
    Need(
        ("data.keep_tags",),
        "data.shuffle_tags is true or data.tag_dropout is set",
        lambda config: config.data.shuffle_tags or config.data.tag_dropout,
    ),
    Need(("samples.every",), "samples.prompts is null or has a prompt", lambda config: config.samples.prompts != []),
    Need(
        ("validation.prompts", "validation.class_prompt"),
        "validation.every is set",
        lambda config: config.validation.every,
    ),
    Need(
        ("wandb.entity", "wandb.name", "wandb.tags", "wandb.offline"),
        "wandb.project is set",
        lambda config: config.wandb.project or "WANDB_SWEEP_ID" in os.environ,
    ),
]


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:200]


def _stated(setting: Setting) -> str:
    return f"{setting.key} is {_shown(setting.value)} ({setting.place})"


def _replaces(later: Setting, earlier: Setting) -> bool:
    """A whole list or mapping also replaces what was added to it, or set inside it."""
    is_part = earlier.key == f"{later.key}+" or earlier.key.startswith(f"{later.key}.")
    is_same = earlier.key == later.key and not later.key.endswith("+")
    return is_same or (is_part and not later.key.startswith("trainer."))


def replaced(settings: Sequence[Setting]) -> list[str]:
    """One config of the user's over another is what stacking is for, and so is a flag over anything."""
    notices = []
    typed = {(one.key, one.source.is_file): number for number, one in enumerate(settings) if one.source.is_typed}
    for number in typed.values():
        lost = settings[number]
        winner = next((later for later in reversed(settings[number:]) if _replaces(later, lost)), lost)
        is_surprise = winner.source.kind == "recipe" or (winner.source.is_file and not lost.source.is_file)
        if is_surprise and winner.value != lost.value:
            fix = "Give it as a flag instead" if lost.source.kind == "variable" else "Put that config first"
            notices.append(
                f"{_stated(winner)}, not {_shown(lost.value)} ({lost.place}), since what comes later wins. "
                f"{fix}, to keep yours."
            )
    return notices


def _length(config: Namespace, last: dict[str, Setting]) -> Iterator[str]:
    """Of the keys that end a run, the first to be reached does."""
    ends = [setting for key, setting in last.items() if key in ("trainer.max_steps", "trainer.max_epochs")]
    ends = [setting for setting in ends if setting.value not in (None, -1)]
    if len(ends) == 2 and ends[0].source is not ends[1].source and (ends[0].source.is_typed or ends[1].source.is_typed):
        other = ends[1] if ends[0].source.is_typed and not ends[1].source.is_typed else ends[0]
        yield (
            f"{_stated(ends[0])}, and {_stated(ends[1])}. The run ends at whichever comes first. "
            f"To lift {other.key}, add --{other.key} null."
        )
    time = last.get("trainer.max_time")
    if time and time.value and time.source.is_typed and not any(end.source.kind != "recipe" for end in ends):
        steps = _stated(ends[0]) if ends else f"trainer.max_steps is {DEFAULT_STEPS} by default"
        yield f"{_stated(time)}, but {steps}, and the run ends at whichever comes first. For all that time, raise it."
    warmup = last.get("model.warmup_steps")
    if warmup and warmup.source.kind == "recipe" and 0 < config.trainer.max_steps < warmup.value:
        yield (
            f"{_stated(warmup)}, so a run of {config.trainer.max_steps} steps never reaches model.learning_rate. "
            "To reach it, lower model.warmup_steps."
        )


def _rate(config: Namespace, last: dict[str, Setting], settings: Sequence[Setting]) -> Iterator[str]:
    """A recipe's learning rate was chosen for its optimizer, and for a LoRA or for all weights."""
    rate = last.get("model.learning_rate")
    if not rate or rate.source.kind != "recipe":
        return
    recipe = {setting.key: setting.value for setting in settings if setting.source is rate.source}
    typed = {key: setting for key, setting in last.items() if setting.source.is_typed}
    optimizer = str(config.model.optimizer).lower()
    is_lora = bool(config.model.lora_rank or config.model.lora_init)
    if "model.optimizer" in typed and optimizer != recipe.get("model.optimizer") and "adamw" not in optimizer:
        chosen_for = recipe.get("model.optimizer", "adamw")
    elif is_lora != ("model.lora_rank" in recipe) and typed.keys() & {"model.lora_rank", "model.lora_init"}:
        chosen_for = "all weights" if is_lora else "a LoRA"
    else:
        return
    yield f"{_stated(rate)}, which was chosen for {chosen_for}. For a rate that suits, add --model.learning_rate null."


def _without_effect(config: Namespace, defaults: Namespace, last: dict[str, Setting]) -> Iterator[str]:
    for need in NEEDS:
        for key in need.keys:
            is_typed = key in last and last[key].source.is_typed and config[key] not in (defaults[key], None)
            if is_typed and not need.holds(config):
                yield last[key].source.says(last[key].name, f"{key} has no effect unless {need.condition}.")


def outweighed(config: Namespace, defaults: Namespace, settings: Sequence[Setting]) -> list[str]:
    """Names the typed keys that hold, but that another key's recipe value or default undoes in training."""
    last: dict[str, Setting] = {}
    for setting in settings:
        last.pop(setting.key, None)  # So that the order is that of the last settings.
        last[setting.key] = setting
    return [*_length(config, last), *_rate(config, last, settings), *_without_effect(config, defaults, last)]
