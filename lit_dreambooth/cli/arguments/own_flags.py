"""The parser for a command's own flags."""

import argparse
from typing import Any, NoReturn

from lit_dreambooth.errors import UserError


class _Once(argparse.Action):
    """Stores a flag's value. argparse's own action drops all but the last in silence."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        if vars(namespace).setdefault("given", {}).setdefault(self.dest, values) != values:
            parser.error(f"{flag} is given twice, and takes one value. Run the command once for each")
        setattr(namespace, self.dest, values)


def refuse_repeats(parser: argparse.ArgumentParser) -> None:
    parser.register("action", None, _Once)


class OwnFlags(argparse.ArgumentParser):
    """A command's own flags. `parse_known_args` leaves the config's for `DreamBoothCLI`."""

    def __init__(self, command: str, description: str, takes_config: bool = True) -> None:
        if takes_config:
            description += " It also takes the arguments of `fit`: [--config FILE]... [--key value]..."
        super().__init__(prog=f"lit-dreambooth {command}", description=description, allow_abbrev=False)
        refuse_repeats(self)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def add_run_flags(parser: argparse.ArgumentParser, run_help: str = "This is a run's folder.") -> None:
    parser.add_argument("run", metavar="RUN", help=run_help)
    parser.add_argument(
        "--checkpoint", default="last", metavar="best|last|STEP", help="Use this checkpoint (default: last)."
    )
    parser.add_argument("--ema", action="store_true", help="Take the moving average of the weights.")
