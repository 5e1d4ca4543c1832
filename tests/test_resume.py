"""Whatever ends a run, the same command finishes it as if nothing had happened."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from tests import hooks
from tests.running import PATIENCE, disagreement, flags, metrics, report, wait_for, weights

BUSY = {"checkpoint_every": 1, "model.ema_decay": 0.9, "samples.prompts": ["a thing"], "samples.steps": 1}


def files(run):
    return {str(path.relative_to(run)) for path in run.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def undisturbed(fit):
    return fit(BUSY).run


@pytest.fixture
def stopped(fit):
    return fit({**BUSY, **hooks.callback(hooks.SignalAt, step=3)}, status=75).run


def assert_equal(run, undisturbed):
    for folder in ("model", "model-ema"):
        ours, theirs = weights(run / folder), weights(undisturbed / folder)
        assert all(ours[name].equal(theirs[name]) for name in theirs)
    assert (run / "metrics.csv").read_text() == (undisturbed / "metrics.csv").read_text()
    assert files(run) == files(undisturbed)


def signal_at_change(number, name, tally):
    """Sends the signal just before the process's n-th change to a file, and counts the changes in `tally`."""
    seen = 0

    def listen(event, arguments):
        nonlocal seen
        writes = event == "open" and isinstance(arguments[1], str) and arguments[1][0] in "wa"
        if (writes or event in ("os.rename", "os.remove")) and str(arguments[0]) != tally:
            seen += 1
            Path(tally).write_text(str(seen))
            if seen == number:
                os.kill(os.getpid(), signal.Signals[name])

    sys.addaudithook(listen)


@pytest.fixture(scope="module")
def changes(fit, tmp_path_factory):
    """How many a run with an empty cache makes."""
    folder = tmp_path_factory.mktemp("changes")
    fit({**BUSY, "data.cache_dir": folder}, before=partial(signal_at_change, 0, "", str(folder / "tally")))
    return int((folder / "tally").read_text())


@pytest.mark.parametrize("moment", range(20))
@pytest.mark.slow("*[124679]", "5", "10", "15")
def test_kill_9(fit, undisturbed, changes, tmp_path, moment):
    """One seeded moment in each twentieth of the run: packing, class images, caching, steps, saving and export."""
    number = 1 + int((moment + random.Random(moment).random()) * changes / 20)
    settings = {**BUSY, "output_dir": tmp_path / "run", "data.cache_dir": tmp_path / "cache"}
    fit(settings, status=-9, before=partial(signal_at_change, number, "SIGKILL", str(tmp_path / "tally")))
    assert_equal(fit(settings).run, undisturbed)


@pytest.mark.parametrize(("share", "name"), [(0.1, "SIGINT"), (0.25, "SIGTERM"), (0.35, "SIGTERM"), (0.6, "SIGINT")])
def test_a_signal_outside_the_steps(fit, undisturbed, changes, tmp_path, share, name):
    settings = {**BUSY, "output_dir": tmp_path / "run", "data.cache_dir": tmp_path / "cache"}
    result = fit(settings, status=75, before=partial(signal_at_change, int(share * changes), name, str(tmp_path / "n")))
    assert f"Stopped by {name}" in result.stderr
    assert_equal(fit(settings).run, undisturbed)


def test_a_full_disk(fit, undisturbed, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2500k", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        result = fit({**BUSY, "output_dir": tmp_path}, status=1)
        assert "No space left" in result.stderr and "Traceback" not in result.stderr
        assert list(tmp_path.glob("checkpoints/*/manifest.json"))
        subprocess.run(["mount", "-o", "remount,size=50m", tmp_path], check=True)
        assert_equal(fit({**BUSY, "output_dir": tmp_path}).run, undisturbed)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def limit_files():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))


def test_a_failed_write_under_fsdp_ends_all_ranks(fit):
    assert "File too large" in fit({"trainer.strategy": "fsdp"}, status=1, ranks=2, before=limit_files).stderr


@pytest.mark.parametrize("file", ["weights.safetensors", "manifest.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(fit, undisturbed, stopped, file):
    path = stopped / "checkpoints/step-00000003" / file
    path.write_bytes(path.read_bytes()[:-40] + b"1" + path.read_bytes()[-39:])
    said = fit({**BUSY, "output_dir": stopped}).stderr
    assert "step 3 is damaged" in said and "resuming from step 2" in said
    assert_equal(stopped, undisturbed)


def test_checkpoints_are_pruned_and_hold_no_frozen_weights(fit):
    run = fit({"checkpoint_every": 1, "model.lora_rank": 2}).run
    assert sorted(os.listdir(run / "checkpoints")) == ["step-00000003", "step-00000004"]
    assert {path.suffix for path in run.glob("checkpoints/*/*")} == {".json", ".safetensors"}
    assert all(".lora_" in name for path in run.glob("checkpoints/*/*.safetensors") for name in load_file(path))


def test_other_training_is_refused_and_changes_nothing(fit, stopped, mixed_photos, tiny_base, tmp_path):
    edited = shutil.copytree(mixed_photos, tmp_path / "photos")
    before = {name: (stopped / name).read_bytes() for name in files(stopped) - {".lock"}}
    (edited / "0.txt").write_text("another caption")
    for change, named in [
        ({"model.learning_rate": 1e-4}, "model.learning_rate is 0.0001"),
        ({"data.global_batch_size": 2}, "data.global_batch_size is 2"),
        ({"data.instance_data": edited}, "was trained with: the caption of 0.png has changed."),
        ({"model.base": tiny_base("sd2"), "model.prediction_type": "epsilon"}, "model.base differ"),
    ]:
        said = fit({**BUSY, **change, "output_dir": stopped}, status=2).stderr
        assert named in said and f"--output_dir {stopped}-2" in said
    assert before == {name: (stopped / name).read_bytes() for name in files(stopped) - {".lock"}}


def test_a_finished_run_says_so_and_trains_on_when_asked(fit, undisturbed):
    run = fit({**BUSY, "trainer.max_steps": 2}).run
    assert "already finished" in fit({**BUSY, "trainer.max_steps": 2, "output_dir": run}).stderr
    old = weights(run / "model")
    fit({**BUSY, "output_dir": run, **hooks.callback(hooks.SignalAt, step=4, name="SIGKILL")}, status=-9)
    assert all(value.equal(old[name]) for name, value in weights(run / "model").items())
    fit({**BUSY, "output_dir": run})
    for name in ("step-00000002.png", "full/step-00000002-1-1.png"):
        (run / "samples" / name).unlink()
    assert_equal(run, undisturbed)


def test_the_saved_config_repeats_the_run_from_any_folder(fit, command, mixed_photos, tiny_base, tmp_path, monkeypatch):
    monkeypatch.chdir(mixed_photos.parent)
    first = fit({"data.instance_data": mixed_photos.name, "trainer.max_steps": -1, "trainer.max_epochs": 2}).run
    assert report(first)["steps"] == 5  # Two epochs of 7 images, 3 at a time.
    monkeypatch.chdir(tmp_path)
    command("fit", "--config", first / "config.yaml", "--output_dir", "again").wait().succeeded()
    assert disagreement(first, tmp_path / "again", tiny_base()) == 0


def test_two_live_jobs_cannot_share_a_folder(fit, command, usual, tmp_path):
    endless = {"output_dir": tmp_path, "trainer.max_steps": 10**6}
    first = command("fit", *flags({**usual, **endless}))
    wait_for((tmp_path / "metrics.csv").exists)
    assert f"process {first.processes[0].pid}" in fit(endless, status=2).stderr
    first.processes[0].terminate()
    assert first.wait().status == 75


@pytest.mark.parametrize(
    ("hook", "rank", "said"),
    [("SIGKILL", 1, "has died"), ("SIGSTOP", 1, "waiting for 4 s"), ("SIGSTOP", 0, "waiting"), ("stuck", 1, "waiting")],
)
def test_a_dead_or_frozen_rank_is_named(command, usual, tmp_path, hook, rank, said):
    fault = (
        hooks.callback(hooks.StuckAt, step=2)
        if hook == "stuck"
        else hooks.callback(hooks.SignalAt, step=2, name=hook, rank=rank)
    )
    if hook != "SIGKILL":
        impatience = hooks.callback(hooks.LosePatience, step=2, rank=1 - rank, seconds=4)
        fault["trainer.callbacks"] += impatience["trainer.callbacks"]
    job = command("fit", *flags({**usual, **fault, "output_dir": tmp_path, "timeout": 1000}), ranks=2)
    job.processes[1 - rank].join(PATIENCE)
    job.processes[rank].kill()
    result = job.wait()
    assert result.statuses[1 - rank] == 1
    assert f"Rank {rank} (process {job.processes[rank].pid}" in result.stderr and said in result.stderr
    assert "Traceback" not in result.stderr


def test_ranks_that_fit_starts_end_with_it(usual, tmp_path):
    """With a stray LOCAL_RANK, which would make Lightning start none."""
    settings = {
        **usual,
        "output_dir": tmp_path,
        "trainer.max_steps": 10**6,
        "trainer.devices": 2,
        "checkpoint_every": 2,
    }
    job = subprocess.Popen(
        [sys.executable, "-m", "lit_dreambooth", "fit", *flags(settings)], env={**os.environ, "LOCAL_RANK": "0"}
    )
    wait_for(lambda: list(tmp_path.glob("checkpoints/*/manifest.json")) or job.poll() is not None)
    others = psutil.Process(job.pid).children(recursive=True)
    job.kill()
    job.wait()
    assert len(others) == 1
    wait_for(lambda: not others[0].is_running() or others[0].status() == psutil.STATUS_ZOMBIE)


def test_a_run_stored_by_the_first_release_goes_on(command, tmp_path):
    stored = Path(__file__).parent / "stored" / "run-v1"
    run = shutil.copytree(stored, tmp_path / "run")
    assert json.loads(next(run.glob("checkpoints/*/manifest.json")).read_text())["version"] == 1
    result = command("fit", "--config", run / "config.yaml", "--output_dir", run).wait().succeeded()
    assert "resuming from step 2" in result.stderr
    expected = json.loads((stored / "losses-of-the-whole-run.json").read_text())
    assert [row["train/loss"] for row in metrics(run)] == pytest.approx(expected, rel=1e-3)


def write_slowly_in_the_background():
    from lit_dreambooth.callbacks import checkpoints
    from lit_dreambooth.storage import tensorfile

    checkpoints.BACKGROUND_FROM_BYTES, write = 0, tensorfile.write

    def slowly(*arguments):
        if threading.current_thread() is not threading.main_thread():
            print("in the background", file=sys.stderr)
            time.sleep(0.2)  # The next step changes the weights meanwhile.
        return write(*arguments)

    tensorfile.write = slowly


def test_a_checkpoint_written_in_the_background_holds_its_own_step(fit, undisturbed):
    result = fit(BUSY, before=write_slowly_in_the_background)
    assert "in the background" in result.stderr
    for file in undisturbed.glob("checkpoints/step-00000003/*.safetensors"):
        assert (result.run / file.relative_to(undisturbed)).read_bytes() == file.read_bytes()
    assert_equal(result.run, undisturbed)
