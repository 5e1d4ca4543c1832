"""The ratio of two contestants' times, with its 95% confidence interval."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

STUDENTS_T = {1: 12.71, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262, 10: 2.228}
STUDENTS_T |= {12: 2.179, 15: 2.131, 20: 2.086, 30: 2.042, 60: 2.0}
"""The 97.5% quantile by degrees of freedom. Between two entries, the larger quantile is taken."""


@dataclass(frozen=True)
class Ratio:
    value: float
    margin: float
    """The interval reaches from the value over 1 + margin to the value times that. After one round it is infinite."""

    @classmethod
    def of(cls, theirs: Sequence[float], ours: Sequence[float]) -> "Ratio":
        """The times of a round are a pair, so a slow spell of the machine cancels out. This is the delta method."""
        value = sum(theirs) / sum(ours)
        rounds = len(ours)
        if rounds < 2:
            return cls(value, math.inf)
        residuals = [their - value * our for their, our in zip(theirs, ours, strict=True)]
        error_of_logarithm = statistics.stdev(residuals) / math.sqrt(rounds) / statistics.mean(theirs)
        quantile = STUDENTS_T[max(degrees for degrees in STUDENTS_T if degrees < rounds)]
        return cls(value, math.expm1(quantile * error_of_logarithm))

    @property
    def low(self) -> float:
        return self.value / (1 + self.margin)

    @property
    def high(self) -> float:
        return self.value * (1 + self.margin)

    def verdict(self, target: float) -> str:
        """Says whether the ratio is at least the target."""
        if self.low >= target:
            return "met"
        return "missed" if self.high < target else "undecided"

    def __str__(self) -> str:
        if math.isinf(self.margin):
            return f"{self.value:.2f} (no interval)"
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"
