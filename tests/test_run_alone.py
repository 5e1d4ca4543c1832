"""A run stands alone: it outlives its lora_init, can be moved, mends its side files, and inherits nothing."""

import json
import os
import re
import shlex
import shutil
import signal
import sys

import pytest
import yaml

from lit_dreambooth.cli.commands import export, generate
from tests import hooks
from tests.running import contents, disagreement, flags, metrics, report, weights

NO_PRIOR = {"data.class_prompt": None}


def drawn(run, out, *more):
    generate.main([str(run), "--prompt=a thing", "--count=1", "--steps=2", f"--out={out}", *more])
    return contents(out)


def test_a_run_outlives_its_lora_init(fit, tmp_path):
    """The first LoRA has other layers than the default ones, and gives the run its rank."""
    first = fit({**NO_PRIOR, "model.lora_rank": 3, "model.lora_targets": ["to_v", "conv1"]}).run
    file = tmp_path / "first.safetensors"
    shutil.copy(first / "model/kohya/lora.safetensors", file)
    settings = {**NO_PRIOR, "model.lora_init": file}
    whole = fit(settings).run
    run = fit({**settings, "trainer.max_steps": 2}).run
    image = drawn(whole, tmp_path / "with")
    other = {**settings, "model.lora_init": whole, "output_dir": run}
    assert re.search("model.lora_init is .* began from another LoRA", fit(other, status=2).stderr)

    file.unlink()
    assert drawn(whole, tmp_path / "without") == image
    assert drawn(whole, tmp_path / "null", "--model.lora_init=null") == image
    export.main([str(whole), "--format=diffusers-lora", f"--out={tmp_path}/export"])
    exported = weights(tmp_path / "export")
    assert all(value.equal(exported[name]) for name, value in weights(whole / "model").items())
    fit({**settings, "output_dir": run, "trainer.max_steps": 3})
    fit({**settings, "output_dir": run, "model.lora_init": None})
    assert disagreement(whole, run) == 0


@pytest.fixture(scope="module")
def busy(validating):
    quick = {"validation.prompts": ["a thing"], "validation.images_per_prompt": 1, "samples.steps": 1}
    return {**validating, **quick, **NO_PRIOR, "model.lora_rank": 2, "samples.prompts": ["a thing"]}


@pytest.fixture(scope="module")
def finished(fit, busy):
    return fit(busy).run


def test_a_project_is_moved_with_its_photos_and_its_base(
    fit, command, busy, finished, mixed_photos, tiny_base, tmp_path
):
    old = tmp_path / "old"
    places = {"output_dir": old / "runs/dog", "data.instance_data": shutil.copytree(mixed_photos, old / "photos")}
    places["model.base"] = shutil.copytree(tiny_base(), old / "base")
    fit({**busy, **places, "trainer.max_steps": 2})
    run = old.rename(tmp_path / "new") / "runs/dog"
    command("fit", "--config", run / "config.yaml", "--trainer.max_steps=4").wait().succeeded()
    assert disagreement(finished, run) == 0 and not old.exists()


def test_an_edited_config_does_not_change_what_a_run_exports(finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["model"]["lora_alpha"] = 64
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    export.main([str(run), "--format=diffusers-lora", f"--out={tmp_path}/out"])
    assert all(value.equal(weights(tmp_path / "out")[name]) for name, value in weights(run / "model").items())


def test_what_a_dead_run_left_does_not_pass_to_another(fit, busy, tiny_base):
    dying = {
        **busy,
        "model.lora_rank": None,  # An adapter's run would have a checkpoint for each grid.
        "validation.every": 9,
        "samples.every": 1,
        **hooks.callback(hooks.SignalAt, step=3, name="SIGKILL"),
    }
    run = fit(dying, status=-9).run
    assert {"validation.json", "samples/validation-00000000.png", "samples/step-00000002.png"} <= contents(run).keys()
    other = {**NO_PRIOR, "model.base": tiny_base("sd2"), "trainer.max_steps": 1}
    fit({**other, "output_dir": run})
    clean = fit(other).run
    assert contents(run).keys() == contents(clean).keys()
    assert metrics(run) == metrics(clean) and "best_step" not in report(run)


def kill_before_the_first_lora():
    def listen(event, arguments):
        if event == "open" and "/loras/" in str(arguments[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(listen)


def test_a_kill_between_a_validated_checkpoint_and_its_lora(fit, busy, finished):
    run = fit(busy, status=-9, before=kill_before_the_first_lora).run
    assert (run / "checkpoints/step-00000002/manifest.json").exists() and not contents(run / "loras")
    fit({**busy, "output_dir": run})
    assert "step-00000002/kohya/lora.safetensors" in contents(run / "loras")
    assert contents(run / "loras") == contents(finished / "loras")


GRIDS = ["samples/step-00000000.png", "samples/validation-00000002.png", "samples/before-after.png"]
SAME_AGAIN = ["metrics.csv", "validation.json", *GRIDS]


@pytest.mark.parametrize("names", [["report.json", *SAME_AGAIN], ["report.html", "config.yaml"]], ids=["all", "pages"])
def test_cut_side_files_are_made_again(fit, busy, finished, tmp_path, names):
    run = shutil.copytree(finished, tmp_path / "run")
    for name in names:
        os.truncate(run / name, (run / name).stat().st_size * 2 // 3)
    fit({**busy, "output_dir": run})
    whole, mended = contents(finished), contents(run)
    assert [name for name in SAME_AGAIN if mended[name] != whole[name]] == []
    assert report(run)["best_scores"] == report(finished)["best_scores"]
    assert mended["report.html"].endswith(b"</html>") and b"config_version" in mended["config.yaml"]
    assert mended.keys() - whole.keys() <= {"config.yaml.orig"}


def test_a_finished_run_without_its_checkpoints_is_finished_and_takes_no_other(fit, busy, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    assert "already finished" in fit({**busy, "output_dir": run}).stderr
    assert "checkpoints folder is gone" in fit({**busy, "output_dir": run, "model.lora_rank": 3}, status=2).stderr


def test_a_diverged_run_never_succeeds_and_its_advice_can_be_followed(fit, command, usual):
    settings = {**NO_PRIOR, "model.lora_rank": 4, "model.learning_rate": 1e5, "trainer.max_steps": 40}
    settings |= {"checkpoint_every": 10, "data.global_batch_size": 1}
    run = fit(settings, status=1).run
    said = fit({**settings, "output_dir": run}, status=1).stderr
    assert "diverged" in said and not (run / "model").exists()
    advice = shlex.split(re.search(r"start again with (.*)\.$", said, re.M)[1])
    command(
        "fit", *flags({**usual, **settings, "output_dir": run}), *advice, "--trainer.max_steps=8"
    ).wait().succeeded()
    assert all(row["train/grad_norm"] < 1e3 for row in metrics(f"{run}-2"))


def test_a_run_whose_last_update_explodes_writes_no_model(fit):
    result = fit({**NO_PRIOR, "model.lora_rank": 4, "model.learning_rate": 1e6, "trainer.max_steps": 1}, status=1)
    assert "is NaN or huge" in result.stderr and not {"model", "report.json"} & set(os.listdir(result.run))


def test_a_run_of_mostly_skipped_steps_has_diverged(fit):
    run = fit({**NO_PRIOR, **hooks.callback(hooks.NanGradients, steps=[2, 3, 5, 6]), "trainer.max_steps": 7}, status=1)
    assert "NaN in 4 of 7 steps" in run.stderr
    rare = fit({**NO_PRIOR, **hooks.callback(hooks.NanGradients, steps=[2])}).run
    assert (
        json.loads((rare / "checkpoints/step-00000004/manifest.json").read_text())["divergence"]["skipped_steps"] == 1
    )
