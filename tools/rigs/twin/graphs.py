"""CUDA graphs on the twin: a recording keeps each kernel with its memory, and a replay runs them again on that memory.

As with CUDA, recording changes no tensor, numbers from the host are fixed, and a wait for the device is an error. What
a graph allocates is spoiled when the recording ends, and whenever another graph of its pool is replayed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch._ops import OpOverload

from twin import ledger

SPOILED_INTEGER = 111


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def written_by(operator: OpOverload, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    declared = operator._schema.arguments
    given = {argument.name: value for argument, value in zip(declared, args, strict=False)} | kwargs
    return tensors_in([given.get(one.name) for one in declared if one.alias_info and one.alias_info.is_write])


class _Kernel(NamedTuple):
    operator: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    results: list[Tensor]


class Pool:
    def __init__(self) -> None:
        self.graphs: WeakSet[CUDAGraph] = WeakSet()


class CUDAGraph:
    def __init__(self) -> None:
        self._kernels: list[_Kernel] = []
        self._allocated: list[Tensor] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._is_spoiled = False

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        global recording
        recording = self
        self._pool = pool or Pool()
        self._pool.graphs.add(self)
        self._random_state = torch.get_rng_state()
        ledger.refusals["recording"] = "operation not permitted when stream is capturing"

    def add(self, operator: OpOverload, args: tuple, kwargs: dict[str, Any], launches: bool) -> Any:
        """Runs a kernel on host memory, since the caller needs its results' shapes, and keeps it."""
        written = written_by(operator, args, kwargs)
        self._overwritten += [(tensor, tensor.clone()) for tensor in written if tensor.numel()]
        result = operator(*args, **kwargs)
        self._allocated += [tensor for tensor in tensors_in(result) if not any(tensor is one for one in written)]
        if launches:
            self._kernels.append(_Kernel(operator, args, kwargs, tensors_in(result)))
        return result

    def add_collective(self, run: Callable[[], None]) -> None:
        self._kernels.append(_Kernel(run, (), {}, []))

    def capture_end(self) -> None:
        global recording
        recording = None
        del ledger.refusals["recording"]
        torch.set_rng_state(self._random_state)
        while self._overwritten:
            tensor, value = self._overwritten.pop()
            tensor.copy_(value)
        self._spoil()

    def _spoil(self) -> None:
        for tensor in [] if self._is_spoiled else self._allocated:
            tensor.fill_(torch.nan if tensor.is_floating_point() else SPOILED_INTEGER)
        self._is_spoiled = True

    def replay(self) -> None:
        ledger.count_operator("graph_replay", torch.twin.current_device())
        for other in self._pool.graphs:
            other._spoil()
        self._is_spoiled = False
        for kernel in self._kernels:
            results = tensors_in(kernel.operator(*kernel.args, **kernel.kwargs))
            for recorded, result in zip(kernel.results, results, strict=True):
                if recorded is not result:
                    recorded.copy_(result)


recording: CUDAGraph | None = None
