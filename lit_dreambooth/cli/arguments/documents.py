"""Loads YAML of a limited size, and keeps each text as it was typed, with its line."""

import ast
import functools
import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import yaml
from yaml.reader import Reader

from lit_dreambooth.cli.arguments.sources import ConfigSource, Node
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.sources.text import decode
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import shipped

MAX_BYTES = 4 * 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 32
MAX_ITEMS = 10_000
MAX_TEXT_CHARACTERS = 100_000
TOO_DEEP = f"passes the limit of {MAX_DEPTH} levels of nesting. Make it smaller."
TOO_MANY = f"passes the limit of {MAX_VALUES:,} keys and values, aliases included. Make it smaller."
TOO_LONG = f"passes the limit of {MAX_TEXT_CHARACTERS:,} characters in a text. Shorten it."

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
STANDARD_TAGS = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|timestamp|value|merge|yaml|seq|map)")
JSON_SURROGATES = re.compile(r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}")
"""JSON escapes an emoji in two halves, which YAML refuses."""
RUNS_ON = re.compile(r"\s*(//|[\w.]+ ?(:[^ \t]|=|\uff1a))")
"""A line such as `key:value` is the start of a text to YAML, which only fails at the next line's key."""


def _key_on(line: str) -> str:
    return line.partition(":")[0].strip(" \t-`")[:60]


class _Document:
    """One text of YAML, which begins at `start`. With a `key`, it is that key's value, and has no lines of its own."""

    def __init__(self, text: str, start: Node, key: str = "") -> None:
        self.text = JSON_SURROGATES.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)
        self.lines = re.split("\r\n|[\r\n\x85\u2028\u2029]", self.text)
        self.start = start
        self.key = key
        self.values = 0
        self.characters = 0

    def _at(self, mark: Any) -> Node:
        return Node(self.start.source, self.start.line if self.key else mark.line + 1)

    def _refuse(self, mark: Any, problem: str) -> NoReturn:
        self._at(mark).refuse(f"{self.key or _key_on(self.lines[mark.line])} {problem}")

    def compose(self) -> yaml.Node | None:
        """The events are counted first, since libyaml composes by recursion, and crashes where that is deep."""
        depth = values = 0
        try:
            for event in yaml.parse(self.text, Loader=LOADER):
                depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
                values += isinstance(event, yaml.NodeEvent)
                if depth > MAX_DEPTH or values > MAX_VALUES:
                    self._refuse(event.start_mark, TOO_DEEP if depth > MAX_DEPTH else TOO_MANY)
        except yaml.scanner.ScannerError as error:
            if "nesting depth" in str(error.problem):  # libyaml looks ahead, and meets its own, higher limit first.
                self._refuse(error.problem_mark, TOO_DEEP)
            raise
        root: yaml.Node | None = yaml.compose(self.text, Loader=LOADER)
        return root

    def expand(self, found: yaml.Node, key: str, mark: Any, depth: int = 1) -> Node:
        """Gives a value with its aliases written out, and stops at the first limit that this passes."""
        node = self._at(mark)
        self.values += 1
        if self.values > MAX_VALUES:
            node.refuse(f"{key[:60]} {TOO_MANY}")
        if not STANDARD_TAGS.fullmatch(found.tag):
            node.refuse(f"{key} has the tag {found.tag}, which is not supported. Write the plain value.")

        if isinstance(found, yaml.ScalarNode):
            self.characters += len(found.value)
            if len(found.value) > MAX_TEXT_CHARACTERS:
                node.refuse(f"{key[:60]} {TOO_LONG}")
            if self.characters > MAX_BYTES:
                node.refuse(f"{key[:60]} passes the limit of {MAX_BYTES // 2**20} MiB of text, aliases included.")
            end = found.end_mark
            rest = self.lines[end.line][end.column : end.column + 200].strip() if end.line < len(self.lines) else ""
            is_blank = not found.value and not found.style
            return replace(node, text=found.value, is_quoted=bool(found.style), is_blank=is_blank, rest_of_line=rest)

        if depth > MAX_DEPTH:
            node.refuse(f"{key[:60]} {TOO_DEEP}")
        if isinstance(found, yaml.SequenceNode):
            if len(found.value) > MAX_ITEMS:
                node.refuse(f"{key[:60]} passes the limit of {MAX_ITEMS:,} items in a list. Make it smaller.")
            return replace(node, items=[self.expand(item, key, item.start_mark, depth + 1) for item in found.value])

        own = []
        merged: dict[str, Node] = {}
        for name_node, value_node in found.value:
            name = self.expand(name_node, key, name_node.start_mark, depth + 1)
            if not name.is_text:
                name.refuse(f"{key} has a key that is no name. Put quotes around a text that begins with a bracket.")
            value = self.expand(value_node, f"{key}.{name.text}".lstrip("."), name_node.start_mark, depth + 1)
            if name.text != "<<":
                own.append((name.text, value))
                continue
            for part in value.items or [value]:
                if part.pairs is None:
                    name.refuse("`<<` merges keys and values. Give it an alias of some, as in `<<: *name`.")
                merged = dict(part.pairs) | merged
        taken = dict(own)
        return replace(node, pairs=[*(pair for pair in merged.items() if pair[0] not in taken), *own])


def _describe(error: yaml.MarkedYAMLError, lines: list[str]) -> str:
    # A quote or bracket that is left open is noticed far below the line that opened it.
    is_left_open = any(word in (error.context or "") for word in ("quoted", "flow", "simple key"))
    mark = error.context_mark if is_left_open else error.problem_mark
    number = min(mark.line if mark else 0, len(lines) - 1)
    problem = str(error.problem)
    if "mapping values" in problem and number and RUNS_ON.match(lines[number - 1]):
        number -= 1
    line = lines[number]

    if re.match(r"\s*\t", line):
        fix = "Indent with spaces, not with tabs."
    elif line.lstrip().startswith(("```", "//")):
        fix = "Remove this line. A comment begins with #."
    elif "\xa0" in line:
        fix = "It holds a no-break space, as text from a web page often does. Type a plain space in its place."
    elif "escape" in problem or "hex" in problem:
        fix = "Put a text with backslashes in single quotes."
    elif "another document" in problem:
        fix = "Remove this line, or give each part as a --config of its own."
    elif ": " not in f"{line} " and not line.lstrip().startswith("-"):
        fix = "Write `key: value`, with a space after the colon."
    else:
        fix = "Check the indentation, and put single quotes around a text that holds `: ` or begins with a symbol."
    return f"line {number + 1}: `{_key_on(line)}` is no valid YAML: {problem}. {fix}"


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(MAX_BYTES + 1)


@functools.cache
def _read_pipe(path: str, inode: int) -> bytes:
    """A command reads its configs more than once, and a pipe gives its text only the first time."""
    return _read(path)


def _source_of(path: str, root: yaml.Node) -> ConfigSource:
    """A run writes its config with a version and an absolute output_dir. `--print_config` keeps a relative one."""
    if isinstance(root, yaml.MappingNode):
        values = {name.value: node for name, node in root.value if isinstance(name, yaml.ScalarNode)}
        if "config_version" in values and isinstance(values.get("output_dir"), yaml.ScalarNode):
            output_dir = values["output_dir"].value
            if os.path.isabs(output_dir) or "://" in output_dir:
                return ConfigSource("saved", path)
    is_shipped = Path(path).resolve().parent == shipped.configs_folder().resolve()
    return ConfigSource("recipe" if is_shipped else "file", path)


def load_file(path: str) -> Node:
    try:
        data = _read(path) if os.path.isfile(path) else _read_pipe(path, os.stat(path).st_ino)
    except OSError as error:
        raise UserError(f"The config {path} cannot be read: {error.strerror}. Check its path and rights.") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"The config {path} is above the limit of {MAX_BYTES // 2**20} MiB. Check that it is a config.")
    try:
        document = _Document(decode(data, path), Node(ConfigSource("file", path)))
    except BadSample:
        raise UserError(f"The config {path} is not in UTF-8. Save it as UTF-8.") from None

    try:
        root = document.compose()
    except yaml.MarkedYAMLError as error:
        raise UserError(f"{path}, {_describe(error, document.lines)}") from None
    except yaml.YAMLError:
        number, line = next(pair for pair in enumerate(document.lines, 1) if Reader.NON_PRINTABLE.search(pair[1]))
        raise UserError(f"{path}, line {number}: {_key_on(line)!r} holds a control character. Remove it.") from None
    if root is None or root.value == "":
        raise UserError(f"The config {path} is empty. Write its keys, or leave it out.")
    document.start = Node(_source_of(path, root))
    return document.expand(root, "", root.start_mark)


def unfolded(key: str, node: Node) -> Node:
    """A flag's value is one text, in which a list or a mapping is still to be found."""
    text = node.text
    if not text.lstrip().startswith(("[", "{")):
        return node
    if node.source.kind == "flag" and "WANDB_SWEEP_ID" in os.environ:
        # The agent writes Python, whose backslashes and tuples are not YAML's.
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            text = json.dumps(ast.literal_eval(text), ensure_ascii=False)
    document = _Document(text, node, key)
    try:
        root = document.compose()
    except (yaml.YAMLError, UnicodeError) as error:
        problem = getattr(error, "problem", None) or "it holds characters that are no text"
        node.refuse(f"{key} cannot be read: {problem}. Write a list as ['a', 'b'], and keys as {{a: 1}}.")
    return document.expand(root, key, None) if root else node


class _ExactDumper(yaml.SafeDumper):
    """Quotes every text, so that no YAML dialect takes it for anything else."""


_ExactDumper.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))


def dump(value: Any) -> str:
    """Gives the value on one line."""
    text = yaml.dump(value, Dumper=_ExactDumper, default_flow_style=True, sort_keys=False, width=2**30)
    return text.removesuffix("...\n").strip()
