"""Files of the published models' sizes that take no room: their tensors are holes, and read as zeros."""

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import language_layouts
import published_layouts
from lit_dreambooth.model.network import NOISE_DEVIATION
from lit_dreambooth.storage import tensorfile
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights import source

LARGEST_TENSOR_BYTES = 2 << 30
NOISE_PERIOD = 1_000_003
"""It is a prime, so that no two rows of a matrix are alike."""


def write_holes(shapes: Mapping[str, Sequence[int]], path: Path, stored_as: str = "F16") -> Path:
    """Writes a safetensors file of 16-bit tensors."""
    header, size = {}, 0
    for name, shape in shapes.items():
        end = size + 2 * math.prod(shape)
        header[name] = {"dtype": stored_as, "shape": list(shape), "data_offsets": [size, end]}
        size = end
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)
    return path


def _write_language_flow(name: str, folder: Path, models: Mapping[str, torch.nn.Module], stored_as: str) -> Path:
    language_layouts.write_all_but_weights(name, folder, dict(models))
    for component, model in models.items():
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        write_holes(shapes, folder / component / f"{published_layouts.file_stem(component)}.safetensors", stored_as)
    return folder


def write(name: str, folder: Path, small: bool = False, *, stored_as: str = "F16", **denoiser: Any) -> Path:
    """Writes the pipeline that `published_layouts` or `language_layouts` gives for these arguments."""
    if name in language_layouts.LAYOUTS:
        return _write_language_flow(name, folder, language_layouts.models(name, small, **denoiser), stored_as)
    if name == "flux-kontext":
        index = write("flux", folder, small, stored_as=stored_as, **denoiser) / source.INDEX
        index.write_text(index.read_text().replace("FluxPipeline", "FluxKontextPipeline"))
        return folder
    configs = published_layouts.configs(name, small, **denoiser)
    published_layouts.write_all_but_weights(name, folder, configs)
    del configs["scheduler"]
    for component, config in configs.items():
        with torch.device("meta"):
            tensors = published_layouts.stored_tensors(name, component, published_layouts.build(config))
        shapes = {key: tensor.shape for key, tensor in tensors.items()}
        write_holes(shapes, folder / component / f"{published_layouts.file_stem(component)}.safetensors", stored_as)
    return folder


def _is_holes(path: Path) -> bool:
    facts = path.stat()
    return facts.st_blocks * 512 < facts.st_size / 2


@cache
def _noise(dtype: torch.dtype, count: int) -> torch.Tensor:
    period = NOISE_DEVIATION * torch.randn(NOISE_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu")
    return period.to(dtype).repeat(count // NOISE_PERIOD + 2)


def _drawn(name: str, lazy: Lazy) -> torch.Tensor:
    """A GPU multiplies zeros with less power, and so faster than real weights. Norms' gains are ones."""
    count = math.prod(lazy.shape)
    if count == max(lazy.shape, default=1) and not name.endswith("bias"):
        return torch.ones(lazy.shape, dtype=lazy.dtype, device="cpu")
    start = zlib.crc32(name.encode()) % NOISE_PERIOD // 64 * 64
    return _noise(lazy.dtype, 1 << count.bit_length())[start : start + count].view(lazy.shape)


def leave_holes_unread(as_noise: bool = False) -> None:
    """From now on this process neither reads nor hashes such files. Their tensors are views of one that is shared.

    It holds untouched zeros, or noise that is the same in each run.
    """
    read_file, file_digest = tensorfile.read_file, source.file_digest
    zeros = torch.from_numpy(np.zeros(LARGEST_TENSOR_BYTES, np.uint8))

    def unread(name: str, lazy: Lazy) -> Lazy:
        if as_noise:
            return Lazy(lazy.shape, lazy.dtype, partial(_drawn, name, lazy))
        return Lazy.of(zeros.view(lazy.dtype)[: math.prod(lazy.shape)].view(lazy.shape))

    def read(path: Path) -> tuple[dict[str, Lazy], dict[str, str]]:
        tensors, metadata = read_file(path)
        if _is_holes(path):
            tensors = {name: unread(name, lazy) for name, lazy in tensors.items()}
        return tensors, metadata

    tensorfile.read_file = read
    source.file_digest = lambda path: f"{path.stat().st_size:064x}" if _is_holes(path) else file_digest(path)
