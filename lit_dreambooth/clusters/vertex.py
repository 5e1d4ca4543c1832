"""Vertex AI: a custom job's spec, and a worker's place in the job."""

import json
import os

from lit_dreambooth.errors import UserError


def join_cluster(nodes: int) -> None:
    """Sets the variables that Lightning reads from those that Vertex gives each worker."""
    if not (text := os.environ.get("CLUSTER_SPEC")):
        return
    try:
        spec = json.loads(text)
        pools = [
            name for name in ("workerpool0", "chief", "master", "workerpool1", "worker") if name in spec["cluster"]
        ]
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
