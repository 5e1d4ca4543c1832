"""Finds where a recipe or a default would win over something that the user typed."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jsonargparse import Namespace

from lit_dreambooth.cli.arguments.sources import Notice, Setting
from lit_dreambooth.settings import DEFAULT_STEPS
from lit_dreambooth.storage.secrecy import without_secrets

TRAINING_KEYS = ("model.", "data.", "trainer.max_")


class Need(NamedTuple):
    """Keys that do nothing by themselves."""

    keys: tuple[str, ...]
    condition: str
    holds: Callable[[Namespace], Any]
    switch: str | None = None
    """Whoever types these keys and forgets this one means to train otherwise than the run would."""


class Outdated(NamedTuple):
    """A value of a recipe or a saved config that no longer suits what the user typed."""

    key: str
    value: Any
    because_of: tuple[str, ...]
    notice: str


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
        "model.lr_schedule",
    ),
    Need(
        ("model.lr_power",),
        "model.lr_schedule is polynomial",
        lambda config: config.model.lr_schedule == "polynomial",
        "model.lr_schedule",
    ),
    Need(
        ("model.logit_mean", "model.logit_std"),
        "model.timestep_sampling is logit_normal",
        lambda config: config.model.timestep_sampling != "uniform",
    ),
    Need(
        ("model.text_encoder_learning_rate",),
        "model.train_text_encoder is true",
        lambda config: config.model.train_text_encoder,
        "model.train_text_encoder",
    ),
    Need(("model.prior_loss_weight", "model.prior"), "data.class_prompt is set", _has_prior, "data.class_prompt"),
    Need(("data.num_class_images",), "data.class_prompt is set", _has_prior),
    Need(
        ("data.num_class_images", "data.class_data", "model.class_image_steps", "model.class_image_guidance_scale"),
        "model.prior is images",
        lambda config: config.model.prior == "images",
    ),
    Need(
        ("model.huber_c", "model.huber_schedule"),
        "model.loss is huber or smooth_l1",
        lambda config: config.model.loss != "mse",
        "model.loss",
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
    Need(
        ("samples.every", "samples.grids"),
        "samples.prompts is null or has a prompt",
        lambda config: config.samples.prompts != [],
    ),
    Need(
        ("validation.prompts", "validation.class_prompt", "validation.data", "validation.patience"),
        "validation.every is set",
        lambda config: config.validation.every,
    ),
    Need(
        ("wandb.entity", "wandb.name", "wandb.tags", "wandb.offline"),
        "wandb.project is set",
        lambda config: config.wandb.project or "WANDB_SWEEP_ID" in os.environ,
    ),
]


def _shown(setting: Setting) -> str:
    value = without_secrets(setting.value, setting.key.rstrip("+"))
    if setting.key.startswith("slurm.") or (value is None and setting.value is not None):
        return "a value that is not shown"
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:200]


def _stated(setting: Setting) -> str:
    return f"{setting.key} is {_shown(setting)} ({setting.node.place})"


def _replaces(later: Setting, earlier: Setting) -> bool:
    """A whole list or mapping also replaces what was added to it, or set inside it."""
    is_part = earlier.key == f"{later.key}+" or earlier.key.startswith(f"{later.key}.")
    is_same = earlier.key == later.key and not later.key.endswith("+")
    return is_same or (is_part and not later.key.startswith("trainer."))


def replaced(settings: Sequence[Setting]) -> list[Notice]:
    """One config of the user's over another is what stacking is for, and so is a flag over anything."""
    notices = []
    typed = {(one.key, one.source.is_file): number for number, one in enumerate(settings) if one.source.is_typed}
    for number in typed.values():
        lost = settings[number]
        winner = next((later for later in reversed(settings[number:]) if _replaces(later, lost)), lost)
        is_surprise = winner.source.kind == "recipe" or (winner.source.is_file and not lost.source.is_file)
        if is_surprise and winner.value != lost.value:
            fix = "Give it as a flag instead" if lost.source.kind == "variable" else "Put that config first"
            said = f"{_stated(winner)}, not {_shown(lost)} ({lost.node.place}), since what comes later wins."
            is_lost_to_recipe = winner.source.kind == "recipe" and lost.source.kind != "variable"
            notices.append(
                Notice(
                    f"{said} {fix}, to keep yours.", is_doubt=is_lost_to_recipe and lost.key.startswith(TRAINING_KEYS)
                )
            )
    return notices


def _length(config: Namespace, last: dict[str, Setting]) -> Iterator[str]:
    """Of the keys that end a run, the first to be reached does."""
    ends = [setting for key, setting in last.items() if key in ("trainer.max_steps", "trainer.max_epochs")]
    ends = [setting for setting in ends if config[setting.key] not in (None, -1)]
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


def _rate(config: Namespace, last: dict[str, Setting], settings: Sequence[Setting]) -> Iterator[Outdated]:
    """A recipe's or a run's learning rate was chosen for its optimizer, and for a LoRA or for all weights."""
    rate = last.get("model.learning_rate")
    if not rate or rate.source.is_typed or rate.value is None:
        return
    theirs = {setting.key: setting.value for setting in settings if setting.source is rate.source}
    optimizer = last.get("model.optimizer")
    chosen_for = theirs.get("model.optimizer", "adamw")
    is_lora = bool(config.model.lora_rank or config.model.lora_init)
    if is_lora != bool(theirs.get("model.lora_rank") or theirs.get("model.lora_init")):
        chosen_for = "all weights" if is_lora else "a LoRA"
    elif not optimizer or optimizer.value == chosen_for or all(map(_takes_adams_rates, (optimizer.value, chosen_for))):
        return
    notice = f"{_stated(rate)}, which was chosen for {chosen_for}. This run takes a rate that suits it."
    yield Outdated(rate.key, None, ("model.optimizer",), notice)


def _takes_adams_rates(optimizer: Any) -> bool:
    """DAdaptAdam and others that find their own rate have Adam in their names too."""
    return bool(re.search(r"(^|\.)(paged|fused)?adam", str(optimizer).lower()))


def _last_of(settings: Sequence[Setting]) -> dict[str, Setting]:
    last: dict[str, Setting] = {}
    for setting in settings:
        last.pop(setting.key, None)  # So that the order is that of the last settings.
        last[setting.key] = setting
    return last


def outdated(config: Namespace, settings: Sequence[Setting]) -> list[Outdated]:
    last = _last_of(settings)
    found = list(_rate(config, last, settings))
    steps, epochs = last.get("trainer.max_steps"), last.get("trainer.max_epochs")
    if steps and epochs and steps.source.kind == "recipe" and epochs.source.is_typed and (epochs.value or 0) > 0:
        notice = f"{_stated(epochs)}, which takes the place of the recipe's {steps.key}."
        found.append(Outdated(steps.key, -1, (epochs.key,), notice))
    return found


def switches_left_off(config: Namespace, defaults: Mapping[str, Any]) -> list[str]:
    """A job that gets the other keys as flags needs these too, or it would take them for forgotten."""
    idle = (need for need in NEEDS if not need.holds(config) and any(config[key] != defaults[key] for key in need.keys))
    return [need.switch for need in idle if need.switch]


def _without_effect(config: Namespace, defaults: Mapping[str, Any], last: dict[str, Setting]) -> Iterator[Notice]:
    for need in NEEDS:
        for key in need.keys:
            is_typed = key in last and last[key].source.is_typed and config[key] not in (defaults[key], None)
            if is_typed and not need.holds(config):
                is_meant = need.switch is None or (need.switch in last and last[need.switch].source.is_typed)
                said = (
                    f"{key} has no effect unless {need.condition}.{'' if is_meant else ' Set that, or leave it out.'}"
                )
                yield Notice(last[key].node.says(said), is_doubt=not is_meant)


def outweighed(config: Namespace, defaults: Mapping[str, Any], settings: Sequence[Setting]) -> list[Notice]:
    """Names the typed keys that hold, but that another key's recipe value or default undoes in training."""
    last = _last_of(settings)
    return [*map(Notice, _length(config, last)), *_without_effect(config, defaults, last)]


def for_other_commands(command: str, settings: Sequence[Setting]) -> list[Notice]:
    """A config file serves several commands, and a flag only this one."""
    users = {"slurm": "sbatch", "vertex": "vertex"}
    flags = dict.fromkeys(setting.key for setting in settings if setting.source.kind == "flag")
    return [
        Notice(f"{key} has no effect here. It is for `lit-dreambooth {user}`.")
        for key in flags
        if (user := users.get(key.partition(".")[0], command)) != command
    ]
