"""A run's keys with their values in force, for its checkpoints and its saved config."""

import dataclasses
import json
from typing import Any

from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model.memory_plan import LOSSY_KEYS, MemoryPlan
from lit_dreambooth.run import saved_config
from lit_dreambooth.settings import DEFAULT_STEPS
from lit_dreambooth.settings.data import Subject
from lit_dreambooth.settings.keys import Keys, plain
from lit_dreambooth.storage.secrecy import is_secret, without_secrets

FREE_KEYS = frozenset(
    {"output_dir", "timeout", "checkpoint_every", "checkpoint_every_minutes", "keep_checkpoints", "config_version"}
    | {"samples", "validation", "wandb", "slurm", "vertex", "start_from", "context_parallel_size"}
    | {"accept_changes"}
)
"""The keys and sections of `Settings` that a resume may alter. The module and the datamodule list their own."""
ADJUSTABLE_KEYS = ("trainer.precision", "sync", "sync_period", "sync_rank")
"""They change the model a little, but a run must be able to go on with other hardware. So a change is only said."""


FIXED_KEYS = frozenset(
    f"model.{name}"
    for name in (
        *("adapter", "lora_rank", "lora_alpha", "lora_dora", "lora_conv_rank", "lora_conv_alpha", "lokr_factor"),
        *("lora_targets", "lora_start", "lora_plus_ratio", "train_text_encoder", "optimizer", "optimizer_args"),
        *("prediction_type", "clip_skip", "guidance", "weights_dtype", "quantize", "quantized_matmul", "ema_decay"),
    )
)
"""With another value of these, the saved weights or the optimizer's state would not fit, so no change is accepted."""


def _owners(trainer: RunTrainer) -> dict[str, Keys]:
    return {"data": trainer.data, "model": trainer.module}


def identity(trainer: RunTrainer) -> dict[str, Any]:
    """Gives the keys that decide what is trained, which are all that are neither declared free nor secret."""
    values = {
        "seed_everything": trainer.module.model.seed,
        **trainer.module.training_keys(),
        **trainer.data.training_keys(),
    }
    for name, value in dataclasses.asdict(trainer.settings).items():
        if name not in (*FREE_KEYS, *ADJUSTABLE_KEYS):
            values[name] = value
    return without_secrets({key: value for key, value in values.items() if not is_secret(key, value)})


def adjustable(trainer: RunTrainer) -> dict[str, Any]:
    values = {"trainer.precision": trainer.precision, **vars(trainer.settings)}
    return {key: values[key] for key in ADJUSTABLE_KEYS}


def chosen(trainer: RunTrainer) -> dict[str, Any]:
    """Gives the values that were chosen for keys that were null."""
    values: dict[str, Any] = {}
    if trainer.asked_for("precision") is None:
        values["trainer.precision"] = trainer.precision
    for section, owner in _owners(trainer).items():
        given = owner.given()
        values |= {f"{section}.{name}": value for name, value in owner.resolved().items() if given[name] is None}
    if trainer.module.family.prediction_type != "flow":  # Its loss reads no such key.
        values.pop("model.timestep_sampling", None)
    if trainer.asked_for("max_steps") in (None, -1) and trainer.asked_for("max_epochs") in (None, -1):
        values["trainer.max_steps"] = DEFAULT_STEPS
    if trainer.data.micro_batch_size is None and trainer.data.images_at_once:
        values["data.micro_batch_size"] = trainer.data.images_at_once
    return values


def default_of(trainer: RunTrainer, key: str) -> Any:
    """Gives the default of a key of `identity`."""
    section, _, name = key.rpartition(".")
    if section.startswith("data.subjects"):
        return getattr(Subject(""), name)
    if not section:
        return getattr(type(trainer.settings)(), name)
    if section == "model" and name in LOSSY_KEYS:
        return getattr(MemoryPlan(), name)
    parameter = _owners(trainer)[section].parameters_of_keys().get(name)
    return None if parameter is None or parameter.default is parameter.empty else plain(parameter.default)


def type_of(trainer: RunTrainer, key: str) -> Any:
    """Gives the type of one of the package's own `model` or `data` keys, and None for any other key."""
    section, _, name = key.rpartition(".")
    owner = _owners(trainer).get(section)
    return owner and owner.own_hints().get(name)


def is_data(value: Any) -> bool:
    """Says whether a config can hold the value."""
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def _section_of(trainer: RunTrainer, owner: Keys) -> dict[str, Any]:
    """A subclass's argument may be an object, of which only a config can say how it is built."""
    values = {"class_path": owner.class_path, **owner.given()}
    if trainer.data.is_indexed:
        values |= owner.resolved()
    return trainer.asked.get(owner.section, {}) | {name: value for name, value in values.items() if is_data(value)}


def config_of(trainer: RunTrainer) -> saved_config.Values:
    """Gives the config that repeats the run: every key, with what was chosen in place of null."""
    values = {
        "seed_everything": trainer.module.model.seed,
        "trainer": trainer.asked["trainer"] | {"precision": trainer.precision},
        "model": _section_of(trainer, trainer.module),
        "data": _section_of(trainer, trainer.data),
        **dataclasses.asdict(trainer.settings),
    }
    if not trainer.data.is_indexed:
        return values
    values["samples"] = dataclasses.asdict(trainer.evaluation().samples.in_force())
    if trainer.settings.samples.grids:
        values["samples"]["images_per_prompt"] = trainer.settings.samples.images_per_prompt
    return saved_config.updated(values, chosen(trainer))
