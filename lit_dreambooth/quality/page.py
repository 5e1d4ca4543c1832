"""What report.html and the page of `compare` share. Each holds its pictures, opens offline, and runs no script."""

import base64
import io
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jinja2
from PIL import Image

from lit_dreambooth.quality.scoring import COPY_WEIGHT, PROMPT_WEIGHT, SCORE

_SAMPLE_PIXELS = 512
MEANINGS = {
    SCORE: "val/score",
    "dino": "DINO (likeness)",
    "clip_i": "CLIP-I (likeness)",
    "clip_t": "CLIP-T (prompt)",
    "pres": "PRES (class drift)",
    "div": "DIV (variety)",
    "copy": "Copying",
    "edit_dino": "Edit: DINO",
    "edit_made": "Edit: made",
    "edit_kept": "Edit: rest kept",
    "loss": "Held-out loss",
}
EXPLANATIONS = {
    SCORE: (
        f"It picks the best step, and higher is better. It is DINO plus {PROMPT_WEIGHT:g} times CLIP-T. It loses "
        f"{COPY_WEIGHT:g} times the copying that goes beyond the photos' own nearness, and any rise of PRES. An "
        "edit model gains its three edit scores."
    ),
    "dino": "It says how much the images look like the subject's photos. Higher is better.",
    "clip_i": "It says the same by another encoder, which cares more for the kind of thing and less for its details.",
    "clip_t": "It says how well the images follow their prompts. It falls when the photos' own scenes take over.",
    "pres": "It says how much images of the plain class look like the subject. It should stay at the base's value.",
    "div": "It says how much one prompt's images differ from each other. It falls when the model overfits.",
    "copy": "It says how near each image is to the nearest photo. Close to 1, the model redraws its photos.",
    "edit_dino": "It says how much each held-out edit looks like its true result. Higher is better.",
    "edit_made": "It says how far the pixels that should change have come: 0 is not at all, and 1 is all the way.",
    "edit_kept": "It is the share of the other pixels that stayed as they were. It falls when results are shifted.",
    "loss": "It is the loss on images that are not trained on. Lower is better.",
}


class Picture(NamedTuple):
    data_url: str
    link: str | None
    """The picture lies at this relative address, at its full size."""

    @classmethod
    def of(cls, image: Image.Image, link: str | None = None) -> Self:
        image = image.convert("RGB")
        image.thumbnail((_SAMPLE_PIXELS, _SAMPLE_PIXELS))
        image.save(data := io.BytesIO(), "JPEG", quality=88)
        return cls(f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}", link)


class Column(NamedTuple):
    title: str
    pictures: Mapping[str, Sequence[Picture]]
    """They are by prompt."""
    lora: str | None = None
    """This is the address of the file that they were sampled from."""


def _rows_of(columns: Iterable[Column]) -> dict[str, int]:
    """Gives each prompt with the most pictures that a column has of it."""
    rows: dict[str, int] = {}
    for column in columns:
        for prompt, pictures in column.pictures.items():
            rows[prompt] = max(rows.get(prompt, 0), len(pictures))
    return rows


def _metric_names(all_values: Iterable[Mapping[str, float]]) -> list[str]:
    present = {name for values in all_values for name in values}
    return [name for name in MEANINGS if name in present]


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("lit_dreambooth.quality"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(number=format, shell_quote=shlex.quote)
_TEMPLATES.globals.update(
    SCORE=SCORE, MEANINGS=MEANINGS, EXPLANATIONS=EXPLANATIONS, rows_of=_rows_of, metric_names=_metric_names
)


def render(template: str, /, **values: Any) -> bytes:
    """Fills a file of templates/. Every value is escaped, so a user's text stays text."""
    return _TEMPLATES.get_template(template).render(values).encode()
