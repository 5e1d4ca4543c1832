"""Fills in the variables of a path, and points out a text that is hardly what was meant."""

import os
import re
from collections.abc import Iterator

from lit_dreambooth.cli.arguments.sources import Node, Notice
from lit_dreambooth.storage.secrecy import is_secret

PATH_KEY = re.compile(
    r"(_dir|_data|\.data|\.base|\.base_config|\.vae|\.lora_init|_encoder|\.(text_encoders|frozen_lora)\[\d+\])$"
)
WORDS_KEY = re.compile(r"(prompt|prompts\[\d+\]|trigger|background)$")
VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([^}]*)\}|(\([^)]*\)))", re.ASCII)
SHELL_VARIABLE = re.compile(r"\$\{?[A-Z][A-Z_]+\b\}?")
CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"


def doubts(key: str, node: Node) -> Iterator[Notice]:
    """Finds what would put other words into a prompt than were meant. Straight quotes in a file settle each."""
    if node.is_quoted or node.source.kind == "saved":
        return
    text = node.text
    if len(text) > 1 and text[0] in CURLY_QUOTES and text[-1] in CURLY_QUOTES:
        yield node.doubt(f"The curly quotes around {key} are part of its value. Use straight ones.")
    if not WORDS_KEY.search(key):
        return
    # `a #1 dog` ends at the #, which a person who wrote no space after it hardly meant as a comment.
    if re.match(r"#\w", node.rest_of_line):
        fix = "To keep it, put quotes around all. For a comment, put a space after the #."
        yield node.doubt(f"`{node.rest_of_line[:40]}` is a comment, and no part of {key}. {fix}")
    if node.source.is_file and (variable := SHELL_VARIABLE.search(text)):
        fix = "Write the words out, or put quotes around all to keep it."
        yield node.doubt(f"{key} holds {variable[0]}, but variables are only filled in in paths. {fix}")


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


def _with_variables(key: str, node: Node) -> str:
    path = node.text
    if not VARIABLE.search(path) or path.startswith(("http://", "https://")):
        return path
    if _exists(path):
        node.warn(f"{key} is taken as it stands, with its $, since a path named {path} exists.")
        return path

    def value_of(found: re.Match[str]) -> str:
        name = found[1] or found[2] or ""
        if os.environ.get(name):
            return os.environ[name]
        if _exists(path[: found.end()] + path[found.end() :].partition("/")[0]):
            return found[0]
        if found[1] and not name.isupper():
            node.warn(f"{key} is taken as it stands, since no variable {name} is set.")
            return found[0]
        fix = "Set it, or write the path out."
        node.refuse(f"{key} uses {found[0]}, which is no variable that is set. {fix}")

    return VARIABLE.sub(value_of, path)


def _path(key: str, node: Node) -> str:
    if key == "output_dir" and not node.text.strip():
        node.refuse("output_dir is empty. Name the run's folder, such as runs/dog.")
    if re.search(r"[\x00-\x1f]", node.text) and not _exists(node.text):
        fix = "Write it on one line, and in single quotes if it has backslashes."
        node.refuse(f"{key} is {node.text[:200]!r}, with a line break or a control character. {fix}")
    return _with_variables(key, node)


def meant(key: str, node: Node) -> str:
    text = node.text
    if node.source.kind == "saved" and not text.startswith("$"):
        return text
    if PATH_KEY.search(key):
        return _path(key, node)
    variable = SHELL_VARIABLE.search(text)
    if variable and not key.startswith("slurm.setup") and not is_secret(key, text):  # A shell runs those lines.
        node.warn(f"{key} keeps {variable[0]} as it stands: variables are only filled in in paths.")
    return text
