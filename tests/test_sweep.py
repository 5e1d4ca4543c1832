"""`sweep` and `sbatch --sweep FILE`: a W&B sweep file with no server."""

import math
import os
import signal
import statistics
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from lit_dreambooth.cli import sweep_file, sweeping
from lit_dreambooth.cli.commands import sweep
from lit_dreambooth.errors import UserError
from lit_dreambooth.system import gpu
from tests import hooks
from tests.running import ROOT, disagreement, flags, metrics, wait_for

GRID = """
method: grid
metric: {name: train/loss, goal: minimize}
parameters:
  model.learning_rate: {values: [1e-2, 1e-4]}
  model:
    parameters:
      lora_rank: {value: 2}
"""


def written(folder, text):
    (folder / "sweep.yaml").write_text(text)
    return str(folder / "sweep.yaml")


def drawn(folder, parameter, count=2000):
    file = sweep_file.read(written(folder, f"method: random\nparameters: {{key: {parameter}}}"), count)
    return [trial[0].partition("=")[2] for trial in file.trials]


def test_a_grid_has_every_combination_with_its_values_as_typed(tmp_path):
    text = "method: grid\nparameters: {a: {values: [0100, null, 'null', [x, 1]]}, b: {min: 1, max: 2}}"
    trials = sweep_file.read(written(tmp_path, text), None).trials
    assert trials == [[f"--a={a}", f"--b={b}"] for a in ("0100", "null", '"null"', '["x", 1]') for b in (1, 2)]


@pytest.mark.parametrize(
    ("parameter", "change", "mean", "deviation"),
    [
        ("{min: 0.0, max: 12}", float, 6, 12**0.5),
        ("{min: 1, max: 3}", int, 2, (2 / 3) ** 0.5),
        ("{distribution: log_uniform_values, min: 1e-5, max: 1e-3}", lambda x: math.log10(float(x)), -4, 3**-0.5),
        ("{distribution: log_uniform, min: -2, max: 0}", lambda x: math.log(float(x)), -1, 3**-0.5),
        ("{distribution: inv_log_uniform, min: 0, max: 2}", lambda x: math.log(float(x)), -1, 3**-0.5),
        ("{distribution: normal, mu: 5, sigma: 2}", float, 5, 2),
        ("{distribution: q_uniform, min: 0, max: 8, q: 4}", int, 4, 8**0.5),
        ("{values: [0, 1], probabilities: [0.1, 0.9]}", int, 0.9, 0.3),
    ],
)
def test_random_values_follow_their_distribution(tmp_path, parameter, change, mean, deviation):
    values = [change(text) for text in drawn(tmp_path, parameter)]
    assert statistics.mean(values) == pytest.approx(mean, abs=0.1 * deviation)
    assert statistics.stdev(values) == pytest.approx(deviation, rel=0.1)


def test_a_higher_count_keeps_the_earlier_trials(tmp_path):
    assert drawn(tmp_path, "{min: 0.0, max: 1}", 3) == drawn(tmp_path, "{min: 0.0, max: 1}", 5)[:3]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ((ROOT / "configs/sweep.yaml").read_text(), "line 7: With no server, `method` is grid or random"),
        (GRID.replace("grid", "random"), "Give --count"),
        (GRID.replace("values: [1e-2, 1e-4]", "min: 0.1, max: 0.2"), "line 5: A grid needs `values`"),
        (GRID.replace("values", "valeus"), "Did you mean values"),
        (GRID.replace("lora_rank", "lora_rnak"), "Did you mean model.lora_rank"),
        (GRID.replace("1e-4", "-1"), "trial 1 of"),
        (GRID.replace("train/loss", "val/best_score"), "Add --validation.every"),
        (GRID.replace("train/loss", "loss"), "Did you mean"),
        (GRID + "program: train.py", "and not train.py"),
        (GRID + "  output_dir: {values: [a]}", "same for all trials"),
        ("method: random\nrun_cap: 2\nparameters: {a: {distribution: log_uniform_values, min: 0, max: 1}}", "drawn"),
    ],
    ids=range(11),
)
def test_a_sweep_that_cannot_run_is_refused_before_any_trial(tmp_path, text, said):
    with pytest.raises(UserError, match=said):
        sweeping.plan(written(tmp_path, text), None, [], "fit")


@pytest.mark.parametrize(
    ("seen", "each", "at_once", "wanted"),
    [(None, 1, None, ["0", "1", "2"]), ("4,6,7", 2, None, ["4,6"]), ("4,6,7", 1, 2, ["4", "6"])],
)
def test_each_trial_has_gpus_of_its_own(monkeypatch, seen, each, at_once, wanted):
    monkeypatch.setattr(sweep.hardware, "accelerator", lambda _: "cuda")
    monkeypatch.setattr(gpu, "visible", lambda: [torch.device("cuda", index) for index in range(3)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", seen or "")
    places = sweep.places(SimpleNamespace(accelerator="auto", devices=each), each, at_once)
    assert places == [{"CUDA_VISIBLE_DEVICES": names} for names in wanted]


def test_a_stopped_sweep_goes_on_and_ranks_its_trials(command, fit, usual, tmp_path):
    runs = tmp_path / "runs"
    settings = {**usual, "output_dir": runs, **hooks.callback(hooks.Gate, folder=str(tmp_path), steps=[2])}
    arguments = ["sweep", written(tmp_path, GRID), *flags(settings)]
    started = command(*arguments)
    wait_for((tmp_path / "at-2-rank-0").exists)
    os.kill(started.processes[0].pid, signal.SIGTERM)
    assert started.wait().status == 75 and not (runs / "trial-1").exists()

    printed = command(*arguments, "--at_once=2").wait().succeeded().stdout
    assert "resuming from step 2" in (runs / "trial-0.log").read_text()
    assert disagreement(fit({"model.learning_rate": 1e-2, "model.lora_rank": 2}).run, runs / "trial-0") == 0
    best, worst = sorted(("trial-0", "trial-1"), key=lambda name: metrics(runs / name)[-1]["train/loss"])
    assert f"1. {best}" in printed and f"2. {worst}" in printed and "model.learning_rate 0.01" in printed
    page = (runs / "compare.html").read_text()
    assert "Ranked by train/loss" in page and f'class="best"><td>1</td><td>{best}' in page


def count_class_images():
    """Each batch waits a moment, so that two jobs overlap."""
    import time

    from lit_dreambooth.model.frozen import FrozenBase

    generate = FrozenBase.generate

    def counted(self, prompt, seeds, size):
        print(*(f"generated {size[0]}x{size[1]}-{seed}" for seed in seeds), sep="\n")
        time.sleep(0.2)
        return generate(self, prompt, seeds, size)

    FrozenBase.generate = counted


def test_jobs_that_start_together_generate_each_class_image_once(command, usual, tmp_path):
    settings = {**usual, "data.num_class_images": 8, "data.cache_dir": tmp_path / "cache", "trainer.max_steps": 1}
    jobs = [
        command("fit", *flags({**settings, "output_dir": tmp_path / name}), before=count_class_images) for name in "ab"
    ]
    made = Counter(line for job in jobs for line in job.wait().succeeded().stdout.splitlines())
    assert list(made.values()) == [1] * 8


@pytest.mark.parametrize(
    ("sweep_named", "more", "array"),
    [
        ("file", ["--at_once=1"], "0-1%1"),
        ("file", ["--slurm.array=1%4"], "1%4"),
        ("a/b/c", ["--slurm.array=0-19%4"], "0-19%4"),
    ],
)
def test_the_array_has_a_limit_and_each_task_its_values(command, usual, tmp_path, sweep_named, more, array):
    text = GRID + """  data.instance_prompt: {value: "it's $(touch ran)"}"""
    named = written(tmp_path, text) if sweep_named == "file" else sweep_named
    done = command("sbatch", "--dry_run", "--sweep", named, *more, *flags({**usual, "output_dir": tmp_path})).wait()
    assert f"#SBATCH --array={array}\n" in done.succeeded().stdout
    if sweep_named == "file":
        (srun := tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        srun.chmod(0o755)
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_ARRAY_TASK_ID": "1"}
        words = subprocess.run(["bash"], input=done.stdout, env=env, capture_output=True, text=True).stdout.splitlines()
        wanted = ["--model.learning_rate=0.0001", f"--output_dir={tmp_path}/trial-1"]
        assert {*wanted, "--data.instance_prompt=it's $(touch ran)"} <= set(words)
