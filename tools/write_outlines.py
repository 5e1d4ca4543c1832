"""Writes lit_dreambooth/weights/outlines.json from the published layouts. Run it after adding a recipe's base."""

import json
import tempfile
from pathlib import Path
from typing import Any

import language_layouts
import published_layouts
import true_size
from lit_dreambooth.weights import outlines
from lit_dreambooth.weights.opening import open_family

LAYOUT_OF = {repository: name for name, repository in published_layouts.REPOSITORIES.items() if name != "sd21"}
LAYOUT_OF |= {layout.repository: name for name, layout in language_layouts.LAYOUTS.items()}
LAYOUT_OF["black-forest-labs/FLUX.1-Kontext-dev"] = "flux-kontext"
DISTILLED = {
    "black-forest-labs/FLUX.2-klein-4B": "flux2-klein",
    "black-forest-labs/flux-3-image-klein": "flux3-klein",
    "Tongyi-MAI/Z-Image-Turbo": "z-image",
    "krea/Krea-2-Turbo": "krea2",
}
"""Each has the layout of the base that it was distilled from."""
GATED = [
    "black-forest-labs/FLUX.1-dev",
    "black-forest-labs/FLUX.1-Kontext-dev",
    "black-forest-labs/FLUX.2-dev",
    "black-forest-labs/flux-3-image-klein-base",
    "krea/Krea-2-Raw",
    "krea/Krea-2-Turbo",
    "stabilityai/stable-diffusion-3.5-medium",
]


def _without_versions(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not key.endswith("_version")}


def main() -> None:
    bases, configs = {}, []
    for repository, layout in (LAYOUT_OF | DISTILLED).items():
        with tempfile.TemporaryDirectory() as folder:
            family = open_family(str(true_size.write(layout, Path(folder))))
        own = {**family.configs, "scheduler": family.scheduler_config}
        own = {component: _without_versions(config) for component, config in own.items()}
        configs += [config for config in own.values() if config not in configs]
        index = _without_versions(family.source.index) | ({"is_distilled": True} if repository in DISTILLED else {})
        bases[repository] = {"index": index, "configs": {name: configs.index(config) for name, config in own.items()}}
    base_lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(base)}" for name, base in bases.items())
    config_lines = ",\n".join(map(json.dumps, configs))
    outlines.FILE.write_text(
        f'{{"gated": {json.dumps(GATED)},\n"bases": {{\n{base_lines}\n}},\n"configs": [\n{config_lines}\n]}}\n'
    )


if __name__ == "__main__":
    main()
