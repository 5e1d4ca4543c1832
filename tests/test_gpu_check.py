"""tools/check-gpu: its runner, its plan, what it carries, and a rehearsal of a training part."""

import json
import os
import signal
import subprocess
import sys
import time
import tomllib
import zipfile
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import language_layouts
import published_layouts
from gpu_check import parts, runner, wheels
from gpu_check.parts import Part
from gpu_check.peak import Peak
from gpu_check.results import Results
from tests.running import ROOT, offline, wait_for

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT / "tools")}
CHECK = ROOT / "tools/check-gpu"
WITH_THIS_PYTHON = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
PATIENT = 200


def part(name, code, seconds=PATIENT, **more):
    return Part(name, seconds, ["-c", f"from gpu_check.results import *\nimport time\n{code}"], **more)


def stored(folder):
    return json.loads((folder / "results.json").read_text())["parts"]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_no_kind_of_failure_stops_the_later_parts(tmp_path):
    chosen = [
        part("raises", "record(steps=2); raise ValueError('the cause')"),
        part("crashes", "os.kill(os.getpid(), 11)"),
        part("skips", "skip('no room')"),
        part("lacks", "", needs=["no_such_package"]),
        part("passes", "record(speed=1.5)"),
    ]
    assert not runner.run(chosen, time.monotonic() + 5 * PATIENT, Results(tmp_path), ENVIRONMENT)
    found = stored(tmp_path)
    assert [one["status"] for one in found.values()] == ["failed", "failed", "skipped", "skipped", "passed"]
    assert found["raises"]["figures"] == {"steps": 2, "exit_status": 1, "last_line": "ValueError: the cause"}
    assert found["skips"]["figures"] == {"reason": "no room"}
    assert "| passes | passed |" in (tmp_path / "summary.md").read_text()
    assert "Traceback" in (tmp_path / "log.txt").read_text()


def test_a_hanging_part_is_ended_and_the_next_one_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "allowance", lambda part, later, left: part.seconds)
    chosen = [part("hangs", "time.sleep(1e6)", seconds=1), part("passes", "")]
    assert not runner.run(chosen, time.monotonic(), Results(tmp_path), ENVIRONMENT)
    assert [one["status"] for one in stored(tmp_path).values()] == ["timed out", "passed"]


def test_figures_are_stored_while_a_part_runs_and_an_interrupt_ends_its_children(tmp_path):
    hanging = "import subprocess; record(child=subprocess.Popen(['sleep', '1000']).pid); time.sleep(1e6)"
    chosen = [part("first", hanging), part("second", "")]
    code = "import os, pathlib, signal\nfrom gpu_check.runner import *\n"
    code += "signal.signal(signal.SIGTERM, signal.default_int_handler)\n"
    code += f"run({chosen}, time.monotonic() + 1000, Results(pathlib.Path({str(tmp_path)!r})), os.environ)"
    process = subprocess.Popen([sys.executable, "-c", code], env=ENVIRONMENT)
    wait_for(lambda: (tmp_path / "results.json").exists() and stored(tmp_path)["first"]["figures"])
    assert stored(tmp_path)["first"]["status"] == "running"
    process.send_signal(signal.SIGTERM)
    process.wait()
    found = stored(tmp_path)
    assert [one["status"] for one in found.values()] == ["interrupted", "not run"]
    wait_for(lambda: has_ended(found["first"]["figures"]["child"]))
    assert "most recent call first" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize(("left", "seconds"), [(100, 70), (40, 10), (25, 10), (4, 4)])
def test_a_part_gets_spare_time_but_never_that_of_later_parts(left, seconds):
    assert runner.allowance(Part("now", 10, []), [Part("next", 20, []), Part("last", 10, [])], left) == seconds


def test_rounds_of_8_minutes_train_every_family_and_four_take_30_in_all(tmp_path):
    rounds = parts.rounds(tmp_path)
    seconds = [sum(one.seconds for one in chosen) + parts.OVERHEAD_SECONDS for chosen in rounds]
    assert max(seconds) <= 8 * 60 and sum(seconds[:4]) <= 30 * 60
    names = [one.name for chosen in rounds for one in chosen]
    assert len(set(names)) == len(names)
    assert set(names) >= {f"{model}-{kind}" for model in published_layouts.NAMES for kind in ("lora", "full")}
    assert set(names) >= {f"{model}-lora" for model in language_layouts.LAYOUTS}
    manual = (ROOT / "docs/gpu-check.md").read_text()
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_every_dependency_is_carried_or_known_to_be_there():
    carried = {canonicalize_name(pin.name): pin for pin in map(Requirement, wheels.CARRIED)}
    for needed in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        name = canonicalize_name(needed.name)
        if name not in (*wheels.ASSUMED, *wheels.UNUSED):
            assert name in carried, f"Add {name} to a list in tools/gpu_check/wheels.py."
            assert next(iter(carried[name].specifier)).version in needed.specifier


def test_only_the_wheels_that_python_lacks_are_installed(tmp_path, monkeypatch):
    monkeypatch.setattr(wheels, "FOLDER", tmp_path)
    for name in ("pytest", "carried_thing"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
            wheel.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-1.0.dist-info/RECORD", "")
    wheels.install(tmp_path / "site")
    assert [file.name for file in tmp_path.glob("site/*.py")] == ["carried_thing.py"]


@pytest.mark.parametrize(("predicted", "holds"), [(8.9, False), (9.0, True), (13.1, True), (13.3, False)])
def test_doctor_must_be_between_what_a_run_needed_and_a_fifth_over_what_it_held(predicted, holds):
    peak = Peak(context=1e9, allocated=8e9, reserved=10e9)
    if holds:
        assert peak.compare(predicted * 1e9) is None
    else:
        with pytest.raises(SystemExit, match=r"needed 9\.0 GB and held 11\.0 GB"):
            peak.compare(predicted * 1e9)


def test_the_released_call_says_that_there_is_no_gpu_and_removes_nothing_of_the_users(tmp_path):
    (script := tmp_path / "train_dreambooth.py").touch()
    environment = {**WITH_THIS_PYTHON, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([CHECK, tmp_path, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "torch sees no GPU" in done.stdout
    assert list(stored(tmp_path / "check-gpu")) == ["machine"] and script.exists()


@pytest.mark.slow
def test_a_training_part_rehearses_with_no_network(tmp_path):
    offline(CHECK, tmp_path, "--rehearse", "--only", "sd21-full", env=WITH_THIS_PYTHON)
    found = stored(tmp_path / "check-gpu")["sd21-full"]
    assert found["status"] == "passed" and found["figures"]["steps"] == 4
    assert found["figures"]["doctor_gb"] > 0 and found["figures"]["gradient_norm"] > 0
    assert not (tmp_path / "check-gpu/scratch").exists()


@pytest.mark.slow
def test_every_part_rehearses_with_no_network(tmp_path):
    offline(CHECK, tmp_path, "--rehearse", env=WITH_THIS_PYTHON, timeout=3600)
    found = stored(tmp_path / "check-gpu")
    assert [name for name, one in found.items() if one["status"] != "passed"] == ["tests"]  # They all need a GPU.
