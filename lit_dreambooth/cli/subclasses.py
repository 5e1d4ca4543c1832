"""`model.class_path` and `data.class_path`. A subclass's keys stay flat, beside the package's own."""

import inspect
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, TypeVar

from jsonargparse import ArgumentParser, Namespace

from lit_dreambooth.cli.arguments import scalars
from lit_dreambooth.cli.arguments.parser import Parser
from lit_dreambooth.cli.arguments.sources import SourceEntry
from lit_dreambooth.errors import UserError
from lit_dreambooth.settings.keys import Keys

K = TypeVar("K", bound=Keys)


def _import(key: str, path: str, base: type[K]) -> type[K]:
    module, _, name = path.rpartition(".")
    if not module:
        raise UserError(f"{key} is {path}, but must name the class's module too, as in my_file.{path}.")
    if os.getcwd() not in sys.path:  # An installed command does not look in the current folder, as `python` does.
        sys.path.append(os.getcwd())
    try:
        found = getattr(import_module(module), name)
    except Exception as error:  # A module's own code can raise anything.
        raise UserError(
            f"{key}: cannot import {path} ({type(error).__name__}: {error}). Its module must be installed, or lie in "
            "the current folder or on PYTHONPATH."
        ) from error
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise UserError(f"{key}: {path} is no subclass of lit_dreambooth.{base.__name__}. Derive it from that.")
    return found


def named_in(entries: Sequence[SourceEntry], base: type[K]) -> type[K]:
    """Gives the subclass that the last entry for its section names, or else that class itself."""
    key = f"{base.section}.class_path"
    entry = next((entry for entry in reversed(entries) if entry.key == key and entry.node), None)
    path = entry and entry.node and entry.node.value
    if not entry or not isinstance(path, str) or scalars.is_nothing(path) or path == base.__name__:
        return base
    try:
        return _import(key, path, base)
    except UserError as error:
        entry.source.refuse(entry.name, str(error))


def add_key(parser: ArgumentParser, base: type[Keys]) -> None:
    """Call once the parser has the class's own arguments."""
    section = base.section
    known = {action.dest for action in parser._actions}
    lacking = [name for name in base.parameters_of_keys() if f"{section}.{name}" not in known]
    if lacking:
        raise UserError(
            f"{section}.class_path: the class takes no {lacking[0]}, but must take every key. Pass **kwargs on to "
            "super().__init__. To change a key's default, name that key in the signature."
        )
    parser.add_argument(
        f"--{section}.class_path",
        type=str | None,
        help=f"This subclass of {base.__name__} is used. Its arguments are keys of this section too.",
    )


def build(kind: Any, section: Namespace) -> Any:
    """Builds the class of one section alone."""
    parser = Parser()
    parser.add_class_arguments(kind, kind.section)
    return parser.instantiate(Namespace(**{kind.section: section}))[kind.section]
