"""The twin itself: it must refuse what CUDA refuses, and count what CUDA would wait for."""

import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

import twin
from tests.running import FORKS, ROOT, flags, free_port, report
from tests.twins import ON_GPU, needs_twin
from twin import ledger

pytestmark = needs_twin


@pytest.fixture(scope="module")
def in_twin():
    """in_twin(function, *arguments) calls it in a process with the twin, which cannot be taken out again."""
    with ProcessPoolExecutor(1, FORKS, twin.start) as process:
        process.submit(int).result()  # It starts now, since a process that a test starts ends with that test.
        yield lambda *call: process.submit(*call).result()


def ones(card=0):
    return torch.ones(4, device=f"twin:{card}")


MISTAKES = {
    "a CPU operand": (lambda: ones() + torch.ones(4), "same device"),
    "another card": (lambda: ones(0) + ones(1), "same device"),
    "a CPU number in a stack": (lambda: torch.stack([ones()[0], torch.tensor(1.0)]), "same device"),
    "a CPU table with the card's indices": (lambda: torch.ones(4)[ones().long()], "device"),
    "a CPU generator": (lambda: torch.randn(4, device="twin", generator=torch.Generator()), "generator"),
    "a card that is not there": (lambda: ones(4), "invalid device ordinal"),
    "numpy": (lambda: ones().numpy(), "cpu"),
}


def _make_mistake(name):
    MISTAKES[name][0]()


@pytest.mark.parametrize("name", MISTAKES)
def test_it_refuses_what_cuda_refuses(in_twin, name):
    with pytest.raises((RuntimeError, TypeError), match=MISTAKES[name][1]):
        in_twin(_make_mistake, name)


WAITS = {
    "item": (lambda: ones().sum().item(), 1),
    "a branch": (lambda: bool(ones()[0] > 0), 1),
    "tolist": (lambda: ones().tolist(), 1),
    "a mask": (lambda: ones()[ones() > 0], 1),
    "indices from the host": (lambda: ones()[torch.tensor([0, 1])], 1),
    "a new constant": (lambda: torch.tensor([1.0], device="twin"), 1),
    "a pageable upload": (lambda: torch.ones(4).to("twin", non_blocking=True), 1),
    "synchronize": (lambda: torch.twin.synchronize(), 1),
    "this step's event": (lambda: torch.twin.current_stream().record_event().synchronize(), 1),
    "a pinned upload": (lambda: torch.ones(4).pin_memory().to("twin", non_blocking=True), 0),
    "a background download": (lambda: ones().to("cpu", non_blocking=True), 0),
    "indices from the card": (lambda: ones()[ones().long()], 0),
    "a CPU number": (lambda: ones() * torch.tensor(2.0), 0),
}


def _count_waits(name):
    ledger.begin(1)
    WAITS[name][0]()
    return ledger.begin(2).waits.total()


@pytest.mark.parametrize("name", WAITS)
def test_it_counts_the_waits_that_cuda_makes(in_twin, name):
    assert in_twin(_count_waits, name) == WAITS[name][1]


def _autocast_layer():
    inputs = torch.ones(2, 4, device="twin")
    weight = torch.ones(4, 4, device="twin")
    ledger.begin(1)
    with torch.autocast("twin", torch.bfloat16):
        hidden = functional.linear(inputs, weight)
        normed = functional.layer_norm(hidden, (4,))
    return hidden.dtype, normed.dtype, dict(ledger.begin(2).operators)


def test_autocast_multiplies_in_16_bits_and_norms_in_fp32(in_twin):
    operators = {"copy_:cast": 3, "mm": 1, "native_layer_norm": 1}
    assert in_twin(_autocast_layer) == (torch.bfloat16, torch.float32, operators)


def _sum_over_two_ranks(rank, port):
    backend = dist.Backend.default_device_backend_map["twin"]
    dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    total = ones(rank) * (rank + 1)
    dist.all_reduce(total)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    dist.barrier()
    return total.tolist()


def test_ranks_add_real_values_and_refuse_cpu_tensors_as_nccl_does():
    with ProcessPoolExecutor(2, FORKS, twin.start) as processes:
        assert list(processes.map(_sum_over_two_ranks, range(2), [free_port()] * 2)) == [[3.0] * 4] * 2


def test_by_hand_it_prints_each_steps_counts(usual, tmp_path):
    settings = {**usual, **ON_GPU, "data.class_prompt": None, "output_dir": tmp_path, "trainer.max_steps": 2}
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT / 'tools/rigs'}"}
    command = [sys.executable, "-m", "twin", "--counts", "fit", *flags(settings)]
    said = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert any(line.startswith("step 2: ") and line.endswith(" 0 host waits") for line in said.splitlines()), said
    assert report(tmp_path)["steps"] == 2
