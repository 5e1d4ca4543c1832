"""`sbatch` and SLURM. The jobs run on a real two-node cluster, inside which this file starts itself again."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import twin
from lit_dreambooth.clusters.sbatch import Script
from lit_dreambooth.errors import UserError
from lit_dreambooth.settings import Slurm
from tests import hooks
from tests.running import ROOT, disagreement, flags, metrics, report, wait_for
from tests.wandb_server import wandb_service

INSIDE = "slurm-cluster" in os.environ.get("SLURM_CONF", "")
on_cluster = pytest.mark.skipif(not INSIDE, reason="test_on_a_real_cluster runs it")
OURS = [sys.executable, "-m", "lit_dreambooth"]
SGD = {"model.optimizer": "sgd", "model.learning_rate": 0.1, "trainer.max_steps": 6}


@pytest.mark.skipif(INSIDE, reason="this is the cluster")
def test_on_a_real_cluster():
    if os.geteuid() != 0 or not shutil.which("slurmctld"):
        pytest.skip("needs root and Slurm, which `tools/rigs/slurm-cluster true` installs")
    tests = [sys.executable, "-m", "pytest", __file__, "-k", "cluster_", "-p", "no:cacheprovider", "--durations=0"]
    done = subprocess.run([ROOT / "tools/rigs/slurm-cluster", *tests], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0 and " skipped" not in done.stdout.splitlines()[-1], done.stdout + done.stderr


def slurm(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout.strip()


def wait_until_idle():
    wait_for(lambda: not slurm("squeue", "--noheader"))


def logs(folder):
    return "".join(file.read_text() for file in Path(folder).glob("slurm-*.log"))


@on_cluster
def test_cluster_job_is_signalled_requeued_and_preempted(fit, command, usual, tiny_base, tmp_path):
    run = tmp_path / "a run's folder"
    settings = {**usual, **SGD, "output_dir": run, "trainer.num_nodes": 2, "slurm.time": "1:00:00"}
    settings |= hooks.callback(hooks.Gate, folder=str(tmp_path), steps=[2, 4])
    job = command("sbatch", *flags(settings)).wait().succeeded().stdout.split()[-1]
    assert "TimeLimit=01:00:00" in slurm("scontrol", "show", "job", job)
    for step, disturb in [
        (2, ["scancel", "--signal=USR1", job]),
        (4, ["sbatch", "-p", "urgent", "-N2", "-o", "/dev/null", "--wrap", "true"]),
    ]:
        wait_for(lambda step=step: len(list(tmp_path.glob(f"at-{step}-*"))) == 2 or not slurm("squeue", "-h"))
        slurm(*disturb)
    wait_until_idle()
    assert "Restarts=2" in slurm("scontrol", "show", "job", job), logs(run)
    assert "resuming from step 2" in logs(run) and "resuming from step 4" in logs(run), logs(run)
    assert report(run)["world_size"] == 2 and [row["step"] for row in metrics(run)] == [1, 2, 3, 4, 5, 6]
    assert disagreement(fit(SGD).run, run, tiny_base()) < 1e-4


@on_cluster
def test_cluster_array_tasks_have_their_own_folders_and_seeds(fit, command, usual, tiny_base, tmp_path):
    command("sbatch", *flags({**usual, "output_dir": tmp_path, "slurm.array": "0-1"})).wait().succeeded()
    wait_until_idle()
    for task in (0, 1):
        assert disagreement(fit({"seed_everything": task}).run, tmp_path / f"task-{task}", tiny_base()) == 0


@on_cluster
def test_cluster_two_steps_of_one_salloc_share_the_nodes(usual, tmp_path):
    steps = [["srun", "--overlap", *OURS, "fit", *flags({**usual, "output_dir": tmp_path / name})] for name in "ab"]
    slurm(
        "salloc",
        "-N2",
        "-n2",
        "sh",
        "-c",
        " & ".join(f"{shlex.join(step)} --trainer.num_nodes=2" for step in steps) + "; wait",
    )
    assert [report(tmp_path / name)["world_size"] for name in "ab"] == [2, 2]


@on_cluster
def test_cluster_hand_written_script_names_the_line_to_change(usual, tmp_path):
    script = ROOT / "configs/slurm.sh"
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
    options = ["--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=1", f"--output={tmp_path}/slurm-%j.log"]
    (tmp_path / "job.sh").write_text("".join(line for line in script.open() if "--gpus" not in line))
    slurm("env", path, "sbatch", *options, tmp_path / "job.sh", *flags({**usual, "output_dir": tmp_path / "run"}))
    wait_until_idle()
    assert "#SBATCH --nodes=1" in logs(tmp_path) and not (tmp_path / "run").exists()


@on_cluster
def test_cluster_tasks_that_each_see_one_gpu_train_together(fit, usual, tiny_base, tmp_path):
    """The twin gets as many cards as Slurm shows the task."""
    if twin.why_unavailable():
        return  # A skip would fail the test that starts this one.
    on_twin = f'IFS=, seen=($CUDA_VISIBLE_DEVICES); exec {sys.executable} -m twin --cards=${{#seen[@]}} fit "$@"'
    settings = {**usual, **SGD, "output_dir": tmp_path, "trainer.accelerator": "auto", "trainer.devices": 2}
    srun = ["srun", "--nodes=1", "--ntasks=2", "--overcommit", "--gpus-per-task=1", "bash", "-c", on_twin, "fit"]
    slurm("env", f"PYTHONPATH={ROOT}:{ROOT / 'tools/rigs'}", *srun, *flags(settings), "--trainer.precision=32-true")
    assert report(tmp_path)["world_size"] == 2
    assert disagreement(fit(SGD).run, tmp_path, tiny_base()) < 1e-4


TASK = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "ENVIRONMENT": "BATCH"}


@pytest.mark.parametrize(
    ("env", "settings", "fix"),
    [
        ({**TASK, "SLURM_STEP_TASKS_PER_NODE": "2"}, {}, "#SBATCH --ntasks-per-node=1"),
        ({**TASK, "SLURM_STEP_TASKS_PER_NODE": "1"}, {"trainer.devices": 2}, "#SBATCH --ntasks-per-node=2"),
        ({**TASK, "SLURM_STEP_TASKS_PER_NODE": "2,1"}, {"trainer.devices": 2, "trainer.num_nodes": 2}, "node=2"),
        ({"SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": 2}, {"trainer.num_nodes": 2}, "Put `srun --nodes=2"),
        ({"TORCHELASTIC_RUN_ID": 1, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}, {}, "--trainer.num_nodes 2"),
    ],
)
def test_an_allocation_that_disagrees_stops_at_once(fit, env, settings, fix):
    assert fix in fit(settings, status=2, env=env).stderr


def test_the_script_follows_the_config_and_quotes_what_it_writes(command, usual, tmp_path):
    (tmp_path / "job.yaml").write_text(
        "trainer: {accelerator: auto, devices: 4, num_nodes: 2}\n"
        "slurm: {partition: gpu, account: 0123x, time: 2:00:00, gpu_type: a100, setup: [echo set up],"
        " options: {qos: long}}\n"
    )
    prompt, place = 'a "sks" $(touch pwned) dog\'s `toy`; x', tmp_path / "50% done"
    settings = {
        "data.instance_prompt": prompt,
        "output_dir": place,
        "data.global_batch_size": 8,
        "config": tmp_path / "job.yaml",
    }
    settings["wandb.name"] = "https://127.0.0.1:1/notes?signature=s3cr3t"
    script = (
        command("sbatch", "--dry_run", *flags({**usual, **settings, "data.class_prompt": None}))
        .wait()
        .succeeded()
        .stdout
    )
    wanted = ["nodes=2", "ntasks-per-node=4", "gpus-per-node=a100:4", "partition=gpu", "account=0123x", "time=2:00:00"]
    wanted += ["qos=long", "requeue", f'output="{tmp_path}/50%% done/slurm-%j.log"']
    assert {f"#SBATCH --{option}" for option in wanted} <= set(script.splitlines())
    assert "s3cr3t" not in script and not place.exists()

    (srun := tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    srun.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    words = subprocess.run(["bash"], input=script, env=env, capture_output=True, text=True).stdout.splitlines()
    assert words[0] == "set up" and f"--data.instance_prompt={prompt}" in words and f"--output_dir={place}" in words


@on_cluster
def test_cluster_takes_a_script_that_asks_for_gpus_by_the_task(command, usual, tmp_path):
    settings = {**usual, "trainer.accelerator": "auto", "trainer.num_nodes": 2, "slurm.cpus_per_task": 1}
    settings |= {"slurm.options": {"gpus-per-task": 1}, "output_dir": tmp_path / "run"}
    script = command("sbatch", "--dry_run", *flags(settings)).wait().succeeded().stdout
    assert "#SBATCH --gpus-per-task=1\n" in script and "--gpus-per-node" not in script
    (tmp_path / "job.sh").write_text(script)
    slurm("sbatch", "--test-only", tmp_path / "job.sh")


def script_for(**keys):
    places = {"folder": ".", "logs": "logs", "output_dir": "run"}
    return Script(Slurm(**keys), nodes=1, on_node=2, on_gpus=True, notice=120, seed=0, flags=[], **places).text([])


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"options": {"qos=long\ntouch ran #": True}}, "not the long name"),
        ({"options": {"qos\n": "long"}}, "not the long name"),
        ({"options": {"qos=long --nodes": 9}}, "not the long name"),
        ({"options": {"$(touch ran)": 1}}, "not the long name"),
        ({"options": {"": 1}}, "not the long name"),
        ({"options": {"qos": "long\ntouch ran"}}, "line break"),
        ({"options": {"qos": "long\rtouch ran"}}, "line break"),
        ({"gpu_type": "a100\ntouch ran"}, "line break"),
        ({"job_name": "dog\ntouch ran"}, "line break"),
        ({"options": {"wrap": "touch ran"}}, "slurm.setup"),
        ({"options": {"--wr": "touch ran"}}, "slurm.setup"),
        ({"options": {"exclude": ["node1", "node2"]}}, "one text or number"),
        ({"options": {"ntasks_per_no": 4}}, "trainer.devices"),
        ({"options": {"gpus-per-task": 2}}, "Set it to 1"),
    ],
)
def test_an_option_that_would_change_the_script_is_refused(keys, said):
    with pytest.raises(UserError, match=said):
        script_for(**keys)


def test_a_line_break_in_an_options_name_ends_the_command(command, usual):
    result = command("sbatch", "--dry_run", *flags({**usual, "slurm.options": {"qos\necho": True}})).wait()
    assert (result.status, result.stdout) == (2, "") and "slurm.options" in result.stderr


SHELL_TEXT = """a "b" 'c' $(touch ran) `touch ran`; touch ran # --nodes=9 \\"""


@on_cluster
def test_cluster_takes_shell_text_in_a_value_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"comment": SHELL_TEXT, "output": "/dev/null", "overcommit": True, "cpus-per-task": 1}
    Path("job.sh").write_text(script_for(options=options, setup=["touch started", "exit"]))
    job = slurm("sbatch", "--parsable", "--ntasks-per-node=1", "job.sh")
    wait_until_idle()
    assert f"Comment={SHELL_TEXT}" in slurm("scontrol", "show", "job", job)
    assert sorted(os.listdir()) == ["job.sh", "started"]


def test_a_time_limit_too_short_to_save_is_refused(command, usual):
    result = command("sbatch", "--dry_run", *flags({**usual, "slurm.time": 2})).wait()
    assert result.status == 2 and "slurm.notice_seconds" in result.stderr


SWEEP = yaml.safe_load((ROOT / "configs/sweep.yaml").read_text())


@on_cluster
def test_cluster_sweep_trial_on_two_nodes_goes_on_as_itself_and_ends_early(
    command, usual, validating, tmp_path, monkeypatch
):
    """It is requeued at step 2, and so is never ended by the sweep. The next trial is, at step 2."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(validating))
    trials = [{"model.lora_rank": 2.0, "model.min_snr_gamma": None}, {"model.lora_rank": 4}]
    with wandb_service(yaml.safe_dump(SWEEP), trials) as service:
        env = {**service.environment, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": tmp_path}
        for name in ("t1", "t2"):
            (gate := tmp_path / f"gate-{name}").mkdir()
            settings = {**usual, "output_dir": tmp_path / "runs", "trainer.num_nodes": 2}
            settings |= hooks.callback(hooks.Gate, folder=str(gate), steps=[2])
            submitted = command("sbatch", "--sweep=team/project/s", "--count=1", *flags(settings), env=env).wait()
            job = submitted.succeeded().stdout.split()[-1]
            wait_for(lambda gate=gate: len(list(gate.iterdir())) == 2 or not slurm("squeue", "-h"))
            slurm("scancel", "--signal=USR1", job) if name == "t1" else service.to_stop.add(name)
            wait_until_idle()
    said = logs(tmp_path / "runs")
    assert {name: run["exits"] for name, run in service.runs.items()} == {"t1": [75, 0], "t2": [75]}, said
    assert said.count("Requeueing") == 1 and report(tmp_path / "runs/trial-t1")["world_size"] == 2
    assert "lora_rank: 2\n" in (tmp_path / "runs/trial-t1/config.yaml").read_text()
    assert any(SWEEP["metric"]["name"] in row for row in service.runs["t1"]["history"])
    assert (tmp_path / "runs/trial-t2/checkpoints/step-00000002/manifest.json").exists()


@on_cluster
def test_cluster_sweep_of_a_file_survives_a_requeue_and_ranks_its_trials(command, usual, validating, tmp_path):
    (tmp_path / "grid.yaml").write_text(
        "method: grid\nmetric: {name: val/best_score, goal: maximize}\n"
        "parameters: {model.learning_rate: {values: [1e-2, 1e-3]}, model.lora_rank: {values: [2, 4]}}"
    )
    runs = tmp_path / "runs"
    settings = {**usual, **validating, "output_dir": runs, "data.cache_dir": tmp_path / "cache"}
    settings |= hooks.callback(hooks.Gate, folder=str(tmp_path), steps=[3])
    submitted = command("sbatch", "--sweep", tmp_path / "grid.yaml", "--at_once=2", *flags(settings)).wait()
    array = submitted.succeeded().stdout.split()[3]
    wait_for(lambda: (tmp_path / "at-3-rank-0").exists() or not slurm("squeue", "-h"))
    running = slurm("squeue", "-h", "-t", "running", "-j", array, "-o", "%i").split()
    assert 1 <= len(running) <= 2
    slurm("scancel", "--signal=USR1", *running)
    wait_until_idle()
    said = logs(runs)
    assert "Requeueing" in said and "resuming from step 3" in said, said
    scores = {f"trial-{number}": report(runs / f"trial-{number}")["best_scores"]["score"] for number in range(4)}
    for place, name in enumerate(sorted(scores, key=scores.get, reverse=True), start=1):
        assert f"{place}. {name}" in said, said
    assert "Ranked by val/best_score" in (runs / "compare.html").read_text()
    assert len(list((tmp_path / "cache").glob("class-images-v1/*/*.png"))) == usual["data.num_class_images"]
