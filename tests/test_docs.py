"""The manual's commands and scripts run, on a small model. A block that starts with `# Needs` is only parsed."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial

import pytest

from lit_dreambooth.__main__ import COMMANDS
from tests import manual
from tests.running import ROOT, flags

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_BY_CI = (["tools/test"], ["tools/demo"])
"""CI runs the first. The second installs as it does, and its training is tests/test_drawn_world.py's."""


def commands(page):
    for block in manual.blocks(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            if words := shlex.split(line, comments=True):
                yield words, not block.startswith("# Needs")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_commands_and_links(command, tiny_base, mixed_photos, validating, tmp_path, monkeypatch, request, page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()
    monkeypatch.chdir(tmp_path)
    if page.stem == "photos":
        (tmp_path / "phone/dog").mkdir(parents=True)
        shutil.copyfile(request.getfixturevalue("real_photos") / "dog/01.jpg", "phone/dog/01.jpg")
    else:
        shutil.copytree(mixed_photos, "photos/dog")
    for side in ("after", "before"):
        shutil.copytree(mixed_photos, f"pairs/{side}", ignore=shutil.ignore_patterns("*.txt"))
    shutil.copy(mixed_photos / "0.png", "street.jpg")
    (tmp_path / "my.yaml").write_text("data: {instance_data: photos/dog}")
    manual.save_files(page, tmp_path)
    (tmp_path / "prompts.txt").write_text("a {subject} at sea")
    (tmp_path / "train.sh").write_text("python train_dreambooth.py --instance_data_dir photos/dog --resolution 32")
    small = {"model.base": tiny_base(), "data.resolution": 32, "data.num_class_images": 2, "model.class_image_steps": 1}
    small |= {"trainer.accelerator": "cpu", "trainer.max_steps": 2, "samples.prompts": [], **validating}
    small |= {"samples.base": None}
    if page.stem == "photos":
        small |= {"model.base": tiny_base("flux2-klein")}
    if page.stem == "editing":
        small |= {"model.base": tiny_base("flux2-klein"), "validation.every": None}
    for words, runs in commands(page):
        if words[0] != "lit-dreambooth":
            assert not runs or words in RUN_BY_CI, words
            continue
        words, target = (words[1:-2], words[-1]) if ">" in words else (words[1:], None)
        assert words[0] in COMMANDS
        if runs:
            more = flags(small) if words[0] in ("fit", "doctor", "fetch", "sbatch") else []
            more += ["--trainer.accelerator=auto"] if "--gpu" in words else []
            more += request.getfixturevalue("small_models") if words[0] == "prepare" else []
            printed = command(*words, *more).wait().succeeded().stdout
            target and (tmp_path / target).write_text(printed)
        else:
            own = ("--address", "--sweep", "--count", "--at_once", "sweep")
            kept = [word for n, word in enumerate(words) if n and word not in own and words[n - 1] not in own]
            command("fit", *kept, "--print_config").wait().succeeded()


def _run_script(path):
    runpy.run_path(path, run_name="__main__")


@pytest.mark.parametrize(
    ("page", "products"),
    [
        ("README.md", ["ball/pytorch_lora_weights.safetensors"]),
        ("docs/python.md", ["ball/README.md", "ball.png", "runs/ball/model", "night.png", "ball-of-the-run/kohya"]),
    ],
)
def test_a_pages_scripts(command, tmp_path, monkeypatch, page, products):
    """They run as they stand, but for their length."""
    monkeypatch.chdir(tmp_path)
    for code in manual.blocks(ROOT / page, "python"):
        script = tmp_path / "script.py"
        script.write_text(re.sub(r"max_steps=\d+", "max_steps=3", code))
        if "devices=2" in code:  # Lightning starts the other rank by running the script again.
            done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
            assert done.returncode == 0, done.stderr
        else:
            command(program=partial(_run_script, str(script))).wait().succeeded()
    assert [name for name in products if not (tmp_path / name).exists()] == []
