"""`lit-dreambooth export`: a checkpoint's weights, for other programs."""

import logging
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path

import torch

from lit_dreambooth import storage
from lit_dreambooth.cli import opening
from lit_dreambooth.cli.commands import parsers
from lit_dreambooth.errors import UserError
from lit_dreambooth.export import pipeline, single_file
from lit_dreambooth.export.card import DORA_NOTE
from lit_dreambooth.model.model import Model
from lit_dreambooth.run import CARD, Run, names, recognition
from lit_dreambooth.run.record import RECORD
from lit_dreambooth.storage import shipped, tensorfile
from lit_dreambooth.storage.tensorfile import Lazy

log = logging.getLogger(__name__)

FOLDER_FORMATS = ("diffusers", "diffusers-lora")
MERGED_FORMATS = ("diffusers", "single-file")
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def _destination(location: str, is_file: bool) -> tuple[Run, str]:
    """Gives the folder, and the file's name in it."""
    out = Run(location, "--out")
    if not is_file:
        return out, ""
    if location.endswith("/") or out.fs.isdir(out.root):
        return out, "model.safetensors"
    folder, name = posixpath.split(location)
    return Run(folder or ".", "--out"), name


def _replaced(out: Run, name: str, kind: str, overwrite: bool) -> list[str]:
    """Gives the files of an earlier export that this one replaces. Anything else in the way is refused."""
    if name:
        replaced = [name] if out.exists(name) else []
        out.refuse([file for file in replaced if not recognition.is_exported_file(out, file)])
        is_empty = not replaced
    else:
        patterns = names.model_files("", is_lora=kind == "diffusers-lora")
        is_empty = all(entry == RECORD or storage.is_temporary(entry) for entry in out.names())
        out.refuse(out.foreign([re.escape(RECORD), *patterns], changed_too=overwrite))
        replaced = out.find(patterns)
    if not is_empty and not overwrite:
        raise UserError(f"--out: {out.name}/{name} is not empty. Choose another place, or add --overwrite.")
    return replaced


def _check_inputs_stay(model: Model, out: Run, written: list[str]) -> None:
    """A base that we exported is ours to replace, but the run is of no use without it. `written` are paths in `out`."""
    for key, location in [] if out.is_remote else model.spec.locations():
        source = Path(shipped.resolve(location)).resolve()
        if any(out.local(name).resolve().is_relative_to(source) for name in written):
            raise UserError(f"--out would replace {location}, which is the run's own {key}. Choose another place.")


def _weights(opened: opening.Opened, kind: str, dtype: torch.dtype) -> Mapping[str, Lazy]:
    model = opened.model
    if kind in MERGED_FORMATS:
        return model.spec.lora.merged(model.family, opened.weights) if model.spec.lora else opened.weights
    if model.spec.lora is None:
        run = opened.run
        raise UserError(f"{run.name} trained all weights, so it has no LoRA. Use --format single-file or diffusers.")
    if kind == "diffusers-lora" and model.keys.adapter == "lokr":
        raise UserError("diffusers cannot load a LoKr. Use --format diffusers, which merges it, or comfyui.")
    return {key: lazy.to(dtype) for key, lazy in opened.weights.items()}


def _write_folder(opened: opening.Opened, out: Run, kind: str, dtype: torch.dtype) -> None:
    model = opened.model
    weights = _weights(opened, kind, dtype)
    with out.replace_folder("") as folder:
        if kind == "diffusers-lora" and model.spec.lora:
            model.spec.lora.write(out, folder, model.family, weights, opened.model.card)
        else:
            pipeline.write(out, folder, model.family, weights, dtype)
        out.write(f"{folder}/{CARD}", recognition.sealed(opened.model.card.text()))


def _write_file(opened: opening.Opened, out: Run, name: str, kind: str, dtype: torch.dtype) -> None:
    """The file and its card say themselves that they are ours, so the user's folder gets no record."""
    model = opened.model
    card = opened.model.card
    weights = _weights(opened, kind, dtype)
    out.remove_unfinished("", of=name)
    if kind != "single-file" and model.spec.lora:
        model.spec.lora.write_file(out, name, kind, model.family, weights, card)
    else:
        tensors = single_file.tensors(model.family, weights, dtype)
        with out.create(name) as file:
            tensorfile.write(file, tensors, card.metadata(model.family))
    if kind == "kohya" and card.is_dora:
        log.warning(DORA_NOTE)
    card_name = f"{name.removesuffix('.safetensors')}.md"
    if out.exists(card_name) and not recognition.is_unedited_card(out, card_name):
        log.warning(f"{out.name}/{card_name} is yours, so it stays, and no model card is written.")
    else:
        out.write(card_name, recognition.sealed(card.text()))


def main(argv: list[str]) -> None:
    own, rest = parsers.export().parse_known_args(argv)
    out, name = _destination(own.out, is_file=own.format not in FOLDER_FORMATS)
    out.check_writable()
    replaced = _replaced(out, name, own.format, own.overwrite)
    opened = opening.open_model(own, [*rest, "--trainer.accelerator=cpu"], "export")
    _check_inputs_stay(opened.model, out, replaced if name else ["", *replaced])
    if name:
        _write_file(opened, out, name, own.format, DTYPES[own.dtype])
    else:
        _write_folder(opened, out, own.format, DTYPES[own.dtype])
    print(f"{out.name}/{name}".rstrip("/"))
