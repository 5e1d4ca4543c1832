"""kohya's data sets: its data set TOML, or the options that stand for one."""

import re
from collections.abc import Mapping
from typing import Any

from lit_dreambooth.convert.draft import Draft, ForeignOptions, number, switch, text, whole
from lit_dreambooth.errors import UserError

DEFAULTS = {"min_bucket_reso": 256, "max_bucket_reso": 1024, "bucket_reso_steps": 64, "train_batch_size": 1}
OF_A_SUBSET: dict[str, Any] = {
    "num_repeats": whole,
    "is_reg": switch,
    "image_dir": text,
    "class_tokens": text,
    "conditioning_data_dir": text,
}
"""These options may differ between subsets. Each has the function that reads its value."""
_SUBJECT_KEYS = {
    "image_dir": "instance_data",
    "class_tokens": "instance_prompt",
    "num_repeats": "repeats",
    "conditioning_data_dir": "mask_data",
}
NOT_NEEDED = {
    "caption_extension caption_extention": ".txt and .caption files are both read",
    "cache_info debug_dataset resize_interpolation": "`lit-dreambooth inspect` shows what is read",
    "min_bucket_reso max_bucket_reso bucket_reso_steps bucket_no_upscale": "buckets are off",
}
NOT_SUPPORTED = {
    "color_aug face_crop_aug_range": "the only augmentations are flips and crops",
    "caption_suffix caption_separator keep_tokens_separator secondary_separator enable_wildcard "
    "caption_tag_dropout_rate caption_dropout_every_n_epochs token_warmup_min "
    "token_warmup_step": "captions take a trigger, dropout and shuffling only",
    "in_json metadata_file": "write the captions as .txt files or metadata.jsonl",
    "validation_split validation_seed": "put held-out images in a folder, and set validation.data",
}


def merge(data_set: Mapping[str, Any], draft: Draft) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns the settings that hold for all images, and each subset's own."""
    shared: dict[str, Any] = {}
    subsets = []
    try:
        for one in data_set["datasets"]:
            for subset in one["subsets"]:
                settings = {**data_set.get("general", {}), **one, **subset}
                settings["train_batch_size"] = settings.pop("batch_size", None)
                own = ForeignOptions(draft, {name: settings.pop(name) for name in OF_A_SUBSET if name in settings}, {})
                subsets.append({name: own.get(name, OF_A_SUBSET[name]) for name in own.given})
                for name, value in settings.items():
                    if name == "subsets" or value is None:
                        continue
                    first_value = shared.setdefault(name, value)
                    if first_value != value:
                        draft.skip(f"{name} {value}", "one value holds for all data sets: the first", matters=True)
    except (KeyError, TypeError) as error:
        raise UserError("The data set TOML needs [[datasets]] with [[datasets.subsets]] under them.") from error
    for name in data_set.keys() - {"general", "datasets"}:
        draft.skip(name, "a data set TOML has no such section", matters=True)
    return shared, subsets


def _subject(subset: Mapping[str, Any]) -> dict[str, Any]:
    return {ours: subset[name] for name, ours in _SUBJECT_KEYS.items() if name in subset}


def _sources(given: ForeignOptions, subsets: list[dict[str, Any]], draft: Draft) -> None:
    subjects = [_subject(subset) for subset in subsets if not subset.get("is_reg")]
    if len(subjects) > 1:
        draft.set("data.subjects", subjects, "the subsets' image_dir, class_tokens and num_repeats")
    elif subjects:
        for name, ours in _SUBJECT_KEYS.items():
            draft.set(f"data.{ours}", subjects[0].get(ours), name)
    else:
        given.copy("data.instance_data", "train_data_dir")
        given.copy("data.repeats", "dataset_repeats", whole)
        given.copy("data.mask_data", "conditioning_data_dir")
    folder = given.get("reg_data_dir")
    class_subsets = [subset for subset in subsets if subset.get("is_reg")]
    first, *others = class_subsets or [{"image_dir": folder}]
    if first["image_dir"]:
        draft.set("data.class_data", first["image_dir"], "reg_data_dir" if folder else "is_reg, image_dir")
        why = "class_tokens" if "class_tokens" in first else "for class images that have no caption or folder name"
        draft.set("data.class_prompt", first.get("class_tokens", "a photo"), why)
        draft.set("data.num_class_images", 0, "kohya generates none")
        given.copy("model.prior_loss_weight", "prior_loss_weight", number)
    for other in others:
        draft.skip(
            f"is_reg {other.get('image_dir')}", "give each subject its class_data in data.subjects", matters=True
        )


def _side(resolution: Any) -> int:
    """Returns the side of the square that has this resolution's area."""
    sides = [int(side) for side in re.findall(r"\d+", str(resolution))]
    return round((sides[0] * sides[-1]) ** 0.5)


def convert(given: ForeignOptions, subsets: list[dict[str, Any]], draft: Draft, processes: int) -> float:
    """Gives how many of our steps stand for one of kohya's."""
    _sources(given, subsets, draft)
    given.copy("data.resolution", "resolution", _side)
    buckets = bool(given.get("enable_bucket", switch))
    draft.set("data.buckets", buckets, given.source("enable_bucket"))
    if buckets:
        given.copy("data.min_bucket_size", "min_bucket_reso", whole)
        given.copy("data.max_bucket_size", "max_bucket_reso", whole)
        given.copy("data.bucket_step", "bucket_reso_steps", whole)
        given.copy("data.upscale", "bucket_no_upscale", lambda value: not switch(value))
    given.copy("data.shuffle_tags", "shuffle_caption", switch)
    given.copy("data.keep_tags", "keep_tokens", whole)
    given.copy("data.caption_dropout", "caption_dropout_rate", number)
    given.copy("data.trigger", "caption_prefix", lambda prefix: str(prefix).strip(" ,"))
    given.copy("data.random_flip", "flip_aug", switch)
    given.copy("data.random_crop", "random_crop", switch)
    given.copy("data.masks", "alpha_mask", lambda value: "alpha" if switch(value) else None)
    if given.given.get("caption_extension", ".txt") not in (".txt", ".caption"):
        given.copy("data.caption_field", "caption_extension", lambda suffix: str(suffix).lstrip("."))

    batch = given.get("train_batch_size", whole)
    accumulation = given.get("gradient_accumulation_steps", whole) or 1
    images = batch * accumulation * processes
    source = f"batch_size {batch} x gradient_accumulation_steps {accumulation} x {processes} processes"
    instances = images / 2 if draft.get("data.class_data") else images
    if instances < images:
        source += ", half of which are class images in kohya"
        draft.notes.append("kohya's loss with class images is half of ours. Adam's steps do not depend on that scale.")
    global_batch = max(round(instances), 1)
    draft.set("data.global_batch_size", global_batch, source)
    return instances / global_batch
