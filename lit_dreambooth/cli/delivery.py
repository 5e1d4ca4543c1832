"""What `export` and `merge` share: from a run or a file to a LoRA's tensors, and from those to a file."""

import argparse
import base64
import io
import json
import logging
import posixpath
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from PIL import Image

from lit_dreambooth import __version__
from lit_dreambooth.cli import opening
from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.limits import MAX_FILE_BYTES, BadSample, check_size
from lit_dreambooth.data.sources import files
from lit_dreambooth.errors import UserError
from lit_dreambooth.export import lora, model_spec, translation
from lit_dreambooth.export.lora_file import LoraFile
from lit_dreambooth.families.contract import Family
from lit_dreambooth.run import Run, recognition
from lit_dreambooth.storage import redact, shipped, tensorfile
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.loras.existing import PEFT_WRAPPER, find_files
from lit_dreambooth.weights.loras.layers import DIFFUSERS_FILE

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
PREVIEW_SIDE = 512
OURS = "lit_dreambooth"
"""A file with this key in its metadata is one that `--overwrite` may replace."""


def file_destination(location: str, overwrite: bool, inputs: Iterable[str] = ()) -> tuple[Run, str]:
    """Gives the folder, and the file's name in it. Only an earlier export is replaced, and never an input."""
    out, name = Run(location, "--out"), "model.safetensors"
    if not (location.endswith("/") or out.fs.isdir(out.root)):
        folder, name = posixpath.split(location)
        out = Run(folder or ".", "--out")
    out.check_writable()
    if out.exists(name):
        out.refuse([] if recognition.is_exported_file(out, name) else [name])
        read = [file.resolve() for one in inputs for file in find_files(one)]
        if not out.is_remote and out.local(name).resolve() in read:
            raise UserError(f"--out would replace {out.name}/{name}, which is read. Choose another name.")
        if not overwrite:
            raise UserError(f"--out: {out.name}/{name} is not empty. Choose another place, or add --overwrite.")
    return out, name


def _preview(location: str) -> str:
    """Only its pixels are kept."""
    try:
        image = decoding.whole(
            files.read(files.normalize(location), lambda size: check_size(size, MAX_FILE_BYTES, "it"))
        )
    except (OSError, BadSample) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"--preview: {redact(location)} cannot be used ({reason}). Name an image.") from None
    image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    opaque.save(data := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"


def credits_of(own: argparse.Namespace) -> dict[str, str]:
    """Gives the metadata that the flags ask for."""
    given = {"title": own.title, "author": own.author, "thumbnail": own.preview and _preview(own.preview)}
    return {f"modelspec.{key}": value for key, value in given.items() if value}


def open_run(location: str, checkpoint: str, ema: bool, rest: Sequence[str], base: str | None) -> opening.Opened:
    chosen = argparse.Namespace(run=location, checkpoint=checkpoint, ema=ema, base=base)
    return opening.open_model(chosen, [*rest, "--trainer.accelerator=cpu"], "export")


def of_run(opened: opening.Opened, kind: str) -> LoraFile:
    """`kind` is kohya, comfyui or diffusers-lora."""
    model = opened.model
    adapter = model.spec.lora
    if adapter is None:
        run = opened.run
        raise UserError(f"{run.name} trained all weights, so it has no LoRA. Use --format single-file or diffusers.")
    if kind == "diffusers-lora" and model.keys.adapter == "lokr":
        raise UserError("diffusers cannot load a LoKr. Use --format diffusers, which merges it, or comfyui.")
    with tempfile.TemporaryDirectory() as folder:
        if kind == "diffusers-lora":
            adapter.write(Run(folder), ".", model.family, opened.weights, model.card)
        else:
            adapter.write_file(Run(folder), DIFFUSERS_FILE, kind, model.family, opened.weights, model.card)
        file = LoraFile.read(Path(folder, DIFFUSERS_FILE), opened.run.name)
        return LoraFile(
            file.name, {key: Lazy.of(one.load().clone()) for key, one in file.tensors.items()}, file.metadata
        )


def of_file(location: str, kind: str | None = None, family: Family | None = None) -> LoraFile:
    """With a `family`, it is given in that `kind` of names, and else in its own."""
    found = find_files(location)
    if not found:
        problem = "is no run, and holds no LoRA" if Path(shipped.resolve(location)).exists() else "does not exist"
        raise UserError(f"{redact(location)} {problem}. Give a run's folder, or a LoRA's .safetensors file.")
    file = LoraFile.read(found[0], location)
    if not any(mark in key for key in file.tensors for mark in ("lora", "lokr_", "hada_")):
        raise UserError(f"{location} is no LoRA. Give a run's folder, or a LoRA's .safetensors file.")
    if family is None:
        if found[0].stem == "adapter_model" or any(key.startswith(PEFT_WRAPPER) for key in file.tensors):
            raise UserError(f"{location} is a peft adapter, whose names do not say what they adapt. Add --base MODEL.")
        return file
    weights, rank = translation.as_trained(location, family)
    is_kohya = kind != "diffusers-lora"
    tensors = lora.kohya_tensors(family, weights, rank) if is_kohya else lora.diffusers_tensors(weights, rank)
    described = model_spec.describe(family, is_lora=True, original_names=is_kohya and family.kohya_uses_original_names)
    kept = {key: value for key, value in file.metadata.items() if key.startswith(("modelspec.", OURS))}
    return LoraFile(location, tensors, kept | described)


def adjusted(file: LoraFile, rank: int | None, strength: float = 1.0) -> tuple[LoraFile, list[str]]:
    """Gives the file with what was done to it, in sentences."""
    said = []
    if rank and rank >= file.rank:
        said.append(f"Its rank is {file.rank}, so it needs no resizing to {rank}.")
    elif rank:
        before = file.rank
        file, error = file.resized(rank)
        said.append(
            f"Resized from rank {before} to {rank}, with an error of {error.whole:.1%} of its change to the weights, "
            f"and of {error.worst_layer:.1%} in the worst layer."
        )
    if strength != 1:
        said.append(f"The strength {strength:g} is baked in, so load it at 1.")
    return file.scaled(strength), said


def write(out: Run, name: str, file: LoraFile, dtype: torch.dtype | None, credits: Mapping[str, str]) -> None:
    """With no `dtype`, each tensor keeps its type. An alpha always does."""
    tensors = {key: one.to(dtype) if dtype and one.shape else one for key, one in file.tensors.items()}
    if dtype == torch.float16 and not all(one.load().isfinite().all() for one in tensors.values()):
        raise UserError(f"{file.name} has values that are too large for fp16. Use --dtype bf16 or fp32.")
    metadata = {OURS: json.dumps({"release": __version__}), **file.metadata, **credits}
    metadata = {OURS: metadata.pop(OURS), **metadata}  # It is looked for near the start.
    out.remove_unfinished(posixpath.dirname(name), of=posixpath.basename(name))
    with out.create(name) as opened:
        tensorfile.write(opened, tensors, metadata | {"format": "pt"})
