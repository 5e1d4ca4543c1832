"""The config being written, and the account of what became of each of the other trainer's options."""

import json
import math
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import redact

SECRET = re.compile(r"(^|_)(token|key|secret|password)$", re.I)
TOKEN = re.compile(r"hf_[A-Za-z0-9]{16,}")
ORDER = ("", "model", "data", "samples", "wandb", "trainer")


def _yaml(value: Any) -> str:
    if isinstance(value, float):
        return re.sub(r"^(-?\d+)e", r"\1.0e", f"{value:.6g}")  # YAML 1.1 reads 1e-05 as text.
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(item)}" for key, item in value.items()) + "}"
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z/][\w./-]*", value, re.A)
    if is_word and value.lower() not in ("no", "yes", "on", "off", "true", "false", "null", "y", "n"):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


def _comment(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, 118, initial_indent=f"# {indent}", subsequent_indent=f"# {indent}{indent}")


@dataclass
class Draft:
    values: dict[str, tuple[Any, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    not_needed: dict[str, list[str]] = field(default_factory=dict)
    """Options, by reason."""
    not_supported: dict[str, list[str]] = field(default_factory=dict)

    def set(self, key: str, value: Any, source: str) -> None:
        if value is not None or key == "model.max_grad_norm":
            self.values[key] = value, source

    def get(self, key: str) -> Any:
        return self.values.get(key, (None,))[0]

    def skip(self, option: str, reason: str, matters: bool = False) -> None:
        (self.not_supported if matters else self.not_needed).setdefault(reason, []).append(option)

    def text(self) -> str:
        lines = [line for note in self.notes for line in _comment(note)]
        for section in ORDER:
            keys = [key for key in self.values if key.rpartition(".")[0] == section]
            lines += [f"{section}:"] * bool(section and keys)
            for key in keys:
                value, source = self.values[key]
                start, note = f"{'  ' * bool(section)}{key.rpartition('.')[2]}:", " ".join(source.split())
                is_table = isinstance(value, list) and isinstance(value[0], dict)
                lines.append(f"{start}{'' if is_table else ' ' + _yaml(value)}  # {note}")
                lines += [f"    - {_yaml(row)}" for row in value] if is_table else []
        for title, skipped in (("Not needed:", self.not_needed), ("Not supported:", self.not_supported)):
            lines += ["", f"# {title}"] * bool(skipped)
            for reason, options in skipped.items():
                lines += _comment(f"{', '.join(dict.fromkeys(options))}: {reason}", "  ")
        return TOKEN.sub("TOKEN", redact("\n".join(lines))) + "\n"


def switch(value: Any) -> bool:
    if str(value).lower() not in ("true", "false", "1", "0", "yes", "no"):
        raise ValueError
    return str(value).lower() in ("true", "1", "yes")


def number(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(found := float(value)):
        raise ValueError
    return found


def whole(value: Any) -> int:
    if not (found := number(value)).is_integer():
        raise ValueError
    return int(found)


def text(value: Any) -> str:
    if isinstance(value, bool):
        raise ValueError
    return " ".join(value) if isinstance(value, list) else str(value)


class ForeignOptions:
    """What the user gave, over the other trainer's defaults. What no one asks for is accounted for by `finish`."""

    def __init__(self, draft: Draft, given: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = "") -> None:
        self.draft, self.given, self.defaults, self.prefix = draft, dict(given), defaults, prefix
        self._left = dict.fromkeys(given)

    def get(self, name: str, kind: Callable[[Any], Any] = text) -> Any:
        value = self.given.get(name)
        value = self.defaults.get(name) if value is None else value
        self._left.pop(name, None)
        try:
            return None if value is None else kind(value)
        except (ValueError, TypeError):
            kinds: dict[Any, str] = {switch: "true or false", number: "a number", whole: "a whole number"}
            wanted = kinds.get(kind, "a value")
            found = "has no value" if value is True else f"is {value!r}"
            raise UserError(f"{self.prefix}{name} {found}, but takes {wanted}. Write it out in the file.") from None

    def source(self, *names: str) -> str:
        given = [self.prefix + name for name in names if name in self.given]
        return ", ".join(given) or "that trainer's default"

    def copy(self, key: str, name: str, kind: Callable[[Any], Any] = text) -> Any:
        self.draft.set(key, value := self.get(name, kind), self.source(name))
        return value

    def refuse(self, name: str, reason: str) -> None:
        self.draft.skip(f"{self.prefix}{name} {self.given.get(name, '')}".strip(), reason, matters=True)

    def finish(self, not_needed: Mapping[str, str], not_supported: Mapping[str, str]) -> None:
        """Each table gives names, joined by spaces, their reason."""
        for name in self._left:
            reasons = [
                (reason, table is not_supported)
                for table in (not_needed, not_supported)
                for names, reason in table.items()
                if name in names.split()
            ]
            if SECRET.search(name):
                reasons = [("a secret is never copied. Use HF_TOKEN or WANDB_API_KEY", False)]
            elif not reasons and self.given[name] in (False, None, "", {}, []):
                reasons = [("it is switched off", False)]
            self.draft.skip(self.prefix + name, *(reasons or [("it has no counterpart that is known here", True)])[0])
