"""`lit-dreambooth convert`: prints our config for another trainer's settings."""

import argparse
import logging
import sys

from lit_dreambooth.convert.files import KINDS, Sources

log = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lit-dreambooth convert",
        description=f"Print a config that trains the same thing as another trainer. It reads {KINDS}. Nothing is run.",
    )
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="Read the other trainer's settings from these files. A - reads a pasted command from standard input.",
    )
    sources = Sources()
    for name in dict.fromkeys(parser.parse_args(argv).files):
        sources.read(name)
    print(sources.config(), end="")
    warnings = sources.draft.warnings()
    if warnings and not sys.stdout.isatty():  # They are the config's first lines, which nobody sees in a file.
        log.warning("\n".join(warnings))
