"""What earlier releases stored, in today's terms. No other module compares a version or knows a release's habits.

`pack` imports this, so it must not import torch.
"""

import html
import os
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any

from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import redact

# ---- The rules by which a run reads its data ----


@dataclass(frozen=True)
class Rules:
    """A run keeps the rules that it began with, so that it resumes with the same images, captions and steps.

    The defaults are a new run's. Where the same files would now give other steps, add a rule and raise `version`.
    """

    version: int = 4
    """A checkpoint stores this as `reading_version`."""
    cached_as: int = 4
    """Versions that find the same in a source share its cached shards."""
    checks_images: bool = True
    """Colours are a viewer's. HDR, animations and blank masks are bad files."""
    checks_shards: bool = True
    """A name twice in a shard is a bad file. A pack's captions must fit the keys, and its control images stay out."""
    checks_metadata: bool = True
    """metadata.json may hold a row a line or lie in a shard, and an image that loses its caption with it is refused."""
    checks_class_images: bool = True
    """Generated ones serve only their own prompt and precision, and `kohya_folders: strict` holds for the rest."""
    refuses_doubts: bool = True
    """A key must settle captions that can be meant in two ways. A subject's empty trigger is such an answer."""
    keeps_json_captions: bool = True
    fills_subject: bool = True
    """{subject} in a caption stands for the trigger."""
    assumes_encoding: bool = False
    """A caption that is not Unicode is read as Windows-1252."""
    pairs_class_images: bool = True
    """Class images are generated in the photos' buckets, and go with photos of their shape."""
    skips_control_images: bool = True
    reads_optional_metadata: bool = True
    """A folder's metadata.json and metadata.parquet give captions."""
    fills_placeholders: bool = True
    """[trigger] and [name] in a caption stand for the trigger."""
    joins_lines_with_comma: bool = True
    refuses_lists_of_objects: bool = True
    assumes_any_bytes: bool = True
    """Without this, four bytes in a row beyond ASCII make a caption of an assumed encoding a bad file."""


CURRENT_RULES = Rules()
_RULES_3 = Rules(
    version=3,
    cached_as=2,
    checks_images=False,
    checks_shards=False,
    checks_metadata=False,
    checks_class_images=False,
    refuses_doubts=False,
    keeps_json_captions=False,
    fills_subject=False,
    assumes_encoding=True,
)
_RULES_2 = replace(_RULES_3, version=2, pairs_class_images=False)
_RULES_1 = replace(
    _RULES_2,
    version=1,
    cached_as=1,
    skips_control_images=False,
    reads_optional_metadata=False,
    fills_placeholders=False,
    joins_lines_with_comma=False,
    refuses_lists_of_objects=False,
    assumes_any_bytes=False,
)


def rules_of(manifest: Mapping[str, Any]) -> Rules:
    """Gives the rules that a checkpoint's run began with. Release 0.1 noted none."""
    for rules in (_RULES_1, _RULES_2, _RULES_3, CURRENT_RULES):
        if rules.version == manifest.get("reading_version", 1):
            return rules
    raise UserError("This run reads its data by the rules of a newer release. Upgrade lit-dreambooth.")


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
