"""Converts settings, and trains what comes of them on a small model."""

import json
import shutil

import yaml

from lit_dreambooth.cli import lightning_cli
from lit_dreambooth.convert.draft import DIFFERS
from lit_dreambooth.convert.files import Sources
from tests.language_flows import pipelines
from tests.running import flags, report


def convert_files(paths):
    """Gives the config's values by their dotted keys, and its text."""
    sources = Sources()
    for path in paths:
        sources.read(str(path))
    text = sources.config()
    values = yaml.safe_load(text)
    sections = {name: part for name, part in values.items() if isinstance(part, dict)}
    return values | {f"{name}.{key}": value for name, part in sections.items() for key, value in part.items()}, text


def convert(tmp_path, **files):
    """A file's name has _ for its dot. Its content is a text, bytes, or what is written as JSON."""
    paths = [tmp_path / name.replace("_", ".") for name in files]
    for path, content in zip(paths, files.values(), strict=True):
        written = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(written.encode() if isinstance(written, str) else written)
    return convert_files(paths)


def differences(text):
    """Gives what the config's first lines say that it cannot train."""
    first, *lines = text.splitlines()
    if first != f"# {DIFFERS}":
        assert DIFFERS not in text
        return ""
    end = next(number for number, line in enumerate(lines) if not line.startswith("#  "))
    return " ".join(" ".join(line[1:] for line in lines[:end]).split())


def train(found, text, family, tiny_base, photos, folder, **more):
    """Only what names a file, a size, a length or a device is replaced."""
    pipelines.need(family)
    (folder / "converted.yaml").write_text(text)
    images = shutil.copytree(photos, folder / "images/3_sks thing")
    for caption in list(images.glob("*.txt")) if "data.caption_field" in found else ():
        caption.rename(caption.with_suffix(f".{found['data.caption_field']}"))
    is_strict = found.get("data.kohya_folders") == "strict"
    small = {"model.base": tiny_base(family), "output_dir": folder / "run", "samples.prompts": []}
    small |= dict.fromkeys(
        ["model.vae", "model.text_encoders", "model.frozen_lora", "model.lora_init", "wandb.project"]
    )
    small |= dict.fromkeys(
        ["data.subjects", "data.class_data", "data.mask_data", "data.min_bucket_size", "data.max_bucket_size"]
    )
    small |= {
        "data.instance_data": images.parent if is_strict else images,
        "data.resolution": 32,
        "data.bucket_step": 8,
    }
    small |= {"data.resolutions": found.get("data.resolutions") and [24, 32], "data.num_class_images": 2}
    small |= {"data.global_batch_size": 2, "model.class_image_steps": 1, "model.compile": False}
    small |= {
        "trainer.accelerator": "cpu",
        "trainer.devices": 1,
        "trainer.max_steps": 2,
        "trainer.precision": "32-true",
    }
    if family in pipelines.CLASSES:
        small |= pipelines.keys(tiny_base, family)
    lightning_cli.fit([f"--config={folder}/converted.yaml", *flags(small | more)])
    assert report(folder / "run")["steps"] == 2
