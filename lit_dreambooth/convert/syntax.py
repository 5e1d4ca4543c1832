"""Tells a text's format, parses it, and names the cause where that fails."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from lit_dreambooth.convert import shell
from lit_dreambooth.convert.draft import without_secrets
from lit_dreambooth.errors import UserError

FORMATS = {".json": "JSON", ".yaml": "YAML", ".yml": "YAML", ".toml": "TOML"}
_FENCED = re.compile(r"(?ms)\A\s*^(```|~~~)[\w-]*[ \t\r]*$(.*?)(?:^\1\s*)?\Z")
_ODD_SPACE = r"[\u00a0\u2000-\u200b\u202f\u3000]"
_ODD_SPACE_ADVICE = "a no-break space or another special one, as text from a web page does. Put plain spaces there"
_ODD_YAML_LAYOUT = re.compile(rf"(?m)^[ -]*(?:[\w.]+:)?{_ODD_SPACE}")
"""YAML takes these spaces as a part of the key or the value, so the file may parse, with other keys."""


def without_fence(text: str) -> str:
    """Takes the text out of a Markdown code block. Its lines keep their numbers."""
    fenced = _FENCED.match(text)
    if not fenced:
        return text
    return "\n" * text.count("\n", 0, fenced.start(2)) + fenced[2]


def format_of(text: str, name: str) -> str:
    """A shell script may hold the text of a config, so it is looked for first."""
    suffix = Path(name).suffix.lower()
    if suffix == ".json" or re.match(r'\s*(\{\s*["}]|\[\s*\{)', text):
        return "JSON"
    if suffix in FORMATS:
        return FORMATS[suffix]
    if text.startswith("#!") or shell.LAUNCH.search(text) or re.search(r"(?m)^\s*(cat|tee) .*<<", text):
        return "shell"
    if re.match(r"\s*\{", text):
        return "JSON"
    if re.search(r"(?m)^(compute_environment|distributed_type|job):", text):
        return "YAML"
    if re.search(r"(?m)^(\[\[?[\w.]+\]|pretrained_model_name_or_path\s=)", text):
        return "TOML"
    return "shell"


def _place_and_reason(error: Exception) -> tuple[int | None, str]:
    if isinstance(error, json.JSONDecodeError):
        return error.lineno, error.msg
    if isinstance(error, yaml.MarkedYAMLError):  # Its whole message quotes the line, which may hold a token.
        return error.problem_mark.line + 1 if error.problem_mark else None, str(error.problem)
    if isinstance(error, RecursionError):
        return None, "it is nested too deeply"
    number = re.search(r"at line (\d+)", str(error))
    return int(number[1]) if number else None, re.sub(r"(?s)( \(at |\n).*", "", str(error))


def _cause(line: str, form: str) -> str | None:
    """Names what is hard to see in a line that does not parse."""
    if line.lstrip().startswith(("```", "~~~")):
        return "a Markdown fence. Keep only the text between the fences"
    if form == "YAML" and re.match(r"[ -]*(?:[\w.]+:)? *\t", line):
        return "a tab, which YAML does not allow there. Indent with spaces"
    outside_quotes = re.sub(r"\"[^\"]*\"|'[^']*'", "", line)
    if re.search(_ODD_SPACE, outside_quotes):
        return _ODD_SPACE_ADVICE
    if re.search("[\u2018\u2019\u201c\u201d]", outside_quotes):
        return 'curly quotes. Put straight ones (") there'
    if re.search(r'"(?:[A-Za-z]:|\.\.?)\\(?!\\)', line):
        return "a Windows path, whose backslashes start escapes. Write / in their place"
    if re.search(shell.EXPANSION, outside_quotes):
        return f"a value that only a shell knows. Write it out, or give the {form} file that the script writes"
    return None


def parse(text: str, form: str, name: str) -> Any:
    if form == "YAML" and (odd := _ODD_YAML_LAYOUT.search(text)):
        line_number = text.count("\n", 0, odd.start()) + 1
        raise UserError(f"{name}, line {line_number}, has {_ODD_SPACE_ADVICE}.")
    try:
        if form == "JSON":
            return json.loads(text)
        if form == "YAML":
            return yaml.safe_load(text)
        return tomllib.loads(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        number, reason = _place_and_reason(error)
    lines = dict(enumerate(text.split("\n"), 1))
    if number is None:
        raise UserError(f"{name} has a syntax error: {without_secrets(reason)}. Make it valid {form}.")
    # YAML takes a fence for a scalar, and fails only at the key that follows.
    for suspect in (number, *(at for at, line in lines.items() if line.startswith("```"))):
        if cause := _cause(lines.get(suspect, ""), form):
            raise UserError(f"{name}, line {suspect}, has {cause}.")
    raise UserError(f"{name} has a syntax error at line {number}: {without_secrets(reason)}. Make it valid {form}.")
