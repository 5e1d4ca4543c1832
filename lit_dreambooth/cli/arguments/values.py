"""From what was typed to the value that its key's type asks for."""

import difflib
import os
import re
from typing import Any, get_type_hints

from lit_dreambooth.cli.arguments import documents, scalars, texts
from lit_dreambooth.cli.arguments.scalars import Allowed
from lit_dreambooth.cli.arguments.sources import Node, Notice
from lit_dreambooth.run import migrations
from lit_dreambooth.settings import SamplePrompt
from lit_dreambooth.settings.data import Subject

PRECISIONS = {
    "32-true": ("fp32", "float32", "float", "no"),
    "bf16-mixed": ("bfloat16",),
    "16-mixed": ("fp16", "float16", "half"),
}
"""Our precisions, with their names in other trainers."""
COMMA_SEPARATED = ("model.lora_targets", "wandb.tags")
"""These lists' items hold no commas, so `a,b` is two of them."""
SUBJECT_HINTS = get_type_hints(Subject)
PROMPT_HINTS = get_type_hints(SamplePrompt)
LIST_OF_TEXTS = re.compile(r"\s*\[(\s*['\"]|.*\]\s*$)", re.DOTALL)
"""`{subject} at sea` and `[V] dog` are no such lists, though they begin with a bracket."""


def note_repeat(key: str, earlier: Node, later: Node) -> None:
    if later.source.is_file:
        later.warn(f"{key} is set again, and replaces its value of line {earlier.line}. Remove one of the two.")


class Values:
    """Reads values, and notes where each stands and which are in doubt."""

    def __init__(self) -> None:
        self.places: dict[str, Node] = {}
        self.notices: list[Notice] = []

    def read(self, key: str, node: Node, hint: Any) -> Any:
        """Gives None for a word for null, whether or not the key admits it."""
        if re.fullmatch(r"samples\.prompts\[\d+\]", key):
            self.places[key] = node
            if any(name == "prompt" for name, _ in node.pairs or ()):
                return {name: self.field(key, name, inner, PROMPT_HINTS) for name, inner in node.pairs or ()}
            hint = str
        allowed = Allowed.of(hint)
        self.places[key] = node
        if node.is_text and hint is not Any and not allowed.is_text:
            # A class with its arguments, or a list of subjects, may stand in a file of its own.
            is_a_name = str in allowed.types and not node.text.endswith((".yaml", ".yml", ".json"))
            if (allowed.takes_objects or allowed.item is Subject) and not is_a_name and os.path.isfile(node.as_path):
                node = documents.load_file(node.as_path)
            elif not allowed.lists_texts or LIST_OF_TEXTS.match(node.text):
                node = documents.unfolded(key, node)

        if node.is_text:
            return self._text(key, node, allowed)
        if node.items is not None and (allowed.item or (allowed.holds_classes and hint is not Subject)):
            items = [self.read(f"{key}[{number}]", item, allowed.item or Any) for number, item in enumerate(node.items)]
            if None in items and allowed.item not in (None, Any):
                number = items.index(None)
                node.items[number].refuse(f"{key}[{number}] has no value. Give it one, or remove the item.")
            return items
        if node.pairs is not None and allowed.item is Subject:
            return [self.read(f"{key}[0]", node, Subject)]
        if node.pairs is not None and (allowed.takes_objects or allowed.holds_classes):
            values = {}
            for name, inner in node.pairs:
                if name in values:
                    note_repeat(f"{key}.{name}", self.places[f"{key}.{name}"], inner)
                values[name] = self.field(key, name, inner, SUBJECT_HINTS if hint is Subject else None)
            return values
        found = "keys and values" if node.items is None else "a list"
        fix = "Check the indentation, and put quotes around a text that holds `: ` or begins with a bracket."
        node.refuse(f"{key} holds {found}, but must be {allowed}. {fix}")

    def field(self, owner: str, name: str, node: Node, hints: dict[str, Any] | None = None) -> Any:
        """Reads one key inside a value. With no `hints`, any key is admitted."""
        key = f"{owner}.{name}"
        self.places[key] = node
        if hints and name not in hints:
            close = difflib.get_close_matches(name, hints, n=1) or hints
            node.refuse(f"Unknown key {key}. Did you mean {' or '.join(close)}?")
        if node.is_blank and re.search(r"[:=]|\)$", name):
            fix = "Write `key: value`, with a space after the colon, and a list in square brackets."
            node.refuse(f"{owner} has the key {name!r}, with no value. {fix}")
        if owner == "slurm.options":
            if not node.is_text:
                node.refuse(f"{key} must be one word or text, as sbatch takes it. Put quotes around it.")
            return scalars.slurm_option(node.text)
        return self.read(key, node, hints[name] if hints else Any)

    def _text(self, key: str, node: Node, allowed: Allowed) -> Any:
        text = node.text
        if node.is_quoted and key.startswith("model.optimizer_args.") and node.source.kind != "saved":
            return scalars.quoted_argument(text)
        if Any in allowed.types:
            return text if node.is_quoted else scalars.untyped(text)
        self.notices += texts.doubts(key, node)
        if node.is_blank and node.source.is_file:
            return None
        if key == "trainer.precision":
            text = next((ours for ours, theirs in PRECISIONS.items() if text.lower() in theirs), text)
        try:
            value = scalars.typed(text, allowed, quoted=_is_literal(key, node, allowed))
        except ValueError:
            if allowed.lists_texts and text:
                return self._one_for_a_list(key, node)
            wanted = " or ".join(PRECISIONS) if key == "trainer.precision" else allowed
            fix = " Write a number as 1000 or 0.001, with no separator or unit." if re.match(r"\d", text) else ""
            node.refuse(f"{key} is {text[:60]!r}, but must be {wanted}.{'' if allowed.choices else fix}")
        if isinstance(value, str) and Subject in allowed.types:
            node.refuse(f"{key} is {text[:60]!r}, but must hold keys, as in `- instance_data: photos`.")
        return texts.meant(key, node) if value == node.text else value

    def _one_for_a_list(self, key: str, node: Node) -> list[str]:
        if key in COMMA_SEPARATED:
            return [word.strip() for word in node.text.split(",") if word.strip()]
        if key.endswith("prompts") and node.text.endswith((".txt", ".json", ".yaml", ".yml", ".toml", ".csv")):
            node.refuse(f"{key} names a file, but must be the prompts themselves, as in ['a dog'].")
        if "\n" in node.text.strip():
            return [line for line in node.text.splitlines() if line.strip()]
        return [self.read(f"{key}[0]", node, str)]


def _is_literal(key: str, node: Node, allowed: Allowed) -> bool:
    """Whether a word is a text even though it could mean null."""
    word = node.text
    if node.is_quoted or str not in allowed.types:
        return node.is_quoted
    if node.source.kind == "saved" and migrations.was_saved_as_text(word):
        node.warn(f"{key} is the text {word!r}, as the run saved it. For none, write null.")
        return True
    if word.lower() != "none":
        return False
    if not allowed.takes_null:
        return word != "None" or key.endswith("]")
    if word != "None":
        node.warn(f'{key} is {word}, which is read as null. For the word, write "{word}".')
    return False
