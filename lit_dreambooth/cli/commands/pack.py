"""`lit-dreambooth pack`: a folder of images and captions to WebDataset shards."""

import argparse
import logging
import re
from contextlib import nullcontext

from lit_dreambooth.cli.arguments.own_flags import refuse_repeats
from lit_dreambooth.cli.commands.flags import TYPES
from lit_dreambooth.data.sources import files, opening, packing, text
from lit_dreambooth.data.sources.attachments import MASK
from lit_dreambooth.data.sources.index import Index
from lit_dreambooth.data.sources.reading import Reading
from lit_dreambooth.data.words import counted
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import is_url, redact
from lit_dreambooth.system.console import gigabytes

log = logging.getLogger(__name__)

_NAMES_SHOWN = 50


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="lit-dreambooth pack",
        description="Write a folder of images, captions, masks and references as WebDataset shards with an index. "
        "Run it again to finish an interrupted pack, or to bring one up to date.",
        allow_abbrev=False,
    )
    refuse_repeats(parser)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="Read the images in this folder, which is never changed.")
    add("destination", metavar="DEST", help="Write the shards to this folder: a path, or an s3:// or gs:// URL.")
    add(
        "--shard_size",
        type=TYPES["pack"]["--shard_size"],
        default=packing.SHARD_SAMPLES,
        help="Put at most this many images in a shard (default: %(default)s).",
    )
    add(
        "--workers", type=TYPES["pack"]["--workers"], help="Read this many images at once (default: one for each core)."
    )
    add("--caption_field", help="Take the captions from this file extension, JSON key or metadata column.")
    add("--caption_encoding", help="Read the captions in this encoding, such as gbk or shift_jis (default: UTF-8).")
    add("--mask_data", help="Take masks from this folder, where each is named like its image.")
    add(
        "--reference_data",
        action="append",
        default=[],
        help="Take the images to edit from this folder, where each is named like its result. The flag may be repeated.",
    )
    add(
        "--max_skipped_share",
        type=TYPES["pack"]["--max_skipped_share"],
        default=0.0,
        help="Go on if at most this share of the images is unreadable (default: 0).",
    )
    return parser.parse_args(argv)


def _as_flags(message: str) -> str:
    """Messages name the config keys of `fit`, and `pack` takes these as flags."""
    return re.sub(r"\bdata\.(caption_field|caption_encoding)\b", r"--\1", message)


def main(argv: list[str]) -> None:
    arguments = _parse(argv)
    folders = {MASK: opening.find(arguments.mask_data, "--mask_data").root} if arguments.mask_data else {}
    found = opening.find(arguments.source, "SOURCE")
    if not found.is_folder:
        raise UserError(f"{redact(found.root)} holds shards already. Give it to `fit` as data.instance_data.")
    references = [
        opening.find_references(folder, "--reference_data", found.root) for folder in arguments.reference_data
    ]

    def accept(index: Index) -> None:
        opening.check_skips(index.skipped, len(index), arguments.max_skipped_share, "--max_skipped_share")
        if problem := opening.unpaired(index, bool(references)):
            raise UserError(problem)

    destination = files.normalize(arguments.destination)
    encoding = text.codec_name(arguments.caption_encoding, "--caption_encoding")
    reading = Reading(arguments.caption_field, folders, caption_encoding=encoding, reference_folders=tuple(references))
    try:
        with files.reaching(destination) if is_url(destination) else nullcontext():
            index, reused = packing.pack(
                found.root, destination, reading, accept, arguments.shard_size, arguments.workers
            )
    except UserError as error:
        raise UserError(_as_flags(str(error))) from None
    except OSError as error:
        raise UserError(
            f"Cannot write to {redact(destination)}: {error.strerror or error}. "
            "Put that right and run the same command again, or give another folder."
        ) from None
    for skip in index.skipped:
        log.warning(f"Skipped {skip.key}: {_as_flags(skip.reason)}")
    for warning in index.remarks.warnings(_NAMES_SHOWN):
        log.warning(_as_flags(warning))
    uncaptioned = sum(1 for _, caption, _ in index.all_texts() if not caption)
    size = gigabytes(sum(shard["size"] for shard in index.shards))
    ending = f", {reused:,} of them already there." if reused else "."
    print(
        f"Packed {counted(len(index), 'image')} ({uncaptioned:,} with no caption) into {redact(destination)}: "
        f"{counted(len(index.shards), 'shard')}, {size}{ending}"
    )
