"""One training task, as a command of each trainer."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from timed_steps import flags

PROMPT, CLASS_PROMPT = "a photo of sks dog", "a photo of a dog"


def model_folder(work: Path, name: str) -> Path:
    """`sd15` or `small`, made with random weights on first use, or else a diffusers folder."""
    if name not in ("sd15", "small"):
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
            coarse = np.random.default_rng(number).integers(0, 256, (8, 8, 3), dtype=np.uint8)
            Image.fromarray(coarse).resize((1024, 1024), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg")
    return instance, others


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
            "data.buckets": "false",
            "data.global_batch_size": self.batch * hosts,
            "data.cache_dir": self.out / "cache",
            "trainer.accelerator": "cuda" if self.on_gpu else "cpu",
            "trainer.num_nodes": hosts,
            "trainer.precision": {"no": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[self.precision],
            "trainer.max_steps": self.steps,
        }
        return ["lit_dreambooth", "fit", *flags(settings | more)]

    def diffusers(self, script: Path) -> list[str]:
        """`script` is train_dreambooth.py; its LoRA sibling lies beside it."""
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
        }
        return [str(script.with_name("train_dreambooth_lora.py") if self.lora_rank else script), *flags(settings)]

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
            "cache_latents": True,
            "sdpa": True,
            "optimizer_args": "fused=True",
            "max_data_loader_n_workers": 0,
        }
        if self.lora_rank:
            settings |= {"network_module": "networks.lora", "network_dim": self.lora_rank}
            settings |= {"network_train_unet_only": not self.train_text_encoder or None}
        else:
            settings |= {"stop_text_encoder_training": None if self.train_text_encoder else -1}
        return [str(checkout / ("train_network.py" if self.lora_rank else "train_db.py")), *flags(settings)]

    def floor(self) -> list[str]:
        settings = {name: getattr(self, name) for name in ("base", "resolution", "steps", "precision", "lora_rank")}
        return [str(Path(__file__).with_name("floor.py")), *flags(settings | {"images": 2 * self.batch})]
