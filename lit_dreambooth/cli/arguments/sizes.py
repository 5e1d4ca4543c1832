"""The limits on the size of YAML. They are checked on its events, so nothing recurses and no alias is expanded."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import yaml

MAX_BYTES = 4 * 2**20
MAX_VALUES = 100_000
"""Keys count as values, and an alias counts as all that it stands for."""
MAX_DEPTH = 32
MAX_ITEMS = 10_000
MAX_TEXT_CHARACTERS = 100_000


class ConfigTooLarge(yaml.MarkedYAMLError):
    """The YAML is valid as far as it was read, but beyond a limit. Its `context` is the key."""


@dataclass
class _Size:
    values: int = 1
    characters: int = 0
    depth: int = 0


@dataclass
class _Open:
    """A list or mapping that has not ended yet."""

    anchor: str | None
    is_list: bool
    size: _Size
    children: int = 0
    key: str = ""

    def add(self, child: _Size, text: str) -> None:
        if not self.is_list and self.children % 2 == 0:
            self.key = text
        self.children += 1
        self.size.values += child.values
        self.size.characters += child.characters
        self.size.depth = max(self.size.depth, child.depth + 1)


def _passed_limit(event: yaml.Event, size: _Size, total: _Size, opened: list[_Open]) -> str | None:
    if len(opened) + size.depth > MAX_DEPTH:
        return f"{MAX_DEPTH} levels of nesting"
    if isinstance(event, yaml.ScalarEvent) and size.characters > MAX_TEXT_CHARACTERS:
        return f"{MAX_TEXT_CHARACTERS:,} characters in a text"
    if opened and opened[-1].is_list and opened[-1].children >= MAX_ITEMS:
        return f"{MAX_ITEMS:,} items in a list"
    if total.values > MAX_VALUES:
        return f"{MAX_VALUES:,} keys and values, aliases included"
    if total.characters > MAX_BYTES:
        return f"{MAX_BYTES // 2**20} MiB of text, aliases included"
    return None


def _size_of(event: Any, anchored: dict[str | None, _Size]) -> _Size:
    """A list or mapping starts out empty."""
    if isinstance(event, yaml.ScalarEvent):
        anchored[event.anchor] = _Size(characters=len(event.value))
    elif isinstance(event, yaml.CollectionStartEvent):
        return _Size(depth=1)
    elif event.anchor not in anchored:
        problem = f"*{event.anchor} refers to no &{event.anchor} that ends before it"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
    return anchored[event.anchor]


def check(events: Iterable[yaml.Event]) -> None:
    total = _Size(values=0)
    anchored: dict[str | None, _Size] = {}
    opened: list[_Open] = []
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            ended = opened.pop()
            anchored[ended.anchor] = ended.size
            if opened:
                opened[-1].add(ended.size, "")
        elif isinstance(event, yaml.NodeEvent):
            mark: Any = event.start_mark
            size = _size_of(event, anchored)
            total.values += size.values
            total.characters += size.characters
            if limit := _passed_limit(event, size, total, opened):
                key = ".".join(owner.key for owner in opened if owner.key)[:60]
                raise ConfigTooLarge(key, problem=f"passes the limit of {limit}", problem_mark=mark)
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append(_Open(event.anchor, isinstance(event, yaml.SequenceStartEvent), size))
            elif opened:
                opened[-1].add(size, getattr(event, "value", ""))
