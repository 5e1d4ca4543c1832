"""A run's live state, into a checkpoint and out of one, under any strategy."""

from functools import partial
from typing import Any

from torch import Tensor

from lit_dreambooth import checkpoint, tensorfile
from lit_dreambooth.checkpoint import Checkpoint
from lit_dreambooth.parallel.strategy import Parallel, State
from lit_dreambooth.run import Run
from lit_dreambooth.tensorfile import Lazy
from lit_dreambooth.training import ema
from lit_dreambooth.training.network import Network

SET_BY_THIS_RUN = ("params", "lr", "full_lr", "fused", "foreach", "name")


def _collect(network: Network, strategy: Parallel) -> tuple[dict[str, dict[str, Lazy]], dict[str, Any]]:
    sections: dict[str, dict[str, Lazy]] = {"weights": {}, "optimizer": {}, "ema": {}}
    numbers = {}
    for name, parameter in network.trained().items():
        sections["weights"][name] = strategy.get_weight(parameter)
        for key, value in strategy.get_state(parameter).items():
            if key == ema.KEY:
                sections["ema"][name] = value
            elif isinstance(value, Lazy):
                sections["optimizer"][f"{name}/{key}"] = value
            else:
                numbers[f"{name}/{key}"] = value
    sections["scaling"] = {name: Lazy.of(value) for name, value in strategy.get_scaling().items()}
    sections["sync"] = strategy.get_sync_state()
    groups = {
        group["name"]: {
            key: value.item() if isinstance(value, Tensor) else value
            for key, value in group.items()
            if key not in SET_BY_THIS_RUN and isinstance(value, int | float | Tensor)
        }
        for group in strategy.optimizer.param_groups
    }
    return {name: tensors for name, tensors in sections.items() if tensors}, {"numbers": numbers, "groups": groups}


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


def save(run: Run, step: int, network: Network, strategy: Parallel, facts: dict[str, Any], shared: bool) -> None:
    """Call on all ranks. Unless the folder is `shared` by all, only rank 0's replica can be kept."""
    ranks = strategy.ranks
    if not shared:
        strategy.settle()
    sections, optimizer = _collect(network, strategy)
    ranks.first(lambda: checkpoint.remove(run, step))
    files: dict[str, dict[str, int]] = {}
    for section, tensors in sections.items():
        replica = strategy.replica_of(section)
        name = checkpoint.file_name(section, replica)
        writes = ranks.rank == (replica if shared else 0)
        relative = f"{checkpoint.folder_of(step)}/{name}"
        written = ranks.each(partial(_write, run, relative, tensors, writes, strategy.shards_optimizer))
        files |= {checkpoint.file_name(section, rank): facts for rank, facts in enumerate(written) if facts}
    facts = {
        **facts,
        "optimizer": optimizer,
        "replicas": strategy.replicas if shared else [],
        "sync": vars(strategy.sync),
    }
    ranks.first(lambda: checkpoint.commit(run, step, files, facts))


def is_merged(saved: Checkpoint, strategy: Parallel) -> bool:
    """Whether the saved ranks differed from each other in a way that this run's ranks cannot take over."""
    return bool(saved.manifest["replicas"]) and saved.manifest["replicas"] != strategy.replicas


def section(saved: Checkpoint, name: str, strategy: Parallel) -> dict[str, Lazy]:
    return saved.section(name, None if is_merged(saved, strategy) else strategy.replica_of(name))


def restore(saved: Checkpoint, network: Network, strategy: Parallel) -> None:
    """All but the weights, which are loaded in place of the base's."""
    trained, optimizer = network.trained(), saved.manifest["optimizer"]
    states: dict[str, State] = {name: {} for name in trained}
    for name_and_key, value in {**optimizer["numbers"], **section(saved, "optimizer", strategy)}.items():
        name, key = name_and_key.split("/")
        states[name][key] = value
    for name, value in section(saved, "ema", strategy).items():
        states[name][ema.KEY] = value
    strategy.set_states({trained[name]: state for name, state in states.items()})
    for group in strategy.optimizer.param_groups:
        group.update(optimizer["groups"][group["name"]])
    strategy.set_scaling({name: value.load() for name, value in section(saved, "scaling", strategy).items()})
    strategy.set_sync_state(section(saved, "sync", strategy), is_merged(saved, strategy))
