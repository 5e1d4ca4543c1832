"""--help, answered before torch is imported."""

import argparse
import dataclasses
import inspect
import json
from collections.abc import Sequence
from typing import Any

import docstring_parser

from lit_dreambooth.cli.commands import parsers
from lit_dreambooth.settings import Settings, trainer
from lit_dreambooth.settings.data import DataKeys
from lit_dreambooth.settings.model import ModelKeys

FLAGS = frozenset({"-h", "--help"})
TAKE_ONLY_KEYS = ("fit", "fetch", "vertex")


def _add(group: Any, key: str, default: str, text: str) -> None:
    group.add_argument(f"--{key}", metavar="VALUE", help=f"{text} (default: {default})".replace("%", "%%"))


def _add_section(parser: argparse.ArgumentParser, prefix: str, owner: type) -> Any:
    docstring = docstring_parser.parse(inspect.getdoc(owner) or "")
    texts = {parameter.arg_name: parameter.description or "" for parameter in docstring.params}
    group = parser.add_argument_group(prefix.rstrip(".") or "the run", docstring.short_description)
    defaults = owner()
    for name in inspect.signature(owner).parameters:
        default = getattr(defaults, getattr(owner, "attribute_of", {}).get(name, name))
        if dataclasses.is_dataclass(default):
            _add_section(parser, f"{name}.", type(default))
        else:
            _add(group, prefix + name, json.dumps(default), texts[name])
    return group


def _of_keys(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"lit-dreambooth {command}",
        usage="%(prog)s [--config FILE]... [--key value]...",
        description="Configs stack: each --config and --key overrides what came before it. Beside a --config or a key, "
        "--help takes longer, and also lists all of Lightning's keys and a subclass's own.",
    )
    parser.add_argument("--config", metavar="FILE", help="Read keys from this file, or from a shipped config's name.")
    parser.add_argument("--print_config", action="store_true", help="Print the config, and do nothing else.")
    _add_section(parser, "model.", ModelKeys)
    _add_section(parser, "data.", DataKeys)
    group = parser.add_argument_group("trainer", "These are the most used of Lightning's own keys.")
    for name, (default, text) in trainer.COMMON_KEYS.items():
        _add(group, f"trainer.{name}", default, text.replace("`", ""))
    _add(_add_section(parser, "", Settings), "seed_everything", *trainer.SEED)
    return parser


def quick_parser(command: str, argv: Sequence[str]) -> argparse.ArgumentParser | None:
    """Gives the parser whose help those arguments ask for, or None if the command itself must answer."""
    if not FLAGS & set(argv):
        return None
    if command in parsers.BY_COMMAND:
        return parsers.BY_COMMAND[command]()
    return _of_keys(command) if command in TAKE_ONLY_KEYS and set(argv) <= FLAGS else None
