"""The data sets of kohya's sd-scripts and of musubi-tuner: a data set TOML, or the options that stand for one."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from lit_dreambooth.convert import caption_files, kinds, shared
from lit_dreambooth.convert.draft import Draft, ForeignOptions, number, switch, text, whole
from lit_dreambooth.convert.kinds import Kind
from lit_dreambooth.errors import UserError

DEFAULTS = {
    **{"min_bucket_reso": 256, "max_bucket_reso": 1024, "bucket_reso_steps": 64, "train_batch_size": 1},
    "gradient_accumulation_steps": 1,
    **{"caption_extension": ".caption", "caption_separator": ",", "token_warmup_min": 1, "dataset_repeats": 1},
}
OF_A_SUBSET: dict[str, Any] = {
    "num_repeats": whole,
    "is_reg": switch,
    "image_dir": text,
    "class_tokens": text,
    "conditioning_data_dir": text,
    "metadata_file": text,
    "control_directory": text,
}
"""These options may differ between subsets. Each has the function that reads its value."""
_SUBJECT_KEYS = {
    "image_dir": "instance_data",
    "class_tokens": "instance_prompt",
    "num_repeats": "repeats",
    "conditioning_data_dir": "mask_data",
}
NOT_NEEDED = {
    "cache_info debug_dataset resize_interpolation": "`lit-dreambooth inspect` shows what is read",
    "cache_directory": "latents are kept in data.cache_dir",
    "min_bucket_reso max_bucket_reso bucket_reso_steps bucket_no_upscale": "it has no effect with these buckets",
    "dataset_repeats train_data_dir reg_data_dir": "kohya does not use it beside this data set's own",
}
NOT_SUPPORTED = {
    "color_aug face_crop_aug_range": "the only augmentations are flips and crops",
    "caption_suffix caption_separator keep_tokens_separator secondary_separator caption_dropout_every_n_epochs "
    "token_warmup_*": "captions take a trigger, dropout and shuffling only",
    "*no_resize_control *control_resolution": "a reference is scaled with its result, or to the resolution's area",
    "image_jsonl_file": "write the captions as .txt files or metadata.jsonl, beside the images",
    "validation_split validation_seed": "put held-out images in a folder, and set validation.data",
}
_NO_METADATA = "all of the folder's images train, with captions from .txt files or a metadata.json beside them"
_OTHER_DATA = {
    "video_directory": "on videos",
    "video_jsonl_file": "on videos",
}


def side(resolution: Any) -> int:
    """Returns the side of the square that has this resolution's area."""
    sides = [int(one) for one in re.findall(r"(?<![$\w{])\d+", str(resolution))]
    return round((sides[0] * sides[-1]) ** 0.5)


def _settings_of_subsets(data_set: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """musubi-tuner's data sets have no subsets."""
    for one in data_set["datasets"]:
        for name in one.keys() & _OTHER_DATA.keys():
            raise kinds.not_trained_here(f"a model {_OTHER_DATA[name]}")
        is_musubi = one.keys() & {"image_directory", "image_jsonl_file"}
        for subset in [{}] if is_musubi else one["subsets"]:
            settings = {**data_set.get("general", {}), **one, **subset}
            settings.pop("subsets", None)
            settings.setdefault("image_dir", settings.pop("image_directory", None))
            settings["train_batch_size"] = settings.pop("batch_size", None)
            yield settings


def merge(
    data_set: Mapping[str, Any], draft: Draft, options: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns the settings that hold for all images, and each subset's own. `options` hold where a subset is silent."""
    try:
        each = list(_settings_of_subsets(data_set))
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError("The data set TOML needs [[datasets]] with [[datasets.subsets]] under them.") from error
    subsets = []
    for settings in each:
        own = ForeignOptions(draft, {name: settings.pop(name) for name in OF_A_SUBSET if name in settings}, {})
        subsets.append({name: own.get(name, OF_A_SUBSET[name]) for name in own.given})
        subsets[-1]["resolution"] = settings.get("resolution")
    for_all = {}
    for name in dict.fromkeys(name for settings in each for name in settings):
        values = [settings.get(name) for settings in each]
        if any(value is not None for value in values):
            otherwise = {**DEFAULTS, **(options or {})}.get(name, 0)
            in_effect = [otherwise if value is None else value for value in values]
            if name in ("resolution", "cache_directory"):  # These may differ at no loss.
                for_all[name] = next(filter(None, in_effect), None)
            else:
                for_all[name] = shared.one_value(draft, name, in_effect)
    for name in data_set.keys() - {"general", "datasets"}:
        draft.differs(name, "a data set TOML has no such section")
    return for_all, subsets


def _resolutions(
    given: ForeignOptions, subsets: list[dict[str, Any]], draft: Draft, kind: Kind
) -> list[dict[str, Any]]:
    """Gives the subsets, each once. Data sets that hold the same subsets at other resolutions are one."""
    usual = given.get("resolution", side)
    by_side: dict[int, list[dict[str, Any]]] = {}
    for subset in subsets:
        own = ForeignOptions(draft, {"resolution": subset.get("resolution")}, {}).get("resolution", side)
        by_side.setdefault(own or usual, []).append(
            {name: value for name, value in subset.items() if name != "resolution"}
        )
    distinct = [dict(one) for one in dict.fromkeys(tuple(one.items()) for some in by_side.values() for one in some)]
    if any(len(some) < len(distinct) for some in by_side.values()):
        draft.differs("resolution", "each image trains at each of the data sets' resolutions")
    shared.resolutions(draft, kind, list(filter(None, by_side or [usual])), given.source("resolution"))
    return distinct


def _from_options(given: ForeignOptions, draft: Draft) -> None:
    folder = given.copy("data.instance_data", "train_data_dir")
    given.copy("data.mask_data", "conditioning_data_dir")
    if given.get("in_json"):
        given.refuse("in_json", _NO_METADATA)
        given.copy("data.repeats", "dataset_repeats", whole)
        draft.set("data.kohya_folders", False, "in_json")
    elif folder:
        draft.set("data.kohya_folders", "strict", "the folders' names give the repeats, as in kohya")
    if class_folder := given.get("reg_data_dir"):
        _class_images(given, draft, class_folder, "a photo", "reg_data_dir")


def _from_subsets(given: ForeignOptions, subsets: list[dict[str, Any]], draft: Draft, is_musubi: bool) -> None:
    repeats = given.get("dataset_repeats", whole)
    subsets = [{"num_repeats": repeats, **subset} for subset in subsets]
    used = [subset for subset in subsets if subset["num_repeats"] > 0]
    own = [subset for subset in used if not subset.get("is_reg")]
    classes = [
        {"class_data": subset["image_dir"], "class_prompt": subset.get("class_tokens") or "a photo"}
        for subset in used
        if subset.get("is_reg") and subset.get("image_dir")
    ]
    found = [{ours: subset.get(name) for name, ours in _SUBJECT_KEYS.items()} for subset in own]
    for subject, subset in zip(found, own, strict=True):
        subject["reference_data"] = shared.references(draft, [subset.get("control_directory")])
    shared.subjects(draft, found, "the subsets' image_dir, class_tokens and num_repeats", classes[1:])
    # A metadata file lists its images, by paths that may lead into subfolders.
    has_metadata = any(subset.get("metadata_file") for subset in own)
    shared.plain_folders(draft, "with a data set TOML, that trainer", subfolders=has_metadata)
    if has_metadata:
        draft.differs("metadata_file", _NO_METADATA)
    if is_musubi:
        folders = [subset.get("image_dir") for subset in own]
        caption_files.refuse_uncaptioned(draft, "musubi-tuner", _caption_suffix(given), folders)
    if classes:
        _class_images(given, draft, classes[0]["class_data"], classes[0]["class_prompt"], "is_reg, image_dir")


def _class_images(given: ForeignOptions, draft: Draft, folder: str, prompt: str, source: str) -> None:
    draft.set("data.class_data", folder, source)
    draft.set("data.class_prompt", prompt, "for class images that have no caption of their own")
    draft.set("data.num_class_images", 0, "kohya generates none")
    given.copy("model.prior_loss_weight", "prior_loss_weight", number)


def _buckets(given: ForeignOptions, draft: Draft, kind: Kind, is_musubi: bool) -> None:
    buckets = bool(given.get("enable_bucket", switch))
    draft.set("data.buckets", buckets, given.source("enable_bucket"))
    sides = draft.get("data.resolutions") or [draft.get("data.resolution") or 512]
    if not buckets:
        if len(set(re.findall(r"\d+", str(given.get("resolution", str))))) > 1:
            given.refuse("resolution", "with no buckets, images are cut square, at the same area")
        return
    multiple = kind.size_multiple
    step = given.copy(
        "data.bucket_step", "bucket_reso_steps", lambda step: math.ceil(whole(step) / multiple) * multiple
    )
    if step != given.get("bucket_reso_steps", whole):
        given.refuse("bucket_reso_steps", f"this model needs a multiple of {multiple}")
    upscales = given.copy("data.upscale", "bucket_no_upscale", lambda value: not switch(value)) is not False
    if upscales and not is_musubi:  # Otherwise kohya takes each image's own shape.
        given.copy("data.min_bucket_size", "min_bucket_reso", lambda least: min(whole(least), sides[0]))
        given.copy("data.max_bucket_size", "max_bucket_reso", lambda most: max(whole(most), sides[-1]))


def _caption_suffix(given: ForeignOptions) -> str:
    return str(given.get("caption_extention") or given.get("caption_extension") or ".caption").lstrip(".")


def _captions(given: ForeignOptions, draft: Draft, is_musubi: bool, has_metadata: bool) -> None:
    given.copy("data.shuffle_tags", "shuffle_caption", switch)
    given.copy("data.tag_dropout", "caption_tag_dropout_rate", number)
    if draft.get("data.shuffle_tags") or draft.get("data.tag_dropout"):
        given.copy("data.keep_tags", "keep_tokens", whole)
    given.ignore("keep_tokens")
    given.copy("data.caption_dropout", "caption_dropout_rate", number)
    given.copy("data.trigger", "caption_prefix", lambda prefix: str(prefix).strip(" ,"))
    shared.captions_as_they_are(draft)
    draws_a_line = given.get("enable_wildcard", switch)
    lines = "space" if is_musubi else "random" if draws_a_line else "first"
    draft.set("data.caption_lines", lines, given.source("enable_wildcard"))
    if draws_a_line:
        draft.differs("enable_wildcard", "a line is drawn for each step, but {a|b} stays as it is written")
    suffix = _caption_suffix(given)
    if draft.get("data.kohya_folders") == "strict":
        source = given.source("caption_extension", "caption_extention")
        draft.set("data.caption_field", suffix, f"{source}: only these files are captions")
    elif not has_metadata:
        caption_files.read_only(draft, suffix, "caption_extension")


def convert(
    given: ForeignOptions,
    subsets: list[dict[str, Any]],
    draft: Draft,
    processes: int,
    kind: Kind = kinds.SD,
    is_musubi: bool = False,
) -> float:
    """Gives how many of our steps stand for one of kohya's."""
    subsets = _resolutions(given, subsets, draft, kind)
    if subsets:
        _from_subsets(given, subsets, draft, is_musubi)
    else:
        _from_options(given, draft)
    _buckets(given, draft, kind, is_musubi)
    has_metadata = bool(given.given.get("in_json")) or any(subset.get("metadata_file") for subset in subsets)
    _captions(given, draft, is_musubi, has_metadata)
    given.copy("data.random_flip", "flip_aug", switch)
    given.copy("data.random_crop", "random_crop", switch)
    given.copy("data.masks", "alpha_mask", lambda value: "alpha" if switch(value) else None)

    batch = given.get("train_batch_size", whole)
    accumulation = given.get("gradient_accumulation_steps", whole)
    in_a_step = batch * accumulation * processes
    source = f"batch_size {batch} x gradient_accumulation_steps {accumulation} x {processes} processes"
    instances = in_a_step / 2 if draft.get("data.class_data") else in_a_step
    if instances < in_a_step:
        source += ", half of which are class images in kohya"
        draft.notes.append("kohya's loss with class images is half of ours. Adam's steps do not depend on that scale.")
    global_batch = max(round(instances), 1) if instances else 0
    draft.set("data.global_batch_size", global_batch, source)
    if global_batch != instances:
        draft.differs(f"a batch of {in_a_step}", "here a step has as many class images as instance images")
    return instances / global_batch if global_batch else 1.0
