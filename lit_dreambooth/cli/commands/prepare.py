"""`lit-dreambooth prepare`: a folder of photos to a folder that trains."""

import argparse
import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import torch

from lit_dreambooth.cli.commands import parsers
from lit_dreambooth.clusters import hardware
from lit_dreambooth.data.sources import opening, shards
from lit_dreambooth.data.sources.folders import Entry, ImageFolder
from lit_dreambooth.data.sources.index import Skip
from lit_dreambooth.data.sources.reading import Reading
from lit_dreambooth.data.words import counted
from lit_dreambooth.errors import UserError
from lit_dreambooth.prepare import judging, notes, page
from lit_dreambooth.prepare.notes import Note
from lit_dreambooth.prepare.output import Output
from lit_dreambooth.prepare.preparer import Preparer, Request, free_stem
from lit_dreambooth.run.folder import Folder
from lit_dreambooth.storage import redact
from lit_dreambooth.system import console, gpu

log = logging.getLogger(__name__)

HEAD_BYTES = 8192
NAMES_SHOWN = 50


def _request(own: argparse.Namespace) -> Request:
    own.subject = " ".join(own.subject.split())
    own.class_name = " ".join((own.class_name or own.subject.partition(" ")[2]).split())
    if not (own.subject and own.class_name):
        raise UserError(
            f"--subject is {own.subject!r}, which does not say what to look for. Give a rare word and the class, as in "
            "'sks dog', or add --class_name."
        )
    return Request(**{one.name: getattr(own, one.name) for one in fields(Request)})


def _destination(location: str, photos: str) -> Folder:
    out = Folder(location, "OUT")
    if out.is_remote:
        raise UserError("OUT is in a bucket, where you could not look at its page. Give a folder, and `pack` it later.")
    source, target = Path(photos).resolve(), Path(out.root).resolve()
    if source.is_relative_to(target) or target.is_relative_to(source):
        raise UserError(
            f"OUT and PHOTOS lie in each other, and PHOTOS is never changed. Give {photos}-prepared as OUT."
        )
    out.check_writable()
    is_ours = out.exists(notes.FOLDER)
    if not is_ours and any(not name.startswith(".") for name in out.names()):
        raise UserError(f"OUT: {out.name} holds files that `prepare` did not write. Give a new folder.")
    if out.exists(page.FILE) and page.HEADING.encode() not in (out.head(page.FILE, HEAD_BYTES) or b""):
        raise UserError(f"OUT: {out.name}/{page.FILE} is yours, and would be replaced. Move it away.")
    return out


def _device() -> torch.device:
    if gpu.backend().is_available():
        return hardware.devices(gpu.TYPE, 1)[0]
    log.warning(f"No GPU was found ({hardware.no_gpu_reason()}), so the models run on the CPU, which is slow.")
    return torch.device("cpu")


def _notes_for(entries: Sequence[Entry], out: Output) -> list[Note]:
    """Gives each photo's note. A photo that is gone from the originals leaves the training folder too."""
    stored = {note.key: note for note in notes.read_all(out.folder)}
    keys = {entry.key for entry in entries}
    if stored and keys.isdisjoint(stored):
        raise UserError(f"OUT: {out.folder.name} was prepared from other photos. Give a new folder.")
    for key in stored.keys() - keys:
        log.info(f"{key} is no longer among the photos, so its files are removed, but for any that you edited.")
        out.take_out(stored[key])
        for ending in (notes.IMAGE, ".json"):
            out.folder.remove(stored[key].place(ending))
    taken = {note.stem.lower() for note in stored.values()}
    return [stored.get(entry.key) or Note(entry.key, free_stem(entry.key, taken)) for entry in entries]


def _say(results: Sequence[page.Result], skipped: Sequence[Skip]) -> None:
    left_out = [(skip.key, skip.reason) for skip in skipped]
    left_out += [(one.key, "; ".join(one.flaws)) for one in results if not one.image]
    doubtful = [(one.key, "; ".join(one.flaws)) for one in results if one.image and one.flaws]
    titles = ("Left out (--keep_all writes those that can be read)", "Could spoil the run (delete those that do)")
    for title, lines in zip(titles, (left_out, doubtful), strict=True):
        if lines:
            print(console.printable("\n".join([title, *(f"  {key}: {why}" for key, why in lines)])))


def main(argv: list[str]) -> None:
    own = parsers.prepare().parse_args(argv)
    request = _request(own)
    found = opening.find(own.photos, "PHOTOS")
    if not found.is_folder:
        raise UserError(f"PHOTOS: {redact(found.root)} holds shards. Give a folder of photos.")
    out = Output(_destination(own.out, found.root))
    photos = ImageFolder(found.root, Reading())
    entries = list(photos)
    if paired := next((entry.key for entry in entries if entry.references), None):
        raise UserError(f"PHOTOS: {paired} has a reference. An edit's pairs need no `prepare`; give them to `fit`.")
    for warning in photos.remarks.warnings(NAMES_SHOWN):
        log.warning(warning)
    preparer = Preparer(request, out, _device())

    done: list[Note] = []
    skipped = list(photos.skipped)
    with console.progress(len(entries), "Preparing", "photos") as shown:
        for entry, note in zip(entries, _notes_for(entries, out), strict=True):
            sample = shards.read_entry(entry, photos.reading)
            if isinstance(sample, Skip):
                skipped.append(sample)
            else:
                preparer.prepare(sample, note)
                done.append(note)
            shown.update()

    flaws = judging.flaws_of(done, request.class_name)
    results = [page.result_of(note, flaws[note.key], out) for note in done]
    words = ["--data.instance_data", out.folder.name, "--data.instance_prompt", f"a photo of {request.subject}"]
    command = f"lit-dreambooth fit --config flux2-klein-lora {shlex.join(words)}"
    out.folder.write(page.FILE, page.build(results, skipped, {"subject": request.subject, "command": command}))
    _say(results, skipped)
    count = sum(bool(one.image) for one in results)
    if not count:
        raise UserError(
            f"No photo is left to train on. If they do show a {request.class_name}, try another --class_name or "
            "--detector, or add --keep_all."
        )
    print(console.printable(f"Prepared {counted(count, 'photo')}. Look at {os.path.join(out.folder.name, page.FILE)}"))
    print(console.printable(f"Train with: {command}"))
