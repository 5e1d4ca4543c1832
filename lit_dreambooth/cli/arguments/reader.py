"""Stacks the entries of a command into one config, and remembers where each value came from."""

import dataclasses
import functools
import operator
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_args, get_type_hints

import yaml
from jsonargparse import Namespace

from lit_dreambooth.cli.arguments import documents, nodes, scalars
from lit_dreambooth.cli.arguments.layers import SECTIONS
from lit_dreambooth.cli.arguments.parser import Parser
from lit_dreambooth.cli.arguments.scalars import Allowed
from lit_dreambooth.cli.arguments.sources import Notice, Setting, SourceEntry
from lit_dreambooth.cli.arguments.values import Places, Values, note_repeat
from lit_dreambooth.errors import UserError

NEVER_NULL = ("output_dir", "model.base", "keep_checkpoints")
"""Whoever gives these null does not mean their defaults."""


def flag_text(text: str) -> str:
    """Gives what a flag must hold to set this text. A word for null takes quotes, as in a file."""
    return f'"{text}"' if text.strip().lower() in scalars.NULL_WORDS else text


def _unquoted(node: yaml.Node) -> yaml.Node:
    is_quoted_null = isinstance(node.value, str) and flag_text(node.value[1:-1]) == node.value != ""
    return documents.scalar(node.value[1:-1], quoted=True) if is_quoted_null else node


def _whole(value: Any, entry: SourceEntry) -> Any:
    """`wandb agent` writes 8 as 8.0, and a class's argument may have to be whole."""
    is_padded = entry.source.kind == "flag" and entry.node is not None and str(entry.node.value).endswith(".0")
    return int(value) if is_padded and isinstance(value, float) else value


def _with_earlier_keys(subjects: list[dict[str, Any]], earlier: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A list of as many subjects amends the earlier one, but a subject never takes the keys of other images."""
    if len(subjects) != len(earlier):
        return subjects
    return [
        before | subject if subject.get("instance_data") in (None, before.get("instance_data")) else subject
        for subject, before in zip(subjects, earlier, strict=True)
    ]


class Reader:
    """Keys that may hold a class go on to jsonargparse as flags, since it knows each class's arguments."""

    def __init__(self, parser: Parser) -> None:
        self.parser = parser
        self.hints = parser.hints()
        self.defaults = parser.get_defaults()
        self.settings: list[Setting] = []
        """All that were given, in order. Of those for one key, the last holds."""
        self.notices: list[Notice] = []
        self._last: dict[str, Setting] = {}
        self._places: Places = {}
        self._values: dict[str, Any] = {}
        self._flags: list[str] = []

    def parse(self, entries: Sequence[SourceEntry]) -> Namespace:
        before = ""
        for entry in entries:
            if not entry.key and entry.source.kind == "flag":
                self._refuse_word(entry.name.value, before)
            self._add(entry)
            before = entry.key if entry.source.kind == "flag" else ""
        with self.locating_errors():
            given = Namespace()
            for key, value in self._values.items():
                allowed = Allowed.of(self.hints[key])
                given[key] = self._records(key, value, allowed.item) if value and allowed.has_records else value
            config: Namespace = self.parser.parse_args(self._flags, namespace=given, env=False)
            for key, setting in self._last.items():
                if key in self.hints and isinstance(setting.value, dict) and isinstance(config[key], str):
                    self._refuse_class(key, config[key])
        return config

    def _refuse_class(self, key: str, text: str) -> None:
        """Where a key takes a name too, jsonargparse keeps a class with wrong arguments as one. This says why."""
        kinds = [kind for kind in get_args(self.hints[key]) if kind is not str]
        strict = Parser()
        strict.add_argument(f"--{key}", type=functools.reduce(operator.or_, kinds))
        try:
            strict.parse_args([f"--{key}={text}"])
        except UserError as error:
            raise UserError(f"{key}: {str(error).removeprefix(f'{key}: ')}") from None

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """An error that begins with a key is given the file and the line that set the key."""
        try:
            yield
        except UserError as error:
            parts = re.findall(r"[^.\[]+|[.\[][^.\[]*", re.split(r"[\s:]", str(error))[0])
            for length in range(len(parts), 0, -1):
                if place := self._places.get("".join(parts[:length])):
                    source, node = place
                    error.args = (source.says(node, str(error)),)
                    break
            raise

    def _refuse_word(self, word: str, before: str) -> None:
        name = word.partition("=")[0].lstrip("-+\u2013\u2014\u2212")
        if name in ("config", *self.hints):
            fix = f"A flag begins with two plain hyphens: --{name}."
        elif word.endswith((".yaml", ".yml")):
            fix = "Put --config before each config."
        elif not word.strip():
            fix = "Remove the space after the \\ that ends a line."
        elif before:
            fix = (
                f"--{before} takes one value: put quotes around a text with spaces, and write a list as \"['a', 'b']\"."
            )
        else:
            fix = f"Give a config as --config FILE, and a key as --key value. See `{self.parser.prog} --help`."
        raise UserError(f"The argument {word[:60]!r} belongs to no flag. {fix}")

    def _add(self, entry: SourceEntry) -> None:
        key = entry.key.removesuffix("+")
        owner = next((known for known in self.hints if key.startswith((f"{known}.", f"{known}:"))), "")
        is_request = key in ("help", "print_config") or key.endswith(".help")
        if key in self.hints:
            self._set(key, entry)
        elif entry.source.kind == "flag" and is_request:
            self._flags.append(f"--{key}" if entry.node is None else f"--{key}={entry.node.value}")
        elif entry.source.kind == "variable":
            self._note_variable(entry)
        elif owner and entry.node is not None:
            self._set_inside(owner, entry, entry.node)
        elif owner or key in ("config", *SECTIONS):
            raise UserError(f"--{key} has no value. Give it one, or leave it out.")
        elif not key.isprintable():
            fix = "Indent with plain spaces: text that is copied from a web page often has others."
            entry.source.refuse(entry.name, f"The key {key!r} holds an invisible character. {fix}")
        else:
            entry.source.refuse(entry.name, self.parser.unknown_key(key[:200]))

    def _note_variable(self, entry: SourceEntry) -> None:
        """Some variables with our prefix are no keys, so only one that looks like a key is pointed out."""
        if "." in entry.key or entry.key.startswith(SECTIONS):
            unknown = self.parser.unknown_key(entry.key)
            fix = "In a variable's name, a dot is written as __."
            self.notices.append(entry.source.doubt(entry.name, f"{unknown} {fix}"))

    def _note(self, entry: SourceEntry, value: Any) -> None:
        setting = Setting(entry.key, value, entry.name, entry.source)
        earlier = self._last.get(entry.key)
        if earlier and earlier.source is entry.source and earlier.value != value and not entry.key.endswith("+"):
            note_repeat(entry.key, earlier.name, entry.name, entry.source)
        self._last[entry.key] = setting
        self._places[entry.key.removesuffix("+")] = (entry.source, entry.name)
        self.settings.append(setting)

    def _set(self, key: str, entry: SourceEntry) -> None:
        allowed = Allowed.of(self.hints[key])
        node = entry.node
        if node is None:
            if allowed.types - {type(None)} != {bool}:
                raise UserError(f"--{key} has no value, but must be {allowed}. Give it one, or leave it out.")
            node = documents.scalar("true")
        if documents.is_blank(node) and entry.source.is_file and not allowed.takes_null:
            fix = "Give it one, in quotes if it begins with #, or remove the line."
            entry.source.warn(entry.name, f"{key} has no value, so this line changes nothing. {fix}")
            return
        if not entry.source.is_file:
            node = _unquoted(node)
        value = Values(entry.source, self._places, self.notices).read(key, node, self.hints[key])
        if value is None and not allowed.takes_null:
            value = self._in_place_of_null(key, entry, allowed)
        self._note(entry, value)
        earlier = self._values.get(key)
        if allowed.takes_objects and not allowed.is_mapping:
            self._pass_on(entry.key, value)
        elif entry.key.endswith("+"):
            if not allowed.item:
                entry.source.refuse(entry.name, f"{key} is no list, so + cannot add to it. Remove the +.")
            items = [] if value is None else value if isinstance(value, list) else [value]
            self._values[key] = [*(earlier if isinstance(earlier, list) else []), *items]
        elif allowed.has_records and value and earlier:
            self._values[key] = _with_earlier_keys(value, earlier)
        else:
            self._values[key] = value

    def _pass_on(self, key: str, value: Any) -> None:
        self._flags.append(f"--{key}={value if isinstance(value, str) else documents.dump(value)}")

    def _in_place_of_null(self, key: str, entry: SourceEntry, allowed: Allowed) -> Any:
        if key in NEVER_NULL:
            entry.source.refuse(entry.name, f"{key} is null, but must be {allowed}. Give it a value, or leave it out.")
        if "none" in allowed.choices:
            return "none"
        if allowed.types == {bool} and not allowed.choices:
            return False
        value = self.defaults[key]
        means_none = key == "trainer.max_steps" or (not value and key != "seed_everything")
        if not means_none:
            entry.source.warn(entry.name, f"{key} cannot be null, so it takes its default, {value}.")
        return value

    def _set_inside(self, owner: str, entry: SourceEntry, node: yaml.Node) -> None:
        """Sets a key such as model.optimizer_args.eps. In a list of subjects, that is a key of the last one."""
        allowed = Allowed.of(self.hints[owner])
        values = Values(entry.source, self._places, self.notices)
        if not (allowed.takes_objects or allowed.has_records):
            entry.source.refuse(entry.name, self.parser.unknown_key(entry.key))
        name = yaml.ScalarNode(entry.name.tag, entry.key[len(owner) + 1 :], entry.name.start_mark)
        if allowed.has_records:
            *others, last = self._values.get(owner) or [{}]
            value = values.field(f"{owner}[{len(others)}]", name, node, get_type_hints(allowed.item))
            self._values[owner] = [*others, last | {name.value: value}]
            return
        value = values.field(owner, name, nodes.unfolded(entry.key, node, entry.source), None)
        if allowed.is_mapping:
            self._values[owner] = (self._values.get(owner) or {}) | {name.value: _whole(value, entry)}
        else:
            # A text such as a logger's version 1.10 must reach the class as it was typed.
            is_as_typed = isinstance(node, yaml.ScalarNode) and value is not None and not node.value.endswith(".0")
            self._pass_on(entry.key, node.value if is_as_typed else _whole(value, entry))
        self._note(entry, value)
        self._places.setdefault(owner, (entry.source, entry.name))

    def _records(self, key: str, records: list[dict[str, Any]], kind: Any) -> list[Namespace]:
        defaults = {field.name: field.default for field in dataclasses.fields(kind)}
        for number, record in enumerate(records):
            for name, default in defaults.items():
                if default is dataclasses.MISSING and record.get(name) is None:
                    raise UserError(f"{key}[{number}] has no {name}. Add it; only a subject's first key takes a dash.")
        return [Namespace(**(defaults | record)) for record in records]
