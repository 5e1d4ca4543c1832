"""The config being written, and the account of what became of each of the other trainer's options."""

import json
import math
import re
import textwrap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import wraps
from typing import Any

from lit_dreambooth.convert.shell import EXPANSION
from lit_dreambooth.errors import UserError
from lit_dreambooth.settings.data import DataKeys
from lit_dreambooth.settings.model import ModelKeys
from lit_dreambooth.storage import redact
from lit_dreambooth.storage.secrecy import HUB_TOKEN, is_secret

ORDER = ("", "model", "data", "samples", "wandb", "trainer")
DIFFERS = "This does not train quite the same thing. Not supported:"
OUR_DEFAULTS = {
    f"{keys.section}.{name}": value for keys in (ModelKeys(), DataKeys()) for name, value in keys.given().items()
}
_COMMENT_WIDTH = 118
_NULL_MEANS_SOMETHING = ("model.max_grad_norm", "model.timestep_shift")


def _yaml(value: Any) -> str:
    if isinstance(value, float):
        return re.sub(r"^(-?\d+)e", r"\1.0e", f"{value:.6g}")  # YAML 1.1 reads 1e-05 as text.
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(item)}" for key, item in value.items()) + "}"
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z/][\w./-]*", value, re.A)
    if is_word and value.lower() not in ("no", "yes", "on", "off", "true", "false", "null", "y", "n"):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


def _comment(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _COMMENT_WIDTH, initial_indent=f"# {indent}", subsequent_indent=f"# {indent}{indent}")


@dataclass
class Draft:
    values: dict[str, tuple[Any, str]] = field(default_factory=dict)
    """Each of our keys has its value, and a note on where that came from."""
    notes: list[str] = field(default_factory=list)
    not_needed: dict[str, list[str]] = field(default_factory=dict)
    """The options are listed under the reason that they share."""
    not_supported: dict[str, list[str]] = field(default_factory=dict)
    """With these, another thing is trained."""
    to_do: list[str] = field(default_factory=list)
    """The config runs once these are done."""
    takes_references: bool = True
    """It stays so for a data set that comes with no model."""

    def set(self, key: str, value: Any, source: str) -> None:
        if value is not None or key in _NULL_MEANS_SOMETHING:
            self.values[key] = value, source

    def get(self, key: str) -> Any:
        value, _ = self.values.get(key, (None, ""))
        return value

    def skip(self, option: str, reason: str, matters: bool = False) -> None:
        skipped = self.not_supported if matters else self.not_needed
        skipped.setdefault(reason, []).append(option)

    def differs(self, option: str, how: str) -> None:
        self.skip(option, how, matters=True)

    def warnings(self) -> list[str]:
        """Gives the lines that the user must not miss."""
        lines = [DIFFERS, *(f"  {line}" for line in _listed(self.not_supported))] if self.not_supported else []
        return [without_secrets(line) for line in (*lines, *(f"To run it: {task}" for task in self.to_do))]

    def _key_lines(self, key: str) -> list[str]:
        section, _, name = key.rpartition(".")
        indent = "  " if section else ""
        value, source = self.values[key]
        note = " ".join(source.split())
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return [f"{indent}{name}:  # {note}", *(f"    - {_yaml(row)}" for row in value)]
        return [f"{indent}{name}: {_yaml(value)}  # {note}"]

    def text(self) -> str:
        said = [*self.warnings(), *self.notes]
        lines = [line for one in said for line in _comment(one.strip(), "  " if one.startswith(" ") else "")]
        for section in ORDER:
            keys = [key for key in self.values if key.rpartition(".")[0] == section]
            if section and keys:
                lines.append(f"{section}:")
            for key in keys:
                lines += self._key_lines(key)
        if self.not_needed:
            lines += ["", "# Not needed:", *(line for one in _listed(self.not_needed) for line in _comment(one, "  "))]
        return without_secrets("\n".join(lines)) + "\n"


def _listed(skipped: Mapping[str, list[str]]) -> list[str]:
    return [f"{', '.join(dict.fromkeys(options))}: {reason}" for reason, options in skipped.items()]


def without_secrets(text: str) -> str:
    return HUB_TOKEN.sub("TOKEN", redact(text))


def is_off(value: Any) -> bool:
    return not value or str(value).lower() in ("false", "none", "null", "no", "0", "0.0")


def _is_same(value: Any, default: Any) -> bool:
    try:
        return number(value) == number(default)
    except (TypeError, ValueError):
        return str(value).lower() == str(default).lower()


def flattened(settings: Mapping[str, Any], whole: Collection[str] = ()) -> dict[str, Any]:
    """Joins the keys of nested mappings with dots, but for the mappings that are named in `whole`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name not in whole:
            flat |= {f"{name}.{inner}": one for inner, one in flattened(value, whole).items()}
        else:
            flat[str(name)] = value
    return flat


def switch(value: Any) -> bool:
    if str(value).lower() not in ("true", "false", "1", "0", "yes", "no"):
        raise ValueError
    return str(value).lower() in ("true", "1", "yes")


def number(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def whole(value: Any) -> int:
    found = number(value)
    if not found.is_integer():
        raise ValueError
    return int(found)


def unless_zero(kind: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Reads an option that the other trainer takes as not given where it is 0."""

    @wraps(kind)
    def read(value: Any) -> Any:
        return kind(value) or None

    return read


def text(value: Any) -> str:
    if isinstance(value, bool):
        raise ValueError
    return " ".join(value) if isinstance(value, list) else str(value)


def _reason(name: str, table: Mapping[str, str]) -> str | None:
    matches = (reason for names, reason in table.items() if any(fnmatchcase(name, one) for one in names.split()))
    return next(matches, None)


class ForeignOptions:
    """These are the options that the user gave, over the other trainer's defaults.

    Reading an option marks it as used, and `finish` accounts for the rest.
    """

    def __init__(self, draft: Draft, given: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = "") -> None:
        self.draft = draft
        self.given = dict(given)
        self.defaults = defaults
        self.prefix = prefix
        self._unused = dict.fromkeys(given)

    def get(self, name: str, kind: Callable[[Any], Any] = text) -> Any:
        value = self.given.get(name)
        if value is None or (value == "" and kind is not text):
            value = self.defaults.get(name)
        self._unused.pop(name, None)
        try:
            return None if value is None else kind(value)
        except (ValueError, TypeError, LookupError, AttributeError):
            if re.search(EXPANSION, str(value)):
                self.draft.differs(
                    f"{self.prefix}{name} {value}", "only a shell knows this value, so its default stands here"
                )
                del self.given[name]
                return self.get(name, kind)
            kinds: dict[Any, str] = {switch: "true or false", number: "a number", whole: "a whole number"}
            wanted = kinds.get(getattr(kind, "__wrapped__", kind), "a value")
            found = "has no value" if value is True else f"is {value!r}"
            raise UserError(f"{self.prefix}{name} {found}, but takes {wanted}. Write it out in the file.") from None

    def source(self, *names: str) -> str:
        given = [self.prefix + name for name in names if name in self.given]
        return ", ".join(given) or "that trainer's default"

    def copy(self, key: str, name: str, kind: Callable[[Any], Any] = text) -> Any:
        """Sets our `key` to the value of their option `name`, and returns that value. A 0 is a value."""
        value = self.get(name, kind)
        is_zero = value == 0 and not isinstance(value, bool)
        if is_zero:
            says_something = OUR_DEFAULTS.get(key) != 0
        else:
            says_something = bool(value or OUR_DEFAULTS.get(key)) or key in _NULL_MEANS_SOMETHING
        if says_something:
            self.draft.set(key, value, self.source(name))
        return value

    def ignore(self, names: str) -> None:
        """Passes in silence over options that do nothing with the other settings. A * stands for any part of a name."""
        self._unused = {name: None for name in self._unused if _reason(name, {names: "ignored"}) is None}

    def refuse(self, name: str, reason: str) -> None:
        self.draft.skip(
            f"{self.prefix}{name} {self.given.get(name, self.defaults.get(name, ''))}".strip(), reason, matters=True
        )

    def finish(self, not_needed: Mapping[str, str], not_supported: Mapping[str, str]) -> None:
        """Says why each unused option is left out. A table's key holds the names that share a reason, with spaces.

        An option that is switched off, or at a default that the caller has dealt with, is not named.
        """
        for name in self._unused:
            value = self.given[name]
            default = self.defaults.get(name)
            if _is_same(value, default) or value in (None, "") or (is_off(value) and is_off(default)):
                continue
            option = self.prefix + name
            why_not_needed = _reason(name, not_needed)
            why_not_supported = _reason(name, not_supported)
            if is_secret(name, str(value)):
                self.draft.skip(option, "a secret is never copied. Use HF_TOKEN or WANDB_API_KEY")
            elif why_not_needed:
                self.draft.skip(option, why_not_needed)
            elif why_not_supported:
                self.draft.skip(option, why_not_supported, matters=True)
            else:
                self.draft.skip(option, "it has no counterpart that is known here", matters=True)
