"""What the user types is obeyed, or refused. It is never passed over."""

import json
import shutil

import pytest
import yaml
from PIL import Image

from lit_dreambooth import load_run
from lit_dreambooth.cli.commands import evaluate, export, generate
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.errors import UserError
from lit_dreambooth.quality import grid
from tests import hooks
from tests.running import flags, report

NAMED = {"data.class_prompt": None, "data.instance_prompt": "a photo of sks thing", "data.trigger": "sks"}
QUICK = {"model.lora_rank": 2, "trainer.max_steps": 1, "samples.steps": 1}


@pytest.fixture(scope="module")
def run(fit, mixed_photos, tmp_path_factory):
    photos = shutil.copytree(mixed_photos, tmp_path_factory.mktemp("mine") / "photos")
    prompts = {"samples.prompts": ["[trigger] at sea", "a {subject} at night"]}
    return fit({**NAMED, **QUICK, **prompts, "data.instance_data": photos}).run


def test_both_placeholders_work_in_the_sample_prompts(run):
    assert list(grid.strips((run / "samples/step-00000001.png").read_bytes())) == ["sks at sea", "a sks thing at night"]


def test_both_placeholders_work_from_python(run):
    filled, written_out = load_run(run).generate(["[trigger], a {subject}", "sks, a sks thing"], steps=1)
    assert filled.tobytes() == written_out.tobytes()


def test_sample_prompts_with_no_subject_to_name_are_refused(fit):
    assert "Set data.trigger" in fit({**QUICK, "samples.prompts": ["[trigger]"]}, status=2).stderr


def test_generate_fills_them_in_and_its_pictures_never_train(fit, run):
    photos = yaml.safe_load((run / "config.yaml").read_text())["data"]["instance_data"]
    generate.main([str(run), "--prompt=[trigger], a {subject}", "--count=1", f"--out={photos}"])
    assert Image.open(f"{photos}/sks-a-sks-thing-0.png").info["parameters"].startswith("sks, a sks thing\n")
    longer = fit({**NAMED, **QUICK, "data.instance_data": photos, "output_dir": run, "trainer.max_steps": 2})
    assert "resuming from step 1" in longer.stderr and report(run)["data"]["images"] == 7


@pytest.mark.parametrize(
    ("main", "words", "cause"),
    [
        (export.main, ["--model.lora_rank=1"], "`export` does not use model.lora_rank"),
        (export.main, ["--model.lora_alpha=9"], "`export` does not use model.lora_alpha"),
        (export.main, ["--samples.steps=9"], "`export` does not use samples.steps"),
        (export.main, ["--config=my.yaml"], "my.yaml, line 1: `export` does not use model.lora_rank"),
        (export.main, ["--dtype=fp16", "--dtype=bf16"], "--dtype is given twice"),
        (generate.main, ["--lora_scale=0.5", "--lora_scale=1"], "--lora_scale is given twice"),
        (generate.main, ["--base=a/b", "--model.base=a/c"], "--base and --model.base both"),
        (generate.main, ["--trainer.devices=2"], "`generate` does not use trainer.devices"),
        (generate.main, ["--seed_everything=5"], "`generate` does not use seed_everything"),
    ],
)
def test_a_value_that_a_command_would_not_obey_is_refused(run, tmp_path, monkeypatch, main, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.yaml").write_text("model: {lora_rank: 1}")
    own = "--format=kohya" if main is export.main else "--prompt=a"
    with pytest.raises(UserError, match=cause):
        main([str(run), own, "--out=out", *words])
    assert not (tmp_path / "out").is_file() and not list(tmp_path.glob("out/*"))


def test_the_config_that_a_run_was_trained_with_may_be_given_again(run, tmp_path):
    (tmp_path / "my.yaml").write_text(json.dumps({"model": {"lora_rank": 2}, "data": {"instance_data": "photos"}}))
    export.main([str(run), "--format=kohya", f"--out={tmp_path}/out", f"--config={tmp_path}/my.yaml"])
    assert (tmp_path / "out").is_file()


def test_a_negative_prompt_that_sampling_would_not_read_is_refused(fit, tiny_base, tmp_path):
    run = fit({**NAMED, **QUICK, "model.base": tiny_base("flux")}).run
    with pytest.raises(UserError, match="reads no negative prompt"):
        generate.main([str(run), "--prompt=a", "--negative_prompt=b", f"--out={tmp_path}"])
    with pytest.raises(UserError, match="reads no negative prompt"):
        load_run(run).generate("a", negative_prompt="b")


def test_evaluate_refuses_a_subject_for_images_that_have_a_prompt(run, validating):
    encoders = flags({key: value for key, value in validating.items() if key.endswith("encoder")})
    with pytest.raises(UserError, match="--subject is for images that have only captions"):
        evaluate.main([str(run), "--subject=zwx cat", *encoders])


class Dies(hooks.Callback):
    def on_train_batch_start(self, *_):
        raise UserError("It dies before its first checkpoint.")


def test_what_auto_chose_binds_only_once_a_checkpoint_exists(fit):
    settings = {**NAMED, **QUICK, "model.quantize": "auto"}
    run = fit({**settings, **hooks.callback(Dies)}, status=2).run
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["quantize"] == "auto"
    fit({**settings, "output_dir": run})
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["quantize"] is None
    assert not list(run.glob("*.orig"))


def test_a_warning_is_in_both_reports_also_after_a_resume(fit):
    settings = {**NAMED, **QUICK, "checkpoint_every": 1}
    run = fit({**settings, "sync": "bf16"}).run
    fit({**settings, "output_dir": run, "trainer.max_steps": 2})
    assert any("sync has no effect" in warning for warning in report(run)["warnings"])
    assert "sync has no effect" in (run / "report.html").read_text()


def test_an_empty_trigger_can_be_typed():
    assert DreamBoothCLI(["--data.trigger", ""]).config.data.trigger == ""
