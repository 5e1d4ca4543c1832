"""Takes lists and mappings apart, in a file or inside a flag's value."""

import ast
import json
import os
from contextlib import suppress

import yaml
from yaml.constructor import SafeConstructor

from lit_dreambooth.cli.arguments import documents
from lit_dreambooth.cli.arguments.sizes import ConfigTooLarge
from lit_dreambooth.cli.arguments.sources import ConfigSource

Pair = tuple[yaml.ScalarNode, yaml.Node]
OWN_CLASSES = ("Samples", "Validation", "Wandb", "Slurm", "Vertex", "Subject")


def pairs(node: yaml.MappingNode, source: ConfigSource) -> list[Pair]:
    """Gives a mapping's keys and values in order, repeated keys too, with YAML's `<<` merged in."""
    own = [pair for pair in node.value if pair[0].value != "<<"]
    merged = yaml.MappingNode(node.tag, [pair for pair in node.value if pair[0].value == "<<"], node.start_mark)
    try:
        SafeConstructor().flatten_mapping(merged)
    except yaml.YAMLError:
        source.refuse(node, "`<<` merges keys and values. Give it an alias of some, as in `<<: *name`.")
    for name, _ in [*merged.value, *own]:
        if not isinstance(name, yaml.ScalarNode):
            source.refuse(name, "A key must be a plain name. Put quotes around a text that begins with a bracket.")
    taken = {name.value for name, _ in own}
    inherited = {name.value: (name, value) for name, value in merged.value if name.value not in taken}
    return [*inherited.values(), *own]


def plain_keys(node: yaml.MappingNode, source: ConfigSource) -> list[Pair]:
    """Lightning also lets a section or a subject name its own class, and have its keys under init_args."""
    found = pairs(node, source)
    by_name = {name.value: value for name, value in found}
    if "class_path" not in by_name or str(by_name["class_path"].value).rpartition(".")[2] not in OWN_CLASSES:
        return found
    arguments = by_name.get("init_args")
    return pairs(arguments, source) if isinstance(arguments, yaml.MappingNode) else []


def _move_to(node: yaml.Node, place: yaml.Node) -> None:
    node.start_mark = place.start_mark
    node.end_mark = place.end_mark
    if not isinstance(node, yaml.ScalarNode):
        for child in node.value:
            for part in child if isinstance(child, tuple) else [child]:
                _move_to(part, place)


def unfolded(key: str, node: yaml.Node, source: ConfigSource) -> yaml.Node:
    """A flag's value is one text, in which a list or a mapping is still to be found."""
    if not (isinstance(node, yaml.ScalarNode) and node.value.lstrip().startswith(("[", "{"))):
        return node
    text = node.value
    if source.kind == "flag" and "WANDB_SWEEP_ID" in os.environ:
        # The agent writes Python, whose backslashes and tuples are not YAML's.
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            text = json.dumps(ast.literal_eval(text), ensure_ascii=False)
    try:
        inside = documents.compose(text) or node
    except ConfigTooLarge as error:
        source.refuse(node, f"{key} {error.problem}. Make it smaller.")
    except (yaml.YAMLError, UnicodeError) as error:
        problem = getattr(error, "problem", None) or "it holds characters that are no text"
        source.refuse(node, f"{key} cannot be read: {problem}. Write a list as ['a', 'b'], and keys as {{a: 1}}.")
    _move_to(inside, node)
    return inside
