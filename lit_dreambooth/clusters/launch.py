"""Who started this process, and whether that agrees with the config."""

import os

from lightning.fabric.plugins.environments import ClusterEnvironment, LightningEnvironment, TorchElasticEnvironment

from lit_dreambooth.clusters import slurm, vertex
from lit_dreambooth.errors import UserError


def is_launched() -> bool:
    """Says whether something has started the job's other nodes."""
    return "MASTER_ADDR" in os.environ or "CLUSTER_SPEC" in os.environ or slurm.is_task()


def _check_world(on_node: int, nodes: int) -> None:
    world = int(os.environ.get("WORLD_SIZE", on_node * nodes))
    here = int(os.environ.get("LOCAL_WORLD_SIZE", on_node))
    if (here, world) != (on_node, on_node * nodes):
        raise UserError(
            f"{world} processes were started, {here} on this node, but the config has trainer.devices {on_node} and "
            f"trainer.num_nodes {nodes}. Add --trainer.devices {here} --trainer.num_nodes {max(world // here, 1)}."
        )


def environment(on_node: int, nodes: int) -> ClusterEnvironment:
    """Chooses the cluster environment, and checks it against the config.

    Lightning would guess, and train twice in one folder, on one device of two, or wait for ever.
    """
    if TorchElasticEnvironment.detect():
        _check_world(on_node, nodes)
        return TorchElasticEnvironment()
    if not {"LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        os.environ.pop("LOCAL_RANK", None)  # A stray one would make Lightning start no ranks, and wait for them.
    if "LOCAL_RANK" in os.environ:
        _check_world(on_node, nodes)
        return LightningEnvironment()
    if "SLURM_JOB_ID" in os.environ:
        slurm.check_allocation(on_node, nodes)
        if slurm.is_task():
            return slurm.JobStep()
    vertex.join_cluster(nodes)
    if nodes > 1 and not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
        raise UserError(
            f"trainer.num_nodes is {nodes}, but nothing has started the other nodes. Use `lit-dreambooth sbatch`, "
            "srun or `torchrun --no-python`, or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node."
        )
    return LightningEnvironment()
