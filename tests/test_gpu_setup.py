"""What happens before a GPU's first kernel: the choice of cards, unfit cards and drivers, TF32, and the network."""

import json
import os
import re
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback

import twin
from lit_dreambooth.clusters import hardware
from lit_dreambooth.errors import UserError
from lit_dreambooth.parallel.ddp import DDP
from lit_dreambooth.system import console, gpu
from tests import hooks
from tests.running import ROOT, flags, report
from tests.twins import ON_GPU, needs_twin


def test_only_one_module_names_the_gpu_backend():
    """A branch that asked for CUDA by name would be one that the twin never runs."""
    by_name = re.compile(r"""torch\.cuda\.|\.is_cuda\b|\.cuda\(|\.type [=!]= "cuda"|device\("cuda""")
    files = [file for file in (ROOT / "lit_dreambooth").rglob("*.py") if by_name.search(file.read_text())]
    assert not files


def pretend_cuda(monkeypatch, version, **answers):
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(gpu, "backend", lambda: SimpleNamespace(**answers))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("version", "error", "said"),
    [
        ("13.0", "The NVIDIA driver on your system is too old (found version 12040).", "580.*pip install torch==2.9.1"),
        ("12.8", "The NVIDIA driver on your system is too old (found version 11080).", "too old.*Update it to 525"),
        ("13.0", "Found no NVIDIA driver on your system.", "Found no NVIDIA driver.*nvidia-smi"),
    ],
)
def test_a_driver_that_fails_is_named_with_the_fix(monkeypatch, version, error, said):
    def init():
        raise RuntimeError(error)

    pretend_cuda(monkeypatch, version, is_available=lambda: False, init=init)
    with pytest.raises(UserError, match=said):
        hardware.accelerator("auto")


@needs_twin
@pytest.mark.parametrize(("capability", "fix"), [((7, 0), "pip install torch==2.9.1"), ((6, 0), "CUDA 12.6 build")])
def test_a_card_without_kernels_stops_the_run_before_any_work(fit, capability, fix):
    result = fit(ON_GPU, status=2, before=partial(twin.start, capability=capability))
    assert f"compute capability {capability[0]}.0" in result.stderr and fix in result.stderr
    assert not result.run.exists()


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((8, 9), ["sm_80", "sm_90"], True),
        ((9, 0), ["sm_90a"], True),
        ((12, 0), ["sm_80", "compute_90"], True),
        ((12, 0), ["sm_80", "sm_90"], False),
        ((7, 0), ["sm_75", "compute_75"], False),
    ],
)
def test_a_card_runs_its_own_generations_binaries_and_older_ptx(capability, built, runs):
    assert any(hardware._runs_on(kernels, capability) for kernels in built) == runs


def test_torchs_warning_about_the_card_gets_through(monkeypatch):
    monkeypatch.delenv("LIT_DREAMBOOTH_DEBUG", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla V100")
    with warnings.catch_warnings(record=True) as shown:
        console.quiet_libraries()
        warnings.warn("some library's noise", stacklevel=1)
        torch.cuda._check_capability()
    said = " ".join(str(warning.message) for warning in shown)
    assert "V100" in said and "noise" not in said


class NoteTF32(Callback):
    def on_train_start(self, trainer, module):
        allowed = {"convolutions": torch.backends.cudnn.allow_tf32, "matmuls": torch.backends.cuda.matmul.allow_tf32}
        Path(trainer.default_root_dir, "tf32.json").write_text(json.dumps(allowed))


@pytest.mark.parametrize(("precision", "convolutions"), [("32-true", False), ("bf16-mixed", True)])
def test_32_true_switches_tf32_off(fit, precision, convolutions):
    settings = {"trainer.precision": precision, "trainer.max_steps": 1, "data.class_prompt": None}
    run = fit({**settings, **hooks.callback(NoteTF32)}).run
    assert json.loads((run / "tf32.json").read_text()) == {"convolutions": convolutions, "matmuls": False}


TWO_TASKS = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "ENVIRONMENT": "BATCH", "SLURM_STEP_TASKS_PER_NODE": "2"}


@needs_twin
def test_slurm_tasks_that_would_share_a_gpu_are_told_what_to_ask_for(fit):
    options = {"env": {**TWO_TASKS, "SLURM_GPUS_ON_NODE": 1}, "before": partial(twin.start, cards=1)}
    assert "#SBATCH --gpus-per-node=2" in fit({**ON_GPU, "trainer.devices": 2}, status=2, **options).stderr


@pytest.mark.parametrize(
    ("cards", "set_by_user", "in_force"),
    [([0, 0], None, "1"), ([0, 0], "0", "0"), ([0, 1], None, None)],
)
def test_nccl_avoids_peer_copies_only_between_hidden_gpus(monkeypatch, cards, set_by_user, in_force):
    users = {"NCCL_P2P_DISABLE": set_by_user} if set_by_user else {}
    monkeypatch.setattr(os, "environ", {**TWO_TASKS, "SLURM_GPUS_ON_NODE": "2", **users})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(set(cards)))
    hardware.assign(DDP(), [torch.device("cuda", card) for card in cards])
    assert os.environ.get("NCCL_P2P_DISABLE") == in_force


DEBIAN_HOSTS = """
mount --bind "$0/hosts-$NODE_RANK" /etc/hosts
unset GLOO_SOCKET_IFNAME
MASTER_ADDR=host0 exec "$@"
"""


def test_two_nodes_whose_names_resolve_to_loopback_find_each_other(usual, tmp_path):
    """Each host knows itself as 127.0.1.1, as on Debian and Ubuntu. That holds for the master's own name too."""
    slow_link = [ROOT / "tools/rigs/slow-link", "none"]
    if subprocess.run([*slow_link, "true"], capture_output=True).returncode:
        pytest.skip("needs network namespaces")
    for own, other in [(0, 1), (1, 0)]:
        lines = ["127.0.0.1 localhost", f"127.0.1.1 host{own}", f"10.77.0.{other + 1} host{other}"]
        lines += [f"::ffff:{line}" for line in lines]  # torch looks its peers up by these too.
        (tmp_path / f"hosts-{own}").write_text("\n".join(lines) + "\n")
    settings = {**usual, "data.class_prompt": None, "trainer.num_nodes": 2, "output_dir": tmp_path / "run"}
    fit = [sys.executable, "-m", "lit_dreambooth", "fit", *flags(settings)]
    command = [*slow_link, "unshare", "--mount", "sh", "-ec", DEBIAN_HOSTS, tmp_path, *fit]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert report(tmp_path / "run")["world_size"] == 2
