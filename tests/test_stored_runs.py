"""What release 0.1 wrote, which kept no record of its files and saved no nulls, is still ours and still goes on.

finished-run-v1 is a LoRA of two steps on the demo's base, with scores, no clipping, and a URL in its trigger. It was
made in /tmp/dog, so it has also been moved.
"""

import shutil

import pytest
import yaml

from lit_dreambooth.callbacks.comparison import Comparison
from lit_dreambooth.cli.commands import export
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.errors import UserError
from lit_dreambooth.run import Run, checkpoint, saved_config
from tests.running import ROOT, contents, flags, metrics, weights

STORED = ROOT / "tests/stored"
LOSSES = [0.822220683, 0.839061677, 0.539412439, 0.773992777]
"""Release 0.1's losses when it trains that run for four steps."""


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "finished-run-v1", tmp_path / "moved")


def test_every_file_counts_as_ours(run):
    folder = Run(str(run))
    assert [name for name in contents(run) if not folder.owns(name)] == []


def test_the_config_gets_back_its_nulls_its_prompt_and_its_place(run):
    config = DreamBoothCLI([f"--config={run}/config.yaml"]).config
    assert (config.model.max_grad_norm, config.checkpoint_every) == (None, None)
    assert (config.data.trigger, config.output_dir) == ("https://x/y?id=7", str(run))
    assert DreamBoothCLI([f"--config={run}/config.yaml", "--model.max_grad_norm=2"]).config.model.max_grad_norm == 2


def test_an_output_dir_that_the_user_wrote_into_the_config_holds(run, tmp_path):
    values = yaml.safe_load((run / "config.yaml").read_text())
    (run / "config.yaml").write_text(yaml.safe_dump(values | {"output_dir": f"{tmp_path}/next"}))
    assert DreamBoothCLI([f"--config={run}/config.yaml"]).config.output_dir == f"{tmp_path}/next"


def test_it_is_finished_trains_on_and_keeps_what_the_user_added(command, run, validating):
    encoders = flags({key: value for key, value in validating.items() if key.endswith("encoder")})
    arguments = ["fit", "--config", run / "config.yaml", *encoders]
    assert "already finished" in command(*arguments).wait().succeeded().stderr
    (run / "model/notes.txt").write_text("Mine.")
    before = contents(run)
    said = command(*arguments, "--trainer.max_steps=4").wait().succeeded().stderr
    assert "resuming from step 2" in said and "is yours" not in said
    assert [row["train/loss"] for row in metrics(run)] == pytest.approx(LOSSES, rel=1e-4)
    after = contents(run)
    assert after["model/notes.txt"] == b"Mine." and b"Trained for 4 steps" in after["model/README.md"]
    assert all(after[name] == content for name, content in before.items() if name.startswith("loras/"))
    assert not [name for name in after if ".orig" in name]


def test_a_null_in_a_key_that_takes_none_equals_what_it_acted_as(run):
    trainer = DreamBoothCLI([f"--config={run}/config.yaml"]).build(joins_cluster=False)
    trainer.index_alone()
    saved = checkpoint.newest(trainer.run)
    saved.manifest["config"] |= {"model.noise_offset": None, "data.random_flip": None}
    comparison = Comparison(trainer, saved, None)
    comparison.keys()
    comparison.settle_differences()
    saved.manifest["config"]["data.buckets"] = None
    comparison.keys()
    with pytest.raises(UserError, match=r"data\.buckets is true, but .* false"):
        comparison.settle_differences()


def test_a_run_that_died_before_its_first_step_is_ours(run, tmp_path):
    shutil.copy(run / "config.yaml", tmp_path)
    assert not Run(str(tmp_path)).owns("config.yaml")
    (tmp_path / ".lock").write_text("process 7 on node\n")
    assert Run(str(tmp_path)).owns("config.yaml")


def test_it_exports_over_its_own_old_export(run, tmp_path):
    out = shutil.copytree(STORED / "export-v1", tmp_path / "out")
    before = contents(out)
    export.main([str(run), "--format=kohya", f"--out={out}/dog.safetensors", "--dtype=fp16", "--overwrite"])
    assert contents(out).keys() == before.keys()
    assert all(content != before[name] for name, content in contents(out).items())
    folder = shutil.copytree(run / "model", tmp_path / "folder")
    export.main([str(run), "--format=diffusers-lora", f"--out={folder}", "--overwrite"])
    assert all(value.equal(weights(folder)[name]) for name, value in weights(run / "model").items())


@pytest.mark.parametrize(
    ("began_with", "argv", "expected"),
    [
        ((200, 800), ["--config", "sd15-lora"], (200, 800)),
        ((200, 800), ["--config", "sd15-lora", "--trainer.max_steps", "900"], (200, 900)),
        ((200, 800), ["--config", "sdxl-lora"], (200, 1000)),
        ((50, 2000), ["--config", "sd15-lora"], (100, 400)),
    ],
)
def test_it_keeps_the_numbers_that_its_recipe_had(run, began_with, argv, expected):
    keys = ("data.num_class_images", "trainer.max_steps")
    values = saved_config.updated(saved_config.read(Run(str(run))), dict(zip(keys, began_with, strict=True)))
    (run / "config.yaml").write_bytes(saved_config.as_yaml(values))
    config = DreamBoothCLI([*argv, "--output_dir", str(run)]).config
    assert tuple(config[key] for key in keys) == expected
