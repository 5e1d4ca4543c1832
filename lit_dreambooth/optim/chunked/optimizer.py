"""What the chunked optimizers share: the cutting into chunks, the skipped step, and the library's form of the state."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_dreambooth.optim.chunked.chunk import CHUNK_SIZE, Chunk, split


class ChunkedOptimizer(Optimizer):
    """This goes before a library's class among the bases, and replaces its step.

    The step divides the gradients by `grad_scale`, and changes nothing if `found_inf` is set, as torch's fused
    optimizers do. So whatever counts steps lives on the device.
    """

    _step_supports_amp_scaling = True
    NUMBERS: ClassVar[dict[str, type]] = {"step": int}
    """These keys of a state or a group are tensors here, and numbers of these types in the library."""
    _chunks: Sequence[Chunk] = ()
    _chunked_ids: Sequence[int] = ()

    @classmethod
    def takes(cls, arguments: Mapping[str, Any]) -> bool:
        """Says whether this step covers those arguments of the library's class."""
        raise NotImplementedError

    def _start_state(self, group_index: int, weight_index: int) -> None:
        """Gives a weight the state that the library would, before its first step."""
        raise NotImplementedError

    def _chunk_key(self, weight: Tensor) -> Hashable:
        """Weights share a chunk only if this is equal."""
        raise NotImplementedError

    def _make_chunk(self, group: dict[str, Any], weights: list[Tensor]) -> Chunk:
        raise NotImplementedError

    def _update(self, chunks: Sequence[Chunk], divisor: Tensor, skip: Tensor) -> None:
        raise NotImplementedError

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for weight in self.param_groups[-1]["params"]:
            weight.data = weight.data.contiguous()  # A fused kernel needs it in the order of the flat tensors.

    def as_in_library(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Gives a weight's state, or a group, with numbers where the library has them. This waits for the device."""
        return {key: self.NUMBERS[key](value) if key in self.NUMBERS else value for key, value in values.items()}

    def state_dict(self) -> dict[str, Any]:
        whole = super().state_dict()
        whole["state"] = {index: self.as_in_library(state) for index, state in whole["state"].items()}
        whole["param_groups"] = [self.as_in_library(group) for group in whole["param_groups"]]
        return whole

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        chunks = self._current_chunks()
        if chunks:
            divisor = getattr(self, "grad_scale", None)
            found_inf = getattr(self, "found_inf", None)
            if divisor is None:
                divisor = torch.ones((), device=chunks[0].device)
            if found_inf is None:
                found_inf = torch.zeros((), device=chunks[0].device)
            self._update(chunks, divisor, found_inf.bool())
        return loss

    def _current_chunks(self) -> Sequence[Chunk]:
        """Cuts new chunks if a state has been loaded, or if other weights have gradients than in the last step."""
        ids = [id(weight) for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        was_loaded = any(self.state[chunk.weights[0]].get("step") is not chunk.step for chunk in self._chunks)
        if was_loaded or ids != self._chunked_ids:
            self._chunks = ()  # This lets go of each old chunk's state as the new ones take it over.
            self._chunks = [chunk for index in range(len(self.param_groups)) for chunk in self._cut(index)]
            self._chunked_ids = ids
        return self._chunks

    def _cut(self, group_index: int) -> list[Chunk]:
        group = self.param_groups[group_index]
        alike = defaultdict(list)
        size = CHUNK_SIZE
        for weight_index, weight in enumerate(group["params"]):
            state = self.state[weight]
            if "step" in state:
                state["step"] = int(state["step"])  # A weight with no gradient must not count on with its old chunk.
            if weight.grad is None:
                continue
            if "step" not in state:
                self._start_state(group_index, weight_index)
            alike[state["step"], self._chunk_key(weight)].append(weight)
            size = max(size, weight.numel())
        return [self._make_chunk(group, run) for weights in alike.values() for run in split(weights, size)]
