"""Ray Train: one worker for each device."""

import logging
import os
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from lit_dreambooth.errors import RunError, UserError

log = logging.getLogger(__name__)

OBJECT_STORE_BYTES = 256 << 20
PASSED_ON = ("HF_TOKEN", "WANDB_")
"""The workers get the variables whose names start with one of these."""


class _Worker(NamedTuple):
    node_rank: int
    local_rank: int
    device_index: int | None


def _place(on_gpus: bool) -> list[str]:
    """Sets the variables that Lightning reads, and gives the flags for the nodes that Ray really chose."""
    import ray.train
    import ray.train.torch
    import torch.distributed as dist

    context = ray.train.get_context()
    rank = context.get_world_rank()
    size = context.get_world_size()
    own = _Worker(context.get_node_rank(), context.get_local_rank(), ray.train.torch.get_device().index)
    workers = [own] * size
    dist.all_gather_object(workers, own)
    on_node = sum(1 for worker in workers if worker.node_rank == 0)
    places = [(worker.node_rank, worker.local_rank) for worker in workers]
    if size % on_node or places != [divmod(number, on_node) for number in range(size)]:
        on_node = 1  # Lightning needs equal nodes, so each worker counts as one.
    first = rank - rank % on_node
    place = {"NODE_RANK": rank // on_node, "LOCAL_RANK": rank % on_node, "LOCAL_WORLD_SIZE": on_node}
    os.environ.update({name: str(value) for name, value in place.items()})
    devices = [worker.device_index for worker in workers[first : first + on_node]] if on_gpus else on_node
    return [f"--trainer.devices={devices}", f"--trainer.num_nodes={size // on_node}"]


def _connect(address: str | None, workers: int, on_gpus: bool, environment: dict[str, str]) -> None:
    import ray

    try:
        ray.init(address, include_dashboard=False, logging_level=logging.ERROR, runtime_env={"env_vars": environment})
    except ConnectionError as error:
        raise UserError(f"No Ray cluster answers at {address}. Start one with `ray start --head`.") from error
    kind = "GPU" if on_gpus else "CPU"
    have = int(ray.cluster_resources().get(kind, 0))
    if have < workers:
        problem = f"The config asks for {workers} workers, and the Ray cluster has {have} {kind}s."
        if not (address or os.environ.get("RAY_ADDRESS")):
            raise UserError(f"{problem} Lower trainer.devices, or give a cluster's --address.")
        log.warning(f"{problem} Waiting for it to grow.")


def run(
    fit: Callable[[list[str]], object],
    flags: list[str],
    workers: int,
    on_gpus: bool,
    address: str | None,
    restarts: int,
) -> None:
    """Calls `fit` in each worker, with the flags and its place."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # No data goes through a local cluster's object store, which would otherwise claim 30% of the RAM.
    os.environ.setdefault("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", str(OBJECT_STORE_BYTES))
    try:
        import ray
        from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
        from ray.train.torch import TorchTrainer
        from ray.util.queue import Queue
    except ImportError:
        raise UserError("This needs the ray extra: pip install '.[ray]' in the checkout.") from None
    environment = {name: value for name, value in os.environ.items() if name.startswith(PASSED_ON)}
    _connect(address, workers, on_gpus, environment)
    refusals = Queue(actor_options={"num_cpus": 0})

    def work() -> None:
        try:
            fit([*flags, *_place(on_gpus)])
        except UserError as error:  # No restart would help.
            refusals.put(error)

    try:
        with tempfile.TemporaryDirectory() as storage:  # Ray's own state. The run's is all in output_dir.
            TorchTrainer(
                work,
                scaling_config=ScalingConfig(num_workers=workers, use_gpu=on_gpus),
                run_config=RunConfig(storage_path=storage, failure_config=FailureConfig(max_failures=restarts)),
            ).fit()
        if not refusals.empty():
            raise refusals.get()
    except TrainingFailedError as error:
        raise RunError(f"{error}\nThe same command continues the run.") from error
    finally:
        ray.shutdown()
