"""The end of a step, recorded, checked and replayed: the clipping, the optimizer's update and the loss scale."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.step.graphs.recording import Recorder
from lit_dreambooth.step.pass_trial import Differs

MOST_WEIGHTS = 200_000_000
"""With more, the device takes longer over an update than the host, and the check's copies grow large."""
MOST_STALE_GRAPHS = 8
"""Where the optimizer's numbers change more often than this, its update is no longer recorded."""


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def can_record(optimizer: Optimizer) -> bool:
    """Only fused kernels read their rate from the device. A hook, such as the moving average's, is not replayed."""
    if type(optimizer) not in (Adam, AdamW, SGD) or not optimizer.defaults.get("fused"):
        return False
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return not has_hooks and sum(weight.numel() for weight in _weights_of(optimizer)) <= MOST_WEIGHTS


def _on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


@torch.no_grad()
def _restore(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


class RecordedUpdate:
    """Its eager updates read the rate from the device too, so that they round as the replayed ones do."""

    def __init__(self, strategy: Parallel) -> None:
        self.is_checked = False
        self._strategy = strategy
        self._optimizer = strategy.optimizer
        self._rates = [torch.zeros((), device=strategy.root_device) for _ in self._optimizer.param_groups]
        self._norm = torch.zeros((), device=strategy.root_device)
        self._max_norm: float | None = None
        self._constants = ""
        self._is_steady = False
        self._graph: Any = None
        # Freeing one graph also frees cuBLAS's workspace, which the others still use: pytorch#193402.
        self._stale_graphs: list[Any] = []

    @property
    def norm(self) -> Tensor:
        """This is the gradient's norm in the last update."""
        return self._norm.clone()

    @property
    def wants_recording(self) -> bool:
        return self._graph is None and self._is_steady and len(self._stale_graphs) < MOST_STALE_GRAPHS

    @property
    def wants_check(self) -> bool:
        return self._graph is not None and not self.is_checked

    def forget(self) -> None:
        """Frees its graphs. Those of the passes must go with them."""
        self._graph = None
        self._stale_graphs = []
        self.is_checked = False

    def begin(self, max_norm: float | None) -> None:
        """Sends the step's rates to the device. Any other number is fixed in the graph, so a change outdates it."""
        groups = self._optimizer.param_groups
        for rate, group in zip(self._rates, groups, strict=True):
            rate.fill_(group["lr"])
        others = [{name: value for name, value in group.items() if name not in ("params", "lr")} for group in groups]
        constants = repr((max_norm, others))
        self._is_steady = constants == self._constants
        self._constants = constants
        self._max_norm = max_norm
        if not self._is_steady and self._graph is not None:
            self._stale_graphs.append(self._graph)
            self._graph = None
            self.is_checked = False

    @contextmanager
    def _groups_changed(self, **changes: Any) -> Iterator[None]:
        groups = self._optimizer.param_groups
        before = [dict(group) for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group.update(changes, lr=rate)
        try:
            yield
        finally:
            for group, values in zip(groups, before, strict=True):
                group.clear()
                group.update(values)

    def _update(self, **changes: Any) -> None:
        optimizer = self._optimizer
        with self._groups_changed(**changes):
            self._norm.copy_(self._strategy.update(optimizer, self._max_norm, optimizer.step, keeps_gradients=True))

    def run(self) -> None:
        self._update()

    def replay(self) -> None:
        self._graph.replay()

    def record(self, recorder: Recorder) -> None:
        # Fused kernels can always be recorded, but torch's Adam refuses unless its groups say so.
        self._graph = recorder.record(lambda: self._update(capturable=True))

    def changed_tensors(self) -> list[Tensor]:
        weights = _weights_of(self._optimizer)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        states = [value for state in self._optimizer.state.values() for value in state.values()]
        tensors = [value for value in states if isinstance(value, Tensor)]
        return [*weights, *gradients, *tensors, *self._strategy.mixed.scaling.values(), self._norm]

    def check(self) -> None:
        """Compares a replay with the eager update, and raises if they differ. It leaves the update still to be made."""
        tensors = self.changed_tensors()
        before = _on_host(tensors)
        try:
            self._update()
            if not self._norm.isfinite():  # fp16 has overflowed, and a skipped update can tell nothing.
                return
            eager = _on_host(tensors)
            _restore(tensors, before)
            self._graph.replay()
            if not all(map(torch.equal, eager, _on_host(tensors))):
                raise Differs("a replayed update differs from the eager one")
            self.is_checked = True
        finally:
            _restore(tensors, before)
