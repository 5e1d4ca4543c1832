"""One training task, as a command of each trainer."""

import json
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from timed_steps import flags

PROMPT, CLASS_PROMPT = "a photo of sks dog", "a photo of a dog"
SHAPES = {"mixed": [(9, 7), (7, 9)], "landscape": [(9, 7)], "square": [(8, 8)]}
"""Widths and heights in eighths of the resolution. These are the buckets of 4:3 photos."""


def model_folder(work: Path, name: str) -> Path:
    """`sd15`, `small` or `narrow`, made with random weights on first use, or else a diffusers folder."""
    if name not in ("sd15", "small", "narrow"):
        return Path(name).absolute()
    if not (work / name / "model_index.json").exists():
        from concurrent.futures import ProcessPoolExecutor  # Its memory goes back before any contestant starts.

        with ProcessPoolExecutor(1) as pool:
            pool.submit(_make_model, name, work / name).result()
    return work / name


def _make_model(name: str, folder: Path) -> None:
    from safetensors.torch import load_file, save_file

    import random_models

    pipeline = getattr(random_models, name)()
    pipeline.save_pretrained(folder)
    pipeline.tokenizer.backend_tokenizer.model.save(str(folder / "tokenizer"))  # As kohya's transformers reads it.
    text = folder / "text_encoder" / "model.safetensors"  # With the names that published models have.
    tensors = {f"text_model.{key.removeprefix('text_model.')}": value.clone() for key, value in load_file(text).items()}
    save_file(tensors, text, {"format": "pt"})


def photo_folders(work: Path, photos: Path | None) -> tuple[Path, Path]:
    """Instance and class images, in folders named as kohya needs them. The class images are the same pictures."""
    instance, others = work / "photos" / f"1_{PROMPT}", work / "class" / f"1_{CLASS_PROMPT}"
    for folder in (instance, others):
        shutil.rmtree(folder.parent, ignore_errors=True)
        if photos:
            shutil.copytree(photos, folder)
            continue
        folder.mkdir(parents=True)
        for number in range(5):
            _drawn(number).save(folder / f"{number}.jpg")
    return instance, others


def _drawn(seed: int) -> Image.Image:
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((1024, 1024), Image.Resampling.BICUBIC)


def bucket_sizes(shapes: str, resolution: int) -> list[tuple[int, int]]:
    return [(resolution * width // 8, resolution * height // 8) for width, height in SHAPES[shapes]]


def shaped_photo_folders(
    work: Path, photos: Path | None, shapes: str, resolution: int, batch: int
) -> tuple[Path, Path]:
    """Crops the photos to the shapes in turn. Some come twice, so that kohya's batches, each of one shape, are full."""
    if photos:
        files = [file for file in sorted(photos.glob("*")) if file.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp")]
        if not files:
            raise SystemExit(f"There is no JPEG, PNG or WebP photo in {photos}.")
        pictures = [ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in files]
    else:
        pictures = [_drawn(number) for number in range(4)]
    sizes = bucket_sizes(shapes, resolution)
    multiple = batch * len(sizes)
    cropped = work / "cropped"
    shutil.rmtree(cropped, ignore_errors=True)
    cropped.mkdir(parents=True)
    for number in range(math.ceil(len(pictures) / multiple) * multiple):
        ImageOps.fit(pictures[number % len(pictures)], sizes[number % len(sizes)]).save(cropped / f"{number}.png")
    return photo_folders(work, cropped)


@dataclass(frozen=True)
class Task:
    """`batch` instance images and as many class images on each device, with AdamW and clipping."""

    base: Path
    photos: Path
    class_photos: Path
    out: Path
    resolution: int
    steps: int
    batch: int = 1
    precision: str = "no"
    on_gpu: bool = False
    lora_rank: int | None = None
    train_text_encoder: bool = False
    shapes: str = "square"

    def fresh(self, **changes: object) -> "Task":
        shutil.rmtree(self.out, ignore_errors=True)
        return replace(self, **changes)

    def ours(self, hosts: int = 1, **more: object) -> list[str]:
        settings = {
            "output_dir": self.out,
            "checkpoint_every": "null",
            "samples.prompts": "[]",
            "model.base": self.base,
            "model.lora_rank": self.lora_rank,
            "model.train_text_encoder": str(self.train_text_encoder).lower(),
            "data.instance_data": self.photos,
            "data.class_data": self.class_photos,
            "data.class_prompt": CLASS_PROMPT,
            "data.num_class_images": 0,
            "data.resolution": self.resolution,
            "data.buckets": str(self.shapes != "square").lower(),
            "data.global_batch_size": self.batch * hosts,
            "data.cache_dir": self.out / "cache",
            "trainer.accelerator": "cuda" if self.on_gpu else "cpu",
            "trainer.num_nodes": hosts,
            "trainer.precision": {"no": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[self.precision],
            "trainer.max_steps": self.steps,
        }
        return ["lit_dreambooth", "fit", *flags(settings | more)]

    def diffusers(self, script: Path) -> list[str]:
        """`script` is train_dreambooth.py; its LoRA siblings lie beside it. They have no buckets, and crop squares."""
        is_sdxl = (self.base / "text_encoder_2").exists()
        settings = {
            "pretrained_model_name_or_path": self.base,
            "output_dir": self.out,
            "instance_data_dir": self.photos,
            "instance_prompt": PROMPT,
            "with_prior_preservation": True,
            "class_data_dir": self.class_photos,
            "class_prompt": CLASS_PROMPT,
            "num_class_images": len(list(self.class_photos.iterdir())),
            "resolution": self.resolution,
            "center_crop": True,
            "train_batch_size": self.batch,
            "max_train_steps": self.steps,
            "checkpointing_steps": 10**9,
            "mixed_precision": self.precision,
            "train_text_encoder": self.train_text_encoder or None,
            "rank": self.lora_rank,
            # SDXL's script does this unasked.
            "pre_compute_text_embeddings": not (is_sdxl or self.train_text_encoder) or None,
            "allow_tf32": self.on_gpu or None,
            "set_grads_to_none": not self.lora_rank or None,
        }
        if is_sdxl:
            script = script.with_name("train_dreambooth_lora_sdxl.py")
        elif self.lora_rank:
            script = script.with_name("train_dreambooth_lora.py")
        return [str(script), *flags(settings)]

    def kohya(self, checkout: Path) -> list[str]:
        """At its fastest: cached latents, torch's attention, a fused optimizer and no loader processes."""
        tokenizers = self.out / "tokenizers"
        shutil.copytree(self.base / "tokenizer", tokenizers / "openai_clip-vit-large-patch14", dirs_exist_ok=True)
        settings: dict[str, object] = {
            "pretrained_model_name_or_path": self.base,
            "tokenizer_cache_dir": tokenizers,
            "output_dir": self.out,
            "train_data_dir": self.photos.parent,
            "reg_data_dir": self.class_photos.parent,
            "resolution": self.resolution,
            "train_batch_size": 2 * self.batch,
            "max_train_steps": self.steps,
            "mixed_precision": self.precision,
            "enable_bucket": self.shapes != "square" or None,
            "max_bucket_reso": 2 * self.resolution,
            "cache_latents": True,
            "cache_latents_to_disk": True,
            "sdpa": True,
            "optimizer_args": "fused=True",
            "max_data_loader_n_workers": 0,
        }
        if self.lora_rank:
            settings |= {"network_module": "kohya_attention_lora", "network_dim": self.lora_rank}
            settings |= {"network_train_unet_only": not self.train_text_encoder or None}
        else:
            settings |= {"stop_text_encoder_training": None if self.train_text_encoder else -1}
        return [str(checkout / ("train_network.py" if self.lora_rank else "train_db.py")), *flags(settings)]

    def floor(self) -> list[str]:
        settings = {name: getattr(self, name) for name in ("base", "steps", "precision", "lora_rank")}
        settings |= {"images": 2 * self.batch, "sizes": json.dumps(bucket_sizes(self.shapes, self.resolution))}
        return [str(Path(__file__).with_name("floor.py")), *flags(settings)]
