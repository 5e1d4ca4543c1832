"""report.html: one file that opens offline, and runs no script."""

import base64
import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from PIL import Image

from lit_dreambooth.quality import grid
from lit_dreambooth.quality.history import History
from lit_dreambooth.quality.scoring import SCORE
from lit_dreambooth.run import METRICS, MODEL, SAMPLES, Run
from lit_dreambooth.run.names import grid_file

MOST_COLUMNS = 12
MOST_POINTS = 200
_PHOTO_PIXELS = 256
_SAMPLE_PIXELS = 400
_BAR_PIXELS = 400
# A curve is drawn within this box of its SVG, whose y runs downwards.
_PLOT_LEFT = 50
_PLOT_WIDTH = 220
_PLOT_BOTTOM = 130
_PLOT_HEIGHT = 100
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; max-width: 1200px; padding: 0 1em; color: #1d2330 }
h2 { margin-top: 1.8em } code { background: #eef1f6; padding: .15em .4em; overflow-wrap: anywhere }
.row { display: flex; gap: 10px; flex-wrap: wrap } .wide { overflow-x: auto }
figure { margin: 0; width: 128px; font-size: 12px; overflow-wrap: anywhere } figure img { width: 128px }
table { border-collapse: collapse } td, th { padding: 4px 8px; text-align: left; vertical-align: top }
.best { background: #e3f5e6 } .prompt { width: 11em; min-width: 8em; font-weight: normal; overflow-wrap: anywhere }
.warning { background: #fff3d6; padding: .5em .8em }
.bar { background: #2f6fdb; height: 1em } svg text { font-size: 11px; fill: #555 }
"""
MEANINGS = {
    SCORE: "val/score",
    "dino": "DINO (likeness)",
    "clip_i": "CLIP-I (likeness)",
    "clip_t": "CLIP-T (prompt)",
    "pres": "PRES (class drift)",
    "div": "DIV (variety)",
    "copy": "Copying",
    "loss": "Held-out loss",
}


def _picture(image: Image.Image, most: int, text: str) -> str:
    image = image.convert("RGB")
    image.thumbnail((most, most))
    data = io.BytesIO()
    image.save(data, "JPEG", quality=90)
    return f'<img alt="{escape(text)}" src="data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}">'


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


def _row(cells: Iterable[str], tag: str = "td", best: bool = False) -> str:
    opening = '<tr class="best">' if best else "<tr>"
    return opening + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"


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


def _samples(run: Run, stem: str, best: int | None) -> Iterable[str]:
    """Yields a table with a row for each prompt, and a column for each step."""
    pngs = {step: run.read(grid_file(stem, step)) or b"" for step in _steps_to_show(run, stem, best)}
    columns = {step: grid.strips(png) for step, png in pngs.items() if grid.is_whole(png)}
    if not columns:
        return
    yield '<div class="wide"><table>'
    titles = [f"Step {step:,} (best)" if step == best else f"Step {step:,}" for step in columns]
    yield _row(["", *titles], "th")
    prompts = dict.fromkeys(prompt for strips in columns.values() for prompt in strips)
    for prompt in prompts:
        cells = ""
        for strips in columns.values():
            picture = _picture(strips[prompt], _SAMPLE_PIXELS, prompt) if prompt in strips else ""
            cells += f"<td>{picture}</td>"
        yield f'<tr><th class="prompt">{escape(prompt)}</th>{cells}</tr>'
    yield "</table></div>"


def _scores(history: History) -> Iterable[str]:
    names = [name for name in MEANINGS if any(name in values for values in history.steps.values())]
    encoders = history.protocol.get("encoders", {})
    yield "<h2>Scores</h2><table>"
    titles = [f"{MEANINGS[name]}<br><small>{escape(encoders.get(name, ''))}</small>" for name in names]
    yield _row(["Step", *titles], "th")
    for step, values in sorted(history.steps.items()):
        cells = [f"{values[name]:.3f}" if name in values else "" for name in names]
        yield _row([f"{step:,}", *cells], best=step == history.best)
    yield "</table>"


def _figure(caption: str, photo: Image.Image) -> str:
    return f"<figure>{_picture(photo, _PHOTO_PIXELS, caption)}<figcaption>{escape(caption)}</figcaption></figure>"


def _time_rows(seconds: Mapping[str, float]) -> Iterable[str]:
    total = sum(seconds.values()) or 1
    for activity, spent in seconds.items():
        bar = f'<div class="bar" style="width:{_BAR_PIXELS * spent / total:.0f}px"></div>'
        yield _row([escape(activity), f"{spent:,.1f} s", bar])


def _advice(run: Run, history: History, step: int) -> str:
    place = escape(run.name)
    if history.best is None:
        return f"Use the last checkpoint, step {step:,}: <code>{place}/{MODEL}</code>. Set validation.every for scores."
    verb = "The best scored checkpoint is that" if history.is_below_base else "Use the checkpoint"
    return (
        f"{verb} of <b>step {history.best:,}</b>, with val/score {history.steps[history.best][SCORE]:.3f}: "
        f"<code>lit-dreambooth export {place} --checkpoint best --format diffusers --out best</code>"
    )


def build(run: Run, step: int, photos: Sequence[tuple[str, Image.Image]], seconds: Mapping[str, float]) -> bytes:
    """Returns the page. `photos` come with their captions, and `seconds` are by activity."""
    history = History.read(run)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        f"<title>{escape(run.name)}</title><style>{STYLE}</style>",
        f"<h1>{escape(run.name.rpartition('/')[2])}, at step {step:,}</h1>",
        *(f'<p class="warning">Warning: {escape(warning)}</p>' for warning in history.warnings(run.name)),
        f"<p>{_advice(run, history, step)}</p>",
        '<h2>Training photos</h2><div class="row">',
        *(_figure(caption, photo) for caption, photo in photos),
        "</div><h2>The same prompts and seeds at each checkpoint</h2>",
        *_samples(run, "validation", history.best),
        *_samples(run, "step", history.best),
        *(_scores(history) if history.steps else ()),
        '<h2>Curves</h2><div class="row">',
        *_training_curves(run),
        *_score_curves(history),
        "</div><h2>Where the time went</h2><table>",
        *_time_rows(seconds),
        "</table></html>",
    ]
    return "\n".join(parts).encode()
