"""A config in a form that means the same in another folder, in another process, and later."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from jsonargparse import Namespace

from lit_dreambooth.run import config_paths
from lit_dreambooth.storage.secrecy import without_secrets


def with_absolute_paths(config: Namespace) -> Namespace:
    config = config.clone()
    for key in config_paths.KEYS:
        config[key] = config_paths.absolute(key, config[key])
    return config


def _plain(value: Any) -> Any:
    return value.as_dict() if isinstance(value, Namespace) else str(value)


def changed(
    config: Namespace, defaults: Mapping[str, Any], leave_out: tuple[str, ...] = (), also: Collection[str] = ()
) -> dict[str, str]:
    """The keys that differ from their defaults or are in `also`, with values as the command line takes them."""
    values = {}
    for key, default in defaults.items():
        if ((value := config.get(key)) != default or key in also) and not key.startswith(
            ("config_version", *leave_out)
        ):
            values[key] = value if isinstance(value, str) else json.dumps(value, default=_plain, ensure_ascii=False)
    return values


def as_flags(values: dict[str, str]) -> list[str]:
    return [f"--{key}={value}" for key, value in values.items()]


def _holds_secret(key: str, text: str) -> bool:
    value = text
    if text.startswith(("{", "[")):
        with suppress(ValueError):
            value = json.loads(text)
    return bool(text != "null" and without_secrets(value, key) != value)


def signed(values: dict[str, str]) -> list[str]:
    """The keys that hold a secret."""
    return [key for key, text in values.items() if _holds_secret(key, text)]


def variable(key: str) -> str:
    """The environment variable that sets a key."""
    return f"LIT_DREAMBOOTH_{key.replace('.', '__').upper()}"
