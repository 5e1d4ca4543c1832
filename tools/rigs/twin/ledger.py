"""Counts the operators that each training step launches, and the places where the host waits for the device."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

_PLUMBING = (f"{Path(__file__).parent}/", f"{Path(torch.__file__).parent}/_")
"""A wait is blamed on the nearest caller outside the rig and outside torch's private modules."""


@dataclass
class Counts:
    """What one rank did from the start of a step to the start of the next."""

    step: int = 0
    """Counted from 1. Step 0 is all that comes before training."""
    operators: Counter[str] = field(default_factory=Counter)
    """Kernel launches by ATen's name. Views and allocations launch nothing, and are left out."""
    waits: Counter[str] = field(default_factory=Counter)
    """Host waits by `package/file.py:line`."""
    cards: Counter[int] = field(default_factory=Counter)
    """Kernel launches by the card's index."""


current = Counts()
listeners: list[Callable[[torch._ops.OpOverload, tuple, dict[str, Any]], None]] = []
"""Each is called before every ATen kernel, with the operator and its arguments."""
refusals: dict[str, str] = {}
"""While this holds an error's text, a host wait raises that error."""


def begin(step: int) -> Counts:
    """Starts to count for that step, and returns the counts up to now."""
    global current
    finished = current
    current = Counts(step)
    return finished


def count_operator(name: str, card: int) -> None:
    current.operators[name] += 1
    current.cards[card] += 1


def count_wait() -> None:
    if refusals:
        raise RuntimeError(next(iter(refusals.values())))
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    current.waits[f"{_short_path(frame.f_code.co_filename, frame.f_globals)}:{frame.f_lineno}"] += 1


def _short_path(filename: str, module_globals: dict[str, Any]) -> str:
    package = module_globals.get("__package__") or ""
    return str(Path(*package.split("."), Path(filename).name))
