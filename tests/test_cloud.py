"""Ray, Vertex AI and the Dockerfile, against local stand-ins."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest

from lit_dreambooth import storage
from lit_dreambooth.cli import portable
from lit_dreambooth.clusters.vertex import job_spec
from lit_dreambooth.settings import Vertex
from lit_dreambooth.system import console
from tests.running import ROOT, disagreement, flags, free_port, offline, report

SGD = {"model.optimizer": "sgd", "model.learning_rate": 0.1}
JOB = {"vertex.image": "images.example/ours:1", "output_dir": "gs://bucket/run", "data.instance_data": "gs://bucket/in"}
ON_TPU = {"trainer.accelerator": "tpu", "trainer.devices": 8, "vertex.machine_type": "cloud-tpu"}


def test_two_ray_workers_at_batch_2_give_the_same_model(fit, usual, tiny_base, tmp_path):
    settings = {**SGD, "data.global_batch_size": 4}
    asked = flags({**usual, **settings, "output_dir": "run", "trainer.devices": 2})
    offline(sys.executable, "-m", "lit_dreambooth", "ray", *asked, cwd=tmp_path)
    assert report(tmp_path / "run")["world_size"] == 2
    assert disagreement(fit(settings).run, tmp_path / "run", tiny_base()) < 1e-4


def test_googles_types_take_the_job_spec_and_fit_takes_its_arguments(command):
    settings = {**JOB, "vertex.machine_type": "a2-highgpu-2g", "trainer.devices": 2, "trainer.num_nodes": 3}
    settings |= {"vertex.spot": True, "model.max_grad_norm": None, "data.instance_prompt": "a photo: of sks"}
    settings |= {"data.global_batch_size": 6, "vertex.hf_token_file": "gs://bucket/token"}
    text = command("vertex", *flags(settings), env={"HF_TOKEN": "hf_s3cr3t"}).wait().succeeded().stdout
    check = (
        "import sys; from google.cloud.aiplatform_v1.types import CustomJobSpec as S; "
        "s = S.from_json(sys.stdin.read()); "
        "print(*((p.replica_count, p.machine_spec.accelerator_type.name, p.machine_spec.accelerator_count) "
        "for p in s.worker_pool_specs), s.scheduling.strategy.name, s.scheduling.timeout.days, "
        "*(f'{e.name}={e.value}' for e in s.worker_pool_specs[1].container_spec.env))"
    )
    read = offline(sys.executable, "-c", check, input=text).stdout
    pools = "(1, 'NVIDIA_TESLA_A100', 2) (2, 'NVIDIA_TESLA_A100', 2)"
    assert read.strip() == f"{pools} SPOT 28 HF_TOKEN_PATH=/gcs/bucket/token" and "s3cr3t" not in text
    arguments = json.loads(text)["workerPoolSpecs"][0]["containerSpec"]["args"]
    config = command("fit", *arguments, "--print_config").wait().stdout
    assert all(line in config for line in ("max_grad_norm: null", "num_nodes: 3", "'a photo: of sks'"))


def test_the_hubs_client_reads_the_token_from_the_file_that_the_spec_names(tmp_path):
    (tmp_path / "token").write_text("hf_s3cr3t\n")
    environment = {name: value for name, value in os.environ.items() if name != "HF_TOKEN"}
    environment["HF_TOKEN_PATH"] = str(tmp_path / "token")
    code = "from huggingface_hub import get_token; print(repr(get_token()))"
    assert offline(sys.executable, "-c", code, env=environment).stdout.strip() == "'hf_s3cr3t'"


def without_a_client():
    storage.filesystem = lambda location, open_it=storage.filesystem: open_it(location.replace("gs://", "refused://"))


def test_a_spec_is_written_with_no_client_of_the_bucket(command):
    assert "gs://bucket/run" in command("vertex", *flags(JOB), before=without_a_client).wait().succeeded().stdout


def test_googles_types_take_the_specs_of_tpus(command, tmp_path):
    machines = [{}, {"vertex.machine_type": "ct5lp-hightpu-4t", "trainer.devices": "auto"}]
    results = [command("vertex", *flags({**JOB, **ON_TPU, **machine})).wait().succeeded() for machine in machines]
    assert all("EXTRAS=tpu" in result.stderr and "--trainer.accelerator=" in result.stdout for result in results)
    check = (
        "import sys; from google.cloud.aiplatform_v1.types import CustomJobSpec as S\n"
        "for text in sys.argv[1:]: (pool,) = S.from_json(text).worker_pool_specs; m = pool.machine_spec; "
        "print(m.machine_type, m.accelerator_count and m.accelerator_type.name, m.accelerator_count, m.tpu_topology)"
    )
    read = offline(sys.executable, "-c", check, *(result.stdout for result in results), cwd=tmp_path).stdout
    assert read.split() == ["cloud-tpu", "TPU_V3", "8", "ct5lp-hightpu-4t", "0", "0", "2x2"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"vertex.accelerator_type": "TPU_V3", "trainer.devices": 8}, "It takes 1 x NVIDIA_TESLA_A100"),
        ({"trainer.devices": 2}, "cannot have 2 x NVIDIA_TESLA_A100"),
        ({"vertex.machine_type": "n1-standard-64"}, "4 x NVIDIA_TESLA_T4"),
        ({"vertex.machine_type": "n1-standard-8", "trainer.devices": 3}, "V100 (only with an image built with"),
        ({"vertex.machine_type": "e2-standard-4"}, "has no GPUs"),
        ({"trainer.accelerator": "cpu"}, "would pay for a GPU"),
        ({"trainer.accelerator": "tpu"}, "has no TPUs"),
        ({"vertex.machine_type": "cloud-tpu"}, "Set trainer.accelerator to tpu"),
        ({**ON_TPU, "trainer.devices": 4}, "Set it to 8"),
        ({**ON_TPU, "trainer.num_nodes": 2}, "one machine"),
        ({**ON_TPU, "trainer.strategy": "fsdp"}, "Set trainer.strategy to auto"),
        ({**ON_TPU, "vertex.accelerator_type": "NVIDIA_L4"}, "Use TPU_V3 or TPU_V2"),
        ({**ON_TPU, "vertex.machine_type": "ct6e-standard-8t", "vertex.accelerator_type": "TPU_V3"}, "to null"),
        ({"output_dir": "runs/dog"}, "gs://"),
        ({"data.instance_data": "photos"}, "cannot see photos"),
        ({"vertex.machine_type": "a3-highgpu-1g"}, "Set vertex.spot to true"),
        ({"model.base": "black-forest-labs/FLUX.1-dev"}, "set vertex.hf_token_file"),
        ({"vertex.hf_token_file": "hf_s3cr3t"}, "must name a file in a bucket"),
        ({"vertex.machine_type": "a2-highgpu-4g", "trainer.devices": 4}, "too few for 4 devices"),
        ({"vertex.machine_type": "n1-standard-8", "model.ema_decay": 0.9}, "of each GPU, which has 14.5 GB"),
    ],
)
def test_a_job_that_cannot_work_is_refused(command, settings, said):
    result = command("vertex", *flags({**JOB, **settings})).wait()
    assert (result.status, result.stdout) == (2, "") and said in result.stderr and "s3cr3t" not in result.stderr


@pytest.mark.parametrize(
    ("card", "needs"), [("T4", None), ("V100", "--build-arg TORCH=2.9.1"), ("P100", "CUDA 12.6"), ("P4", "CUDA 12.6")]
)
def test_a_card_that_the_default_image_cannot_run_comes_with_a_warning(caplog, monkeypatch, card, needs):
    monkeypatch.setattr(console.log, "propagate", True)
    machine = Vertex(image="ours:1", machine_type="n1-standard-8", accelerator_type=f"NVIDIA_TESLA_{card}")
    job_spec(machine, nodes=1, gpus=1, values={"output_dir": "gs://bucket/run"})
    assert needs in caplog.text if needs else not caplog.text


def test_workers_find_each_other_through_cluster_spec(fit, command, usual, tiny_base, tmp_path):
    cluster = {"workerpool0": [f"127.0.0.1:{free_port()}"], "workerpool1": ["127.0.0.1:2222"]}
    arguments = flags({**usual, **SGD, "output_dir": tmp_path, "trainer.num_nodes": 2})
    specs = [json.dumps({"cluster": cluster, "task": {"type": pool, "index": 0}}) for pool in cluster]
    for worker in [command("fit", *arguments, env={"CLUSTER_SPEC": spec}) for spec in specs]:
        worker.wait().succeeded()
    assert report(tmp_path)["world_size"] == 2 and disagreement(fit(SGD).run, tmp_path, tiny_base()) < 1e-4


def test_the_dockerfiles_install_step_and_entry_point(tmp_path):
    """The new environment borrows this one's libraries, so that only our own package is built and installed."""
    dockerfile = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    steps = [line.split(" ", 1) for line in re.findall(r"^[A-Z]+ .*", dockerfile, re.M)]
    (source := tmp_path / "source").mkdir()
    for *names, target in (shlex.split(words) for kind, words in steps if kind == "COPY"):
        for name in names:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / target)
    venv, install = tmp_path / "venv", [words for kind, words in steps if kind == "RUN"][-1]
    env = {**os.environ, "VENV": str(venv), "PATH": f"{venv}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env["TORCH"] = metadata.version("torch")  # As --build-arg sets it.
    borrow = f'echo {sysconfig.get_path("purelib")} > "$(echo $VENV/lib/*/site-packages)/borrowed.pth" &&'
    subprocess.run(["sh", "-c", install.replace("&&", f"&& {borrow}", 1)], cwd=source, env=env, check=True)
    shutil.rmtree(source)

    settings = {"config": "demo", "trainer.max_steps": "2", "data.num_class_images": "2", "output_dir": "run"}
    env |= {portable.variable(key): value for key, value in {**settings, "samples.prompts": "[]"}.items()}
    entry = [word for kind, words in steps if kind in ("ENTRYPOINT", "CMD") for word in json.loads(words)]
    lines = offline(*entry, cwd=tmp_path, env=env).stderr.splitlines()
    assert "is starting" in lines[0] and lines[1].startswith("Device:   CPU")
    assert not any("\r" in line or "\x1b" in line or "warning" in line.lower() for line in lines)
    assert report(tmp_path / "run")["steps"] == 2 and list(venv.glob("lib/*/site-packages/lit_dreambooth/demo/base"))
