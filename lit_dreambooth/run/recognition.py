"""Knows our files by their content, where no record lists them: release 0.1 kept none, and a copy may lack it."""

import re
import zlib

from lit_dreambooth.run import migrations, names, record
from lit_dreambooth.run.folder import Folder
from lit_dreambooth.run.lease import LOCK

HEAD_BYTES = 128
MOST_TEXT_BYTES = 1 << 22
PNG = b"\x89PNG\r\n\x1a\n"
_PNG_SECOND_CHUNK_TYPE = 37
"""The type of a PNG's second chunk starts here, after the signature, the header chunk and its own length."""
_TENSORS_HEADER_START = 8
"""A safetensors file begins with the length of its JSON header, in this many bytes."""
METRICS_HEADER = b"step,train/loss,train/instance_loss,train/prior_loss,"
OPENINGS = {
    record.RECORD: record.OPENING,
    names.METRICS: METRICS_HEADER,
    names.METRICS_COPY: METRICS_HEADER,
    names.REPORT: b'{\n  "version": 1,\n  "release": ',
    names.VALIDATION: b'{\n "version": 1,\n "best_step": ',
    names.MANIFEST: b'{\n "version": 1,\n "step": ',
    names.REPORT_PAGE: b'<!doctype html><html lang="en"><meta charset="utf-8">\n<meta http-equiv="Content-Security-',
}
TENSORS_OPENING = b'{"__metadata__":{"format":"pt"'
CARD_SENTENCE = rb"\nTrained for [\d,]+ steps with lit-dreambooth \S+\. The base model's licence applies\.\n"


def _begins(head: bytes, opening: bytes) -> bool:
    """A file that is cut off inside its opening counts too."""
    return head.startswith(opening) or opening.startswith(head)


def looks_like_ours(folder: Folder, name: str) -> bool:
    """Judges a file of one of our names by its first bytes, so that one that is cut off is still known."""
    head = folder.head(name, HEAD_BYTES)
    base_name = name.rpartition("/")[2]
    if head is None:
        return False
    if name == LOCK:
        return not head or re.match(rb"process \d+ on ", head) is not None
    if base_name in OPENINGS:
        return _begins(head, OPENINGS[base_name])
    if name == names.WANDB_ID:
        return re.fullmatch(rb"[\w.-]*", head) is not None
    if name == names.COMPARISON or names.matches(name, [names.FULL_IMAGES]):
        return _begins(head, PNG)
    if name.endswith(".png"):
        return is_grid(head)
    if name.endswith(".safetensors"):
        return _begins(head[_TENSORS_HEADER_START:], TENSORS_OPENING)
    return not name.endswith(".json") or _begins(head, b"{")


def is_grid(head: bytes | None) -> bool:
    """A grid's first chunk after the PNG header notes its rows."""
    return head is not None and _begins(head, PNG) and _begins(head[_PNG_SECOND_CHUNK_TYPE:], b"tEXtrows\0")


def is_saved_config(folder: Folder, name: str) -> bool:
    return re.search(rb"^config_version: \d+", folder.head(name, MOST_TEXT_BYTES) or b"", re.M) is not None


def is_exported_file(folder: Folder, name: str) -> bool:
    """A single file that we export holds the run's settings under a key of ours."""
    head = folder.head(name, MOST_TEXT_BYTES) or b""
    return head[_TENSORS_HEADER_START:].startswith(TENSORS_OPENING) and b'"lit_dreambooth":"{' in head


def sealed(card: bytes) -> bytes:
    """Adds a comment with the card's checksum, by which we know that nobody has edited it."""
    return card + b"\n<!-- lit-dreambooth %08x -->\n" % zlib.crc32(card)


def is_unedited_card(folder: Folder, name: str) -> bool:
    card = folder.head(name, MOST_TEXT_BYTES) or b""
    seal_length = len(sealed(b""))
    return card == sealed(card[:-seal_length]) or migrations.FIRST_CARD.fullmatch(card) is not None


def has_card(folder: Folder, relative: str) -> bool:
    """Says whether we wrote the card in that folder, even if it was edited since."""
    return re.search(CARD_SENTENCE, folder.head(names.join(relative, names.CARD), MOST_TEXT_BYTES) or b"") is not None
