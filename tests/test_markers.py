"""A marker is planted in all that a user can type or photograph. Each turns up only where docs/sharing.md says."""

import dataclasses
import json
import random
import shutil
import typing
from fnmatch import fnmatchcase

import pytest
from PIL import Image

from lit_dreambooth import DreamBooth, DreamBoothDataModule
from lit_dreambooth.settings import Settings
from tests import hooks
from tests.running import contents, flags

SAVED = ("run/config.yaml", "run/wandb/*", "wandb-data/*", "logs/*")
"""The saved config, W&B's record of it, and a logger's."""
OWN = (*SAVED, "run/*checkpoints/*", "run/.lit-dreambooth-files.json", "run/validation.json", "cache/*")
PAGE = ("run/report.html", "run/report.json", "run/samples/*")
JOBS = ("script", "spec")
SHARED = ("run/model/*", "run/loras/*", "exported/*")
MAY_HOLD = {
    "secret": (),
    "exif": ("cache/packs-v1/*",),
    "caption": (*OWN, *PAGE, "pack/*"),
    "file": (*OWN, *PAGE, "pack/*"),
    "path": (*OWN, *JOBS),
    "output": (*OWN, *JOBS, "run/report.*"),
    "setting": (*OWN, *JOBS),
    "sample": (*OWN, *JOBS, *PAGE),
    "setup": ("script",),
    "subject": (*OWN, *JOBS, *PAGE, *SHARED),
}
CHOICES = {
    *("model.base_config", "model.vae", "model.text_encoders", "model.lora_init", "model.frozen_lora", "start_from"),
    *("samples.base", "samples.base_config", "data.mask_data", "validation.data", "vertex.hf_token_file"),
    *("model.optimizer", "model.lr_schedule", "model.lora_targets", "data.caption_field", "data.caption_encoding"),
    *("data.reference_data", "samples.references", "validation.reference_data"),
    *("data.background", "slurm.time", "slurm.memory", "slurm.array", "vertex.machine_type", "vertex.accelerator_type"),
}
"""These text keys take no free text, or name a further model or folder as `model.base` and `data.class_data` do."""


def takes_text(hint):
    return hint is str or (
        typing.get_origin(hint) not in (typing.Literal, dict) and any(map(takes_text, typing.get_args(hint)))
    )


def text_keys():
    hints = {
        f"{one.section}.{name}": hint
        for one in (DreamBooth, DreamBoothDataModule)
        for name, hint in one.own_hints().items()
    }
    for name, hint in typing.get_type_hints(Settings).items():
        inner = typing.get_type_hints(hint) if dataclasses.is_dataclass(hint) else {"": hint}
        hints |= {f"{name}.{key}".rstrip("."): one for key, one in inner.items()}
    return {key for key, hint in hints.items() if takes_text(hint)}


class Markers:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.planted = {}

    def __call__(self, kind, where):
        marker = "zq" + "".join(self.random.choices("abcdefghijklmnopqrstuvwxy", k=16))
        self.planted[marker] = (kind, where)
        return marker


def write_photos(folder, mark):
    folder.mkdir(parents=True)
    for number in range(3):
        exif = Image.Exif()
        exif[0x013B] = mark("exif", "the artist")
        exif.get_ifd(0x8825)[18] = mark("exif", "GPS")
        name = mark("file", "a photo's name")
        suffix = mark.random.choice(["jpg", "png", "webp", "heic"])
        photo = Image.effect_noise((32, 32), 60).convert("RGB")
        photo.save(folder / f"{name}.{suffix}", exif=exif.tobytes(), xmp=mark("exif", "XMP").encode())
        if number:
            (folder / f"{name}.txt").write_text(f"a thing {mark('caption', 'a caption')}")
    (folder / f"{mark('file', 'an unused file')}.doc").write_text("")
    return folder


@pytest.mark.slow("1", "2")
@pytest.mark.parametrize("seed", range(3))
def test_each_marker_is_only_where_the_manual_says(command, usual, tiny_base, validating, tmp_path, seed):
    mark = Markers(seed)
    inputs = tmp_path / f"my {mark('path', 'the folder of all inputs')}"
    out = tmp_path / mark("output", "output_dir")
    photos = write_photos(inputs / "photos", mark)
    clip = shutil.copytree(validating["validation.image_encoder"], inputs / "clip")
    logger = {"save_dir": str(out / "logs"), "api_key": mark("secret", "a logger's key")}
    saver = {"class_path": "lightning.pytorch.callbacks.ModelCheckpoint", "init_args": {"every_n_train_steps": 2}}
    secrets = {
        "trainer.callbacks": [saver],
        "model.hf_token": mark("secret", "a subclass's token"),
        "model.teacher_dir": f"https://me:{mark('secret', 'a password')}@127.0.0.1/?s={mark('secret', 'signature')}",
        "trainer.logger": {"class_path": "tests.test_leaks.KeyedLogger", "init_args": logger},
    }
    free = ["wandb.project", "wandb.entity", "wandb.name", "slurm.partition", "slurm.account", "slurm.job_name"]
    free += ["slurm.gpu_type", "vertex.image", "vertex.service_account"]
    keys = {key: mark("setting", key) for key in free} | {
        "output_dir": out / "run",
        "model.base": shutil.copytree(tiny_base(), inputs / "base"),
        "model.class_path": "tests.test_leaks.Distilling",
        "model.teacher_dir": f"/{mark('path', 'an argument of a subclass')}/teacher",
        "data.instance_data": photos,
        "data.class_data": inputs / "class",
        "data.cache_dir": out / "cache",
        **{f"data.{name}": mark("subject", name) for name in ("instance_prompt", "class_prompt", "trigger")},
        "samples.prompts": [f"[trigger] {mark('sample', 'samples.prompts')}"],
        "validation.prompts": [f"{{subject}} {mark('sample', 'validation.prompts')}"],
        "validation.class_prompt": mark("sample", "validation.class_prompt"),
        **{f"validation.{name}_encoder": clip for name in ("image", "text_image", "diversity")},
        "wandb.tags": [mark("setting", "wandb.tags")],
        "slurm.setup": [f"export HF_TOKEN={mark('secret', 'slurm.setup')}", f"echo {mark('setup', 'slurm.setup')}"],
        "slurm.options": {
            "comment": mark("setting", "slurm.options"),
            "export": f"ALL,API_KEY={mark('secret', 'export')}",
        },
    }
    keys["slurm.setup"].append(f"export OTHER=hf_{mark('secret', 'a token by its form')}")
    assert text_keys() - keys.keys() == CHOICES
    settings = usual | validating | keys | {"model.lora_rank": 1, "wandb.offline": True, "trainer.max_steps": 2}
    environment = {name: mark("secret", name) for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "MY_OWN")}
    environment["WANDB_DATA_DIR"] = out / "wandb-data"

    def run(*words):
        result = command(*words, before=hooks.refuse_connections, env=environment).wait().succeeded()
        assert not [one for one, (kind, _) in mark.planted.items() if kind == "secret" and one in result.stderr]
        return result.stdout.encode()

    run("fit", *flags(settings | secrets))
    for kind in ("kohya", "single-file", "diffusers-lora", "diffusers"):
        run("export", out / "run", f"--format={kind}", f"--out={out}/exported/{kind}")
    run("pack", photos, out / "pack")
    in_bucket = {
        key: f"/gcs/bucket{settings[key]}"
        for key in ("output_dir", "model.base", "data.instance_data", "data.class_data")
    }
    jobs = {"script": run("sbatch", "--dry_run", *flags(settings | secrets | {"output_dir": out / "queued"}))}
    jobs["spec"] = run("vertex", *flags(settings | in_bucket), "--trainer.accelerator=auto")

    written = contents(out) | jobs
    found = {
        marker: {name for name, content in written.items() if marker.encode() in content} for marker in mark.planted
    }
    assert any(name.endswith(".ckpt") for name in written)
    strays = {
        mark.planted[marker]: sorted(
            name for name in names if not any(fnmatchcase(name, one) for one in MAY_HOLD[mark.planted[marker][0]])
        )
        for marker, names in found.items()
    }
    assert {where: names for where, names in strays.items() if names} == {}
    assert {kind for marker, (kind, _) in mark.planted.items() if found[marker]} == MAY_HOLD.keys() - {"secret"}
    assert {"exported/kohya", "run/model/README.md", *JOBS} <= found[keys["data.trigger"]]
    assert any(
        "is not used" in one or "are not used" in one for one in json.loads(written["run/report.json"])["warnings"]
    )
