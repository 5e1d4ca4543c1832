"""Vertex AI: a custom job's spec, and a worker's place in the job."""

import json
import logging
import os
import re
from typing import Any

from lit_dreambooth.errors import UserError
from lit_dreambooth.settings import Vertex

log = logging.getLogger(__name__)

# Machine series with GPUs of their own, whose names end in the count.
FIXED = {
    "a2-highgpu": ("NVIDIA_TESLA_A100", (1, 2, 4, 8)),
    "a2-megagpu": ("NVIDIA_TESLA_A100", (16,)),
    "a2-ultragpu": ("NVIDIA_A100_80GB", (1, 2, 4, 8)),
    "a3-highgpu": ("NVIDIA_H100_80GB", (1, 2, 4, 8)),
    "a3-megagpu": ("NVIDIA_H100_MEGA_80GB", (8,)),
    "a3-ultragpu": ("NVIDIA_H200_141GB", (8,)),
    "a4-highgpu": ("NVIDIA_B200", (8,)),
}
RAM_GB_PER_GPU = {
    "a2-highgpu": 85,
    "a2-megagpu": 85,
    "a2-ultragpu": 170,
    "a3-highgpu": 234,
    "a3-megagpu": 234,
    "a3-ultragpu": 369,
    "a4-highgpu": 496,
}
RAM_GB_PER_CPU = {"g2-standard": 4, "n1-standard": 3.75, "n1-highmem": 6.5, "n1-highcpu": 0.9}
ONLY_SPOT = ("a3-highgpu-1g", "a3-highgpu-2g", "a3-highgpu-4g")
"""Google does not offer these on demand."""
L4_COUNTS = {4: 1, 8: 1, 12: 1, 16: 1, 24: 2, 32: 1, 48: 4, 96: 8}
"""This gives a g2-standard machine's number of GPUs by its CPUs."""
N1_CPUS = {
    "NVIDIA_TESLA_T4": {1: 48, 2: 48, 4: 96},
    "NVIDIA_TESLA_V100": {1: 12, 2: 24, 4: 48, 8: 96},
    "NVIDIA_TESLA_P100": {1: 16, 2: 32, 4: 64},
    "NVIDIA_TESLA_P4": {1: 24, 2: 48, 4: 96},
}
"""This gives the most CPUs that an n1 machine may have beside so many GPUs."""
_OWN_IMAGE = "an image of your own, with torch 2.13.0's CUDA 12.6 build"
OLD_CARDS = {
    "NVIDIA_TESLA_V100": "an image built with `--build-arg TORCH=2.9.1 --build-arg CUDA=12.8.1`",
    "NVIDIA_TESLA_P100": _OWN_IMAGE,
    "NVIDIA_TESLA_P4": _OWN_IMAGE,
}
"""CUDA 13, and so the Dockerfile's default image, no longer supports these cards. Each has the image that it needs."""
TPU_TOPOLOGIES = {1: "1x1", 4: "2x2", 8: "2x4"}
"""A v5e or v6e machine's name ends in its number of chips, and a job on one machine gives them in this shape."""
OLD_TPUS = ("TPU_V3", "TPU_V2")
"""These come on the machine type cloud-tpu, with eight cores."""
TPU_IMAGE = "an image built with `--build-arg TORCH=2.9.1 --build-arg EXTRAS=tpu,gcs`"
_TRAINING_POOLS = ("workerpool0", "chief", "master", "workerpool1", "worker")
"""These are the names that the first two worker pools may have, in the order of their ranks."""


def join_cluster(nodes: int) -> None:
    """Sets the variables that Lightning reads from those that Vertex gives each worker."""
    text = os.environ.get("CLUSTER_SPEC")
    if not text:
        return
    try:
        spec = json.loads(text)
        pools = [name for name in _TRAINING_POOLS if name in spec["cluster"]]
        workers = [(pool, index) for pool in pools for index in range(len(spec["cluster"][pool]))]
        rank = workers.index((spec["task"]["type"], int(spec["task"]["index"])))
        host, port = spec["cluster"][pools[0]][0].rsplit(":", 1)
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise UserError(
            f"CLUSTER_SPEC does not name this worker in the first two pools ({error!r}). Use the job spec that "
            "`lit-dreambooth vertex` writes, or unset the variable."
        ) from error
    if len(workers) != nodes:
        raise UserError(
            f"The job has {len(workers)} workers, but trainer.num_nodes is {nodes}. Set it to {len(workers)}."
        )
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=port, NODE_RANK=str(rank))


def _n1_offers(cpus: int) -> dict[str, tuple[int, ...]]:
    offers = {}
    for kind, limits in N1_CPUS.items():
        counts = tuple(count for count, most_cpus in limits.items() if cpus <= most_cpus)
        if counts:
            offers[kind] = counts
    return offers


def _offers(machine: str) -> dict[str, tuple[int, ...]]:
    """Returns the accelerators that a machine type can have, and their counts."""
    if found := re.fullmatch(r"(a\d-[a-z]+gpu)-(\d+)g", machine):
        kind, counts = FIXED.get(found[1], ("", ()))
        gpus = int(found[2])
        return {kind: (gpus,)} if gpus in counts else {}
    if found := re.fullmatch(r"g2-standard-(\d+)", machine):
        cpus = int(found[1])
        return {"NVIDIA_L4": (L4_COUNTS[cpus],)} if cpus in L4_COUNTS else {}
    if found := re.fullmatch(r"n1-(?:standard|highmem|highcpu)-(2|4|8|16|32|64|96)", machine):
        return _n1_offers(cpus=int(found[1]))
    return {}


def ram_bytes(machine: str) -> int | None:
    series, _, size = machine.rpartition("-")
    each = RAM_GB_PER_GPU.get(series) or RAM_GB_PER_CPU.get(series)
    return int(each * int(size.removesuffix("g")) * 2**30) if each and re.fullmatch(r"\d+g?", size) else None


def _describe_offer(kind: str, counts: tuple[int, ...]) -> str:
    offer = f"{' or '.join(map(str, counts))} x {kind}"
    return f"{offer} (only with {OLD_CARDS[kind]})" if kind in OLD_CARDS else offer


def tpu_chips(machine: str) -> int | None:
    """Gives the number of devices that a TPU machine has, or None for any other machine type."""
    if found := re.fullmatch(r"(?:ct5lp-hightpu|ct6e-standard)-([148])t", machine):
        return int(found[1])
    return 8 if machine == "cloud-tpu" else None


def _tpu_spec(vertex: Vertex, nodes: int, count: int) -> dict[str, Any]:
    machine = vertex.machine_type
    kind = vertex.accelerator_type
    chips = tpu_chips(machine)
    if chips is None:
        raise UserError(
            f"vertex.machine_type {machine} has no TPUs that are known here. Use ct5lp-hightpu-8t (v5e) or "
            "ct6e-standard-8t (v6e), one of those with 1t or 4t, or cloud-tpu (v3 and v2)."
        )
    if nodes > 1:
        raise UserError("TPUs train on the chips of one machine. Set trainer.num_nodes to 1.")
    if count != chips:
        raise UserError(
            f"trainer.devices is {count}, but the job would pay for {chips} on {machine}. Set it to {chips}."
        )
    is_old = machine == "cloud-tpu"
    if kind and kind not in (OLD_TPUS if is_old else ()):
        fix = f"Use {' or '.join(OLD_TPUS)}" if is_old else "Its name says which TPU it has, so set that key to null"
        raise UserError(f"vertex.machine_type {machine} cannot have vertex.accelerator_type {kind}. {fix}.")
    log.warning(f"The Dockerfile's default image cannot run on TPUs. vertex.image must be {TPU_IMAGE}.")
    if is_old:
        return {"machineType": machine, "acceleratorType": kind or OLD_TPUS[0], "acceleratorCount": chips}
    return {"machineType": machine, "tpuTopology": TPU_TOPOLOGIES[chips]}


def _machine_spec(vertex: Vertex, count: int) -> dict[str, Any]:
    """Returns the spec of a machine with `count` GPUs. A count of 0 trains on the CPU."""
    machine = vertex.machine_type
    kind = vertex.accelerator_type
    offers = _offers(machine)
    if tpu_chips(machine):
        raise UserError(
            f"The job would pay for the TPUs of {machine}, and not use them. Set trainer.accelerator to tpu."
        )
    if not count:
        if kind or (offers and not machine.startswith("n1-")):
            raise UserError(
                "trainer.accelerator is cpu, but the job would pay for a GPU. Set it to auto, or take n1-*."
            )
        return {"machineType": machine}
    if not offers:
        raise UserError(
            f"vertex.machine_type {machine} has no GPUs that are known here. Use a2-highgpu-1g (A100), g2-standard-8 "
            "(L4), n1-standard-8 (T4), or a larger one of their kinds."
        )
    kind = kind or next(iter(offers))
    if count not in offers.get(kind, ()):
        possible = "; ".join(_describe_offer(name, counts) for name, counts in offers.items())
        for_tpu = " For that TPU, take cloud-tpu and set trainer.accelerator to tpu." if kind in OLD_TPUS else ""
        raise UserError(
            f"vertex.machine_type {machine} cannot have {count} x {kind}. It takes {possible}. "
            f"Change it, vertex.accelerator_type or trainer.devices.{for_tpu}"
        )
    if machine in ONLY_SPOT and not vertex.spot:
        raise UserError(f"Google has {machine} only as a Spot machine. Set vertex.spot to true, or take a3-highgpu-8g.")
    if kind in OLD_CARDS:
        log.warning(f"The Dockerfile's default image cannot run on {kind}. vertex.image must be {OLD_CARDS[kind]}.")
    return {"machineType": machine, "acceleratorType": kind, "acceleratorCount": count}


def _mounted(token_file: str) -> str:
    """Vertex shows a job the buckets under /gcs. The value is never repeated, since it may be the token itself."""
    if not re.fullmatch(r"(gs://|/gcs/)[^/?$]+/[^?$]+", token_file):
        raise UserError(
            "vertex.hf_token_file must name a file in a bucket, as in gs://BUCKET/token. Put the token there."
        )
    return token_file.replace("gs://", "/gcs/", 1)


def job_spec(vertex: Vertex, nodes: int, gpus: int, values: dict[str, str], tpus: int = 0) -> dict[str, Any]:
    """Returns a CustomJobSpec. `values` are the config's keys."""
    machine = _tpu_spec(vertex, nodes, tpus) if tpus else _machine_spec(vertex, gpus)
    if not vertex.image:
        raise UserError("vertex.image is not set. Build the Dockerfile, push the image, and give its address.")
    if not values.get("output_dir", "").startswith(("gs://", "s3://", "/gcs/")):
        raise UserError("output_dir would be lost with the job's machine. Set it to a gs:// URL.")
    container: dict[str, Any] = {
        "imageUri": vertex.image,
        "command": ["lit-dreambooth", "fit"],
        # Vertex puts a variable's value in place of $(NAME).
        "args": [f"--{key}={value}".replace("$(", "$$(") for key, value in values.items()],
    }
    if vertex.hf_token_file:
        container["env"] = [{"name": "HF_TOKEN_PATH", "value": _mounted(vertex.hf_token_file)}]
    pool = {"machineSpec": machine, "diskSpec": {"bootDiskSizeGb": vertex.disk_gb}, "containerSpec": container}
    # Vertex allows one replica in the first pool, so the other nodes form a second.
    pools = [{**pool, "replicaCount": count} for count in (1, nodes - 1) if count]
    scheduling: dict[str, Any] = {"restartJobOnWorkerRestart": True, "timeout": f"{vertex.timeout_days * 86_400}s"}
    if vertex.spot:
        scheduling["strategy"] = "SPOT"
    spec: dict[str, Any] = {"workerPoolSpecs": pools, "scheduling": scheduling}
    if vertex.service_account:
        spec["serviceAccount"] = vertex.service_account
    return spec
