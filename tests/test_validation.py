"""Scores while training: they change nothing, work under every strategy, and choose a checkpoint."""

import json
import os
import re
import shutil
from functools import partial

import pytest

from lit_dreambooth.cli.commands import evaluate
from lit_dreambooth.errors import UserError
from lit_dreambooth.quality import grid
from tests import hooks
from tests.running import disagreement, metrics, offline, report, weights

SGD = {"model.optimizer": "sgd", "model.learning_rate": 0.1}


def scores(run):
    return {int(step): values for step, values in json.loads((run / "validation.json").read_text())["steps"].items()}


@pytest.fixture(scope="module")
def scored(validating, mixed_photos):
    return {**SGD, **validating, "validation.data": mixed_photos, "validation.loss_draws": 5}


@pytest.fixture(scope="module")
def alone(fit, scored):
    return fit(scored, before=hooks.refuse_connections).run


def test_validation_changes_no_weight_and_leaves_its_scores(fit, alone, scored, tiny_base):
    assert disagreement(fit(SGD).run, alone, tiny_base()) == 0
    found = scores(alone)
    assert list(found) == [0, 2, 4] and found[0] != found[4]
    assert set(found[4]) == {"dino", "clip_i", "clip_t", "pres", "div", "copy", "copy_of_photos", "loss", "score"}
    assert found[4]["loss"] < found[0]["loss"]
    assert [row.get("val/score") for row in metrics(alone)] == pytest.approx(
        [None, found[2]["score"], None, found[4]["score"]]
    )
    names = json.loads((alone / "validation.json").read_text())["protocol"]["encoders"]
    assert names["clip_t"] == scored["validation.text_image_encoder"]
    dropping = {"model.lora_rank": 2, "model.lora_dropout": 0.5}
    assert disagreement(fit({**SGD, **dropping}).run, fit({**scored, **dropping}).run) == 0


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 3), ("fsdp", 2), ("deepspeed_stage_3", 2)])
@pytest.mark.slow("deepspeed*", "ddp-3")
def test_ranks_give_the_scores_of_one_process(fit, alone, scored, tiny_base, strategy, ranks):
    run = fit({**scored, "trainer.strategy": strategy}, ranks=ranks).run
    assert disagreement(alone, run, tiny_base()) < 1e-4
    for step, values in scores(alone).items():
        assert scores(run)[step] == pytest.approx(values, abs=2e-3)


@pytest.mark.parametrize(("step", "name", "status"), [(2, "SIGTERM", 75), (4, "SIGKILL", -9)])
def test_a_stop_loses_no_score(fit, alone, scored, step, name, status):
    run = fit({**scored, **hooks.callback(hooks.SignalAt, step=step, name=name)}, status=status).run
    fit({**scored, "output_dir": run})
    assert scores(run) == scores(alone)
    assert (run / "metrics.csv").read_text() == (alone / "metrics.csv").read_text()


def score_in_turn(*values):
    from lit_dreambooth.quality import history

    turns = iter(values)
    history.score = lambda *_: next(turns)


def test_the_best_checkpoint_is_kept_and_a_stale_run_stops(fit, command, validating, tmp_path):
    settings = {
        **validating,
        "validation.every": 1,
        "validation.patience": 3,
        "keep_checkpoints": 1,
        "trainer.max_steps": 9,
    }
    result = fit(settings, before=partial(score_in_turn, 9, 1, 3, 2, 2, 2))
    run = result.run
    warning = "No scored step beats the model before training"
    assert warning in result.stderr and warning in (run / "report.html").read_text()
    assert report(run)["best_is_below_base"] and "Use the checkpoint" not in (run / "report.html").read_text()
    assert (report(run)["steps"], report(run)["best_step"]) == (5, 2)
    assert sorted(os.listdir(run / "checkpoints")) == ["step-00000002", "step-00000005"]
    assert "already finished" in fit({**settings, "output_dir": run}).stderr
    command("export", run, "--checkpoint=best", "--format=diffusers", "--out", tmp_path).wait().succeeded()
    second = weights(fit({"trainer.max_steps": 2}).run / "model")
    assert all(value.equal(second[name]) for name, value in weights(tmp_path).items())


def test_each_intervals_lora_is_kept_and_captions_alone_are_scored(fit, validating):
    settings = {**validating, "model.lora_rank": 2, "validation.prompts": None, "data.class_prompt": None}
    run, shorter = fit(settings).run, fit({**settings, "trainer.max_steps": 2}).run
    assert sorted(os.listdir(run / "loras")) == ["step-00000002", "step-00000004"]
    assert all(
        value.equal(weights(shorter / "model")[name]) for name, value in weights(run / "loras/step-00000002").items()
    )
    assert "pres" not in scores(run)[4] and scores(run)[4]["score"] > 0


def test_a_skipped_validation_is_scored_later_as_it_would_have_been(fit, command, alone, scored):
    result = fit({**scored, "validation.max_share": 1e-6, "keep_checkpoints": 1})
    run = result.run
    assert list(scores(run)) == [0, 4] and report(run)["skipped_validations"] == [2]
    advice = f"lit-dreambooth evaluate {run} --skipped"
    assert advice in result.stderr and advice in (run / "report.html").read_text()
    command("evaluate", run, "--skipped").wait().succeeded()
    assert scores(run)[2] == pytest.approx({name: value for name, value in scores(alone)[2].items() if name != "loss"})
    assert report(run)["best_step"] == report(alone)["best_step"] and report(run)["skipped_validations"] == []
    assert advice not in (run / "report.html").read_text()


def test_evaluate_asks_for_the_words_of_a_subject_that_has_captions_alone(alone, tmp_path):
    (tmp_path / "prompts.txt").write_text("{subject} at night\n")
    arguments = [str(alone), f"--prompts={tmp_path}/prompts.txt", f"--grid={tmp_path}/grid.png"]
    with pytest.raises(UserError, match="--subject 'sks dog'"):
        evaluate.main(arguments)
    evaluate.main([*arguments, "--subject=sks thing"])
    assert list(grid.strips((tmp_path / "grid.png").read_bytes())) == ["sks thing at night", "a thing"]


def test_a_wrong_encoder_is_refused_before_training(fit, validating, tiny_base):
    result = fit({**validating, "validation.text_image_encoder": tiny_base() / "text_encoder"}, status=2)
    assert "reads no text" in result.stderr and not result.run.exists()


def test_the_report_opens_in_a_browser_and_prompts_stay_text(alone, tmp_path):
    page = (alone / "report.html").read_text()
    assert not re.search(r"src=\"(?!data:)", page)
    links = re.findall(r'href="(?!data:)([^"]+)"', page)
    assert links and all((alone / link).is_file() for link in links)
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    options = ["--headless", "--disable-gpu", "--no-first-run", *quiet, *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *options, f"--user-data-dir={tmp_path}", "--dump-dom", (alone / "report.html").as_uri()]
    shown = offline(*command).stdout
    assert "&lt;b&gt;sks thing number 0&lt;/b&gt; at sea</h3>" in shown and "<b>sks" not in shown
    photos, steps, prompts, images = 7, 3, 3, 2
    assert shown.count("<img") == photos + steps * prompts * images and shown.count("<svg") == 10
    assert f"<b>step {report(alone)['best_step']}</b>" in shown and "Validating" in shown
