"""A config in a form that means the same in another folder, in another process, and later."""

import json
import os
from typing import Any

from jsonargparse import Namespace

from lit_dreambooth import storage
from lit_dreambooth.storage import shipped

PLACES = "output_dir data.instance_data data.class_data data.mask_data data.cache_dir validation.data"
MODELS = (
    "model.base model.base_config model.vae model.lora_init validation.image_encoder "
    "validation.text_image_encoder validation.diversity_encoder"
)
"""A folder or file if there is one of that name, and else a hub name."""
WORDS = ("prompt", "prompts", "trigger")
"""The ends of the keys that hold words for the model. A URL in them is no secret, and must stay as it was typed."""


def _absolute(location: str | None) -> str | None:
    if not location or storage.is_url(location) or location.startswith(shipped.DEMO_PREFIX):
        return location
    return os.path.abspath(shipped.resolve(location))


def with_absolute_paths(config: Namespace) -> Namespace:
    config = config.clone()
    for key in (*PLACES.split(), *MODELS.split()):
        if key in PLACES.split() or os.path.exists(shipped.resolve(config[key] or "")):
            config[key] = _absolute(config[key])
    if encoders := config.model.text_encoders:
        config.model.text_encoders = [
            _absolute(name) if os.path.exists(shipped.resolve(name)) else name for name in encoders
        ]
    for subject in config.data.subjects or []:
        for key in ("instance_data", "class_data", "mask_data"):
            subject[key] = _absolute(subject.get(key))
    return config


def _plain(value: Any) -> Any:
    return value.as_dict() if isinstance(value, Namespace) else str(value)


def changed(config: Namespace, defaults: Namespace, leave_out: tuple[str, ...] = ()) -> dict[str, str]:
    """The keys that differ from their defaults, with their values as the command line takes them."""
    values = {}
    for key, default in defaults.items():
        if (value := config.get(key)) != default and not key.startswith(("config", *leave_out)):
            values[key] = value if isinstance(value, str) else json.dumps(value, default=_plain, ensure_ascii=False)
    return values


def as_flags(values: dict[str, str]) -> list[str]:
    return [f"--{key}={value}" for key, value in values.items()]


def signed(values: dict[str, str]) -> list[str]:
    """The keys that hold a password or a signed URL."""
    return [key for key, value in values.items() if not key.endswith(WORDS) and storage.redact(value) != value]


def variable(key: str) -> str:
    """The environment variable that sets a key."""
    return f"LIT_DREAMBOOTH_{key.replace('.', '__').upper()}"
