"""Types for the commands' own numeric flags. Nothing heavy is imported, so that any command may use them."""

import argparse
from collections.abc import Callable, Sequence

from lit_dreambooth.cli.arguments.own_flags import OwnFlags


def between(low: int, high: int) -> Callable[[str], int]:
    """Gives an argparse type for a whole number from `low` to `high`."""

    def whole_number(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"it must be at least {low:,} and at most {high:,}")
        return int(text)

    return whole_number


def number_between(low: float, high: float) -> Callable[[str], float]:
    """Gives an argparse type for any number from `low` to `high`."""

    def number(text: str) -> float:
        if not low <= float(text) <= high:
            raise argparse.ArgumentTypeError(f"it must be at least {low:,} and at most {high:,}")
        return float(text)

    return number


_MOST_IMAGES = 10_000
_LARGEST_SEED = 2**63 - 1 - _MOST_IMAGES
"""Each image takes the next seed, and the last must still fit in 64 bits."""

_SAMPLING: dict[str, Callable[[str], float]] = {
    "--count": between(1, _MOST_IMAGES),
    "--seed": between(0, _LARGEST_SEED),
    "--steps": between(1, 1000),
    "--guidance_scale": number_between(0, 1000),
    "--size": between(8, 16_384),
    "--lora_scale": number_between(-100, 100),
}
TYPES: dict[str, dict[str, Callable[[str], float]]] = {
    "doctor": {"--device_count": between(1, 100_000)},
    "inspect": {"--sheet_images": between(0, 1000)},
    "pack": {
        "--shard_size": between(1, 10_000_000),
        "--workers": between(1, 1024),
        "--max_skipped_share": number_between(0, 1),
    },
    "export": {"--rank": between(1, 8192)},
    "prepare": {"--background": number_between(0, 1)},
    "generate": _SAMPLING,
    "compare": _SAMPLING,
    "sbatch": {"--count": between(1, 100_000), "--at_once": between(1, 100_000)},
    "ray": {"--restarts": between(0, 10_000)},
}
"""This gives the type of each flag that takes plain numbers, by command."""


def check(command: str, argv: Sequence[str]) -> None:
    """Refuses a number that is out of range, before the command spends seconds on its imports."""
    parser = OwnFlags(command, "")
    for flag, kind in TYPES.get(command, {}).items():
        parser.add_argument(flag, type=kind, nargs=2 if flag == "--size" else None)
    parser.parse_known_args(argv)
