"""What one typed word means for a key of a given type. YAML alone would read 0100 as 64, and the account 0123 as 83."""

import math
import re
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from lit_dreambooth.cli.arguments.sources import Node
from lit_dreambooth.settings.data import Subject

TRUE_WORDS = ("true", "yes", "on")
FALSE_WORDS = ("false", "no", "off")
NULL_WORDS = ("null", "~", "none")
NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?", re.ASCII)
THOUSANDS = re.compile(r"\d{1,3}\.\d{3}")
"""1.000 is a thousand in much of Europe, so it is not read as the whole number 1."""
LONGEST_NUMBER = 100
"""In characters. Python refuses to read a whole number of thousands of digits."""


@dataclass
class Allowed:
    """The kinds of value that a type hint admits."""

    types: set[Any] = field(default_factory=set)
    choices: list[Any] = field(default_factory=list)
    item: Any = None
    """The hint of a list's items, if a list is admitted."""

    @classmethod
    def of(cls, hint: Any) -> "Allowed":
        allowed = cls()
        for member in get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]:
            if get_origin(member) is Literal:
                allowed.choices += get_args(member)
            elif get_origin(member) is list:
                allowed.item = next(iter(get_args(member)), Any)
            else:
                allowed.types.add(get_origin(member) or member)
        return allowed

    @property
    def takes_null(self) -> bool:
        return NoneType in self.types or Any in self.types

    @property
    def takes_objects(self) -> bool:
        """Whether a mapping or a class's name is admitted."""
        return bool(self.types - {str, int, float, bool, NoneType})

    @property
    def is_text(self) -> bool:
        """Whether any text is admitted, and no list or mapping that could be written inside one."""
        return str in self.types and self.item is None and not self.takes_objects

    @property
    def lists_texts(self) -> bool:
        """Whether a list is admitted whose items may be texts."""
        return self.item is not None and str in Allowed.of(self.item).types

    @property
    def is_mapping(self) -> bool:
        return self.types - {NoneType} == {dict}

    @property
    def holds_classes(self) -> bool:
        """Whether the value may name a class, whose arguments only jsonargparse knows."""
        is_plain_list = self.lists_texts or self.item in (None, int, float, bool, Subject)
        return (self.takes_objects and not self.is_mapping) or not is_plain_list

    def __str__(self) -> str:
        words = {int: "an integer", float: "a number", bool: "true or false", str: "text"}
        kinds = [word for kind, word in words.items() if kind in self.types]
        kinds = [*dict.fromkeys(map(str, self.choices)), *kinds]
        if self.takes_objects:
            kinds.append("keys and values")
        if self.item:
            kinds.append("a list")
        if self.takes_null:
            kinds.append("null")
        return " or ".join(kinds) if len(kinds) < 3 else f"one of {', '.join(kinds)}"


def is_nothing(node: Node) -> bool:
    return node.is_text and node.text.strip().lower() in ("", *NULL_WORDS)


def flag_text(text: str) -> str:
    """Gives what a flag must hold to set this text. A word for null takes quotes, as in a file."""
    return f'"{text}"' if text.strip().lower() in NULL_WORDS else text


def truth(text: str) -> bool | None:
    """Gives None for a word that is neither true nor false."""
    word = text.strip().lower()
    return word in TRUE_WORDS if word in (*TRUE_WORDS, *FALSE_WORDS) else None


def number(text: str) -> int | float | None:
    """Numbers are decimal, whatever zeros they begin with. Gives None for any other word."""
    word = text.strip().lower()
    if len(word) > LONGEST_NUMBER:
        return None
    if re.fullmatch(r"0x[0-9a-f]+", word):
        return int(word, 16)
    if re.fullmatch(r"[-+]?\.(inf|nan)", word):
        return float(word.replace(".", ""))
    if not NUMBER.fullmatch(word):
        return None
    digits = word.replace("_", "")
    return int(digits) if digits.lstrip("+-").isdigit() else float(digits)


def untyped(text: str) -> Any:
    """Reads an unquoted word where any value may stand, as in model.optimizer_args."""
    if text in ("", "~", "null", "Null", "NULL", "None"):
        return None
    if truth(text) is not None:
        return truth(text)
    if text.startswith("(") and text.endswith(")"):  # A tuple of Python's, as optimizers' docs write betas.
        numbers = [number(part) for part in text[1:-1].split(",")]
        return text if None in numbers else numbers
    found = number(text)
    return text if found is None else found


def quoted_argument(text: str) -> Any:
    """Reads a quoted value in model.optimizer_args. Programs that write configs quote numbers and switches too."""
    if text.lower() in ("true", "false", "null"):
        return untyped(text.lower())
    found = untyped(re.sub(r"^\[(.*)\]$", r"(\1)", text))
    return found if type(found) in (int, float, list) else text


def slurm_option(text: str) -> str | int | bool | None:
    """SLURM gets what was typed, such as 0123 or NONE. Only a switch is read."""
    if text.lower() in ("", "~", "null"):
        return None
    if truth(text) is not None:
        return truth(text)
    return _whole_or_text(text)


def _whole_or_text(text: str) -> int | str:
    found = number(text)
    return found if isinstance(found, int) and str(found) == text else text


def typed(text: str, allowed: Allowed, quoted: bool) -> Any:
    """Gives None for a word for null, even where null is not admitted. Raises ValueError if nothing admitted fits."""
    word = text.strip().lower()
    for choice in allowed.choices:
        if str(choice).lower() == word:
            return choice
    if quoted and str in allowed.types:
        return text
    if word in NULL_WORDS:
        return None
    if bool in allowed.types and truth(word) is not None:
        return truth(word)
    found = number(word)
    if found is not None and math.isfinite(found):
        is_whole = found == int(found) and not THOUSANDS.fullmatch(word)
        if is_whole and int(found) in allowed.choices:
            return int(found)
        if is_whole and int in allowed.types:
            # Where a text is admitted too, the account 0123 keeps its zero. `wandb agent` writes 2 as 2.0.
            return _whole_or_text(text.removesuffix(".0")) if str in allowed.types else int(found)
        if float in allowed.types:
            return float(found)
        if bool in allowed.types and found in (0, 1):
            return bool(found)
    if str in allowed.types or allowed.holds_classes:
        return text
    raise ValueError(text)
