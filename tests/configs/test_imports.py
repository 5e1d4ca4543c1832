"""A command imports only what it uses, and refuses a mistyped key before it imports torch."""

import re
import subprocess
import sys

import pytest

from lit_dreambooth.cli import early
from lit_dreambooth.errors import UserError
from lit_dreambooth.job import options
from lit_dreambooth.settings import trainer
from tests.running import ROOT


def launched(*argv):
    """Gives the finished process, and the modules that it has imported."""
    words = [sys.executable, "-X", "importtime", "-m", "lit_dreambooth", *map(str, argv)]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    modules = set(re.findall(r"^import time:.*\| +(\S+)$", done.stderr, re.MULTILINE))
    # A package that `import_module` loads is listed only by its parts.
    return done, modules | {name.partition(".")[0] for name in modules}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("fit --config sd15-lora --model.lora_rnak 4", "Did you mean model.lora_rank?"),
        ("fit --config MINE", "line 2: Unknown key data.instance_promt. Did you mean data.instance_prompt?"),
        ("fit --model.class_path mine.Huber --data.triger a", "Did you mean data.trigger?"),
        ("fit --model.lora_rank many", "model.lora_rank is 'many'"),
        ("sbatch --dry_run --trainer.max_stpes 4", "Did you mean trainer.max_steps?"),
        ("inspect photos --json --output_dri a", "Did you mean output_dir?"),
        ("generate run --out a --size 8 8 --samples.step 2", "Did you mean samples.steps?"),
    ],
)
def test_a_mistyped_key_is_refused_before_torch_is_imported(tmp_path, line, words):
    (tmp_path / "my.yaml").write_text("data:\n  instance_promt: a dog\n")
    done, modules = launched(*(tmp_path / "my.yaml" if word == "MINE" else word for word in line.split()))
    assert done.returncode == 2 and words in done.stderr
    assert "yaml" in modules and not modules & {"torch", "lightning", "numpy"}


def test_the_keys_that_are_known_before_lightning_is_imported_are_its_own():
    assert sorted(trainer.KEYS) == sorted(options.TRAINER_DEFAULTS)


SUBCLASS = """
from __future__ import annotations

import pathlib
from typing import TYPE_CHECKING

from lit_dreambooth import DreamBooth

if TYPE_CHECKING:
    import torch


class Tagged(DreamBooth):
    def __init__(self, tag: str, notes: pathlib.Path | None = None, act: torch.nn.Module | None = None, **kwargs):
        super().__init__(**kwargs)
        self.given_keys = (tag, notes, type(act).__name__)
"""


def test_the_keys_of_a_subclass_wait_for_its_import(cli, tmp_path, monkeypatch):
    (tmp_path / "tagged.py").write_text(SUBCLASS)
    monkeypatch.syspath_prepend(tmp_path)
    parsed = cli("--model.act=torch.nn.ReLU", file="model: {tag: 007, notes: a/b, class_path: tagged.Tagged}")
    tag, notes, act = parsed.build_model().given_keys
    assert (tag, notes.name, act) == ("007", "b", "ReLU")
    assert parsed.as_dict()["model"]["notes"] == "a/b"

    mistyped = ["--config", "my.yaml", "--model.tga=a"]
    assert not early.answer("fit", mistyped)
    with pytest.raises(UserError, match=r"Did you mean model\.tag\?"):
        cli(*mistyped)


@pytest.mark.parametrize(
    ("line", "unused"),
    [
        (
            "inspect demo:photos --data.resolution 32 --json",
            {"diffusers", "peft", "bitsandbytes", "lit_dreambooth.module"},
        ),
        ("sbatch --dry_run --config demo", set()),
    ],
    ids=["inspect", "sbatch"],
)
def test_a_command_imports_only_what_it_uses(line, unused):
    """`sbatch` sizes the model, so it needs diffusers, which imports peft."""
    done, modules = launched(*line.split())
    assert done.returncode == 0, done.stderr[-2000:]
    assert "lightning" in modules and not modules & {"wandb", "deepspeed", *unused}
