"""Running inside a SLURM job: the ranks' places, a check of the allocation, and requeueing."""

import logging
import os
import re
import subprocess
import zlib

from lightning.fabric.plugins.environments import SLURMEnvironment

from lit_dreambooth.errors import UserError

log = logging.getLogger(__name__)

PORTS = range(15000, 32000)
"""These ports are below those that the kernel hands out."""
FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""SLURM numbers its batch, extern and interactive steps from here."""
_COMMAND_TIMEOUT_SECONDS = 60


def is_task() -> bool:
    """Says whether srun started this process. A shell from `srun --pty` or salloc is no task."""
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdigit() and int(step) < FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in os.environ


def is_batch_job() -> bool:
    return "SLURM_JOB_ID" in os.environ and os.environ.get("ENVIRONMENT") == "BATCH"


def _tasks_by_node() -> list[int]:
    """Returns the number of tasks on each node, which SLURM writes like "4(x2),3"."""
    counts = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1")):
        counts += [int(tasks)] * int(nodes or 1)
    return counts


def tasks_with_own_gpus(visible: int) -> int | None:
    """Returns the number of this node's tasks if each has a GPU but sees too few for all, as with --gpus-per-task."""
    if not is_task():
        return None
    tasks = _tasks_by_node()[0]
    each_has_one = "SLURM_GPUS_PER_TASK" in os.environ or int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) >= tasks
    return tasks if each_has_one and 0 < visible < tasks else None


def gpus_per_node(count: int) -> str:
    """Returns the line that asks for so many GPUs on each node, all of which every task then sees."""
    prefix = "#SBATCH" if is_batch_job() else "srun"
    return f"`{prefix} --gpus-per-node={count}`"


def avoid_peer_copies(on_node: int) -> None:
    """NCCL fails with "invalid device ordinal" when it tries to copy straight to a GPU that SLURM hides from it."""
    if "NCCL_P2P_DISABLE" not in os.environ:
        os.environ["NCCL_P2P_DISABLE"] = "1"
        log.warning(
            "The tasks cannot see each other's GPUs, so gradients go through RAM and not over NVLink. "
            f"To avoid that, ask for the GPUs with {gpus_per_node(on_node)}."
        )


def check_allocation(on_node: int, nodes: int) -> None:
    wanted = f"the config has trainer.num_nodes {nodes} and trainer.devices {on_node}"
    changes = []
    if is_task():
        tasks = _tasks_by_node()
        if len(tasks) != nodes:
            changes.append(f"--nodes={nodes}")
        if set(tasks) != {on_node}:
            changes.append(f"--ntasks-per-node={on_node}")
        given = f"srun started {sum(tasks)} task(s) on {len(tasks)} node(s)"
    else:
        allocated = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        if nodes > 1 and allocated >= nodes:
            raise UserError(
                f"The job has {allocated} nodes, but the command runs on this one alone. Put `srun --nodes={nodes} "
                f"--ntasks-per-node={on_node}` before it."
            )
        if allocated < nodes or (allocated > nodes and is_batch_job()):
            changes.append(f"--nodes={nodes}")
        given = f"The job has {allocated} node(s)"
    if changes:
        lines = [f"#SBATCH {change}" for change in changes] if is_batch_job() else [f"srun {' '.join(changes)}"]
        raise UserError("\n  ".join([f"{given}, but {wanted}. Change the config, or use:", *lines]))


class JobStep(SLURMEnvironment):
    """A job step is the tasks of one srun, which `check_allocation` has passed."""

    def __init__(self) -> None:
        # The base class's constructor refuses some allocations that are right.
        self.auto_requeue = False
        self.requeue_signal = None
        os.environ.setdefault("MASTER_ADDR", self.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"]))
        # Lightning's port follows from the job alone, so that two steps of one allocation collide.
        step = ".".join(os.environ.get(f"SLURM_{name}", "") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
        os.environ.setdefault("MASTER_PORT", str(PORTS[zlib.crc32(step.encode()) % len(PORTS)]))

    def world_size(self) -> int:
        return sum(_tasks_by_node())

    def global_rank(self) -> int:
        """Numbers the ranks node by node, even where srun deals its tasks round the nodes."""
        return self.node_rank() * _tasks_by_node()[0] + self.local_rank()

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


def _call(*command: str) -> str | None:
    """Runs a command, and returns why it failed, if it did."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_COMMAND_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if done.returncode == 0:
        return None
    return done.stderr.strip() or f"status {done.returncode}"


def requeue() -> None:
    job = os.environ["SLURM_JOB_ID"]
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    if task:  # One task's own number stands for the whole array.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    log.info(f"Requeueing job {job}.")
    reason = _call("scontrol", "requeue", job)
    if reason:
        log.warning(f"Job {job} could not be requeued ({reason}). Submit it again, with `#SBATCH --requeue`.")


def end_step() -> None:
    """Kills the tasks of this srun, which would wait for a frozen one until the job's time is up."""
    if is_task():
        _call("scancel", "--signal=KILL", f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}")
