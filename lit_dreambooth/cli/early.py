"""Shows the help, and refuses a wrong key or value, before a command spends seconds on importing torch."""

import os
from collections.abc import Sequence
from typing import Any

from lit_dreambooth.cli import subclasses
from lit_dreambooth.cli.arguments import layers
from lit_dreambooth.cli.arguments.reader import Reader
from lit_dreambooth.cli.commands import flags, parsers
from lit_dreambooth.clusters import trial
from lit_dreambooth.settings import limits, trainer
from lit_dreambooth.system import console

WITHOUT_CONFIG = ("pack", "convert")


def answer(command: str, argv: Sequence[str]) -> bool:
    """Says whether the command has nothing left to do."""
    if command in parsers.WITH_FLAGS_ALONE:
        parsers.WITH_FLAGS_ALONE[command]().parse_args(argv)
        return False
    if command in WITHOUT_CONFIG:
        if not {"-h", "--help"} & set(argv):
            flags.check(command, argv)
        return False
    if command in parsers.BY_COMMAND:
        if {"-h", "--help"} & set(argv):
            parsers.BY_COMMAND[command]().print_help()
            return True
        _, argv = parsers.BY_COMMAND[command]().parse_known_args(argv)
    elif argv and set(argv) <= {"-h", "--help"}:
        from lit_dreambooth.cli.arguments.parser import make_parser

        make_parser(command).print_help()
        return True
    if trial.JOB not in os.environ:  # A trial's arguments lack the job's config, which may name a subclass.
        _check_keys(command, argv)
    return False


def _check_keys(command: str, argv: Sequence[str]) -> None:
    """The command reads the arguments again, with Lightning's types and a subclass's keys, and gives the warnings."""
    entries = layers.entries(argv)
    unknown = tuple(f"{section}." for section in layers.SUBCLASS_SECTIONS if subclasses.entry_for(section, entries))
    reader = Reader(command, limits.HINTS | {f"trainer.{name}": Any for name in trainer.KEYS}, defaults={})
    with console.only_errors():
        # A word with no key may be the images that `inspect` is to show.
        reader.add(
            [(key, node) for key, node in entries if not key.startswith(unknown) and (key or command != "inspect")]
        )
    with reader.locating_errors():
        limits.check({setting.key: setting.value for setting in reader.settings} | reader.values)
