"""`model.class_path` and `data.class_path`. A subclass's keys stay flat, beside the package's own."""

import inspect
import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any, get_type_hints

import lit_dreambooth
from lit_dreambooth.cli.arguments import scalars
from lit_dreambooth.cli.arguments.layers import Entry
from lit_dreambooth.cli.arguments.sources import Node
from lit_dreambooth.errors import UserError
from lit_dreambooth.settings.keys import Keys

BASES = {"model": "DreamBooth", "data": "DreamBoothDataModule"}


def entry_for(section: str, entries: Sequence[Entry]) -> Node | None:
    """Gives the class path that holds for the section, if that may be a subclass's."""
    node = dict(entries).get(f"{section}.class_path")
    if node is None or not node.is_text or scalars.is_nothing(node) or node.text == BASES[section]:
        return None
    return node


def named_in(section: str, entries: Sequence[Entry]) -> type[Keys] | None:
    node = entry_for(section, entries)
    if node is None:
        return None
    key = f"{section}.class_path"
    module, _, name = node.text.rpartition(".")
    if not module:
        node.refuse(f"{key} is {name}, but must name the class's module too, as in my_file.{name}.")
    if os.getcwd() not in sys.path:  # An installed command does not look in the current folder, as `python` does.
        sys.path.append(os.getcwd())
    try:
        found: type[Keys] = getattr(import_module(module), name)
    except Exception as error:  # A module's own code can raise anything.
        problem = f"{key}: cannot import {node.text} ({type(error).__name__}: {error})."
        fix = "Its module must be installed, or lie in the current folder or on PYTHONPATH."
        raise UserError(node.says(f"{problem} {fix}")) from error
    if not (inspect.isclass(found) and issubclass(found, getattr(lit_dreambooth, BASES[section]))):
        node.refuse(f"{key}: {node.text} is no subclass of lit_dreambooth.{BASES[section]}. Derive it from that.")
    return found


def hints_of(kind: type[Keys], keys: Collection[str]) -> dict[str, Any]:
    """Gives the types that a class states. `keys` are those that jsonargparse has found in the signatures."""
    for name in kind.own_hints():
        if name != "return" and f"{kind.section}.{name}" not in keys:
            raise UserError(
                f"{kind.section}.class_path: the class takes no {name}, but must take every key. Pass **kwargs on to "
                "super().__init__. To change a key's default, name that key in the signature."
            )
    hints: dict[str, Any] = {}
    for owner in reversed(kind.__mro__):
        constructor = inspect.unwrap(owner.__init__)  # type: ignore[misc]
        for name, annotation in getattr(constructor, "__annotations__", {}).items():
            with suppress(NameError):  # A type that is imported for type checkers alone is left to jsonargparse.
                hints |= get_type_hints(SimpleNamespace(__annotations__={name: annotation}), constructor.__globals__)
    return {f"{kind.section}.{name}": hint for name, hint in hints.items()}
