"""report.html: a run's photos, scores, samples and curves."""

import csv
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from PIL import Image

from lit_dreambooth.quality import grid, page
from lit_dreambooth.quality.edits import Edit, references_of
from lit_dreambooth.quality.history import History
from lit_dreambooth.run import METRICS, MODEL, SAMPLES, Run
from lit_dreambooth.run.names import grid_file

MOST_COLUMNS = 12
MOST_POINTS = 200
# A curve is drawn within this box of its SVG, whose y runs downwards.
_PLOT_LEFT = 50
_PLOT_WIDTH = 220
_PLOT_BOTTOM = 130
_PLOT_HEIGHT = 100


class _Curve(NamedTuple):
    title: str
    line: str
    low: str
    high: str
    first_step: int
    last_step: int


def _number(value: float) -> str:
    """Writes a number short enough for the margin beside an axis."""
    return f"{value:.1e}" if 0 < abs(value) < 0.01 else f"{value:.3g}"


def _curve(title: str, points: Sequence[tuple[float, float]]) -> _Curve:
    steps, values = zip(*points, strict=True)
    low = min(values)
    high = max(values)
    step_range = steps[-1] - steps[0] or 1
    value_range = high - low or 1
    places = []
    for step, value in points:
        x = _PLOT_LEFT + _PLOT_WIDTH * (step - steps[0]) / step_range
        y = _PLOT_BOTTOM - _PLOT_HEIGHT * (value - low) / value_range
        places.append(f"{x:.1f},{y:.1f}")
    return _Curve(title, " ".join(places), _number(low), _number(high), round(steps[0]), round(steps[-1]))


def _training_curves(run: Run) -> Iterable[_Curve]:
    rows = list(csv.DictReader((run.read(METRICS) or b"").decode().splitlines()))
    if not rows:
        return
    # A step's loss is noisy, so a point is the mean of up to 10 steps even where there is room for all.
    smoothing = min(10, len(rows) // 10)
    span = max(math.ceil(len(rows) / MOST_POINTS), smoothing)
    chunks = [rows[start : start + span] for start in range(0, len(rows), span)]
    for column in ("train/loss", "train/lr"):
        points = []
        for chunk in chunks:
            mean = sum(float(row[column]) for row in chunk) / len(chunk)
            points.append((float(chunk[-1]["step"]), mean))
        yield _curve(f"{column}, mean of {span} steps" if span > 1 else column, points)


def _score_curves(history: History) -> Iterable[_Curve]:
    for name, title in page.MEANINGS.items():
        points = [(step, values[name]) for step, values in sorted(history.steps.items()) if name in values]
        if points:
            yield _curve(title, points)


def _steps_to_show(run: Run, stem: str, best: int | None) -> list[int]:
    """Picks evenly spaced steps among those that have a grid, and adds the last and the best."""
    matches = (re.fullmatch(rf"{stem}-(\d+)\.png", name) for name in run.names(SAMPLES))
    steps = [int(found[1]) for found in matches if found]
    if not steps:
        return []
    stride = math.ceil(len(steps) / MOST_COLUMNS)
    shown = {*steps[::stride], steps[-1]}
    if best in steps:
        shown.add(best)
    return sorted(shown)


def _step_title(step: int, best: int | None) -> str:
    if step == 0:
        return "Before training"
    return f"Step {step:,} (best)" if step == best else f"Step {step:,}"


def drawn(run: Run, stem: str, step: int, title: str, images: grid.Rows, edits: Mapping[str, Edit]) -> bytes:
    """Gives a step's grid. Its edits are shown with their references, and with the images of the run's first grid."""
    first = run.read(grid_file(stem, 0)) if edits and step else None
    before = grid.images_of(first) if first and grid.is_whole(first) else {}
    return grid.grid(title, images, references_of(edits), before)


def _columns(run: Run, stem: str, best: int | None) -> list[page.Column]:
    pngs = {step: run.read(grid_file(stem, step)) or b"" for step in _steps_to_show(run, stem, best)}
    pngs = {step: png for step, png in pngs.items() if grid.is_whole(png)}
    columns: list[page.Column] = [(_step_title(step, best), grid.images_of(png)) for step, png in pngs.items()]
    references = {name: [strip] for png in pngs.values() for name, strip in grid.strips(png, "references").items()}
    return [("Reference", references), *columns] if references else columns


def build(
    run: Run,
    step: int,
    photos: Sequence[tuple[str, Image.Image]],
    seconds: Mapping[str, float],
    warnings: Sequence[str] = (),
) -> bytes:
    """Returns the page. `photos` come with their captions, and `seconds` are by activity."""
    history = History.read(run)
    subjects: dict[str, History] = {}
    for scored_step, scores_by_subject in history.subjects.items():
        for subject, scores in scores_by_subject.items():
            subjects.setdefault(subject, History()).add(scored_step, scores)
    return page.render(
        "report.html",
        MODEL=MODEL,
        name=run.name,
        step=step,
        warnings=[*warnings, *history.warnings(run.name)],
        photos=photos,
        history=history,
        subjects=subjects,
        step_title=_step_title,
        scored=_columns(run, "validation", history.best),
        samples=_columns(run, "step", history.best),
        curves=[*_training_curves(run), *_score_curves(history)],
        seconds=seconds,
    )
