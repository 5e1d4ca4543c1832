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
LAUNCH = re.compile(
    r"(?m)^[ \t]*[!$]?[ \t]*(?:\w+=\S+ +|nohup |srun )*(?:accelerate launch|torchrun|python[\d.]*) +[^\s=]"
)
_HERE_DOCUMENT = re.compile(
    r"""^(?P<before>[^#\n]*?)(?<!<)<<(?P<dash>-?)[ \t]*(?P<quote>['"\\]?)(?P<word>\w+)['"]?(?P<after>.*)\n"""
    r"(?P<body>(?:.*\n)*?)[ \t]*(?P=word)[ \t]*$",
    re.M,
)
_BODY_MARK = "\0"
"""A word that starts with this stands for a here-document, by its number."""


@dataclass
class ShellScript:
    variables: dict[str, str] = field(default_factory=dict)
    commands: list[list[str]] = field(default_factory=list)
    written: dict[str, str] = field(default_factory=dict)
    """These are the texts of the files that the script's here-documents write, by their paths."""
    _here_documents: list[re.Match[str]] = field(default_factory=list)

    def _expand(self, piece: re.Match[str]) -> str:
        """Expands one escape or variable. What only a shell could know stays as it is written.

        The environment is never read: it holds secrets.
        """
        written = piece[0]
        if written.startswith("\\"):
            return written[1] if written[1] in '$`"\\ ' else written
        found = re.fullmatch(r"\$\{?(\w+)(?::?[-=](.*))?\}?", written.removesuffix("}"), re.S)
        if not found:
            return written
        variable, default = found.groups()
        if variable not in self.variables and default is None:
            return written
        return self.variables.get(variable) or self._expanded((default or "").strip("\"'"))

    def _expanded(self, text: str) -> str:
        return re.sub(rf"\\.|{EXPANSION}", self._expand, text, flags=re.S)

    def _lines(self, text: str, name: str) -> Iterator[list[str]]:
        words: list[str] = []
        place = 0
        in_word = False
        while place < len(text):
            if text[place] == "#" and not in_word:
                place = text.index("\n", place)
            piece = PIECE.match(text, place)
            if not piece:
                raise UserError(f"{name}: a quote near {text[place : place + 30]!r} is never closed. Close it.")
            place = piece.end()
            kind = piece.lastgroup or ""
            if kind in ("single", "double", "bare"):
                value = piece[kind] if kind == "single" else self._expanded(piece[kind])
                if kind == "bare" and piece[0].startswith("$") and value != piece[0] and value.startswith("-"):
                    words += value.split()  # A variable that holds options.
                elif in_word:
                    words[-1] += value
                else:
                    words.append(value)
            in_word = kind not in ("end", "space")
            if kind == "end" and words:
                yield words
                words = []

    def _without_here_documents(self, text: str) -> str:
        place = 0
        while found := _HERE_DOCUMENT.search(text, place):
            if LAUNCH.search(found["body"]):  # This one is a script itself, such as a job for sbatch.
                place = found.start("body")
                continue
            line = f"{found['before']} {_BODY_MARK}{len(self._here_documents)} {found['after']}"
            self._here_documents.append(found)
            text = text[: found.start()] + line + text[found.end() :]
            place = found.start() + len(line)
        return text

    def _write(self, words: list[str], document: re.Match[str]) -> None:
        """Follows `cat > FILE`, `cat >> FILE` and `tee FILE`."""
        body = document["body"]
        if document["dash"]:
            body = re.sub(r"(?m)^\t+", "", body)
        if not document["quote"]:
            body = re.sub(rf"\\[$`\\]|{EXPANSION}", self._expand, body.replace("\\\n", ""))
        target = re.match(r"(?:cat\0?>(>?)\0?|tee\0(-a\0)?)([^\0]+)", "\0".join(words))
        if target:
            appends = target[1] or target[2]
            earlier = self.written.get(target[3], "") if appends else ""
            self.written[target[3]] = earlier + body

    def _add_line(self, words: list[str]) -> None:
        marks = [word for word in words if re.fullmatch(rf"{_BODY_MARK}\d+", word)]
        if marks:
            words = [word for word in words if word not in marks]
            self._write(words, self._here_documents[int(marks[0][1:])])
        if not words:
            return
        if words[0].startswith("--") and self.commands:  # A line whose backslash was forgotten.
            self.commands[-1] += words
            return
        if words[0] in ("export", "set", "env"):
            words = words[1:]
        for place, word in enumerate(words):
            assigned = ASSIGNMENT.fullmatch(word)
            if not assigned:
                self.commands.append(_without_redirections(words[place:]))
                return
            variable, value = assigned.groups()
            self.variables[variable] = value

    @classmethod
    def read(cls, text: str, name: str) -> "ShellScript":
        script = cls()
        text = "\n".join(text.replace(_BODY_MARK, "").splitlines())
        text = script._without_here_documents(text).translate(TYPOGRAPHY)
        # Commands are pasted from Markdown, notebooks and terminals, with their fences, magics and prompts.
        text = re.sub(r"(?m)^```.*$|^[!$] ?(?=accelerate|python|torchrun)|^%env ", "", text)
        # People comment out a line in the middle of a command, and Windows joins lines with ^ or `.
        text = re.sub(r"[ \t][\\^`][ \t]*\n(?:[ \t]*#.*\n)*", " ", text + "\n").replace("\\\n", "") + "\n"
        for words in script._lines(text, name):
            script._add_line(words)
        return script


def _without_redirections(words: list[str]) -> list[str]:
    for place, word in enumerate(words):
        is_placeholder = word.endswith(">", 2)  # Such as the token <my-cat>.
        if re.match(r"\d?[<>]", word) and not is_placeholder:
            return words[:place]
    return words


def _option_value(values: list[str]) -> Any:
    if not values:
        return True
    return values[0] if len(values) == 1 else values


def options(words: list[str]) -> dict[str, Any]:
    """Reads `--a 1 --b=2 --c --d x y` as {a: "1", b: "2", c: True, d: ["x", "y"]}."""
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = [value] if equals else []
            found[name.replace("-", "_")] = values
        else:
            values.append(word)
    return {name: _option_value(given) for name, given in found.items()}
