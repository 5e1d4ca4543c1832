"""The page of `compare`: runs side by side."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lit_dreambooth.quality import page
from lit_dreambooth.quality.evaluations import Evaluated
from lit_dreambooth.quality.history import History
from lit_dreambooth.quality.scoring import SCORE
from lit_dreambooth.run import changes

HEADING = "<h1>Runs side by side</h1>"
"""`compare` replaces only a file that has this near its start."""


@dataclass(frozen=True)
class Compared:
    name: str
    step: int
    keys: Mapping[str, Any]
    """These decided what was trained, and how it is sampled here."""
    history: History
    pictures: Mapping[str, Sequence[page.Picture]]
    manifest: Mapping[str, Any]
    evaluated: Sequence[Evaluated]

    @property
    def title(self) -> str:
        return f"{self.name}, step {self.step:,}"

    @property
    def scores(self) -> Mapping[str, float]:
        """It is empty for a step that was not scored."""
        return self.history.steps.get(self.step, {})


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def differing(keys_of_runs: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Gives each run's value of the keys that are not the same for all."""
    found = {}
    for key in sorted({key for keys in keys_of_runs for key in keys}):
        values = [keys.get(key) for keys in keys_of_runs]
        if any(value != values[0] for value in values):
            found[key] = [_as_text(value) for value in values]
    return found


@dataclass(frozen=True)
class Ranking:
    """Its lists have an item for each run, the best first."""

    metric: str
    names: list[str]
    values: list[float]
    differing: dict[str, list[str]]

    def lines(self) -> list[str]:
        lines = [f"Ranked by {self.metric}:"]
        for place, (name, value) in enumerate(zip(self.names, self.values, strict=True)):
            keys = ", ".join(f"{key} {values[place]}" for key, values in self.differing.items())
            lines.append(f"{place + 1:>4}. {name}  {value:.4g}  {keys}")
        return lines


def _data_difference(first: Mapping[str, Any], other: Mapping[str, Any]) -> str:
    """Takes two checkpoints' manifests. It is empty where they trained on the same."""
    said = []
    if first.get("instance_data") != other.get("instance_data"):
        then, now = (manifest.get("instance_files") for manifest in (first, other))
        each = changes.between(then, now) if then and now else []
        said.append(changes.in_short(each) or "the images, their captions, masks, references or repeats differ")
    if first.get("class_data") != other.get("class_data"):
        said.append("the class images differ")
    return "; ".join(said)


def _by_protocol(runs: Sequence[Compared]) -> list[tuple[dict[str, Any], dict[str, dict[str, float]]]]:
    groups: dict[str, tuple[dict[str, Any], dict[str, dict[str, float]]]] = {}
    for run in runs:
        for protocol, scores in run.evaluated:
            groups.setdefault(json.dumps(protocol, sort_keys=True), (protocol, {}))[1][run.title] = scores
    return list(groups.values())


def build(runs: Sequence[Compared], seeds: Sequence[int], ranking: Ranking | None = None) -> bytes:
    scored = [run for run in runs if run.scores]
    are_alike = all(run.history.protocol == scored[0].history.protocol for run in scored)
    best = None
    if are_alike and len(scored) > 1:
        best = max(scored, key=lambda run: run.scores[SCORE])
    return page.render(
        "compare.html",
        HEADING=HEADING,
        runs=runs,
        ranking=ranking,
        differing=differing([run.keys for run in runs]),
        scored=scored,
        are_alike=are_alike,
        best=best,
        columns=[page.Column(run.title, run.pictures) for run in runs],
        data_differences={run.title: how for run in runs if (how := _data_difference(runs[0].manifest, run.manifest))},
        evaluated=_by_protocol(runs),
        all_scores=[*(run.scores for run in scored), *(one.scores for run in runs for one in run.evaluated)],
        seeds=seeds,
    )
