"""`lit-dreambooth convert`: prints our config for another trainer's settings."""

import argparse

from lit_dreambooth.convert.files import KINDS, Sources


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lit-dreambooth convert",
        description=f"Print a config that trains the same thing as {KINDS}. Nothing is run.",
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
