"""The one-device benchmark: its intervals, its turns, its memory count and its photos."""

import math
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import race
import taking_turns
from contestants import shaped_photo_folders
from intervals import Ratio
from race import Contestant, Race

TRAINER = """
import sys, torch
weight = torch.nn.Parameter(torch.zeros(7))
optimizer = torch.optim.SGD([weight])
for _ in range(int(sys.argv[3])):
    with open(sys.argv[1], "a") as log:
        log.write(sys.argv[2])
    optimizer.step()
print("out of steps")
"""


@pytest.mark.parametrize("rounds", [4, 25])
def test_the_interval_holds_the_true_ratio_19_times_in_20_though_the_machine_drifts(rounds):
    rng = np.random.default_rng(0)
    held = []
    for _ in range(2000):
        drift = rng.uniform(1, 1.5, rounds)
        theirs, ours = (list(mean * drift * rng.normal(1, 0.05, rounds)) for mean in (3, 2))
        ratio = Ratio.of(theirs, ours)
        held.append(ratio.low < 1.5 < ratio.high)
    assert 0.93 < np.mean(held) < 0.97


@pytest.mark.parametrize(
    ("margin", "target", "verdict"),
    [(0.05, 1.4, "met"), (0.05, 1.45, "undecided"), (0.05, 1.6, "missed"), (math.inf, 1.1, "undecided")],
)
def test_a_target_is_judged_by_the_whole_interval(margin, target, verdict):
    assert Ratio(1.5, margin).verdict(target) == verdict


@pytest.fixture
def events(monkeypatch):
    """Replaces the processes by contestants of 1 GB, whose command is the list of their times."""
    seen = []

    class Scripted:
        first_peak_bytes = 1e9

        def __init__(self, contestant, warm_up):
            self.contestant = contestant
            seen.append("(")

        def take_turn(self, steps):
            self.contestant.times.append(self.contestant.command()[len(self.contestant.times)])
            seen.append(self.contestant.name)

        def end(self):
            seen.append(")")

    monkeypatch.setattr(race, "Running", Scripted)
    return seen


def scripted_race(times, seconds=1e6, free_bytes=1e10, **more):
    contestants = [Contestant("a", lambda: [1.0] * 100), Contestant("b", lambda: times)]
    return Race(contestants, 1, 1, seconds, free_bytes, **more)


@pytest.mark.parametrize(("free_bytes", "order"), [(1e10, "(a(bbaabba))"), (2e9, "(a)(b)(b)(a)(a)(b)(b)(a)")])
def test_contestants_stay_alive_only_where_all_fit(events, free_bytes, order):
    assert "is within 5%" in scripted_race([2.0] * 100, free_bytes=free_bytes).run(lambda: None)
    assert "".join(events) == order


def test_a_noisy_race_goes_on_until_its_interval_is_narrow_or_says_what_ended_it(events):
    noisy = [1.8, 2.2] * 50
    whole = scripted_race(noisy)
    whole.run(lambda: None)
    rounds = len(whole.contestants[1].times)
    assert whole.ratios()["b"].margin <= 0.05 < Ratio.of(noisy[: rounds - 1], [1.0] * (rounds - 1)).margin
    assert "time limit ended" in scripted_race(noisy, seconds=0).run(lambda: None)
    assert "limit on rounds ended" in scripted_race(noisy, rounds=5).run(lambda: None)


def test_real_processes_step_only_in_their_turns_and_none_outlives_a_failure(tmp_path):
    script = tmp_path / "trainer.py"
    script.write_text(TRAINER)
    log = tmp_path / "log"
    lasting = Contestant("a", lambda: [str(script), str(log), "a", "100"])
    brief = Contestant("b", lambda: [str(script), str(log), "b", "5"])
    before = set(psutil.Process().children())
    with pytest.raises(SystemExit, match=r"out of steps\s+b ended early"):
        Race([lasting, brief], 2, 1, 1e6, math.inf).run(lambda: None)
    assert log.read_text() == "aaa" + "bbb" + "bb" + "aa" + "aa"
    assert lasting.trained == 7 and set(psutil.Process().children()) <= before


def test_mapped_weights_count_as_memory_only_if_they_are_read(tmp_path):
    size = 2**28
    save_file({"weight": torch.ones(size // 4)}, tmp_path / "model.safetensors")
    taking_turns.forget_memory_use()
    without = taking_turns.host_memory()
    weight = load_file(tmp_path / "model.safetensors")["weight"]
    weight.sum()
    taking_turns.forget_memory_use()
    assert taking_turns.host_memory() - without < 0.25 * size
    weight.sum()
    assert taking_turns.host_memory() - without == pytest.approx(size, rel=0.25)


def test_photos_fill_whole_batches_of_both_shapes(tmp_path):
    for number in range(5):
        Image.new("RGB", (90, 90)).save(tmp_path / f"{number}.jpg")
    (tmp_path / "0.txt").write_text("a caption")
    for folder in shaped_photo_folders(tmp_path / "work", tmp_path, "mixed", 64, batch=2):
        assert Counter(Image.open(file).size for file in folder.iterdir()) == {(72, 56): 4, (56, 72): 4}


@pytest.mark.parametrize("name", ["one_device", "operators", "time_to_quality"])
@pytest.mark.slow("time_to_quality")
def test_the_launcher_finds_all_that_a_benchmark_imports(name):
    launcher = Path(__file__).parents[1] / "tools/benchmark"
    environment = {**os.environ, "PYTHONPATH": "", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run([launcher, name, "--help"], env=environment, capture_output=True, text=True)
    assert f"tools/benchmark {name} WORK_FOLDER" in done.stdout, done.stderr
