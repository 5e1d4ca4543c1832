"""report.html: a run's photos, scores, samples and curves."""

import csv
import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from PIL import Image

from lit_dreambooth.quality import grid, page
from lit_dreambooth.quality.history import History
from lit_dreambooth.quality.page import MEANINGS
from lit_dreambooth.quality.scoring import SCORE
from lit_dreambooth.run import METRICS, MODEL, SAMPLES, Run
from lit_dreambooth.run.names import grid_file

MOST_COLUMNS = 12
MOST_POINTS = 200
_BAR_PIXELS = 400
# A curve is drawn within this box of its SVG, whose y runs downwards.
_PLOT_LEFT = 50
_PLOT_WIDTH = 220
_PLOT_BOTTOM = 130
_PLOT_HEIGHT = 100


def _number(value: float) -> str:
    """Writes a number short enough for the margin beside an axis."""
    return f"{value:.1e}" if 0 < abs(value) < 0.01 else f"{value:.3g}"


def _curve(title: str, points: Sequence[tuple[float, float]]) -> str:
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
    return (
        '<svg width="285" height="160" role="img"><path d="M50 24V136H274" fill="none" stroke="#bbb"/>'
        f'<polyline points="{" ".join(places)}" fill="none" stroke="#2f6fdb" stroke-width="1.5"/>'
        f'<text x="50" y="14">{escape(title)}</text>'
        f'<text x="0" y="34">{_number(high)}</text>'
        f'<text x="0" y="134">{_number(low)}</text>'
        f'<text x="50" y="150">step {steps[0]:.0f}</text>'
        f'<text x="274" y="150" text-anchor="end">{steps[-1]:.0f}</text></svg>'
    )


def _training_curves(run: Run) -> Iterable[str]:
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


def _score_curves(history: History) -> Iterable[str]:
    for name, title in MEANINGS.items():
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


def _step_title(step: int, best: int | None = None) -> str:
    if step == 0:
        return "Before training"
    return f"Step {step:,} (best)" if step == best else f"Step {step:,}"


def _samples(run: Run, stem: str, heading: str, best: int | None) -> Iterable[str]:
    """Yields a table with a row for each prompt, and a column for each step."""
    pngs = {step: run.read(grid_file(stem, step)) or b"" for step in _steps_to_show(run, stem, best)}
    columns = [(_step_title(step, best), grid.images_of(png)) for step, png in pngs.items() if grid.is_whole(png)]
    if columns:
        yield f"<h2>{heading}</h2><p>The images of a row have one prompt and one seed.</p>"
        yield from page.samples(columns)


def _score_table(steps: Mapping[int, Mapping[str, float]], encoders: Mapping[str, str]) -> Iterable[str]:
    names = page.metric_names(steps.values())
    best = max((step for step in steps if step), key=lambda step: steps[step][SCORE], default=None)
    titles = [
        f"{MEANINGS[name]}<br><small>{escape(encoders.get(name, '').rpartition('/')[2])}</small>" for name in names
    ]
    yield '<div class="wide"><table>'
    yield page.row(["", *titles], "th")
    for step, values in sorted(steps.items()):
        cells = page.score_cells(names, values, steps.get(0) if step else None)
        yield page.row([_step_title(step, best), *cells], best=step == best)
    yield "</table></div>"


def _scores(history: History) -> Iterable[str]:
    encoders = history.protocol.get("encoders", {})
    yield "<h2>Scores</h2><p>Beside each score stands the one that the model had before training.</p>"
    yield from _score_table(history.steps, encoders)
    for name in dict.fromkeys(name for each in history.subjects.values() for name in each):
        yield f"<h3>Subject: {escape(name)}</h3>"
        yield from _score_table({step: each[name] for step, each in history.subjects.items() if name in each}, {})
    yield "<h3>What the scores mean</h3>"
    yield page.explanations(page.metric_names(history.steps.values()))


def _time_rows(seconds: Mapping[str, float]) -> Iterable[str]:
    total = sum(seconds.values()) or 1
    for activity, spent in seconds.items():
        bar = f'<div class="bar" style="width:{_BAR_PIXELS * spent / total:.0f}px"></div>'
        yield page.row([escape(activity), f"{spent:,.1f} s", bar])


def _advice(run: Run, history: History, step: int) -> str:
    place = escape(run.name)
    if history.best is None:
        return f"Use the last checkpoint, step {step:,}: <code>{place}/{MODEL}</code>. Set validation.every for scores."
    quoted = escape(shlex.quote(run.name))
    verb = "The best scored checkpoint is that" if history.is_below_base else "Use the checkpoint"
    return (
        f"{verb} of <b>step {history.best:,}</b>, with val/score {history.steps[history.best][SCORE]:.3f}: "
        f"<code>lit-dreambooth export {quoted} --checkpoint best --format diffusers --out best</code>"
    )


def build(
    run: Run,
    step: int,
    photos: Sequence[tuple[str, Image.Image]],
    seconds: Mapping[str, float],
    warnings: Sequence[str] = (),
) -> bytes:
    """Returns the page. `photos` come with their captions, and `seconds` are by activity."""
    history = History.read(run)
    warnings = [*warnings, *history.warnings(run.name)]
    parts = [
        *page.opening(run.name),
        f"<h1>{escape(run.name.rpartition('/')[2])}, at step {step:,}</h1>",
        *(f'<p class="warning">Warning: {escape(warning)}</p>' for warning in warnings),
        f"<p>{_advice(run, history, step)}</p>",
        '<h2>Training photos</h2><div class="row">',
        *(page.figure(photo, caption) for caption, photo in photos),
        "</div>",
        *(_scores(history) if history.steps else ()),
        *_samples(run, "validation", "The images that were scored", history.best),
        *_samples(run, "step", "Samples", history.best),
        '<h2>Curves</h2><div class="row">',
        *_training_curves(run),
        *_score_curves(history),
        "</div><h2>Where the time went</h2><table>",
        *_time_rows(seconds),
        "</table></html>",
    ]
    return "\n".join(parts).encode()
