"""The `data` keys."""

import inspect
from dataclasses import dataclass
from typing import Annotated, Literal

from lit_dreambooth.settings.keys import Keys, plain
from lit_dreambooth.settings.ranges import (
    BATCH,
    NEVER,
    PIXELS,
    Range,
)

MAX_REPEATS = 10_000
Lines = Literal["comma", "space", "first", "random"]


@dataclass
class Subject:
    """One of several subjects in a run.

    Args:
        instance_data: These are its images, in any form that data.instance_data takes.
        instance_prompt: This is the caption of its images that have none of their own.
        trigger: These words are put in front of its captions that lack them. null takes data.trigger.
        repeats: Each of its images comes this many times in an epoch. null takes the number in a kohya folder's name,
            or 1.
        mask_data: This folder holds masks that are named like its images.
        class_prompt: This describes its class, and turns prior preservation on for that class.
        class_data: These are images of that class. null keeps generated ones in the cache folder.
        num_class_images: That class has at least this many images. null takes data.num_class_images.
        subfolders: The images in the subfolders of its two folders train too. null takes data.subfolders.
        reference_data: This folder, or list of folders, holds the images that its images are edits of.
    """

    instance_data: str
    instance_prompt: str | None = None
    trigger: str | None = None
    repeats: Annotated[int | None, Range(1, MAX_REPEATS)] = None
    mask_data: str | None = None
    class_prompt: str | None = None
    class_data: str | None = None
    num_class_images: Annotated[int | None, Range(0, 10**6)] = None
    subfolders: bool | None = None
    reference_data: str | list[str] | None = None


def as_list(folders: str | list[str] | None) -> list[str]:
    """Gives the value of a key that takes one place or several."""
    return [folders] if isinstance(folders, str) else list(folders or [])


class DataKeys(Keys):
    """Instance and class images in aspect buckets. A step depends only on the seed, the data and its number.

    Args:
        instance_data: These are the images to train on: a folder, a folder of WebDataset shards, a pattern like
            shards/{000..099}.tar, or an s3://, gs:// or http(s):// URL of one of these.
        instance_prompt: This is the caption of images that have none of their own, like "a photo of sks dog".
        class_data: This folder holds the class (regularization) images, and generated ones are added to it. null keeps
            them in the cache folder.
        class_prompt: This describes the class, like "a photo of a dog". Setting it turns prior preservation on.
        num_class_images: The class has at least this many images. The base model generates those that class_data lacks,
            in the buckets of the instance images.
        resolution: Buckets have about the square of this as their area. null takes the base model's own resolution.
        resolutions: Each image trains at each of these resolutions, such as [512, 768, 1024], once in each epoch.
            They take the place of resolution, and samples are made at the largest.
        global_batch_size: One optimizer step trains on this many instance images, over all devices.
        micro_batch_size: A device takes at most this many images at once, class images included, and accumulates the
            gradients of the rest. null takes as many as fit.
        subjects: These are more subjects. Each has its instance_data and, as needed, instance_prompt, trigger, repeats,
            mask_data, reference_data, class_prompt, class_data, num_class_images and subfolders.
        repeats: Each image of instance_data comes this many times in an epoch. null takes the number in a kohya
            folder's name, or 1.
        kohya_folders: Repeats and a prompt are read from folder names like "10_sks dog". strict reads instance_data
            exactly as kohya does: only the images directly in such folders, whatever their number. null is true, but
            refuses a folder whose words a prompt of yours does not hold.
        caption_field: This file extension, JSON key or metadata column holds the captions. null takes .txt and .caption
            files, and fields named text, caption or prompt.
        trigger: These words are put in place of [trigger] in instance captions, and in front of those that lack them.
            "" says that the captions are to train as they are, also where they lack the prompt's subject.
        caption_dropout: An instance image trains with an empty caption with this probability.
        shuffle_tags: The comma-separated tags of instance captions are shuffled in each step.
        tag_dropout: Each comma-separated tag of an instance caption is left out with this probability. The trigger
            always stays.
        keep_tags: This many tags stay in front, and are neither shuffled nor left out.
        stratify_timesteps: The images are taken 16 at a time, and each gets its timestep from another sixteenth of the
            range. false draws each timestep by itself.
        random_flip: Images are mirrored half of the time.
        random_crop: Images are cut at one of 8 places, and not always at the centre.
        buckets: Each image keeps its shape, in an aspect bucket. false cuts all of them square.
        bucket_step: Bucket sides are multiples of this. null takes 64, or an eighth of a resolution under 512.
        min_bucket_size: No bucket side is shorter than this. null takes 256, or half of a resolution under 512.
        max_bucket_size: No bucket side is longer than this. null takes twice the resolution.
        upscale: Small images are enlarged to fill a bucket. false trains them at their own size.
        background: This colour is put behind transparent pixels. It is a name or "#rrggbb".
        masks: This says what weights the loss: files (NAME.mask.png beside an image, or mask_data), the images' alpha,
            or none.
        mask_data: This folder holds masks that are named like the images of instance_data. White counts, and black does
            not.
        max_skipped_share: This share of the images, from 0 to 1, may be unreadable before the run stops.
        cache: Latents and text embeddings are kept on disk. auto keeps them when they fit and save time, on encodes all
            before the first step, and off encodes in every step. The result is the same.
        cache_dir: This is the cache folder. null takes lit-dreambooth under XDG_CACHE_HOME or ~/.cache.
        cache_limit_gb: Latents, embeddings and downloaded shards take at most this many gigabytes in the cache folder.
        caption_encoding: Caption and metadata files that have no byte-order mark are in this encoding, such as gbk or
            shift_jis. null takes UTF-8.
        caption_lines: This says what the lines of a caption, or the items of a list, are. comma joins them as tags,
            space joins them as wrapped text, first keeps only the first, and random draws one for each step. null takes
            comma, with a warning.
        subfolders: The images in the subfolders of instance_data and class_data train too.
        literal_captions: Captions with {a|b}, ||| or [filewords] train as they are written. false refuses them, since
            other trainers give these a meaning.
        reference_data: This folder, or list of folders, holds the images to edit (control images). Each is named like
            its result in instance_data, whose caption is the instruction.
    """

    section = "data"

    def __init__(
        self,
        instance_data: str | None = None,
        instance_prompt: str | None = None,
        class_data: str | None = None,
        class_prompt: str | None = None,
        num_class_images: Annotated[int, Range(0, 10**6)] = 200,
        resolution: Annotated[int | None, PIXELS] = None,
        global_batch_size: Annotated[int, BATCH] = 1,
        micro_batch_size: Annotated[int | None, BATCH] = None,
        subjects: list[Subject] | None = None,
        repeats: Annotated[int | None, Range(1, MAX_REPEATS)] = None,
        kohya_folders: bool | Literal["strict"] | None = None,
        caption_field: str | None = None,
        trigger: str | None = None,
        caption_dropout: Annotated[float, Range(0, 1)] = 0.0,
        shuffle_tags: bool = False,
        keep_tags: Annotated[int, Range(0, 10_000)] = 0,
        random_flip: bool = False,
        random_crop: bool = False,
        buckets: bool = True,
        bucket_step: Annotated[int | None, PIXELS] = None,
        min_bucket_size: Annotated[int | None, PIXELS] = None,
        max_bucket_size: Annotated[int | None, Range(1, 65_536)] = None,
        upscale: bool = True,
        background: str = "white",
        masks: Literal["files", "alpha", "none"] = "files",
        mask_data: str | None = None,
        max_skipped_share: Annotated[float, Range(0, 1)] = 0.0,
        cache: Literal["auto", "on", "off"] | bool = "auto",
        cache_dir: str | None = None,
        cache_limit_gb: Annotated[float, Range(0, NEVER)] = 50.0,
        caption_encoding: str | None = None,
        caption_lines: Lines | None = None,
        resolutions: list[int] | None = None,
        tag_dropout: Annotated[float, Range(0, 1)] = 0.0,
        stratify_timesteps: bool = False,
        subfolders: bool = True,
        literal_captions: bool = False,
        reference_data: str | list[str] | None = None,
    ) -> None:
        super().__init__()
        self.instance_data = plain(instance_data)
        self.instance_prompt = instance_prompt
        self.class_data = plain(class_data)
        self.class_prompt = class_prompt
        self.num_class_images = num_class_images
        self.resolution = resolution
        self.global_batch_size = global_batch_size
        self.micro_batch_size = micro_batch_size
        self.subjects = subjects and [Subject(**plain(subject)) for subject in subjects]
        self.repeats = repeats
        self.kohya_folders = kohya_folders
        self.caption_field = caption_field
        self.trigger = trigger
        self.caption_dropout = caption_dropout
        self.shuffle_tags = shuffle_tags
        self.keep_tags = keep_tags
        self.random_flip = random_flip
        self.random_crop = random_crop
        self.buckets = buckets
        self.bucket_step = bucket_step
        self.min_bucket_size = min_bucket_size
        self.max_bucket_size = max_bucket_size
        self.upscale = upscale
        self.background = background
        self.masks = masks
        self.mask_data = plain(mask_data)
        self.max_skipped_share = max_skipped_share
        self.cache = cache
        self.cache_dir = plain(cache_dir)
        self.cache_limit_gb = cache_limit_gb
        self.caption_encoding = caption_encoding
        self.caption_lines = caption_lines
        self.resolutions = resolutions
        self.tag_dropout = tag_dropout
        self.stratify_timesteps = stratify_timesteps
        self.subfolders = subfolders
        self.literal_captions = literal_captions
        self.reference_data = plain(reference_data)
        self._finish_init(inspect.currentframe())
