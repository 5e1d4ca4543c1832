"""What report.html and the page of `compare` share. Each is one file that opens offline, and runs no script."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from PIL import Image

from lit_dreambooth.quality.scoring import COPY_WEIGHT, PROMPT_WEIGHT, SCORE

_SAMPLE_PIXELS = 256
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; max-width: 1200px; padding: 0 1em; color: #1d2330 }
h2 { margin-top: 1.8em } code { background: #eef1f6; padding: .15em .4em; overflow-wrap: anywhere }
.row { display: flex; gap: 10px; flex-wrap: wrap } .wide { overflow-x: auto }
figure { margin: 0; width: 128px; font-size: 12px; overflow-wrap: anywhere } figure img { width: 128px }
table { border-collapse: collapse } td, th { padding: 4px 8px; text-align: left; vertical-align: top }
.best { background: #e3f5e6 } .prompt { width: 11em; min-width: 8em; font-weight: normal; overflow-wrap: anywhere }
.samples figure { margin-bottom: 6px } small, figcaption { color: #5a6375 } dt { font-weight: 600 }
dd { margin: 0 0 .4em } td small { display: block; white-space: nowrap } .samples figcaption { min-height: 2.9em }
.samples th, .samples td { border-top: 1px solid #dde2ea }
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
EXPLANATIONS = {
    SCORE: (
        f"It picks the best step, and higher is better. It is DINO plus {PROMPT_WEIGHT:g} times CLIP-T. It loses "
        f"{COPY_WEIGHT:g} times the copying that goes beyond the photos' own nearness, and any rise of PRES."
    ),
    "dino": "It says how much the images look like the subject's photos. Higher is better.",
    "clip_i": "It says the same by another encoder, which cares more for the kind of thing and less for its details.",
    "clip_t": "It says how well the images follow their prompts. It falls when the photos' own scenes take over.",
    "pres": "It says how much images of the plain class look like the subject. It should stay at the base's value.",
    "div": "It says how much one prompt's images differ from each other. It falls when the model overfits.",
    "copy": "It says how near each image is to the nearest photo. Close to 1, the model redraws its photos.",
    "loss": "It is the loss on images that are not trained on. Lower is better.",
}


def opening(title: str) -> list[str]:
    return [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        f"<title>{escape(title)}</title><style>{STYLE}</style>",
    ]


def figure(image: Image.Image, caption: str, text: str | None = None) -> str:
    """`text` describes the image where the caption alone would not."""
    image = image.convert("RGB")
    image.thumbnail((_SAMPLE_PIXELS, _SAMPLE_PIXELS))
    data = io.BytesIO()
    image.save(data, "JPEG", quality=90)
    source = f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
    text = escape(text or caption)
    return (
        f'<figure><img alt="{text}" title="{text}" src="{source}"><figcaption>{escape(caption)}</figcaption></figure>'
    )


def row(cells: Iterable[str], tag: str = "td", best: bool = False) -> str:
    start = '<tr class="best">' if best else "<tr>"
    return start + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"


def samples(
    columns: Sequence[tuple[str, Mapping[str, Sequence[Image.Image]]]], seeds: Mapping[str, Sequence[int]] | None = None
) -> Iterable[str]:
    """Yields a table with a row for each prompt. A column is a title, and its images by prompt."""
    yield '<div class="wide"><table class="samples">'
    yield row(["", *(escape(title) for title, _ in columns)], "th")
    for prompt in dict.fromkeys(prompt for _, images in columns for prompt in images):
        cells = ""
        for title, images in columns:
            own = images.get(prompt, ())
            labels = (
                [f"seed {seed}" for seed in seeds[prompt]] if seeds else [f"image {n + 1}" for n in range(len(own))]
            )
            figures = (
                figure(one, f"{title}, {label}", f"{prompt}: {title}, {label}")
                for one, label in zip(own, labels, strict=True)
            )
            cells += f"<td>{''.join(figures)}</td>"
        yield f'<tr><th class="prompt">{escape(prompt)}</th>{cells}</tr>'
    yield "</table></div>"


def metric_names(all_values: Iterable[Mapping[str, float]]) -> list[str]:
    present = {name for values in all_values for name in values}
    return [name for name in MEANINGS if name in present]


def score_cells(names: Sequence[str], values: Mapping[str, float], base: Mapping[str, float] | None) -> list[str]:
    """Gives each value, with the base's beside it."""

    def cell(name: str) -> str:
        beside = f" <small>from {base[name]:.3f}</small>" if base and name in base else ""
        return f"{values[name]:.3f}{beside}" if name in values else ""

    return list(map(cell, names))


def explanations(names: Sequence[str]) -> str:
    return (
        "<dl>" + "".join(f"<dt>{MEANINGS[name]}</dt><dd>{escape(EXPLANATIONS[name])}</dd>" for name in names) + "</dl>"
    )
