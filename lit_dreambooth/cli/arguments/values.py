"""From a YAML node to the value that its key's type asks for."""

import dataclasses
import difflib
import os
import re
from typing import Any, get_type_hints

import yaml

from lit_dreambooth.cli.arguments import documents, layers, nodes, scalars, texts
from lit_dreambooth.cli.arguments.scalars import Allowed
from lit_dreambooth.cli.arguments.sources import ConfigSource, Notice

PRECISIONS = {
    "32-true": ("fp32", "float32", "float", "no"),
    "bf16-mixed": ("bfloat16",),
    "16-mixed": ("fp16", "float16", "half"),
}
"""Our precisions, with their names in other trainers."""
COMMA_SEPARATED = ("model.lora_targets", "wandb.tags")
"""These lists' items hold no commas, so `a,b` is two of them."""
STANDARD_TAGS = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|timestamp|value|merge|yaml|seq|map)")

Places = dict[str, tuple[ConfigSource, yaml.Node]]


def note_repeat(key: str, earlier: yaml.Node, later: yaml.Node, source: ConfigSource) -> None:
    if source.is_file:
        line = earlier.start_mark.line + 1
        source.warn(later, f"{key} is set again, and replaces its value of line {line}. Remove one of the two.")


def _is_one_text(node: yaml.Node, allowed: Allowed) -> bool:
    """In place of a list of texts, `{subject} at sea` and `[V] dog` are texts, though they begin with a bracket."""
    if allowed.item is not str or not isinstance(node, yaml.ScalarNode):
        return False
    return not re.match(r"\s*\[(\s*['\"]|.*\]\s*$)", node.value, re.DOTALL)


class Values:
    """Reads the nodes of one source, and notes in `places` where each value stands."""

    def __init__(self, source: ConfigSource, places: Places, notices: list[Notice]) -> None:
        self.source = source
        self.places = places
        self.notices = notices

    def read(self, key: str, node: yaml.Node, hint: Any) -> Any:
        """Gives None for a word for null, whether or not the key admits it."""
        allowed = Allowed.of(hint)
        self.places[key] = (self.source, node)
        if not STANDARD_TAGS.fullmatch(node.tag):
            self.source.refuse(node, f"{key} has the tag {node.tag}, which is not supported. Write the plain value.")
        if hint is not Any and not allowed.is_text:
            if self._names_a_file(node, allowed):
                root, source = layers.open_file(self.source.beside(node.value))
                return Values(source, self.places, self.notices)._by_shape(key, root, hint)
            if not _is_one_text(node, allowed):
                node = nodes.unfolded(key, node, self.source)
        return self._by_shape(key, node, hint)

    def _names_a_file(self, node: yaml.Node, allowed: Allowed) -> bool:
        """A class with its arguments, or a list of subjects, may stand in a file of its own."""
        if not (isinstance(node, yaml.ScalarNode) and (allowed.takes_objects or allowed.has_records)):
            return False
        is_a_name = str in allowed.types and not node.value.endswith((".yaml", ".yml", ".json"))
        return not is_a_name and os.path.isfile(self.source.beside(node.value))

    def _by_shape(self, key: str, node: yaml.Node, hint: Any) -> Any:
        allowed = Allowed.of(hint)
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(key, node, allowed)
        takes_any_list = allowed.takes_objects and not allowed.is_mapping and not dataclasses.is_dataclass(hint)
        if isinstance(node, yaml.SequenceNode) and (allowed.item or takes_any_list):
            return self._list(key, node, allowed.item or Any)
        if isinstance(node, yaml.MappingNode) and allowed.has_records:
            return [self._mapping(f"{key}[0]", node, allowed.item)]
        if isinstance(node, yaml.MappingNode) and allowed.takes_objects:
            return self._mapping(key, node, hint)
        found = "a list" if isinstance(node, yaml.SequenceNode) else "keys and values"
        fix = "Check the indentation, and put quotes around a text that holds `: ` or begins with a bracket."
        self.source.refuse(node, f"{key} holds {found}, but must be {allowed}. {fix}")

    def _list(self, key: str, node: yaml.SequenceNode, hint: Any) -> list[Any]:
        items = [self.read(f"{key}[{number}]", item, hint) for number, item in enumerate(node.value)]
        if None in items and hint is not Any:
            number = items.index(None)
            self.source.refuse(node.value[number], f"{key}[{number}] has no value. Give it one, or remove the item.")
        return items

    def _mapping(self, key: str, node: yaml.MappingNode, hint: Any) -> dict[str, Any]:
        fields = get_type_hints(hint) if dataclasses.is_dataclass(hint) else None
        values = {}
        seen: dict[str, yaml.Node] = {}
        pairs = nodes.plain_keys if fields else nodes.pairs
        for name, value in pairs(node, self.source):
            if name.value in seen:
                note_repeat(f"{key}.{name.value}", seen[name.value], name, self.source)
            seen[name.value] = name
            values[name.value] = self.field(key, name, value, fields)
        return values

    def field(self, owner: str, name: yaml.Node, node: yaml.Node, fields: dict[str, Any] | None) -> Any:
        """Reads one key inside a value. With no `fields`, any key is admitted."""
        key = f"{owner}.{name.value}"
        if fields and name.value not in fields:
            close = difflib.get_close_matches(name.value, fields, n=1) or fields
            self.source.refuse(name, f"Unknown key {key}. Did you mean {' or '.join(close)}?")
        if documents.is_blank(node) and re.search(r"[:=]|\)$", name.value):
            fix = "Write `key: value`, with a space after the colon, and a list in square brackets."
            self.source.refuse(name, f"{owner} has the key {name.value!r}, with no value. {fix}")
        if owner == "slurm.options":
            if not isinstance(node, yaml.ScalarNode):
                self.source.refuse(node, f"{key} must be one word or text, as sbatch takes it. Put quotes around it.")
            return scalars.slurm_option(node.value)
        return self.read(key, node, fields[name.value] if fields else Any)

    def _scalar(self, key: str, node: yaml.ScalarNode, allowed: Allowed) -> Any:
        text = node.value
        if node.style and key.startswith("model.optimizer_args.") and self.source.kind != "saved":
            return scalars.quoted_argument(text)
        if Any in allowed.types:
            return text if node.style else scalars.untyped(text)
        self.notices += texts.doubts(key, node, self.source)
        if documents.is_blank(node) and self.source.is_file:
            return None
        if key == "trainer.precision":
            text = next((ours for ours, theirs in PRECISIONS.items() if text.lower() in theirs), text)
        try:
            value = scalars.typed(text, allowed, quoted=self._is_literal(key, node, allowed))
        except ValueError:
            if allowed.item is str and text:
                return self._one_for_a_list(key, node)
            wanted = " or ".join(PRECISIONS) if key == "trainer.precision" else allowed
            fix = " Write a number as 1000 or 0.001, with no separator or unit." if re.match(r"\d", text) else ""
            self.source.refuse(node, f"{key} is {text[:60]!r}, but must be {wanted}.{'' if allowed.choices else fix}")
        if isinstance(value, str) and any(map(dataclasses.is_dataclass, allowed.types)):
            self.source.refuse(node, f"{key} is {text[:60]!r}, but must hold keys, as in `- instance_data: photos`.")
        return texts.meant(key, node, self.source) if value == node.value else value

    def _one_for_a_list(self, key: str, node: yaml.ScalarNode) -> list[str]:
        if key in COMMA_SEPARATED:
            return [word.strip() for word in node.value.split(",") if word.strip()]
        if key.endswith("prompts") and node.value.endswith((".txt", ".json", ".yaml", ".yml", ".toml", ".csv")):
            self.source.refuse(node, f"{key} names a file, but must be the prompts themselves, as in ['a dog'].")
        if "\n" in node.value.strip():
            return [line for line in node.value.splitlines() if line.strip()]
        return [self.read(f"{key}[0]", node, str)]

    def _is_literal(self, key: str, node: yaml.ScalarNode, allowed: Allowed) -> bool:
        """Whether a word is a text even though it could mean null."""
        if node.style:
            return True
        if node.value.lower() != "none" or str not in allowed.types:
            return False
        if self.source.kind == "saved":  # Release 0.1 saved the prompt "None" with no quotes.
            self.source.warn(node, f"{key} is the text {node.value!r}, as the run saved it. For none, write null.")
            return True
        if not allowed.takes_null:
            return node.value != "None" or key.endswith("]")
        if node.value != "None":
            self.source.warn(node, f'{key} is {node.value}, which is read as null. For the word, write "{node.value}".')
        return False
