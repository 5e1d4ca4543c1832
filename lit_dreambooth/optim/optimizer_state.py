"""All that an optimizer knows, as tensors by name and as values for a checkpoint's manifest.

Torch's own optimizers keep tensors and numbers for each weight. Other classes also keep tensors in their groups, lists
of tensors, or attributes of their own. Those are the manifest's `extras`. Torch's `state_dict` is of no use here: it
needs a pickle, leaves out attributes, and casts every tensor to its weight's type on loading.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_dreambooth.optim import ema
from lit_dreambooth.optim.chunked.optimizer import ChunkedOptimizer
from lit_dreambooth.optim.eval_weights import eval_weights, has_eval_weights
from lit_dreambooth.optim.optimizers import attributes_in_use, is_well_known
from lit_dreambooth.optim.piecewise import Piecewise
from lit_dreambooth.parallel.strategy import Parallel, State
from lit_dreambooth.storage.nested import TENSOR_PREFIX, Packer, is_plain
from lit_dreambooth.storage.tensorfile import Lazy

SET_BY_THIS_RUN = ("params", "lr", "full_lr", "fused", "foreach", "capturable", "name")
TRAIN_WEIGHT = "train_mode_weight"
"""Where a schedule-free optimizer goes on from. The checkpoint's own weights are its eval weights."""
SET_BY_TORCH = ("defaults", "state", "param_groups", "grad_scale", "found_inf")

Sections = dict[str, dict[str, Lazy]]


def _packer(trained: Mapping[str, nn.Parameter], tensors: dict[str, Lazy]) -> Packer:
    return Packer(trained, tensors, next(iter(trained.values())).device)


def _own_values(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in SET_BY_THIS_RUN}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _as_in_library(optimizer: Optimizer, values: Mapping[str, Any]) -> Mapping[str, Any]:
    """A chunked optimizer is saved as the library's class is, so that either can go on from the other."""
    if isinstance(optimizer, Piecewise):
        optimizer = optimizer.inner
    if not isinstance(optimizer, ChunkedOptimizer):
        return values
    loaded = {
        key: value.load() for key, value in values.items() if key in optimizer.NUMBERS and isinstance(value, Lazy)
    }
    return optimizer.as_in_library({**values, **loaded})


def _pack_extras(
    optimizer: Optimizer, trained: Mapping[str, nn.Parameter], nested: dict[str, State], tensors: dict[str, Lazy]
) -> dict[str, Any]:
    pack = _packer(trained, tensors).pack_items
    groups = {
        group["name"]: pack({key: value for key, value in _own_values(group).items() if not _is_number(value)})
        for group in optimizer.param_groups
    }
    return {
        "weights": {name: pack(state) for name, state in nested.items()},
        "groups": groups,
        "shared": pack({key: value for key, value in optimizer.state.items() if not isinstance(key, nn.Parameter)}),
        "attributes": pack(
            {key: value for key, value in attributes_in_use(optimizer).items() if key not in SET_BY_TORCH}
        ),
    }


def _restore_extras(
    optimizer: Optimizer, trained: Mapping[str, nn.Parameter], extras: Mapping[str, Any], tensors: dict[str, Lazy]
) -> None:
    unpack = _packer(trained, tensors).unpack
    for name, packed in extras["weights"].items():
        optimizer.state[trained[name]].update(unpack(packed))
    for group in optimizer.param_groups:
        group.update(unpack(extras["groups"][group["name"]]))
    optimizer.state.update(unpack(extras["shared"]))
    vars(optimizer).update(unpack(extras["attributes"]))


def collect(trained: Mapping[str, nn.Parameter], strategy: Parallel) -> tuple[Sections, dict[str, Any]]:
    """Gives the sections `weights`, `optimizer` and `ema`, and what the manifest says of the optimizer."""
    optimizer = strategy.optimizer
    has_extras = not is_well_known(type(optimizer))
    sections: Sections = {"weights": {}, "optimizer": {}, "ema": {}}
    numbers = {}
    nested: dict[str, State] = {}
    for name, parameter in trained.items():
        sections["weights"][name] = strategy.get_weight(parameter)
        for key, value in _as_in_library(optimizer, strategy.get_state(parameter)).items():
            if key == ema.KEY:
                sections["ema"][name] = value
            elif isinstance(value, Lazy):
                sections["optimizer"][f"{name}/{key}"] = value
            elif has_extras and not is_plain(value):
                nested.setdefault(name, {})[key] = value
            else:
                numbers[f"{name}/{key}"] = value
    groups = {}
    for group in optimizer.param_groups:
        values = _as_in_library(optimizer, _own_values(group))
        groups[group["name"]] = {key: value for key, value in values.items() if _is_number(value)}
    facts: dict[str, Any] = {"numbers": numbers, "groups": groups}
    if has_extras:
        facts["extras"] = _pack_extras(optimizer, trained, nested, sections["optimizer"])

    # The copies take room on the host, so only a rank that writes them makes them.
    if has_eval_weights(optimizer):
        sections["optimizer"] |= {f"{name}/{TRAIN_WEIGHT}": lazy for name, lazy in sections["weights"].items()}
        if strategy.ranks.rank == strategy.replica_of("weights"):
            with eval_weights(optimizer):
                sections["weights"] = {name: Lazy.of(weight.to("cpu", copy=True)) for name, weight in trained.items()}
    return sections, facts


@torch.no_grad()
def restore(
    trained: Mapping[str, nn.Parameter], strategy: Parallel, sections: Sections, facts: Mapping[str, Any]
) -> None:
    """Puts back what `collect` gave. The section `weights` must be in the parameters already."""
    optimizer = strategy.optimizer
    tensors = sections["optimizer"]
    states: dict[str, State] = {name: {} for name in trained}
    for name_and_key, value in {**facts["numbers"], **tensors}.items():
        name, key = name_and_key.split("/", 1)
        if key == TRAIN_WEIGHT:
            trained[name].copy_(value.load())
        elif not name_and_key.startswith(TENSOR_PREFIX):
            states[name][key] = value
    for name, value in sections["ema"].items():
        states[name][ema.KEY] = value
    strategy.set_states({trained[name]: state for name, state in states.items()})

    for group in optimizer.param_groups:
        for key, value in facts["groups"][group["name"]].items():
            # A checkpoint with no extras holds a group's tensors as numbers.
            was_tensor = "extras" not in facts and isinstance(group.get(key), Tensor)
            group[key] = torch.full_like(group[key], value) if was_tensor else value
    if "extras" in facts:
        _restore_extras(optimizer, trained, facts["extras"], tensors)
