"""`lit-dreambooth export`: a checkpoint's weights, or any LoRA's file, for other programs."""

import argparse
import logging
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from lit_dreambooth import storage
from lit_dreambooth.cli import delivery, opening
from lit_dreambooth.cli.commands import parsers
from lit_dreambooth.cli.delivery import DTYPES
from lit_dreambooth.errors import UserError
from lit_dreambooth.export import merge, pipeline, single_file, translation
from lit_dreambooth.export.card import DORA_NOTE, Card
from lit_dreambooth.export.lora_file import LoraFile
from lit_dreambooth.model.model import Model
from lit_dreambooth.run import CARD, Run, names, recognition
from lit_dreambooth.run.record import RECORD
from lit_dreambooth.storage import shipped, tensorfile
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.loras.existing import find_files
from lit_dreambooth.weights.loras.layers import DIFFUSERS_FILE, LOKR_SMALL, UP

log = logging.getLogger(__name__)

FOLDER_FORMATS = ("diffusers", "diffusers-lora")
MERGED_FORMATS = ("diffusers", "single-file")


def _folder_destination(location: str, kind: str, overwrite: bool) -> tuple[Run, list[str]]:
    """Gives the folder, and the files of an earlier export to replace. Anything else in the way is refused."""
    out = Run(location, "--out")
    out.check_writable()
    patterns = names.model_files("", is_lora=kind == "diffusers-lora")
    out.refuse(out.foreign([re.escape(RECORD), *patterns], changed_too=overwrite))
    if not (overwrite or all(entry == RECORD or storage.is_temporary(entry) for entry in out.names())):
        raise UserError(f"--out: {out.name}/ is not empty. Choose another place, or add --overwrite.")
    return out, out.find(patterns)


def _check_inputs_stay(model: Model, out: Run, written: list[str]) -> None:
    """A base that we exported is ours to replace, but the run is of no use without it. `written` are paths in `out`."""
    for key, location in [] if out.is_remote else model.spec.locations():
        source = Path(shipped.resolve(location)).resolve()
        if any(out.local(name).resolve().is_relative_to(source) for name in written):
            raise UserError(f"--out would replace {location}, which is the run's own {key}. Choose another place.")


def _at_strength(weights: Mapping[str, Lazy], strength: float) -> dict[str, Lazy]:
    scaled = [name for name in weights if name.endswith((UP, LOKR_SMALL))] if strength != 1 else []
    return {**weights, **{name: Lazy.of(weights[name].load() * strength) for name in scaled}}


def _write_merged(
    own: argparse.Namespace, model: Model, weights: Mapping[str, Lazy], out: Run, name: str, card: Card | None
) -> None:
    dtype = DTYPES[own.dtype or "fp32"]
    if name:
        tensors = single_file.tensors(model.family, weights, dtype)
        out.remove_unfinished("", of=name)
        metadata = card.metadata(model.family) if card else {delivery.OURS: "{}", **delivery.credits_of(own)}
        with out.create(name) as opened:
            tensorfile.write(opened, tensors, metadata)
        return
    with out.replace_folder("") as folder:
        pipeline.write(out, folder, model.family, weights, dtype)
        if card:
            out.write(f"{folder}/{CARD}", recognition.sealed(card.text()))


def _write_lora_folder(own: argparse.Namespace, opened: opening.Opened, out: Run) -> None:
    """It holds a file for each program. The error that is stated is that of diffusers' one."""
    model = opened.model
    _, said = delivery.adjusted(delivery.of_run(opened, "diffusers-lora"), own.rank)
    assert model.spec.lora
    card = _noted(model.card, said)
    with tempfile.TemporaryDirectory() as scratch, out.replace_folder("") as folder:
        model.spec.lora.write(Run(scratch), ".", model.family, opened.weights, card)
        for path in sorted(Path(scratch).rglob("*.safetensors")):
            file, _ = delivery.adjusted(LoraFile.read(path, own.run), own.rank)
            delivery.write(out, f"{folder}/{path.relative_to(scratch)}", file, DTYPES.get(own.dtype), {})
        out.write(f"{folder}/{CARD}", recognition.sealed(card.text()))


def _noted(card: Card, said: list[str]) -> Card:
    for sentence in said:
        log.info(sentence)
    return replace(card, remarks=[*card.remarks, *said])


def _write_card_beside(out: Run, name: str, card: Card) -> None:
    """The file and its card say themselves that they are ours, so the user's folder gets no record."""
    card_name = f"{name.removesuffix('.safetensors')}.md"
    if out.exists(card_name) and not recognition.is_unedited_card(out, card_name):
        log.warning(f"{out.name}/{card_name} is yours, so it stays, and no model card is written.")
    else:
        out.write(card_name, recognition.sealed(card.text()))


def _export_run(own: argparse.Namespace, rest: list[str], out: Run, name: str, replaced: list[str]) -> None:
    credits = delivery.credits_of(own)
    opened = delivery.open_run(own.run, own.checkpoint, own.ema, rest, own.base)
    model = opened.model
    _check_inputs_stay(model, out, replaced if name else ["", *replaced])
    kind = own.format or ("comfyui" if model.spec.lora else "single-file")
    if own.rank and kind in MERGED_FORMATS:
        raise UserError(f"--rank resizes a LoRA, and the format {kind} is a whole model. Leave it out.")
    opened.module.sampling.check_strength(own.lora_scale)
    if own.lora_scale != 1 and model.card.is_dora:
        raise UserError("A DoRA's strength cannot be baked in, since its magnitudes act too. Leave out --lora_scale.")
    opened.weights = _at_strength(opened.weights, own.lora_scale)
    said = [f"The strength {own.lora_scale:g} is baked in."] if own.lora_scale != 1 else []
    card = model.card = _noted(replace(model.card, credits=credits), said)
    if kind in MERGED_FORMATS:
        weights = model.spec.lora.merged(model.family, opened.weights) if model.spec.lora else opened.weights
        _write_merged(own, model, weights, out, name, card)
    elif name:
        file, said = delivery.adjusted(delivery.of_run(opened, kind), own.rank)
        card = _noted(card, said)
        delivery.write(out, name, file, DTYPES.get(own.dtype), {})
    else:
        _write_lora_folder(own, opened, out)
    if kind == "kohya" and card.is_dora:
        log.warning(DORA_NOTE)
    if name:
        _write_card_beside(out, name, card)


def _export_file(own: argparse.Namespace, rest: list[str], out: Run, name: str, replaced: list[str]) -> None:
    """It gets no card, since nothing is known of its training."""
    if own.ema or own.checkpoint != "last":
        raise UserError(f"{own.run} is no run, so it has no checkpoints. Leave out --checkpoint and --ema.")
    credits = delivery.credits_of(own)
    model = opening.base_of_lora(own.run, own.base, rest) if own.format or own.base or rest else None
    if model:
        _check_inputs_stay(model, out, replaced if name else ["", *replaced])
    if model and own.format in MERGED_FORMATS:
        if own.rank:
            raise UserError(f"--rank resizes a LoRA, and the format {own.format} is a whole model. Leave it out.")
        weights, rank = translation.as_trained(own.run, model.family)
        merged = merge.merged(model.family, _at_strength(weights, own.lora_scale), rank)
        return _write_merged(own, model, merged, out, name, None)
    file, said = delivery.adjusted(
        delivery.of_file(own.run, own.format, model.family if model else None), own.rank, own.lora_scale
    )
    for sentence in said:
        log.info(sentence)
    if name:
        return delivery.write(out, name, file, DTYPES.get(own.dtype), credits)
    with out.replace_folder("") as folder:
        delivery.write(out, f"{folder}/{DIFFUSERS_FILE}", file, DTYPES.get(own.dtype), credits)


def main(argv: list[str]) -> None:
    own, rest = parsers.export().parse_known_args(argv)
    is_lora_file = own.format == "diffusers-lora" and own.out.endswith(".safetensors")
    if own.format in FOLDER_FORMATS and not is_lora_file:
        out, replaced = _folder_destination(own.out, own.format, own.overwrite)
        name = ""
    else:
        out, name = delivery.file_destination(own.out, own.overwrite, [own.run])
        replaced = [name] if out.exists(name) else []
    is_file = not Run(own.run).is_run and bool(find_files(own.run))
    (_export_file if is_file else _export_run)(own, rest, out, name, replaced)
    print(f"{out.name}/{name}".rstrip("/"))
