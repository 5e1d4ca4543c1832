"""The runs that a fork came from, as far as they are still there."""

from typing import Any, NamedTuple

from lit_dreambooth.errors import UserError
from lit_dreambooth.run import Run, checkpoint

MOST_ANCESTORS = 8


def title_of(run: Run) -> str:
    return run.location.rstrip("/").rpartition("/")[2]


class Ancestor(NamedTuple):
    run: Run
    step: int
    """The next run began from this step of it."""
    is_there: bool

    @property
    def title(self) -> str:
        return title_of(self.run)


def ancestors(origin: dict[str, Any] | None) -> list[Ancestor]:
    """`origin` is what a checkpoint notes of `start_from`. The oldest comes first."""
    found: list[Ancestor] = []
    while origin and len(found) < MOST_ANCESTORS:
        run = Run(origin["run"], "start_from")
        try:
            saved = next(checkpoint.readable(run), None)
        except (OSError, UserError):
            saved = None
        found.insert(0, Ancestor(run, origin["step"], saved is not None))
        origin = saved.manifest.get("start_from") if saved else None
    return found
