"""Runs a command of lit-dreambooth on the twin: PYTHONPATH=tools/rigs python -m twin [--counts] COMMAND ..."""

import argparse
import sys

import twin
from lit_dreambooth.__main__ import run
from lit_dreambooth.system import console


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m twin", description="Run lit-dreambooth on the twin device.")
    parser.add_argument("--counts", action="store_true", help="print the operators and host waits of each step of fit")
    parser.add_argument("--cards", type=int, default=4, help="how many cards the machine has (default: 4)")
    parser.add_argument("--capability", type=float, default=9.0, help="their compute capability (default: 9.0)")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a command of lit-dreambooth, and its arguments")
    options = parser.parse_args()
    if reason := twin.why_unavailable():
        parser.error(reason)
    if options.counts and options.command[:1] != ["fit"]:
        parser.error("--counts counts training steps, so it needs the command fit.")

    console.start()
    twin.start(options.cards, divmod(round(10 * options.capability), 10))
    counting = ["--trainer.callbacks+=twin.counting.CountSteps"] if options.counts else []
    return run([*options.command, *counting])


if __name__ == "__main__":
    sys.exit(main())
