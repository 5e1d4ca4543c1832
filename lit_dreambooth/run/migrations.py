"""What earlier releases stored, in today's terms. No other module compares a version or knows a release's habits.

`pack` imports this, so it must not import torch.
"""

import html
import os
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from types import NoneType
from typing import Any

from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import redact

# ---- The rules by which a run reads its data ----


def _since(version: int) -> Any:
    return property(lambda rules: rules.version >= version)


@dataclass(frozen=True)
class Rules:
    """A run keeps the rules that it began with, so that it resumes with the same images, captions and steps."""

    version: int = 4
    """Checkpoints call this `reading_version`. Raise it and add a rule when the same files would give other steps."""

    skips_control_images = _since(2)
    reads_optional_metadata = _since(2)
    """A folder's metadata.json and metadata.parquet give captions."""
    fills_placeholders = _since(2)
    """[trigger] and [name] in a caption stand for the trigger."""
    joins_lines_with_comma = _since(2)
    refuses_lists_of_objects = _since(2)
    assumes_any_bytes = _since(2)
    """Without this, four bytes in a row beyond ASCII make a caption of an assumed encoding a bad file."""
    pairs_class_images = _since(3)
    """Class images are generated in the photos' buckets, and go with photos of their shape."""
    checks_encoding = _since(4)
    """Without this, a caption that is not Unicode is read as Windows-1252."""
    checks_images = _since(4)
    """Colours are a viewer's. HDR, animations and blank masks are bad files."""
    checks_shards = _since(4)
    """A name twice in a shard is a bad file. A pack's captions must fit the keys, and its control images stay out."""
    checks_metadata = _since(4)
    """metadata.json may hold a row a line or lie in a shard, and an image that loses its caption with it is refused."""
    checks_class_images = _since(4)
    """Generated ones serve only their own prompt and precision, and `kohya_folders: strict` holds for the rest."""
    refuses_doubts = _since(4)
    """A key must settle captions that can be meant in two ways. A subject's empty trigger is such an answer."""
    keeps_json_captions = _since(4)
    fills_subject = _since(4)
    """{subject} in a caption stands for the trigger."""
    reads_references = _since(4)
    """NAME.reference.png is no photo, but the image that NAME is an edit of."""

    @property
    def cached_as(self) -> int:
        """Version 3 finds the same in a source as version 2, and shares its cached shards."""
        return 2 if self.version == 3 else self.version


CURRENT_RULES = Rules()


def of_ckpt(ours: Mapping[str, Any]) -> dict[str, Any]:
    """Completes our part of a .ckpt. Release 0.2 read its data by version 3, and did not note that."""
    return {"reading_version": 3, **ours}


def rules_of(manifest: Mapping[str, Any]) -> Rules:
    """Gives the rules that a checkpoint's run began with. Release 0.1 noted none."""
    rules = Rules(manifest.get("reading_version", 1))
    if rules.version > CURRENT_RULES.version:
        raise UserError("This run reads its data by the rules of a newer release. Upgrade lit-dreambooth.")
    return rules


def base_config_of(manifest: Mapping[str, Any], edit_config: str | None) -> str | None:
    """Releases 0.1 and 0.2 took a single file of Qwen-Image-Edit for Qwen-Image. Gives that for a run of theirs."""
    is_qwen = (edit_config or "").startswith("Qwen/")
    return "Qwen/Qwen-Image" if is_qwen and not rules_of(manifest).reads_references else None


# ---- Release 0.1's checkpoints and saved configs. A config is given by its dotted keys. ----


def upgraded_manifest(
    manifest: Mapping[str, Any], config: Mapping[str, Any], digest_of_lora: Callable[[str], str | None]
) -> dict[str, Any]:
    """Adds the facts that release 0.1 kept only in the saved config, which is empty if it is lost."""
    added = {
        "has_class_data": bool(config.get("data.class_data")),
        "adjustable": config,
        "lists_subjects": "lora_init" in manifest,
    }
    if config and "lora_init" not in manifest:
        place = config.get("model.lora_init")
        added["lora_init"] = digest_of_lora(place) if place else None
    return {**added, **manifest}


def in_place_of_null(hint: Any, default: Any) -> Any:
    """Release 0.1 let null into keys that take none. It acted as false, or as the default."""
    if NoneType in typing.get_args(hint):
        return None
    return False if hint is bool else default


def left_out_of(config: Mapping[str, Any], manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.1 saved no nulls, and cut the URLs in prompts. The checkpoint's manifest has both."""
    if any(value is None for key, value in config.items() if key.startswith("model.")):
        return {}
    found: dict[str, Any] = {} if "checkpoint_every" in config else {"checkpoint_every": None}
    for key, trained_with in manifest["config"].items():
        is_lost = trained_with is None and config.get(key, False) is False and "[" not in key
        is_cut = isinstance(trained_with, str) and config.get(key) == redact(trained_with) != trained_with
        if is_lost or is_cut:
            found[key] = trained_with
    return found


def was_saved_as_text(word: str) -> bool:
    """Release 0.1 saved the prompt "None" with no quotes. Says whether that word of a saved config is such a text."""
    return word.lower() == "none"


RETUNED = (("*-lora.yaml", "data.num_class_images", 200), ("sd15-lora.yaml", "trainer.max_steps", 800))
"""These recipes had these values in release 0.1."""


def before_retuning(recipes: Mapping[str, str]) -> dict[str, int]:
    """`recipes` has the path of the recipe that sets each key. Gives the keys that had other values, with those."""
    return {key: value for pattern, key, value in RETUNED if PurePath(recipes.get(key, "")).match(pattern)}


def may_have_run_in(folder: str, report_page: bytes) -> bool:
    """Release 0.1 noted a run's folder only in the report's title, as it was typed."""
    title = re.search(r"<title>(.*)</title>", report_page.decode(errors="replace"))
    typed = os.path.normpath(html.unescape(title[1])).lstrip("./~") if title else ""
    return f"/{os.path.normpath(folder)}".endswith(f"/{typed}") or not typed


# ---- Release 0.1's files, which no record lists ----

FIRST_LOCK = re.compile(rb"process \d+ on [^\n]*\n")
"""That release locked a folder with one line, and then replaced its config.yaml."""
FIRST_CARD = re.compile(
    rb"---\n(?:(?:library_name|instance_prompt|tags|base_model):[^\n]*\n|[- ] [^\n]*\n)+---\n\n# A DreamBooth [^\n]+\n"
    rb"\nTrained for [\d,]+ steps with lit-dreambooth \S+\. The base model's licence applies\.\n"
    rb"\n## Trigger\n\n(?:    [^\n]*\n\n)*## Settings\n\n(?:    [^\n]*\n)+"
)
"""This matches the whole of its model card, which has no checksum."""
