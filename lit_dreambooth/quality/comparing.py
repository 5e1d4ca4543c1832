"""The page of `compare`: runs side by side."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from PIL.Image import Image

from lit_dreambooth.quality import page
from lit_dreambooth.quality.history import History
from lit_dreambooth.quality.scoring import SCORE

HEADING = "<h1>Runs side by side</h1>"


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


def differing_keys(runs: Sequence[Compared]) -> dict[str, list[Any]]:
    values = {key: [run.keys.get(key) for run in runs] for run in runs for key in run.keys}
    return {key: each for key, each in sorted(values.items()) if any(value != each[0] for value in each)}


def _keys(runs: Sequence[Compared]) -> Iterable[str]:
    yield "<h2>The keys that differ</h2>"
    differing = differing_keys(runs)
    if not differing:
        yield "<p>None do.</p>"
        return
    yield '<div class="wide"><table>'
    yield page.row(["", *(escape(run.title) for run in runs)], "th")
    for key, values in differing.items():
        shown = (escape(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)) for value in values)
        yield page.row([f"<b>{escape(key)}</b>", *shown])
    yield "</table></div>"


def _scores(runs: Sequence[Compared]) -> Iterable[str]:
    yield "<h2>Scores</h2>"
    scored = [run for run in runs if run.step in run.history.steps]
    for run in runs:
        if run.step not in run.history.steps:
            yield f"<p>{escape(run.title)} was not scored. <code>lit-dreambooth evaluate</code> can score it.</p>"
    if not scored:
        return
    are_alike = all(run.history.protocol == scored[0].history.protocol for run in scored)
    if not are_alike:
        yield (
            '<p class="warning">Warning: these runs were scored with other prompts, sampling or encoders, so their '
            "scores cannot be compared. Run <code>lit-dreambooth evaluate</code> on each with the same flags.</p>"
        )
    names = page.metric_names(run.history.steps[run.step] for run in scored)
    best = max(scored, key=lambda run: run.history.steps[run.step][SCORE]) if are_alike and len(scored) > 1 else None
    yield '<p>Beside each score stands the one that the model had before training.</p><div class="wide"><table>'
    yield page.row(["", *(page.MEANINGS[name] for name in names), "Its best step"], "th")
    for run in scored:
        history = run.history
        cells = page.score_cells(names, history.steps[run.step], history.steps.get(0))
        yield page.row([escape(run.title), *cells, f"{history.best:,}"], best=run is best)
    yield "</table></div>"


def build(runs: Sequence[Compared], seeds: Sequence[int]) -> bytes:
    scored = [run.history.steps[run.step] for run in runs if run.step in run.history.steps]
    parts = [
        *page.opening("Runs side by side"),
        HEADING,
        *_keys(runs),
        *_scores(runs),
        "<h2>Samples</h2><p>The images of a row have one prompt and one seed.</p>",
        *page.samples([(run.title, run.images) for run in runs], dict.fromkeys(runs[0].images, seeds)),
        *(["<h2>What the scores mean</h2>", page.explanations(page.metric_names(scored))] if scored else ()),
        "</html>",
    ]
    return "\n".join(parts).encode()
