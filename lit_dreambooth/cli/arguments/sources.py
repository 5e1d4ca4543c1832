"""What was typed, and where."""

import logging
import os
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

from lit_dreambooth.errors import UserError

log = logging.getLogger(__name__)


class Notice(NamedTuple):
    text: str
    is_doubt: bool = False
    """This is true where the run would hardly train what the user meant, so that a new one is refused."""


@dataclass(frozen=True, eq=False)
class ConfigSource:
    """A config file, a variable, or the command line. A recipe is a shipped config, and a saved one is a run's."""

    kind: Literal["file", "recipe", "saved", "variable", "flag"]
    name: str

    @property
    def is_file(self) -> bool:
        return self.kind in ("file", "recipe", "saved")

    @property
    def is_typed(self) -> bool:
        """Whether the user wrote it."""
        return self.kind in ("file", "variable", "flag")


COMMAND_LINE = ConfigSource("flag", "the command line")


@dataclass(frozen=True)
class Node:
    """A value before its type is known: a list if it has `items`, a mapping if it has `pairs`, and else a text."""

    source: ConfigSource
    line: int = 1
    text: str = ""
    items: list["Node"] | None = None
    pairs: list[tuple[str, "Node"]] | None = None
    is_quoted: bool = False
    is_blank: bool = False
    """The key has no value at all, which is not the same as an empty text."""
    rest_of_line: str = ""

    @property
    def is_text(self) -> bool:
        return self.items is None and self.pairs is None

    @property
    def as_path(self) -> str:
        """A config that a file names lies relative to that file."""
        return os.path.join(os.path.dirname(self.source.name), self.text) if self.source.is_file else self.text

    @property
    def place(self) -> str:
        if self.source.kind == "recipe":
            return f"the recipe {os.path.basename(self.source.name)}, line {self.line}"
        return f"{self.source.name}, line {self.line}" if self.source.is_file else self.source.name

    def says(self, message: str) -> str:
        """Puts the place before a message. A flag needs none, since the message names its key."""
        return message if self.source.kind == "flag" else f"{self.place}: {message}"

    def refuse(self, message: str) -> NoReturn:
        raise UserError(self.says(message)) from None

    def warn(self, message: str) -> None:
        log.warning(self.says(message))

    def doubt(self, message: str) -> Notice:
        return Notice(self.says(message), is_doubt=True)


@dataclass(frozen=True)
class Setting:
    """The value that a config, a variable or a flag gives to a key."""

    key: str
    value: Any
    node: Node

    @property
    def source(self) -> ConfigSource:
        return self.node.source
