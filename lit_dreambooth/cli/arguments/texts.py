"""Fills in the variables of a path, and points out a text that is hardly what was meant."""

import os
import re
from collections.abc import Iterator

import yaml

from lit_dreambooth.cli.arguments.sources import ConfigSource, Notice
from lit_dreambooth.storage.secrecy import is_secret

PATH_KEY = re.compile(
    r"(_dir|_data|\.data|\.base|\.base_config|\.vae|\.lora_init|_encoder|\.(text_encoders|frozen_lora)\[\d+\])$"
)
WORDS_KEY = re.compile(r"(prompt|prompts\[\d+\]|trigger|background)$")
VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([^}]*)\}|(\([^)]*\)))", re.ASCII)
SHELL_VARIABLE = re.compile(r"\$\{?[A-Z][A-Z_]+\b\}?")
CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"


def doubts(key: str, node: yaml.ScalarNode, source: ConfigSource) -> Iterator[Notice]:
    """Finds what would put other words into a prompt than were meant. Straight quotes in a file settle each."""
    if node.style or source.kind == "saved":
        return
    text = node.value
    if len(text) > 1 and text[0] in CURLY_QUOTES and text[-1] in CURLY_QUOTES:
        yield source.doubt(node, f"The curly quotes around {key} are part of its value. Use straight ones.")
    if not WORDS_KEY.search(key):
        return
    # `a #1 dog` ends at the #, which a person who wrote no space after it hardly meant as a comment.
    comment = "".join(source.lines[node.end_mark.line : node.end_mark.line + 1])[node.end_mark.column :].strip()
    if re.match(r"#\w", comment):
        fix = "To keep it, put quotes around all. For a comment, put a space after the #."
        yield source.doubt(node, f"`{comment[:40]}` is a comment, and no part of {key}. {fix}")
    if source.is_file and (variable := SHELL_VARIABLE.search(text)):
        fix = "Write the words out, or put quotes around all to keep it."
        yield source.doubt(node, f"{key} holds {variable[0]}, but variables are only filled in in paths. {fix}")


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


def _with_variables(key: str, node: yaml.Node, source: ConfigSource) -> str:
    path: str = node.value
    if not VARIABLE.search(path) or path.startswith(("http://", "https://")):
        return path
    if _exists(path):
        source.warn(node, f"{key} is taken as it stands, with its $, since a path named {path} exists.")
        return path

    def value_of(found: re.Match[str]) -> str:
        name = found[1] or found[2] or ""
        if os.environ.get(name):
            return os.environ[name]
        if _exists(path[: found.end()] + path[found.end() :].partition("/")[0]):
            return found[0]
        if found[1] and not name.isupper():
            source.warn(node, f"{key} is taken as it stands, since no variable {name} is set.")
            return found[0]
        fix = "Set it, or write the path out."
        source.refuse(node, f"{key} uses {found[0]}, which is no variable that is set. {fix}")

    return VARIABLE.sub(value_of, path)


def _path(key: str, node: yaml.Node, source: ConfigSource) -> str:
    if key == "output_dir" and not node.value.strip():
        source.refuse(node, "output_dir is empty. Name the run's folder, such as runs/dog.")
    if re.search(r"[\x00-\x1f]", node.value) and not _exists(node.value):
        fix = "Write it on one line, and in single quotes if it has backslashes."
        source.refuse(node, f"{key} is {node.value[:200]!r}, with a line break or a control character. {fix}")
    return _with_variables(key, node, source)


def meant(key: str, node: yaml.Node, source: ConfigSource) -> str:
    text: str = node.value
    if source.kind == "saved" and not text.startswith("$"):
        return text
    if PATH_KEY.search(key):
        return _path(key, node, source)
    variable = SHELL_VARIABLE.search(text)
    if variable and not key.startswith("slurm.setup") and not is_secret(key, text):  # A shell runs those lines.
        source.warn(node, f"{key} keeps {variable[0]} as it stands: variables are only filled in in paths.")
    return text
