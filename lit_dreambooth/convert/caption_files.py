"""Which files are captions. Some rules have no key here, so the folders are looked into, if they are on this machine.

Call these once the subjects and data.subfolders are set.
"""

import os
from collections.abc import Collection, Iterator
from typing import Any

from lit_dreambooth.convert.draft import Draft
from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.sources.attachments import attached_to
from lit_dreambooth.data.sources.captions import TEXT_SUFFIXES
from lit_dreambooth.data.sources.metadata import METADATA_FILES
from lit_dreambooth.data.sources.naming import is_litter, is_side_file, split_suffix
from lit_dreambooth.errors import UserError

Subject = dict[str, Any]


def _subjects(draft: Draft) -> list[Subject]:
    """Gives each subject's keys, with the `data` keys where it has none of its own."""
    usual = {key: draft.get(f"data.{key}") for key in ("instance_data", "instance_prompt", "trigger", "subfolders")}
    subjects = [usual | subject for subject in draft.get("data.subjects") or [{}]]
    return [subject for subject in subjects if subject["instance_data"]]


def _are_here(subjects: list[Subject]) -> bool:
    return bool(subjects) and all(os.path.isdir(subject["instance_data"]) for subject in subjects)


def _images(subjects: list[Subject]) -> Iterator[tuple[str, str, set[str]]]:
    """Yields each image's folder, its name, and the names of the files beside it."""
    for subject in subjects:
        for folder, inner, names in os.walk(subject["instance_data"]):
            inner[:] = sorted(name for name in inner if subject["subfolders"] and not is_litter(name))
            beside = set(names)
            for name in sorted(names):
                stem, suffix = split_suffix(name)
                is_skipped = is_litter(name) or is_side_file(f"{folder}/{name}") or attached_to(stem)
                if suffix in decoding.SUFFIXES and not is_skipped:
                    yield folder, name, beside


def _first_caption(subjects: list[Subject], suffixes: Collection[str], tables: Collection[str] = ()) -> str | None:
    for folder, image, beside in _images(subjects):
        stem = split_suffix(image)[0]
        for name in (*(f"{stem}.{suffix}" for suffix in suffixes), *tables):
            if name in beside:
                return os.path.join(folder, name)
    return None


def read_none(draft: Draft, why: str) -> None:
    """The other trainer trains every image with its prompt. Here a caption always comes first."""
    subjects = _subjects(draft)
    if caption := _first_caption(subjects, TEXT_SUFFIXES, METADATA_FILES):
        raise UserError(
            f"{why}, so that trainer does not read {caption}. Here it would train in place of the prompt. "
            "Move the captions out of the folder, or change that setting so that they are read."
        )
    if not _are_here(subjects):
        draft.notes.append(f"{why}, so that trainer reads no other captions. Here they train: move them out.")


def read_only(draft: Draft, suffix: str, option: str) -> None:
    """The other trainer reads only files with this ending. `fit` refuses a data.caption_field that no image has."""
    subjects = _subjects(draft)
    if _are_here(subjects):
        has_some = _first_caption(subjects, [suffix]) is not None
    else:
        has_prompts = all(subject["instance_prompt"] or subject["trigger"] for subject in subjects)
        has_some = suffix not in TEXT_SUFFIXES or not has_prompts
    if has_some:
        draft.set("data.caption_field", suffix, f"{option}: only these files are captions")
    elif _are_here(subjects) or suffix != "txt":
        read_none(draft, f"{option} is .{suffix}")


def refuse_uncaptioned(draft: Draft, trainer: str, suffix: str, folders: Collection[str | None]) -> None:
    """In these folders, the other trainer leaves out an image that has no caption file."""
    subjects = [subject for subject in _subjects(draft) if subject["instance_data"] in folders]
    for folder, image, beside in _images(subjects):
        if f"{split_suffix(image)[0]}.{suffix}" not in beside:
            raise UserError(
                f"{os.path.join(folder, image)} has no .{suffix} file. {trainer} leaves such images out, and here "
                "they would train. Give each a caption, or move it out of the folder."
            )
    if not _are_here(subjects):
        draft.notes.append(f"{trainer} leaves out images that have no .{suffix} file. Here they train: move them out.")
