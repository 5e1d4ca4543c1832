"""YAML of a limited size, as nodes that still know their lines and how they were spelled."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import Reader

from lit_dreambooth.cli.arguments import sizes
from lit_dreambooth.cli.arguments.sizes import MAX_BYTES, ConfigTooLarge
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.sources.text import decode
from lit_dreambooth.errors import UserError

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
JSON_SURROGATES = re.compile(r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}")
"""JSON escapes an emoji in two halves, which YAML refuses."""
RUNS_ON = re.compile(r"\s*(//|[\w.]+ ?(:[^ \t]|=|\uff1a))")
"""A line such as `key:value` is the start of a text to YAML, which only fails at the next line's key."""


def compose(text: str) -> yaml.Node | None:
    """Gives None for a text of comments alone."""
    text = JSON_SURROGATES.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)
    try:
        sizes.check(yaml.parse(text, Loader=LOADER))
    except yaml.scanner.ScannerError as error:
        if "nesting depth" not in str(error.problem):
            raise
        # libyaml looks ahead along a line of brackets, and meets its own, higher limit first.
        problem = f"passes the limit of {sizes.MAX_DEPTH} levels of nesting"
        raise ConfigTooLarge(problem=problem, problem_mark=error.problem_mark) from None
    node: yaml.Node | None = yaml.compose(text, Loader=LOADER)
    return node


def lines_of(text: str) -> list[str]:
    """Splits where YAML does."""
    return re.split("\r\n|[\r\n\x85\u2028\u2029]", text)


def scalar(text: str, quoted: bool = False) -> yaml.ScalarNode:
    """Gives a flag's or a variable's value as a node."""
    start = yaml.Mark("", 0, 0, 0, None, 0)
    return yaml.ScalarNode("tag:yaml.org,2002:str", text, start, start, style='"' if quoted else None)


def is_blank(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.value and not node.style


def read_text(path: str) -> str:
    """Reads the file once, so that it may be a pipe."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"The config {path} cannot be read: {error.strerror}. Check its path and rights.") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"The config {path} is above the limit of {MAX_BYTES // 2**20} MiB. Check that it is a config.")
    try:
        return decode(data, path)
    except BadSample:
        raise UserError(f"The config {path} is not in UTF-8. Save it as UTF-8.") from None


def _key_on(line: str) -> str:
    return line.partition(":")[0].strip(" \t-`")[:60]


def _fix_for(error: yaml.MarkedYAMLError, line: str) -> str:
    indentation = line[: len(line) - len(line.lstrip())]
    if "\t" in indentation:
        return "Indent with spaces, not with tabs."
    if line.lstrip().startswith(("```", "//")):
        return "Remove this line. A comment begins with #."
    if "\xa0" in line:
        return "It holds a no-break space, as text from a web page often does. Type a plain space in its place."
    if "escape" in str(error.problem) or "hex" in str(error.problem):
        return "Put a text with backslashes in single quotes."
    if "another document" in str(error.problem):
        return "Remove this line, or give each part as a --config of its own."
    if ": " not in f"{line} " and not line.lstrip().startswith("-"):
        return "Write `key: value`, with a space after the colon."
    return "Check the indentation, and put single quotes around a text that holds `: ` or begins with a symbol."


def _describe(error: yaml.MarkedYAMLError, lines: list[str]) -> str:
    if isinstance(error, ConfigTooLarge) and error.problem_mark:
        key = error.context or _key_on(lines[error.problem_mark.line])
        return f"line {error.problem_mark.line + 1}: {key} {error.problem}. Make it smaller."
    # A quote or bracket that is left open is noticed far below the line that opened it.
    is_left_open = any(word in (error.context or "") for word in ("quoted", "flow", "simple key"))
    mark = error.context_mark if is_left_open else error.problem_mark
    number = min(mark.line if mark else 0, len(lines) - 1)
    if "mapping values" in str(error.problem) and number and RUNS_ON.match(lines[number - 1]):
        number -= 1
    line = lines[number]
    return f"line {number + 1}: `{_key_on(line)}` is no valid YAML: {error.problem}. {_fix_for(error, line)}"


def compose_file(path: str, text: str) -> yaml.Node:
    try:
        node = compose(text)
    except yaml.MarkedYAMLError as error:
        raise UserError(f"{path}, {_describe(error, lines_of(text))}") from None
    except yaml.YAMLError:
        lines = enumerate(lines_of(text), start=1)
        number, line = next(pair for pair in lines if Reader.NON_PRINTABLE.search(pair[1]))
        raise UserError(f"{path}, line {number}: {_key_on(line)!r} holds a control character. Remove it.") from None
    if node is None or is_blank(node):
        raise UserError(f"The config {path} is empty. Write its keys, or leave it out.")
    return node


class _ExactDumper(yaml.SafeDumper):
    """Quotes every text, so that no YAML dialect takes it for anything else."""


_ExactDumper.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))


def dump(value: Any) -> str:
    """Gives the value on one line."""
    return (
        yaml.dump(value, Dumper=_ExactDumper, default_flow_style=True, sort_keys=False, width=2**30)
        .removesuffix("...\n")
        .strip()
    )
