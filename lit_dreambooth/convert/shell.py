"""A shell script's variables and commands, found by reading it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lit_dreambooth.errors import UserError

EXPANSION = r"\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|\$\{[^}]*\}|\$\w+"
PIECE = re.compile(
    rf"""(?P<end>\n|;|&&?|\|\|?)|(?P<space>[ \t]+)|'(?P<single>[^']*)'|"(?P<double>(?:{EXPANSION}|[^"\\]|\\.)*)"|"""
    rf"""(?P<bare>{EXPANSION}|\\.|[^\s'"])""",
    re.S,
)
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
TYPOGRAPHY = str.maketrans({"\u201c": '"', "\u201d": '"', "\u00a0": " "})


@dataclass
class ShellScript:
    variables: dict[str, str] = field(default_factory=dict)
    commands: list[list[str]] = field(default_factory=list)

    def _expand(self, piece: re.Match[str]) -> str:
        """What only a shell could know stays as it is written. The environment is never read: it holds secrets."""
        found = re.fullmatch(r"\$\{?(\w+)(?::?[-=](.*))?\}?", piece[0].removesuffix("}"), re.S)
        if piece[0].startswith("\\"):
            return piece[0][1] if piece[0][1] in '$`"\\ ' else piece[0]
        if not found or (found[1] not in self.variables and found[2] is None):
            return piece[0]
        return self.variables.get(found[1]) or self._expanded((found[2] or "").strip("\"'"))

    def _expanded(self, text: str) -> str:
        return re.sub(rf"\\.|{EXPANSION}", self._expand, text, flags=re.S)

    def _lines(self, text: str, name: str) -> Iterator[list[str]]:
        words: list[str] = []
        place, in_word = 0, False
        while place < len(text):
            if text[place] == "#" and not in_word:
                place = text.index("\n", place)
            if not (piece := PIECE.match(text, place)):
                raise UserError(f"{name}: a quote near {text[place : place + 30]!r} is never closed. Close it.")
            place, kind = piece.end(), piece.lastgroup or ""
            if kind in ("single", "double", "bare"):
                value = piece[kind] if kind == "single" else self._expanded(piece[kind])
                if kind == "bare" and piece[0].startswith("$") and value != piece[0] and value.startswith("-"):
                    words += value.split()  # A variable that holds options.
                else:
                    words.append((words.pop() if in_word else "") + value)
            in_word = kind not in ("end", "space")
            if kind == "end" and words:
                yield words
                words = []

    @classmethod
    def read(cls, text: str, name: str) -> "ShellScript":
        script = cls()
        text = "\n".join(text.translate(TYPOGRAPHY).splitlines())
        text = re.sub(r"(?m)^```.*$|^[!$] ?(?=accelerate|python|torchrun)|^%env ", "", text)
        # People comment out a line in the middle of a command, and Windows joins lines with ^ or `.
        text = re.sub(r"[ \t][\\^`][ \t]*\n(?:[ \t]*#.*\n)*", " ", text + "\n").replace("\\\n", "") + "\n"
        for words in script._lines(text, name):
            if words[0].startswith("--") and script.commands:  # A line whose backslash was forgotten.
                script.commands[-1] += words
                continue
            words = words[words[0] in ("export", "set", "env") :]
            while words and (assigned := ASSIGNMENT.fullmatch(words[0])):
                script.variables[assigned[1]] = assigned[2]
                words.pop(0)
            ends = [n for n, word in enumerate(words) if re.match(r"\d?[<>]", word) and not word.endswith(">", 2)]
            script.commands += [words[: min(ends, default=len(words))]] * bool(words)
        return script


def options(words: list[str]) -> dict[str, Any]:
    """`--a 1 --b=2 --c --d x y` as {a: "1", b: "2", c: True, d: ["x", "y"]}."""
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = found[name.replace("-", "_")] = [value] * bool(equals)
        else:
            values.append(word)
    return {name: (given if len(given) > 1 else given[0]) if given else True for name, given in found.items()}
