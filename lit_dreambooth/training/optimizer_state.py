"""All that an optimizer knows, as tensors by name and as values for a checkpoint's manifest.

Torch's own optimizers keep tensors and numbers for each weight. Other classes also keep tensors in their groups, lists
of tensors, or attributes of their own. Those are the manifest's `extras`. Torch's `state_dict` is of no use here: it
needs a pickle, leaves out attributes, and casts every tensor to its weight's type on loading.
"""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_dreambooth.parallel.strategy import Parallel, State
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.training import ema
from lit_dreambooth.training.eval_weights import eval_weights, has_eval_weights
from lit_dreambooth.training.optimizers import attributes_in_use, is_well_known

SET_BY_THIS_RUN = ("params", "lr", "full_lr", "fused", "foreach", "capturable", "name")
TRAIN_WEIGHT = "train_mode_weight"
"""Where a schedule-free optimizer goes on from. The checkpoint's own weights are its eval weights."""
EXTRA_TENSORS = "extras/"
SEQUENCES = {"list": list, "tuple": tuple}
SET_BY_TORCH = ("defaults", "state", "param_groups", "grad_scale", "found_inf")

Sections = dict[str, dict[str, Lazy]]


class _Extras:
    """Turns nested values into JSON and back. Their tensors go into `tensors`, and weights are referred to by name."""

    def __init__(self, trained: Mapping[str, nn.Parameter], tensors: dict[str, Lazy]) -> None:
        self._trained = trained
        self._names = {id(weight): name for name, weight in trained.items()}
        self._device = next(iter(trained.values())).device
        self._tensors = tensors

    def pack_items(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        """Leaves out what is no data, such as a function. The constructor makes that again."""
        items = []
        for key, value in values.items():
            with suppress(TypeError):
                items.append([self._pack(key), self._pack(value)])
        return {"dict": items}

    def _pack(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if _is_plain(value):
            return value
        if id(value) in self._names:
            return {"weight": self._names[id(value)]}
        if isinstance(value, Tensor):
            name = f"{EXTRA_TENSORS}{len(self._tensors)}"
            self._tensors[name] = Lazy.of(value)
            return {"tensor": name, "on_host": value.device != self._device}
        if type(value) is deque:
            return {"deque": [self._pack(item) for item in value], "maxlen": value.maxlen}
        if type(value) in SEQUENCES.values():
            return {type(value).__name__: [self._pack(item) for item in value]}
        if type(value) is dict:
            return {"dict": [[self._pack(key), self._pack(item)] for key, item in value.items()]}
        raise TypeError(f"A {type(value).__name__} is no data.")

    def unpack(self, packed: Any) -> Any:
        if not isinstance(packed, dict):
            return packed
        if "weight" in packed:
            return self._trained[packed["weight"]]
        if "tensor" in packed:
            return self._tensors[packed["tensor"]].load().to("cpu" if packed["on_host"] else self._device)
        if "deque" in packed:
            return deque(map(self.unpack, packed["deque"]), packed["maxlen"])
        if "dict" in packed:
            return {self.unpack(key): self.unpack(item) for key, item in packed["dict"]}
        ((kind, items),) = packed.items()
        return SEQUENCES[kind](map(self.unpack, items))


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)


def _own_values(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in SET_BY_THIS_RUN}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _pack_extras(
    optimizer: Optimizer, trained: Mapping[str, nn.Parameter], nested: dict[str, State], tensors: dict[str, Lazy]
) -> dict[str, Any]:
    pack = _Extras(trained, tensors).pack_items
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
    unpack = _Extras(trained, tensors).unpack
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
        for key, value in strategy.get_state(parameter).items():
            if key == ema.KEY:
                sections["ema"][name] = value
            elif isinstance(value, Lazy):
                sections["optimizer"][f"{name}/{key}"] = value
            elif has_extras and not _is_plain(value):
                nested.setdefault(name, {})[key] = value
            else:
                numbers[f"{name}/{key}"] = value
    groups = {
        group["name"]: {key: value for key, value in _own_values(group).items() if _is_number(value)}
        for group in optimizer.param_groups
    }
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
        elif not name_and_key.startswith(EXTRA_TENSORS):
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
