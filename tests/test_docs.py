"""The manual's commands run, on a small model. A block that starts with `# Needs` is only parsed."""

import re
import shlex
import shutil

import pytest

from lit_dreambooth.__main__ import COMMANDS
from tests.running import ROOT, flags

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_BY_CI = (["tools/test"], ["tools/demo"])
"""CI runs the first. The second installs as it does, and its training is tests/test_drawn_world.py's."""


def commands(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S):
        for line in block.replace("\\\n", " ").splitlines():
            if words := shlex.split(line, comments=True):
                yield words, not block.startswith("# Needs")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_commands_and_links(command, tiny_base, mixed_photos, validating, tmp_path, monkeypatch, page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()
    monkeypatch.chdir(tmp_path)
    shutil.copytree(mixed_photos, "photos/dog")
    (tmp_path / "my.yaml").write_text("data: {instance_data: photos/dog}")
    (tmp_path / "prompts.txt").write_text("a {subject} at sea")
    (tmp_path / "train.sh").write_text("python train_dreambooth.py --instance_data_dir photos/dog --resolution 32")
    small = {"model.base": tiny_base(), "data.resolution": 32, "data.num_class_images": 2, "model.class_image_steps": 1}
    small |= {"trainer.accelerator": "cpu", "trainer.max_steps": 2, "samples.prompts": [], **validating}
    for words, runs in commands(page):
        if words[0] != "lit-dreambooth":
            assert not runs or words in RUN_BY_CI, words
            continue
        words, target = (words[1:-2], words[-1]) if ">" in words else (words[1:], None)
        assert words[0] in COMMANDS
        if runs:
            more = flags(small) if words[0] in ("fit", "doctor", "fetch", "sbatch") else []
            printed = command(*words, *more).wait().succeeded().stdout
            target and (tmp_path / target).write_text(printed)
        else:
            own = ("--address", "--sweep", "--count")
            kept = [word for n, word in enumerate(words) if n and word not in own and words[n - 1] not in own]
            command("fit", *kept, "--print_config").wait().succeeded()
