"""Refuses an oversize config at once. The parser does so too, but only after seconds of importing torch."""

import logging
from collections.abc import Sequence
from contextlib import suppress

import yaml

from lit_dreambooth.cli.arguments import documents, nodes, scalars
from lit_dreambooth.cli.arguments.layers import Layers
from lit_dreambooth.cli.arguments.sizes import ConfigTooLarge
from lit_dreambooth.cli.arguments.sources import ConfigSource
from lit_dreambooth.errors import UserError
from lit_dreambooth.settings import limits, ranges


def _check_number(key: str, node: yaml.Node, allowed: ranges.Range | None, source: ConfigSource) -> None:
    if allowed and isinstance(node, yaml.ScalarNode):
        try:
            ranges.check(key, scalars.number(node.value), allowed)
        except UserError as error:
            source.refuse(node, str(error))


def _check_subjects(subjects: yaml.SequenceNode, source: ConfigSource) -> None:
    for number, subject in enumerate(subjects.value):
        if isinstance(subject, yaml.MappingNode):
            for name, node in {name.value: node for name, node in nodes.pairs(subject, source)}.items():
                _check_number(f"data.subjects[{number}].{name}", node, limits.LIMITS.get(f"data.{name}"), source)


def _check_value(key: str, node: yaml.Node, source: ConfigSource) -> None:
    _check_number(key, node, limits.LIMITS.get(key), source)
    if not source.is_file and isinstance(node, yaml.ScalarNode):
        with suppress(yaml.YAMLError, UnicodeError):  # It may be a text, which need not be YAML.
            try:
                node = documents.compose(node.value) or node
            except ConfigTooLarge as error:
                source.refuse(node, f"{key} {error.problem}. Make it smaller.")
    if key == "data.subjects" and isinstance(node, yaml.SequenceNode):
        _check_subjects(node, source)


def check(argv: Sequence[str]) -> None:
    quiet_below = logging.root.manager.disable
    logging.disable(logging.WARNING)  # The parser's reading gives the warnings.
    try:
        entries = Layers(reads_pipes=False).entries(argv)  # A pipe can only be read once.
    finally:
        logging.disable(quiet_below)
    for entry in {entry.key: entry for entry in entries}.values():
        if entry.node:
            _check_value(entry.key, entry.node, entry.source)
