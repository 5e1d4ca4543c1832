"""What opens and samples, but would train something that the user cannot have meant."""

from typing import NamedTuple


class Doubt(NamedTuple):
    """It refuses a new run. A run that has begun goes on, and is warned of it."""

    cause: str
    fix: str
    needs_new_run: bool = True
    """A run that has begun cannot take the fix."""

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"
