"""What counts as a secret in a config. Every writer of keys follows this one rule."""

import re
from typing import Any

from lit_dreambooth.storage import redact

SECRET_NAME = re.compile(
    r"(^|[_.-])((api|access|secret|private)_?key|token|password|passwd|secret|credentials?)$", re.I
)
HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{16,}")
WORDS = ("prompt", "prompts", "trigger", "triggers")
"""The ends of the keys that hold words for the model. A URL in them is no secret, and must stay as it was typed."""


def is_secret(name: str, value: Any) -> bool:
    """Says whether all of the value is a secret, by its key's name or by its own form."""
    if not isinstance(value, str) or name.endswith(WORDS):
        return False
    return bool(SECRET_NAME.search(name) or HUB_TOKEN.search(value))


def is_secret_line(line: str) -> bool:
    """Says whether a shell line spells a secret out. One that reads it from a variable or a file does not."""
    given = re.findall(r"""([\w-]+)=["']?([^\s"'$`]+)""", line) + re.findall(
        r"""--([\w-]+) +["']?([^\s"'$`-]+)""", line
    )
    return any(is_secret(*pair) for pair in given) or bool(HUB_TOKEN.search(line)) or redact(line) != line


def without_secrets(value: Any, name: str = "") -> Any:
    """Gives JSON's values with null in place of each secret, and with URLs that have no password or signature."""
    if isinstance(value, dict):
        return {key: without_secrets(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [without_secrets(inner, name) for inner in value]
    if is_secret(name, value):
        return None
    return redact(value) if isinstance(value, str) and "://" in value and not name.endswith(WORDS) else value
