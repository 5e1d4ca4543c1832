"""Runs a denoiser's own forward pass on a stage that holds only some of its units.

Every stage runs all of the code between the units, which has no weights to speak of and costs little. A unit of another
stage does not run. In its place comes what the stage before has sent, or zeros if nothing here depends on it. A dry
pass, in which no unit runs, finds out from autograd's graph which outputs must cross each cut.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.blocks import wrap_calls

Key = tuple[str, int]
"""This names an output by its unit's path and its place among that unit's outputs."""


@dataclass(frozen=True)
class Like:
    shape: torch.Size
    dtype: torch.dtype


def _like(value: Any) -> Any:
    return Like(value.shape, value.dtype) if isinstance(value, Tensor) else value


@dataclass
class Route:
    """What one pass sends between its stages."""

    outputs: dict[str, Any] = field(default_factory=dict)
    """Each unit's output, with a `Like` for each tensor."""
    crossing: list[dict[Key, Like]] = field(default_factory=list)
    """These outputs leave each stage but the last."""
    result: Any = None


Sizes = dict[torch.dtype, int]


def sizes_for(crossings: Iterable[Mapping[Key, Like]]) -> Sizes:
    """Gives the lengths of flat tensors, one of each type, in which any of those can travel."""
    sizes: Sizes = {}
    for crossing in crossings:
        for dtype in dict.fromkeys(like.dtype for like in crossing.values()):
            count = sum(like.shape.numel() for like in crossing.values() if like.dtype == dtype)
            sizes[dtype] = max(sizes.get(dtype, 0), count)
    return sizes


def pack(values: Mapping[Key, Tensor], crossing: Mapping[Key, Like], sizes: Sizes) -> tuple[Tensor, ...]:
    flats = [torch.cat([values[key].flatten() for key, like in crossing.items() if like.dtype == one]) for one in sizes]
    return tuple(functional.pad(flat, (0, size - len(flat))) for flat, size in zip(flats, sizes.values(), strict=True))


def unpack(flats: Sequence[Tensor], crossing: Mapping[Key, Like]) -> dict[Key, Tensor]:
    values: dict[Key, Tensor] = {}
    for flat in flats:
        likes = {key: like for key, like in crossing.items() if like.dtype == flat.dtype}
        counts = [like.shape.numel() for like in likes.values()]
        parts = flat[: sum(counts)].split(counts)
        values |= {key: part.view(like.shape) for (key, like), part in zip(likes.items(), parts, strict=True)}
    return values


def _leaves_behind(tensors: Any) -> set[int]:
    """Gives the ids of the leaves that those tensors were computed from."""
    nodes = [value.grad_fn for value in tree_leaves(tensors) if isinstance(value, Tensor)]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


class Owner(NamedTuple):
    stage: int
    kind: Hashable
    """Units of one kind give equal shapes for equal inputs."""


class StagePasses:
    def __init__(
        self,
        denoiser: nn.Module,
        owners: Mapping[str, Owner],
        stage: int,
        ranks: Sequence[int],
        group: Any,
        device: torch.device,
    ) -> None:
        """`ranks` are this pipeline's by stage, and `group` is their group on the host."""
        self._owners = owners
        self._stage = stage
        self._ranks = ranks
        self._group = group
        self._device = device
        self._known: dict[Hashable, Any] = {}
        self._units = {path: denoiser.get_submodule(path) for path in owners}
        self.is_running = False

    def _with(self, call: Callable[..., Any], work: Callable[[], Tensor]) -> Tensor:
        self.is_running = True
        try:
            with wrap_calls(self._units, call):
                return work()
        finally:
            self.is_running = False

    def _filled(self, path: str, output: Any, make: Callable[[Key, Like], Tensor]) -> Any:
        leaves, structure = tree_flatten(output)
        return structure.unflatten(
            [make((path, place), leaf) if isinstance(leaf, Like) else leaf for place, leaf in enumerate(leaves)]
        )

    def zeros(self, like: Like) -> Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=self._device)

    def _output_of(self, path: str, run: Callable[[], Any], inputs: Any) -> Any:
        """Its stage runs a unit once for each shape, and tells the others. They all meet that shape together."""
        owner = self._owners[path]
        signature = (owner.kind, repr(tree_map(_like, inputs)), torch.is_autocast_enabled(self._device.type))
        if signature not in self._known:
            told = [None]
            if owner.stage == self._stage:
                with torch.no_grad():
                    told = [tree_map(_like, run())]
            dist.broadcast_object_list(told, src=self._ranks[owner.stage], group=self._group)
            self._known[signature] = told[0]
        return self._known[signature]

    def route(self, work: Callable[[], Tensor]) -> Route:
        """Makes the dry pass. Call it on all stages."""
        route = Route()
        leaves: dict[Key, Tensor] = {}
        read_by_stage: list[set[int]] = [set() for _ in self._ranks]

        def stand_in(key: Key, like: Like) -> Tensor:
            leaves[key] = self.zeros(Like(torch.Size(), like.dtype)).requires_grad_()
            return leaves[key].expand(like.shape).clone()

        def call(path: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if path in route.outputs:
                raise UserError(
                    "A pipeline runs the network once for each image, and this loss calls it again. Set "
                    "trainer.strategy to fsdp or ddp."
                )
            read_by_stage[self._owners[path].stage] |= _leaves_behind((args, kwargs))
            route.outputs[path] = self._output_of(path, partial(run, *args, **kwargs), (args, kwargs))
            return self._filled(path, route.outputs[path], stand_in)

        with torch.enable_grad():
            result = self._with(call, work)
        read_by_stage[-1] |= _leaves_behind(result)
        route.result = _like(result)
        for stage in range(len(self._ranks) - 1):
            read_later = set().union(*read_by_stage[stage + 1 :])
            keys = [
                key for key, leaf in leaves.items() if self._owners[key[0]].stage <= stage and id(leaf) in read_later
            ]
            route.crossing.append({key: tree_leaves(route.outputs[key[0]])[key[1]] for key in keys})
        return route

    def run(
        self, work: Callable[[], Tensor], route: Route, received: Mapping[Key, Tensor]
    ) -> tuple[Tensor, dict[Key, Tensor]]:
        """Gives the work's result, which is right only on the last stage, and what the next stage needs."""
        leaving = route.crossing[self._stage] if self._stage < len(route.crossing) else {}
        kept = dict(received)

        # All that crosses is copied, since the code between the units may change a tensor in place.
        def stand_in(key: Key, like: Like) -> Tensor:
            return received[key].clone() if key in received else self.zeros(like)

        def call(path: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self._owners[path].stage != self._stage:
                return self._filled(path, route.outputs[path], stand_in)
            output = run(*args, **kwargs)
            for place, leaf in enumerate(tree_leaves(output)):
                if (path, place) in leaving:
                    kept[path, place] = leaf.clone()
            return output

        return self._with(call, work), kept
