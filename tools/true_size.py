"""Files of the published models' sizes that take no room: their tensors are holes, and read as zeros."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import language_layouts
import published_layouts


def write_holes(shapes: Mapping[str, Sequence[int]], path: Path) -> Path:
    """Writes a safetensors file of fp16 tensors."""
    header, size = {}, 0
    for name, shape in shapes.items():
        end = size + 2 * math.prod(shape)
        header[name] = {"dtype": "F16", "shape": list(shape), "data_offsets": [size, end]}
        size = end
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)
    return path


def _write_language_flow(name: str, folder: Path, models: Mapping[str, torch.nn.Module]) -> Path:
    language_layouts.write_all_but_weights(name, folder, dict(models))
    for component, model in models.items():
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        write_holes(shapes, folder / component / f"{published_layouts.file_stem(component)}.safetensors")
    return folder


def write(name: str, folder: Path, small: bool = False, **denoiser: Any) -> Path:
    """Writes the pipeline that `published_layouts` or `language_layouts` gives for these arguments."""
    if name in language_layouts.LAYOUTS:
        return _write_language_flow(name, folder, language_layouts.models(name, small, **denoiser))
    configs = published_layouts.configs(name, small, **denoiser)
    published_layouts.write_all_but_weights(name, folder, configs)
    del configs["scheduler"]
    for component, config in configs.items():
        with torch.device("meta"):
            tensors = published_layouts.stored_tensors(name, component, published_layouts.build(config))
        shapes = {key: tensor.shape for key, tensor in tensors.items()}
        write_holes(shapes, folder / component / f"{published_layouts.file_stem(component)}.safetensors")
    return folder
