"""The parser for a command's own flags."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from lit_dreambooth.errors import UserError


class OwnFlags(argparse.ArgumentParser):
    """A command's own flags. `parse_known_args` leaves the config's for `Parser`."""

    def __init__(self, command: str, description: str, takes_config: bool = True) -> None:
        if takes_config:
            description += " It also takes the arguments of `fit`: [--config FILE]... [--key value]..."
        super().__init__(prog=f"lit-dreambooth {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def at_least(low: int) -> Callable[[str], int]:
    """Gives an argparse type with no upper limit. Our own flags have theirs in `commands.flags.TYPES`."""

    def whole_number(text: str) -> int:
        if int(text) < low:
            raise argparse.ArgumentTypeError(f"it must be at least {low}")
        return int(text)

    return whole_number


def add_run_flags(parser: argparse.ArgumentParser, run_help: str = "This is a run's folder.") -> None:
    parser.add_argument("run", metavar="RUN", help=run_help)
    parser.add_argument(
        "--checkpoint", default="last", metavar="best|last|STEP", help="Use this checkpoint (default: last)."
    )
    parser.add_argument("--ema", action="store_true", help="Take the moving average of the weights.")
