"""Takes the examples out of the manual's pages."""

import re
from pathlib import Path
from typing import NamedTuple

RECIPE_ROW = r"^\| `([\w-]+)` \|[^|]*\| (?:(\d+) . )?([^|]+) \| (\d+) \|[^|]*\| ([\d.]+)\*? \| ([\d.]+) \|$"
MEASURED_WITH = ["--model.compile=false", "--model.cuda_graphs=false"]


class RecipeRow(NamedTuple):
    recipe: str
    devices: int
    gpu: str
    ram: float
    peak: float
    offloaded: float


def recipe_rows():
    """The manual gives each recipe a small GPU and a host, and its peaks on them."""
    page = (Path(__file__).parent.parent / "docs/photos.md").read_text()
    rows = re.findall(RECIPE_ROW, page, re.M)
    return [RecipeRow(name, int(count or 1), gpu, *map(float, sizes)) for name, count, gpu, *sizes in rows]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def save_files(page, folder):
    """A block whose first line is a comment with a file's name is that file."""
    for block in blocks(page, "(?:python|yaml)"):
        if name := re.match(r"# (\w+\.(?:py|yaml))\n", block):
            (folder / name[1]).write_text(block)
