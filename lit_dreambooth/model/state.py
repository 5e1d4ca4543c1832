"""A run's live state, into a checkpoint and out of one, under any strategy."""

import math
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from lit_dreambooth.model.network import Network
from lit_dreambooth.optim import optimizer_state
from lit_dreambooth.parallel.ranks import Ranks
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.run import Run, checkpoint
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.storage import tensorfile
from lit_dreambooth.storage.tensorfile import Lazy

STATES = "states"


def _collect(network: Network, strategy: Parallel) -> tuple[dict[str, dict[str, Lazy]], dict[str, Any]]:
    sections, optimizer = optimizer_state.collect(network.trained(), strategy)
    sections["scaling"] = {name: Lazy.of(value) for name, value in strategy.get_scaling().items()}
    sections["sync"] = strategy.get_sync_state()
    return {name: tensors for name, tensors in sections.items() if tensors}, optimizer


def _write(run: Run, relative: str, tensors: dict[str, Lazy], writes: bool, together: bool) -> dict[str, int] | None:
    """Where loading a tensor needs all ranks `together`, each loads all, even once its own writing has failed."""
    left = dict(tensors)
    try:
        if not writes:
            return None
        with run.create(relative) as file:
            taking = partial(lambda name: left.pop(name).load())
            return tensorfile.write(file, {n: Lazy(t.shape, t.dtype, partial(taking, n)) for n, t in tensors.items()})
    finally:
        for name in tensorfile.in_file_order(left) if together else ():
            left[name].load()


@dataclass
class Snapshot:
    """What goes into one checkpoint."""

    sections: dict[str, dict[str, Lazy]]
    replicas: dict[str, int]
    """For each section, the rank that writes the copy which this one holds."""
    facts: dict[str, Any]
    together: bool

    @classmethod
    def of(
        cls,
        network: Network,
        strategy: Parallel,
        facts: dict[str, Any],
        shared: bool,
        states: dict[str, Lazy] | None = None,
        settles: bool = True,
    ) -> "Snapshot":
        """Call on all ranks. Unless the folder is `shared` by all, only rank 0's replica can be kept.

        `states` holds the tensors of the callbacks' states, of which rank 0's are kept.
        """
        if settles and not shared:
            strategy.settle()
        sections, optimizer = _collect(network, strategy)
        layout = {"replicas": strategy.replicas if shared else [], "sync": vars(strategy.sync)}
        replicas = {section: strategy.replica_of(section) if shared else 0 for section in sections}
        if strategy.ranks.first(lambda: bool(states)):
            sections[STATES] = states or {}
            replicas[STATES] = 0
        return cls(sections, replicas, deepcopy({**facts, "optimizer": optimizer, **layout}), strategy.shards_optimizer)

    @property
    def size(self) -> int:
        return sum(math.prod(t.shape) * t.dtype.itemsize for some in self.sections.values() for t in some.values())

    def copy_to_host(self) -> None:
        """So that training can go on while it is written."""
        for tensors in self.sections.values():
            tensors |= {name: Lazy.of(lazy.load().to("cpu", copy=True)) for name, lazy in tensors.items()}

    def write(self, run: Run, step: int, ranks: Ranks) -> None:
        ranks.first(lambda: checkpoint.remove(run, step))
        files: dict[str, dict[str, int]] = {}
        for section, tensors in self.sections.items():
            replica = self.replicas[section]
            relative = f"{checkpoint.folder_of(step)}/{checkpoint.file_name(section, replica)}"
            written = ranks.each(partial(_write, run, relative, tensors, ranks.rank == replica, self.together))
            files |= {checkpoint.file_name(section, rank): facts for rank, facts in enumerate(written) if facts}
        ranks.first(lambda: checkpoint.commit(run, step, files, self.facts))


def is_merged(saved: Checkpoint, strategy: Parallel) -> bool:
    """Whether the saved ranks differed from each other in a way that this run's ranks cannot take over."""
    return bool(saved.manifest["replicas"]) and saved.manifest["replicas"] != strategy.replicas


def section(saved: Checkpoint, name: str, strategy: Parallel) -> dict[str, Lazy]:
    return saved.section(name, None if is_merged(saved, strategy) else strategy.replica_of(name))


def restore(saved: Checkpoint, network: Network, strategy: Parallel) -> None:
    """All but the weights, which are loaded in place of the base's."""
    sections = {name: section(saved, name, strategy) for name in ("optimizer", "ema")}
    optimizer_state.restore(network.trained(), strategy, sections, saved.manifest["optimizer"])
    strategy.set_scaling({name: value.load() for name, value in section(saved, "scaling", strategy).items()})
    strategy.set_sync_state(section(saved, "sync", strategy), is_merged(saved, strategy))
