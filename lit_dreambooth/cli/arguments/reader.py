"""Reads the entries of a command in order, and remembers where each value came from."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lit_dreambooth.cli.arguments import documents, scalars
from lit_dreambooth.cli.arguments.layers import SECTIONS, Entry
from lit_dreambooth.cli.arguments.scalars import Allowed
from lit_dreambooth.cli.arguments.sources import Node, Setting
from lit_dreambooth.cli.arguments.values import SUBJECT_HINTS, Values, note_repeat
from lit_dreambooth.errors import UserError
from lit_dreambooth.settings.data import Subject

NEVER_NULL = ("output_dir", "model.base", "keep_checkpoints")
"""Whoever gives these null does not mean their defaults."""


def unknown_key(key: str, keys: Collection[str]) -> str:
    same_end = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
    close = same_end or difflib.get_close_matches(key.lower(), keys, n=1)
    return f"Unknown key {key}." + (f" Did you mean {' or '.join(close)}?" if close else "")


class Reader(Values):
    """`hints` has the type of each key."""

    def __init__(self, command: str, hints: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        super().__init__()
        self.command = command
        self.hints = hints
        self.defaults = defaults
        self.settings: list[Setting] = []
        """All that were given, in order. Of those for one key, the last holds."""
        self.values: dict[str, Any] = {}
        """These keys hold plain data."""
        self.flags: list[str] = []
        """These are for jsonargparse to stack and parse."""
        self.prints_config = False
        self._last: dict[str, Setting] = {}

    def add(self, entries: Sequence[Entry]) -> None:
        before = ""
        for key, node in entries:
            is_flag = node.source.kind == "flag"
            owner = next((known for known in self.hints if key.startswith((f"{known}.", f"{known}:"))), "")
            if key.removesuffix("+") in self.hints:
                self._set(key, node)
            elif is_flag and not key:
                self._refuse_word(node.text, before)
            elif is_flag and key == "print_config":
                if node.text:
                    node.refuse("--print_config takes no value.")
                self.prints_config = True
            elif is_flag and (key == "help" or key.endswith(".help")):
                self.flags.append(f"--{key}" if node.is_blank else f"--{key}={node.text}")
            elif node.source.kind == "variable":
                # Some variables with our prefix are no keys, so only one that looks like a key is pointed out.
                if "." in key or key.startswith(SECTIONS):
                    fix = "In a variable's name, a dot is written as __."
                    self.notices.append(node.doubt(f"{self._unknown(key)} {fix}"))
            elif owner:
                self._set_inside(owner, key, node)
            elif not key.isprintable():
                fix = "Indent with plain spaces: text that is copied from a web page often has others."
                node.refuse(f"The key {key!r} holds an invisible character. {fix}")
            else:
                node.refuse(self._unknown(key))
            before = key if is_flag else ""

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """An error that begins with a key is given the file and the line that set the key."""
        try:
            yield
        except UserError as error:
            parts = re.findall(r"[^.\[]+|[.\[][^.\[]*", re.split(r"[\s:]", str(error))[0])
            for length in range(len(parts), 0, -1):
                if node := self.places.get("".join(parts[:length])):
                    error.args = (node.says(str(error)),)
                    break
            raise

    def _unknown(self, key: str) -> str:
        keys = [*self.hints, *SECTIONS, "config", "print_config"]
        return f"{unknown_key(key[:200], keys)} `lit-dreambooth {self.command} --help` lists all keys."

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
            fix = f"Give a config as --config FILE, and a key as --key value. See `lit-dreambooth {self.command} -h`."
        raise UserError(f"The argument {word[:60]!r} belongs to no flag. {fix}")

    def _note(self, setting: Setting) -> None:
        earlier = self._last.get(setting.key)
        is_repeat = earlier and earlier.source is setting.source and not setting.key.endswith("+")
        if earlier and is_repeat and earlier.value != setting.value:
            note_repeat(setting.key, earlier.node, setting.node)
        self._last[setting.key] = setting
        self.settings.append(setting)

    def _set(self, typed_key: str, node: Node) -> None:
        key = typed_key.removesuffix("+")
        allowed = Allowed.of(self.hints[key])
        if node.is_blank and not node.source.is_file:
            if allowed.types - {type(None)} not in ({bool}, {Any}):
                node.refuse(f"--{key} has no value, but must be {allowed}. Give it one, or leave it out.")
            node = replace(node, text="true", is_blank=False)
        elif node.is_blank and not allowed.takes_null:
            fix = "Give it one, in quotes if it begins with #, or remove the line."
            node.warn(f"{key} has no value, so this line changes nothing. {fix}")
            return
        elif not node.source.is_file and node.text and scalars.flag_text(node.text[1:-1]) == node.text:
            node = replace(node, text=node.text[1:-1], is_quoted=True)

        value = self.read(key, node, self.hints[key])
        if value is None and not allowed.takes_null:
            value = self._in_place_of_null(key, node, allowed)
        self._note(Setting(typed_key, value, node))

        earlier = self.values.get(key)
        if allowed.holds_classes:
            self._pass_on(typed_key, value)
        elif typed_key.endswith("+"):
            if not allowed.item:
                node.refuse(f"{key} is no list, so + cannot add to it. Remove the +.")
            self.values[key] = list(earlier) if isinstance(earlier, list) else []
            if value is not None:
                self.values[key] += value if isinstance(value, list) else [value]
        elif allowed.item is Subject and value and earlier and len(value) == len(earlier):
            # A list of as many subjects amends the earlier one, but a subject never takes the keys of other images.
            self.values[key] = [
                before | subject if subject.get("instance_data") in (None, before.get("instance_data")) else subject
                for subject, before in zip(value, earlier, strict=True)
            ]
        else:
            self.values[key] = value

    def _pass_on(self, key: str, value: Any) -> None:
        self.flags.append(f"--{key}={value if isinstance(value, str) else documents.dump(value)}")

    def _in_place_of_null(self, key: str, node: Node, allowed: Allowed) -> Any:
        if key in NEVER_NULL:
            node.refuse(f"{key} is null, but must be {allowed}. Give it a value, or leave it out.")
        if "none" in allowed.choices:
            return "none"
        if allowed.types == {bool} and not allowed.choices:
            return False
        value = self.defaults.get(key)
        means_none = key == "trainer.max_steps" or (not value and key != "seed_everything")
        if not means_none:
            node.warn(f"{key} cannot be null, so it takes its default, {value}.")
        return value

    def _set_inside(self, owner: str, key: str, node: Node) -> None:
        """Sets a key such as model.optimizer_args.eps. In a list of subjects, that is a key of the last one."""
        allowed = Allowed.of(self.hints[owner])
        name = key[len(owner) + 1 :]
        if node.is_blank and not node.source.is_file:
            node.refuse(f"--{key} has no value. Give it one, or leave it out.")
        if allowed.item is Subject:
            *others, last = self.values.get(owner) or [{}]
            value = self.field(f"{owner}[{len(others)}]", name, node, SUBJECT_HINTS)
            self.values[owner] = [*others, last | {name: value}]
            return
        if not (allowed.is_mapping or allowed.holds_classes):
            node.refuse(self._unknown(key))

        value = self.field(owner, name, documents.unfolded(key, node))
        self._note(Setting(key, value, node))
        self.places.setdefault(owner, node)
        is_padded = isinstance(value, float) and node.text.endswith(".0")
        if is_padded and node.source.kind == "flag":
            value = int(value)  # `wandb agent` writes 8 as 8.0, and a class's argument may have to be whole.
        if allowed.is_mapping:
            self.values[owner] = (self.values.get(owner) or {}) | {name: value}
        elif node.is_text and value is not None and not is_padded:
            self._pass_on(key, node.text)  # A logger's version 1.10 must reach the class as it was typed.
        else:
            self._pass_on(key, value)
