"""`doctor`'s checks, made before a job is queued for hardware that is elsewhere."""

import logging
from collections.abc import Collection

from lit_dreambooth.doctor.findings import Doctor
from lit_dreambooth.doctor.speed import Findings, Hardware
from lit_dreambooth.errors import UserError
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.planning import advice
from lit_dreambooth.planning.cards import Card
from lit_dreambooth.system import gpu
from lit_dreambooth.system.console import memory_size
from lit_dreambooth.weights.hub import Unreachable

log = logging.getLogger(__name__)


class TooLarge(UserError):
    """The job does not fit into the GPU's memory."""


def hardware_of(card: Card | None, on_node: int, nodes: int, host_memory: int | None, on_gpus: bool) -> Hardware:
    """The GPU and the host's RAM are None where they are not known."""
    return Hardware(
        kind="cuda" if on_gpus else "cpu",
        devices=on_node * nodes,
        nodes=nodes,
        at_hand=False,
        memory=card.memory if card else None,
        host_memory=host_memory,
        card=card,
        has_bf16=card is None or card.capability >= gpu.FIRST_WITH_BF16,
    )


def can_see_base(trainer: RunTrainer) -> bool:
    try:
        return trainer.module.family is not None
    except Unreachable as error:
        log.warning(f"The job was not checked. {error}")
        return False


def check(trainer: RunTrainer, meant: Hardware, looks_at: Collection[str]) -> Findings:
    """Refuses a job that `fit` would refuse there, or that would not fit."""
    found = Doctor(trainer, meant, [], looks_at).examine(with_speed=False)
    if found["problems"]:
        raise UserError("\n".join(found["problems"]))
    memory = found["memory"]
    if meant.memory and not memory["fits"]:
        needed = memory_size(memory["peak_bytes"])
        cause = f"The job needs about {needed} of each GPU, which has {memory_size(meant.memory)}."
        fixes = [(fix["settings"], fix["peak_bytes"]) for fix in memory["fixes"]]
        raise TooLarge("\n  ".join([cause, *advice.memory_lines(fixes)]))
    return found
