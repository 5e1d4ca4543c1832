"""The config keys that name files, and their values in a form that means the same in another folder."""

import copy
import os
from typing import Any

from lit_dreambooth import storage
from lit_dreambooth.storage import shipped

PLACES = "output_dir start_from data.instance_data data.class_data data.mask_data data.cache_dir validation.data"
MODELS = (
    "model.base model.base_config model.vae model.lora_init samples.base samples.base_config validation.image_encoder "
    "validation.text_image_encoder validation.diversity_encoder"
)
"""A folder or file if there is one of that name, and else a hub name."""
LISTS_OF_MODELS = ("model.text_encoders", "model.frozen_lora")
LISTS_OF_PLACES = ("data.reference_data", "validation.reference_data", "samples.references")
"""These take one place, or lists of them."""
KEYS = (*PLACES.split(), *MODELS.split(), *LISTS_OF_MODELS, *LISTS_OF_PLACES, "data.subjects")
SUBJECTS_PLACES = ("instance_data", "class_data", "mask_data", "reference_data")


def _absolute(location: Any) -> Any:
    if isinstance(location, list):
        return list(map(_absolute, location))
    if not location or storage.is_url(location) or location.startswith(shipped.DEMO_PREFIX):
        return location
    return os.path.abspath(shipped.resolve(location))


def _absolute_model(name: str | None) -> str | None:
    return _absolute(name) if os.path.exists(shipped.resolve(name or "")) else name


def _absolute_subject(subject: Any) -> Any:
    changed = copy.copy(subject)
    for name in SUBJECTS_PLACES:
        changed[name] = _absolute(subject.get(name))
    return changed


def absolute(key: str, value: Any) -> Any:
    """Gives the value of one of `KEYS` with absolute paths."""
    if key == "data.subjects":
        return value and [_absolute_subject(subject) for subject in value]
    if key in LISTS_OF_MODELS:
        return value and [_absolute_model(name) for name in value]
    return _absolute(value) if key in (*PLACES.split(), *LISTS_OF_PLACES) else _absolute_model(value)
