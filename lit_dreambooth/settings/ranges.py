"""The least and the most that a numeric key may be. Its type states that, as in `Annotated[int, Range(1, 8)]`.

jsonargparse's restricted types would put their subclasses of int and float into checkpoints, and mypy cannot read them.
"""

from dataclasses import dataclass
from typing import Any, get_type_hints

from lit_dreambooth.errors import UserError

NEVER = 10**12
"""The most for a key that people set very high to mean never, and that costs no more when it is high."""


def _shown(number: float) -> str:
    return f"{number:,}" if isinstance(number, int) else f"{number:g}"


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    excludes_low: bool = False
    excludes_high: bool = False
    also: int | None = None
    """A value outside the range that has a meaning of its own."""

    def __contains__(self, value: float) -> bool:
        is_high_enough = value > self.low if self.excludes_low else value >= self.low
        is_low_enough = value < self.high if self.excludes_high else value <= self.high
        return (is_high_enough and is_low_enough) or value == self.also

    def __str__(self) -> str:
        low = "above" if self.excludes_low else "at least"
        high = "below" if self.excludes_high else "at most"
        other = "" if self.also is None else f", or {self.also}"
        return f"{low} {_shown(self.low)} and {high} {_shown(self.high)}{other}"

    __repr__ = __str__  # jsonargparse's help shows a key's type, and so this.


SAMPLING_STEPS = Range(1, 1000)
GUIDANCE = Range(0, 1000)
LEARNING_RATE = Range(0, 1e30)
STEPS = Range(1, NEVER)
BATCH = Range(1, 65_536)
PIXELS = Range(1, 16_384)
SHARE_BELOW_ONE = Range(0, 1, excludes_high=True)


def check(key: str, value: object, allowed: Range) -> None:
    """Refuses a number that is out of range. A key such as trainer.devices may hold its number as a text."""
    if isinstance(value, str) and value.isdecimal():
        value = float(value) if len(value) > 20 else int(value)
    if isinstance(value, int | float) and value not in allowed:
        raise UserError(f"{key} is {value}, but must be {allowed}.")


def stated_by(owner: Any) -> dict[str, Range]:
    """Gives the ranges that a function's parameters or a dataclass's fields state."""
    hints = get_type_hints(owner, include_extras=True)
    notes = [(name, note) for name, hint in hints.items() for note in getattr(hint, "__metadata__", ())]
    return {name: note for name, note in notes if isinstance(note, Range)}
