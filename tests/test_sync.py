"""Each `sync` mode sends what it claims, leaves one model, and resumes."""

import json
import math
import os
import re
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import random_models
from lit_dreambooth.parallel.ranks import Ranks
from lit_dreambooth.parallel.sync import link as link_probe
from lit_dreambooth.parallel.sync.cost import Link, Sync, Workload
from tests import hooks
from tests.running import ROOT, disagreement, flags, report

SGD = {"model.optimizer": "sgd", "model.learning_rate": 0.02, "model.max_grad_norm": None, "trainer.max_steps": 6}
MODES = {
    "exact": {"sync": "exact"},
    "bf16": {"sync": "bf16"},
    "powersgd": {"sync": "powersgd", "sync_rank": 2},
    "local": {"sync": "local", "sync_period": 4},
    "sparse": {"sync": "sparse", "sync_period": 4},
}


class Witness(hooks.Callback):
    """Notes what this rank's sockets sent over steps 3 to 6, by the kernel's count, and its last weights."""

    def sent(self):
        import socket

        total = 0
        for name in os.listdir("/proc/self/fd"):
            try:
                with socket.socket(fileno=os.dup(int(name))) as one:
                    total += int.from_bytes(one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)[200:208], "little")
            except OSError:
                continue
        return total

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step in (2, 6):
            time.sleep(0.2)  # What `sparse` sends in the background has then left.
            trainer.strategy.ranks.share(None)
            self.bytes = self.sent() - getattr(self, "bytes", 0)

    def on_train_end(self, trainer, module):
        weights = torch.cat([weight.detach().flatten() for weight in module.network.trained().values()])
        torch.save((self.bytes, weights), f"{trainer.default_root_dir}/rank{trainer.global_rank}.pt")


@pytest.fixture(scope="module")
def wide_base(tmp_path_factory):
    """Its gradients outweigh the ranks' other talk."""
    words, folder = random_models.tokenizer(), tmp_path_factory.mktemp("wide")
    parts = random_models.text_config(words, 16, 2, 2), random_models.two_level_unet((32, 64), 16)
    random_models.sd_pipeline(random_models.vae((8, 8, 8), 32), words, *parts).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("mode", "ranks", "nodes"), [*((mode, 2, 1) for mode in MODES), ("local", 4, 2), ("sparse", 3, 1)]
)
@pytest.mark.slow("local-2-1", "sparse-2-1")
def test_bytes_on_the_wire_and_one_model_at_the_end(fit, wide_base, mode, ranks, nodes):
    # Each rank makes several passes a step, and the run ends in the middle of a period.
    settings = {**SGD, **MODES[mode], "model.base": wide_base, "trainer.max_steps": 7, "data.micro_batch_size": 1}
    result = fit({**settings, **hooks.callback(Witness)}, ranks=ranks, nodes=nodes)
    (sent, first), *others = (torch.load(result.run / f"rank{rank}.pt") for rank in range(ranks))
    assert all(torch.equal(first, theirs) for _, theirs in others)
    assert report(result.run)["sync"] == mode
    assert ("depends on the number of devices" in result.stderr.split("Speed:")[0]) == (mode != "exact")

    shapes = [tuple(value.shape) for value in load_file(next(result.run.glob("check*/*/weights.safetensors"))).values()]
    claimed = Workload(shapes, ranks, 0).bytes_per_step(Sync(mode, period=4, rank=2))
    inside_node = 4 * len(first) * (nodes > 1)
    assert sent / 4 == pytest.approx(claimed + inside_node, rel=0.03, abs=4000)
    shares = {"exact": 1, "bf16": 1 / 2, "local": 1 / 8, "sparse": 34 / 64 / 16}
    assert ranks > 2 or (claimed == 4 * len(first) * shares[mode] if mode in shares else claimed < 4 * len(first) / 10)


@pytest.mark.parametrize(("mode", "tolerance"), [("bf16", 0.01), ("powersgd", 0.5), ("local", 0.2), ("sparse", 0.3)])
@pytest.mark.slow("bf16-*")
def test_a_lossy_mode_stays_near_exact_and_resumes_exactly(fit, tiny_base, mode, tolerance):
    settings = {**SGD, **MODES[mode]}
    whole = fit(settings, ranks=2).run
    assert 0 < disagreement(fit(SGD).run, whole, tiny_base()) < tolerance
    run = fit({**settings, **hooks.callback(hooks.SignalAt, step=1)}, status=75, ranks=2).run
    fit({**settings, "output_dir": run}, ranks=2)
    assert disagreement(whole, run, tiny_base()) == 0


@pytest.mark.parametrize(("mode", "ranks"), [("powersgd", 3), ("local", 1), ("sparse", 3)])
@pytest.mark.slow("local-1")
def test_on_another_world_size_the_ranks_own_states_are_merged(fit, tiny_base, mode, ranks):
    settings = {**SGD, **MODES[mode]}
    run = fit({**settings, **hooks.callback(hooks.SignalAt, step=1)}, status=75, ranks=2).run
    assert "are merged" in fit({**settings, "output_dir": run}, ranks=ranks).stderr
    assert disagreement(fit(SGD).run, run, tiny_base()) < 0.5


def test_sparse_on_nodes_of_two_ranks_resumes_with_moves_in_flight(fit, tiny_base):
    settings = {**SGD, **MODES["sparse"], "trainer.max_steps": 9}
    whole = fit({**settings, **hooks.callback(Witness)}, ranks=4, nodes=2).run
    first, *others = (torch.load(whole / f"rank{rank}.pt")[1] for rank in range(4))
    assert all(torch.equal(first, theirs) for theirs in others)
    assert disagreement(fit({**SGD, "trainer.max_steps": 9}).run, whole, tiny_base()) < 0.3
    run = fit({**settings, **hooks.callback(hooks.SignalAt, step=5)}, status=75, ranks=4, nodes=2).run
    assert sum(name.startswith("sent/") for name in load_file(max(run.glob("checkpoints/*/sync.safetensors")))) == 4
    fit({**settings, "output_dir": run}, ranks=4, nodes=2)
    assert disagreement(whole, run, tiny_base()) == 0


def test_auto_counts_what_a_mode_costs_beside_the_link():
    work = Workload([(256, 256, 3, 3)] * 10, 2, 1.0)
    link = Link(work.bytes_per_step(Sync()) / 7)
    assert work.choose(link).mode == "local"
    assert replace(work, averaging_seconds=5.0).choose(link).mode == "sparse"
    assert replace(work, averaging_seconds=5.0, streaming_seconds=20.0).choose(link).mode == "local"


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [
        (0.1, Sync("exact")),
        (0.3, Sync("bf16")),
        (1, Sync("powersgd")),
        (7, Sync("local", 32)),
        (40, Sync("sparse", 16)),
        (99, Sync("sparse", 32)),  # A period of 16 would hide too, but only on a link that is never slower.
        (200, Sync("sparse", 32)),
    ],
)
def test_auto_takes_the_most_exact_mode_that_is_fast_enough(ratio, expected):
    """`ratio` is an exact exchange's time over the compute's."""
    shapes = [(256, 256, 3, 3)] * 10
    assert Workload(shapes, 2, 1.0).choose(Link(4 * sum(map(math.prod, shapes)) / ratio)) == expected


@pytest.mark.parametrize("rate", [6e5, 1.5e6, 1.2e7, 1.2e8])
def test_a_shaped_links_first_burst_does_not_pass_for_its_speed(monkeypatch, rate):
    sent = []
    monkeypatch.setattr(link_probe.dist, "all_reduce", lambda payload, group: sent.append(payload.nbytes))
    monkeypatch.setattr(link_probe.dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(link_probe, "timed", lambda send, device: send() or max(sent[-1] - 80_000, 0) / rate)
    assert link_probe.measure(Ranks(), torch.device("cpu")).bytes_per_second == pytest.approx(rate, rel=0.1)


def on_slow_link(rate, *argv):
    if subprocess.run([ROOT / "tools/rigs/slow-link", "none", "true"], capture_output=True).returncode:
        pytest.skip("needs network namespaces")
    slow_link = ROOT / "tools/rigs/slow-link"
    command = [slow_link, rate, sys.executable, "-m", "lit_dreambooth", *argv, "--trainer.num_nodes=2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done


def test_on_a_slow_link_a_run_explains_itself_and_auto_keeps_its_choice(fit, usual, wide_base, tmp_path):
    settings = {**usual, **hooks.callback(hooks.QuickCompute), "model.base": wide_base, "trainer.max_steps": 2}
    logger = {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": str(tmp_path / "logs")}}
    said = on_slow_link(
        "8mbit", "fit", *flags({**settings, "output_dir": tmp_path / "a", "trainer.logger": logger})
    ).stderr
    assert re.search(r"images/s on 2 devices, against about .* on one", said)
    advice = said.split("should be faster than this")[1]
    assert max(map(advice.index, ("lora_rank", "global_batch_size", "num_nodes 1"))) < advice.index("--sync")
    assert report(tmp_path / "a")["communication_share"] > 0.5 and report(tmp_path / "a")["advice"]
    assert "speed/communication_share" in next(tmp_path.glob("logs/**/metrics.csv")).read_text()

    settings |= {"sync": "auto", "output_dir": tmp_path / "b"}
    said = on_slow_link("8mbit", "fit", *flags(settings)).stderr
    assert f"sync: auto chose {report(tmp_path / 'b')['sync']}" in said and "averaging every" in said
    mode = report(tmp_path / "b")["sync"]
    chosen = report(tmp_path / "b")["sync_period"]
    assert "keeps its choice" in fit({**settings, "trainer.max_steps": 3}, ranks=2, nodes=2).stderr
    assert (report(tmp_path / "b")["sync"], report(tmp_path / "b")["sync_period"]) == (mode, chosen)
    assert json.loads((tmp_path / "b/report.json").read_text())["steps"] == 3
