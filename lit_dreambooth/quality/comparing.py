"""The page of `compare`: runs side by side."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from lit_dreambooth.quality import page
from lit_dreambooth.quality.history import History
from lit_dreambooth.quality.scoring import SCORE

HEADING = "<h1>Runs side by side</h1>"
"""`compare` replaces only a file that has this near its start."""


@dataclass(frozen=True)
class Compared:
    name: str
    step: int
    keys: Mapping[str, Any]
    """These decided what was trained, and how it is sampled here."""
    history: History
    images: Mapping[str, Sequence[Image]]

    @property
    def title(self) -> str:
        return f"{self.name}, step {self.step:,}"

    @property
    def scores(self) -> Mapping[str, float]:
        """It is empty for a step that was not scored."""
        return self.history.steps.get(self.step, {})


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def build(runs: Sequence[Compared], seeds: Sequence[int]) -> bytes:
    differing = {}
    for key in sorted({key for run in runs for key in run.keys}):
        values = [run.keys.get(key) for run in runs]
        if any(value != values[0] for value in values):
            differing[key] = [_as_text(value) for value in values]

    scored = [run for run in runs if run.scores]
    are_alike = all(run.history.protocol == scored[0].history.protocol for run in scored)
    best = None
    if are_alike and len(scored) > 1:
        best = max(scored, key=lambda run: run.scores[SCORE])
    return page.render(
        "compare.html",
        HEADING=HEADING,
        runs=runs,
        differing=differing,
        scored=scored,
        are_alike=are_alike,
        best=best,
        columns=[(run.title, run.images) for run in runs],
        seeds=seeds,
    )
