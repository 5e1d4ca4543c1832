"""report.html: a run's photos, scores, samples and curves."""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from PIL import Image

from lit_dreambooth.data.images import marks
from lit_dreambooth.quality import grid, lineage, page
from lit_dreambooth.quality.edits import Edit, references_of
from lit_dreambooth.quality.history import History
from lit_dreambooth.run import METRICS, MODEL, SAMPLES, Run, names
from lit_dreambooth.run.names import COMFYUI_FILE, KOHYA_FILE, grid_file

MOST_COLUMNS = 12
MOST_POINTS = 200
# A curve is drawn within this box of its SVG, whose y runs downwards.
_PLOT_LEFT = 50
_PLOT_WIDTH = 220
_PLOT_BOTTOM = 130
_PLOT_HEIGHT = 100


State = Literal["running", "stopped", "failed", "finished"]
REFRESH_SECONDS = 30


class Facts(NamedTuple):
    """What the page says beside that which is in the run's folder."""

    step: int
    seconds: Mapping[str, float]
    """These are by activity."""
    warnings: Sequence[str] = ()
    state: State = "finished"
    origin: dict[str, Any] | None = None
    changes: Sequence[Mapping[str, Any]] = ()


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


def _training_curves(parts: Sequence[tuple[Run, int]]) -> Iterable[_Curve]:
    """Each run counts up to its step, and the next goes on from there."""
    rows = []
    before = 0
    for run, last in parts:
        own = csv.DictReader((run.read(METRICS) or b"").decode().splitlines())
        rows += [row | {"step": before + int(row["step"])} for row in own if int(row["step"]) <= last]
        before += last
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


def _steps_to_show(run: Run, stem: str, best: int | None, last: int) -> list[int]:
    """Picks evenly spaced steps among those that have a grid, and adds the last and the best."""
    matches = (re.fullmatch(rf"{stem}-(\d+)\.png", name) for name in run.names(SAMPLES))
    steps = [int(found[1]) for found in matches if found and int(found[1]) <= last]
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


def write_full_images(run: Run, step: int, images: grid.Rows) -> None:
    for row, some in enumerate(images.values(), start=1):
        for column, image in enumerate(some, start=1):
            image.save(png := io.BytesIO(), "PNG", pnginfo=marks.marked("sample"), compress_level=1)
            run.write(names.full_image(step, row, column), png.getvalue())


def comfyui_file(run: Run, step: int | None = None) -> str | None:
    """Gives the file that ComfyUI loads, of the final model or of that step's LoRA. A whole model has none."""
    folder = names.lora_folder(step) if step else MODEL
    return next(filter(run.exists, (f"{folder}/{file}" for file in (COMFYUI_FILE, KOHYA_FILE))), None)


def _columns(
    run: Run, stem: str, best: int | None, last: int, is_fork: bool, fork: Run | None = None
) -> list[page.Column]:
    """The page lies in the run, or in a `fork` of it."""
    is_linked = fork is None or not (run.is_remote or fork.is_remote)
    full_images = set(run.find([names.FULL_IMAGES])) if stem == "step" else set()

    def link(name: str | None) -> str | None:
        if not (name and is_linked):
            return None
        return quote(os.path.relpath(f"{run.root}/{name}", fork.root) if fork else name, errors="surrogateescape")

    columns = []
    references = {}
    for step in _steps_to_show(run, stem, best, last):
        file = grid_file(stem, step)
        if not grid.is_whole(png := run.read(file) or b""):
            continue
        pictures: dict[str, list[page.Picture]] = {}
        for row, (name, images) in enumerate(grid.images_of(png).items(), start=1):
            wholes = (names.full_image(step, row, column + 1) for column in range(len(images)))
            links = (link(whole if whole in full_images else file) for whole in wholes)
            pictures[name] = list(map(page.Picture.of, images, links))
        title = "As forked" if is_fork and not step else _step_title(step, best)
        title += f" of {lineage.title_of(run)}" if fork else ""
        columns.append(page.Column(title, pictures, link(comfyui_file(run, step)) if step else None))
        for name, strip in grid.strips(png, "references").items():
            references[name] = [page.Picture.of(strip, link(file))]
    return [page.Column("Reference", references), *columns] if references and not fork else columns


def build(run: Run, photos: Sequence[tuple[str, Image.Image]], facts: Facts) -> bytes:
    """Returns the page. `photos` come with their captions."""
    history = History.read(run)
    subjects: dict[str, History] = {}
    for scored_step, scores_by_subject in history.subjects.items():
        for subject, scores in scores_by_subject.items():
            subjects.setdefault(subject, History()).add(scored_step, scores)
    ancestors = lineage.ancestors(facts.origin)
    earlier = [one for one in ancestors if one.is_there]
    samples = [
        column for one in earlier for column in _columns(one.run, "step", None, one.step, one is not ancestors[0], run)
    ]
    own = _columns(run, "step", history.best, facts.step, bool(ancestors))
    kept = [step for step in _steps_to_show(run, "step", None, facts.step) if step]
    advised = history.best or (None if facts.state == "finished" else max(kept, default=0))
    curves = _training_curves([*((one.run, one.step) for one in earlier), (run, facts.step)])
    return page.render(
        "report.html",
        **facts._replace(warnings=[*facts.warnings, *history.warnings(run.name)])._asdict(),
        MODEL=MODEL,
        refresh=REFRESH_SECONDS if facts.state == "running" else None,
        name=run.name,
        comfyui=None if advised == 0 else comfyui_file(run, advised),
        ancestors=ancestors,
        earlier_scores=[(one, History.read(one.run)) for one in earlier],
        photos=[(caption, page.Picture.of(photo)) for caption, photo in photos],
        history=history,
        subjects=subjects,
        step_title=_step_title,
        scored=_columns(run, "validation", history.best, facts.step, bool(ancestors)),
        samples=sorted([*samples, *own], key=lambda column: column.title != "Reference"),
        curves=[*curves, *_score_curves(history)],
    )
