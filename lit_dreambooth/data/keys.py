"""The `data` keys, and what can be checked of them before any image is read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from PIL import ImageColor

from lit_dreambooth.data import captions, files, sources, text
from lit_dreambooth.data.cache import Cache
from lit_dreambooth.data.classes import ClassSet
from lit_dreambooth.data.folders import ImageFolder
from lit_dreambooth.data.limits import MAX_REPEATS, BadSample
from lit_dreambooth.data.names import kohya_name
from lit_dreambooth.data.reading import READING_VERSION, Reading
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import cache_root, redact


@dataclass
class Subject:
    """One of several subjects in a run.

    Args:
        instance_data: Its images, in any form that data.instance_data takes.
        instance_prompt: For its images that have no caption of their own.
        trigger: Put in front of its captions that lack it; null takes data.trigger.
        repeats: Times each of its images comes in an epoch; null takes the number in a kohya folder's name, or 1.
        mask_data: A folder of masks, named like its images.
        class_prompt: Turns prior preservation on for its class.
        class_data: Images of that class; null keeps generated ones in the cache folder.
        num_class_images: How many that class has at least; null takes data.num_class_images.
    """

    instance_data: str
    instance_prompt: str | None = None
    trigger: str | None = None
    repeats: int | None = None
    mask_data: str | None = None
    class_prompt: str | None = None
    class_data: str | None = None
    num_class_images: int | None = None


def _text(key: str, value: str | None) -> str | None:
    try:
        return captions.clean(value) or None
    except BadSample as error:
        raise UserError(f"{key}: {error}. Shorten it.") from None


class DataKeys:
    """Instance and class images in aspect buckets. A step depends only on the seed, the data and its number.

    Args:
        instance_data: The images: a folder, a folder of WebDataset shards, a pattern like shards/{000..099}.tar,
            or an s3://, gs:// or http(s):// URL of one of these.
        instance_prompt: The caption of images that have none of their own, like "a photo of sks dog".
        class_data: Images of the class; generated ones are added to it. null keeps them in the cache folder.
        class_prompt: Describes the class, like "a photo of a dog". Setting it turns prior preservation on.
        num_class_images: The base model generates as many as class_data lacks of this number.
        resolution: Buckets have about this squared as their area; null takes the base model's own.
        global_batch_size: Instance images in one optimizer step, over all devices.
        micro_batch_size: Most images, class ones included, in one pass on one device; null takes as many as fit.
        subjects: More subjects, each with its instance_data and, as needed, instance_prompt, trigger, repeats,
            mask_data, class_prompt, class_data and num_class_images.
        repeats: Times each image of instance_data comes in an epoch; null takes the number in a kohya folder's
            name, or 1.
        kohya_folders: Read repeats and a prompt from folder names like "10_sks dog".
        caption_field: The file extension, JSON key or metadata column that holds the captions; null takes .txt and
            .caption files, and fields named text, caption or prompt.
        trigger: Words put in place of [trigger] in instance captions, and in front of those that lack them.
        caption_dropout: The chance that an instance image trains with an empty caption.
        shuffle_tags: Shuffle the comma-separated tags of instance captions in each step.
        keep_tags: How many tags stay in front when the rest are shuffled.
        random_flip: Mirror images half of the time.
        random_crop: Cut images at one of 8 places, not always at the centre.
        buckets: Keep each image's shape; false cuts all of them square.
        bucket_step: Bucket sides are multiples of this; null takes 64, or an eighth of a resolution under 512.
        min_bucket_size: The shortest bucket side; null takes 256, or half of a resolution under 512.
        max_bucket_size: The longest bucket side; null takes twice the resolution.
        upscale: Enlarge small images to fill a bucket; false trains them at their own size.
        background: The colour behind transparent pixels, as a name or as "#rrggbb".
        masks: What weights the loss: files (NAME.mask.png beside an image, or mask_data), the images' alpha, or none.
        mask_data: A folder of masks, named like the images of instance_data. White counts, black does not.
        max_skipped_share: The share of images, from 0 to 1, that may be unreadable before the run stops.
        cache: Keep latents and text embeddings on disk. auto does when they fit and it pays; on encodes all before
            the first step; off encodes in every step. The result is the same.
        cache_dir: The cache folder; null takes lit-dreambooth under XDG_CACHE_HOME or ~/.cache.
        cache_limit_gb: The most that latents, embeddings and downloaded shards take in the cache folder.
        caption_encoding: The encoding of caption and metadata files that have no byte-order mark, such as gbk or
            shift_jis. null takes Unicode; a file that is not Unicode is then named, and read as Windows-1252.
        caption_lines: What the lines of a caption, or the items of a list, are. comma joins them as tags, space
            joins them as wrapped text, first keeps only the first, and random draws one for each step. null takes
            comma, with a warning.
    """

    reading_version = READING_VERSION
    """The rules by which files become images and captions."""

    def __init__(
        self,
        instance_data: str | None = None,
        instance_prompt: str | None = None,
        class_data: str | None = None,
        class_prompt: str | None = None,
        num_class_images: int = 200,
        resolution: int | None = None,
        global_batch_size: int = 1,
        micro_batch_size: int | None = None,
        subjects: list[Subject] | None = None,
        repeats: int | None = None,
        kohya_folders: bool = True,
        caption_field: str | None = None,
        trigger: str | None = None,
        caption_dropout: float = 0.0,
        shuffle_tags: bool = False,
        keep_tags: int = 0,
        random_flip: bool = False,
        random_crop: bool = False,
        buckets: bool = True,
        bucket_step: int | None = None,
        min_bucket_size: int | None = None,
        max_bucket_size: int | None = None,
        upscale: bool = True,
        background: str = "white",
        masks: Literal["files", "alpha", "none"] = "files",
        mask_data: str | None = None,
        max_skipped_share: float = 0.0,
        cache: Literal["auto", "on", "off"] | bool = "auto",
        cache_dir: str | None = None,
        cache_limit_gb: float = 50.0,
        caption_encoding: str | None = None,
        caption_lines: captions.Lines | None = None,
    ) -> None:
        super().__init__()
        self.instance_data, self.instance_prompt = instance_data, instance_prompt
        self.class_data, self.class_prompt, self.num_class_images = class_data, class_prompt, num_class_images
        self.resolution, self.global_batch_size, self.micro_batch_size = resolution, global_batch_size, micro_batch_size
        self.subjects, self.repeats, self.kohya_folders = subjects, repeats, kohya_folders
        self.caption_field, self.trigger, self.caption_dropout = caption_field, trigger, caption_dropout
        self.shuffle_tags, self.keep_tags = shuffle_tags, keep_tags
        self.random_flip, self.random_crop = random_flip, random_crop
        self.buckets, self.bucket_step, self.upscale = buckets, bucket_step, upscale
        self.min_bucket_size, self.max_bucket_size = min_bucket_size, max_bucket_size
        self.background, self.masks, self.mask_data = background, masks, mask_data
        self.max_skipped_share = max_skipped_share
        self.cache, self.cache_dir, self.cache_limit_gb = cache, cache_dir, cache_limit_gb
        self.caption_encoding = caption_encoding
        self.caption_lines = caption_lines

    def keep_reading_of(self, manifest: Mapping[str, Any]) -> None:
        """Reads the data by the rules that a checkpoint's run began with. Call it before `index`."""
        version = manifest.get("reading_version", 1)
        if version > READING_VERSION:
            raise UserError("This run reads its data by the rules of a newer release. Upgrade lit-dreambooth.")
        self.reading_version = version

    def _subjects(self) -> dict[str, Subject]:
        """By the start of their config keys."""
        found = {f"data.subjects[{number}].": one for number, one in enumerate(self.subjects or [])}
        if self.instance_data is not None:
            first = Subject(self.instance_data, repeats=self.repeats, mask_data=self.mask_data)
            found = {"data.": first} | found
        return {
            key: replace(
                one,
                instance_prompt=_text(f"{key}instance_prompt", one.instance_prompt or self.instance_prompt),
                trigger=_text(f"{key}trigger", one.trigger or self.trigger),
            )
            for key, one in found.items()
        }

    def _class_owners(self) -> list[Subject]:
        return [Subject("", class_prompt=self.class_prompt, class_data=self.class_data), *(self.subjects or [])]

    def _class_sets(self) -> list[ClassSet]:
        """Subjects of one class share its images."""
        found: dict[tuple[str | None, str], int] = {}
        for owner in self._class_owners():
            if prompt := _text("data.class_prompt", owner.class_prompt):
                place = None if owner.class_data is None else files.normalize(owner.class_data)
                wanted = self.num_class_images if owner.num_class_images is None else owner.num_class_images
                found[place, prompt] = max(wanted, found.get((place, prompt), 0))
        return [ClassSet(place, prompt, wanted) for (place, prompt), wanted in found.items()]

    def _reading(self, mask_data: str | None = None) -> Reading:
        others = [one.class_data for one in self._class_owners()]
        others += [place for one in self._subjects().values() for place in (one.mask_data, one.instance_data)]
        cache = Cache(cache_root(self.cache_dir), 0)
        others += map(str, (cache.root, cache.packs, cache.scans, cache.downloads, cache.encodings, cache.class_images))
        leave_out = frozenset(files.normalize(place) for place in others if place)
        mask_folder = files.normalize(mask_data) if mask_data else None
        encoding = text.codec_name(self.caption_encoding, "data.caption_encoding")
        return Reading(self.caption_field, mask_folder, leave_out, encoding, self.reading_version)

    @property
    def class_prompts(self) -> list[str]:
        return list(dict.fromkeys(one.prompt for one in self._class_sets()))

    @property
    def has_prior(self) -> bool:
        return bool(self._class_sets())

    @property
    def images_per_step(self) -> int:
        return self.global_batch_size * (2 if self.has_prior else 1)

    def _check_values(self) -> None:
        positive = ("resolution", "global_batch_size", "micro_batch_size", "bucket_step")
        ranges = dict.fromkeys((*positive, "min_bucket_size", "max_bucket_size"), (1, math.inf))
        ranges |= dict.fromkeys(("num_class_images", "keep_tags", "cache_limit_gb"), (0, math.inf))
        ranges |= {"caption_dropout": (0, 1), "max_skipped_share": (0, 1), "repeats": (1, MAX_REPEATS)}
        for key, owner in {"data.": self, **{k: one for k, one in self._subjects().items() if k != "data."}}.items():
            for name, (low, high) in ranges.items():
                value = getattr(owner, name, None)
                if value is not None and not (low <= value <= high and math.isfinite(value)):
                    wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                    raise UserError(f"{key}{name} is {value}, but must be {wanted}.")
        try:
            ImageColor.getcolor(self.background, "RGB")
        except ValueError:
            raise UserError(f"data.background: {self.background!r} is no colour. Write white or '#808080'.") from None
        if self.instance_data is None and not self.subjects:
            raise UserError("No images are named. Set data.instance_data to a folder of photos, shards or a URL.")
        if self.instance_data is None and (self.repeats or self.mask_data):
            raise UserError("data.repeats and data.mask_data go with data.instance_data. Set them for each subject.")

    def check(self, need_captions: bool = True) -> None:
        """Refuse what is wrong at a glance. It reads names, and no images."""
        self._check_values()
        for key, subject in self._subjects().items():
            reading = self._reading(subject.mask_data)
            found = sources.find(subject.instance_data, f"{key}instance_data", reading.leave_out)
            if subject.mask_data:
                sources.find(subject.mask_data, f"{key}mask_data")
                if self.masks != "files":
                    raise UserError(f"{key}mask_data is set, but data.masks is {self.masks}. Set it to files.")
            is_kohya = self.kohya_folders and kohya_name(files.split(found.root)[1])
            named = subject.instance_prompt or subject.trigger or is_kohya
            if need_captions and found.is_folder and not named:
                entries = ImageFolder(found.root, reading)
                if not any(one.sidecars or one.listed or (self.kohya_folders and one.prompt) for one in entries):
                    problem = (
                        f"The images in {redact(found.root)} have no captions, and there is no prompt. "
                        f'Set {key}instance_prompt, as in "a photo of sks dog", or put NAME.txt beside each image.'
                    )
                    raise UserError("\n".join([problem, *entries.remarks.warnings()]))
        for owner in self._class_owners():
            if owner.class_data is not None and not (owner.class_prompt or "").strip():
                raise UserError('class_data is set, but its class_prompt is not. Set it, as in "a photo of a dog".')
        classes = self._class_sets()
        places = [one.location for one in classes if one.location]
        instances = {files.normalize(subject.instance_data) for subject in self._subjects().values()}
        for one in classes:
            if one.location in instances or places.count(one.location or "") > 1:
                raise UserError(
                    f"class_data {redact(str(one.location))} is also used for other images. Give each its own."
                )
            if one.find(self._reading()) is None and one.wanted == 0:
                raise UserError(
                    "data.class_prompt is set, but data.num_class_images is 0. Raise it, or unset the prompt."
                )
