"""Where a value was typed."""

import logging
import os
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn

import yaml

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
    lines: list[str] = field(default_factory=list, repr=False)

    @property
    def is_file(self) -> bool:
        return self.kind in ("file", "recipe", "saved")

    @property
    def is_typed(self) -> bool:
        """Whether the user wrote it."""
        return self.kind in ("file", "variable", "flag")

    def beside(self, path: str) -> str:
        """A config that a file names lies relative to that file."""
        return os.path.join(os.path.dirname(self.name), path) if self.is_file else path

    def place(self, node: yaml.Node) -> str:
        if not self.is_file:
            return self.name
        name = f"the recipe {os.path.basename(self.name)}" if self.kind == "recipe" else self.name
        return f"{name}, line {node.start_mark.line + 1}"

    def says(self, node: yaml.Node, message: str) -> str:
        """Puts the place before a message. A flag needs none, since the message names its key."""
        return message if self.kind == "flag" else f"{self.place(node)}: {message}"

    def refuse(self, node: yaml.Node, message: str) -> NoReturn:
        raise UserError(self.says(node, message)) from None

    def warn(self, node: yaml.Node, message: str) -> None:
        log.warning(self.says(node, message))

    def doubt(self, node: yaml.Node, message: str) -> Notice:
        return Notice(self.says(node, message), is_doubt=True)


COMMAND_LINE = ConfigSource("flag", "the command line")


@dataclass(frozen=True)
class SourceEntry:
    """One key as it was typed, before its type is known."""

    key: str
    name: yaml.Node
    node: yaml.Node | None
    """None for a flag with no value."""
    source: ConfigSource


@dataclass(frozen=True)
class Setting:
    """The value that one entry gives to its key."""

    key: str
    value: Any
    name: yaml.Node
    source: ConfigSource

    @property
    def place(self) -> str:
        return self.source.place(self.name)
