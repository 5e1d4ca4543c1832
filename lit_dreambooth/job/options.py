"""Checks of the run's keys and of Lightning's options, which need no object built."""

import inspect
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from lit_dreambooth.errors import UserError
from lit_dreambooth.settings import CONFIG_VERSION, limits

TRAINER_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(Trainer).parameters.items()}
NO_VALIDATION = "Set validation.every for scores while training, or samples.every for grids."
EVERY_STEP = "Every step is full, and trainer.max_steps or trainer.max_epochs ends the run."
REFUSED_TRAINER_KEYS = {
    "accumulate_grad_batches": "Set data.global_batch_size; the accumulation follows from data.micro_batch_size.",
    "gradient_clip_val": "Set model.max_grad_norm.",
    "gradient_clip_algorithm": "Gradients are clipped by their norm: set model.max_grad_norm.",
    "default_root_dir": "Set output_dir.",
    "enable_checkpointing": "Set checkpoint_every; null saves only at the end.",
    "fast_dev_run": "Set trainer.max_steps to 1, or run `lit-dreambooth doctor`.",
    "min_epochs": EVERY_STEP,
    "min_steps": EVERY_STEP,
    "limit_train_batches": EVERY_STEP,
    "overfit_batches": EVERY_STEP,
    "reload_dataloaders_every_n_epochs": EVERY_STEP,
    "limit_val_batches": NO_VALIDATION,
    "limit_test_batches": NO_VALIDATION,
    "limit_predict_batches": NO_VALIDATION,
    "val_check_interval": NO_VALIDATION,
    "check_val_every_n_epoch": NO_VALIDATION,
    "num_sanity_val_steps": NO_VALIDATION,
    "sync_batchnorm": "These models have no batch norm; `sync` sets how ranks exchange.",
    "barebones": "Set samples.prompts to [] and checkpoint_every to null.",
    "model_registry": "The model is written to output_dir.",
}
HARMLESS = {
    "enable_checkpointing": True,
    "num_sanity_val_steps": 0,
    "limit_val_batches": 0,
}


def _check_max_time(max_time: Any) -> None:
    try:
        Timer(max_time)
    except (MisconfigurationException, OverflowError, TypeError, ValueError):
        raise UserError(
            f"trainer.max_time is {max_time}, but must be days:hours:minutes:seconds, as in "
            f"00:04:00:00, or keys such as {{hours: 4}}, and at most {timedelta.max.days:,} days."
        ) from None


def check(values: Mapping[str, Any]) -> None:
    """`values` holds keys by their dotted names. One that it lacks is at its default."""
    if values.get("config_version", CONFIG_VERSION) > CONFIG_VERSION:
        raise UserError(f"config_version is {values['config_version']}: this config is from a later release. Upgrade.")
    for name, instead in REFUSED_TRAINER_KEYS.items():
        default = TRAINER_DEFAULTS[name]
        if values.get(f"trainer.{name}", default) not in (default, HARMLESS.get(name, default)):
            raise UserError(f"trainer.{name} is not used here. {instead}")
    limits.check(values)
    _check_max_time(values.get("trainer.max_time"))
    for key in ("validation.patience", "validation.data"):
        if values.get(key) and not values.get("validation.every"):
            raise UserError(f"{key} needs validation.every. Set that, such as to 100.")
