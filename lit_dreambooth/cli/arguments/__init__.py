"""From what the user typed, in files, flags and variables, to a config.

`layers` finds each key that was set, `values` reads it by its type, and `reader` stacks the results.
"""

from typing import TYPE_CHECKING, Any

from lit_dreambooth.cli.arguments.configs import CONFIG_VARIABLE, TEXT_KEYS, find_config, normalise
from lit_dreambooth.cli.arguments.own_flags import OwnFlags, at_least

if TYPE_CHECKING:
    from lit_dreambooth.cli.arguments.parser import UNKNOWN_KEY, Parser

__all__ = [
    "CONFIG_VARIABLE",
    "TEXT_KEYS",
    "UNKNOWN_KEY",
    "OwnFlags",
    "Parser",
    "at_least",
    "find_config",
    "normalise",
]


def __getattr__(name: str) -> Any:
    """The parser needs Lightning, which takes seconds to import, and `early` must answer before that."""
    if name not in ("Parser", "UNKNOWN_KEY"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lit_dreambooth.cli.arguments import parser

    return getattr(parser, name)
