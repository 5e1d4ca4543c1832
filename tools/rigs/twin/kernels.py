"""The twin's kernels. Each checks CUDA's rules, counts itself, and runs the CPU's kernel on the same memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from twin import graphs, ledger, memory, pinning, rules

KEY = "PrivateUse1"
LIBRARY = torch.library.Library("aten", "IMPL")
"""The registrations last as long as this object."""
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

WITHOUT_CPU_KERNEL = ("copy_", "convolution", "_foreach_", "native_group_norm", "arange", "linspace", "stack")
"""Prefixes of operators that torch would refuse on a new device, or split into more launches than on CUDA."""
NO_LAUNCH = ("empty", "resize_", "_local_scalar_dense")


def operator_named(name: str, namespace: str = "aten") -> OpOverload:
    """Returns the operator of a name such as `add.Tensor`."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Like torch's `tree_map_only`, which would take most of the time of a small operator."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, (list, tuple)):
        return type(value)([map_tensors(change, item) for item in value])
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    return value


class HostViews:
    """Lends one call's twin tensors to the CPU, and takes the results back."""

    def __init__(self) -> None:
        self.given: list[Tensor] = []
        self._views: dict[int, Tensor] = {}
        self._owners: dict[int, Tensor] = {}

    def lend(self, tensor: Tensor) -> Tensor:
        self.given.append(tensor)
        if id(tensor) not in self._views:
            view = tensor if tensor.is_cpu else memory.on_host(tensor)
            self._views[id(tensor)] = view
            self._owners[id(view)] = tensor
        return self._views[id(tensor)]

    def card(self) -> int:
        return next(tensor.device.index for tensor in self.given if not tensor.is_cpu)

    def take_back(self, card: int, result: Tensor) -> Tensor:
        owner = self._owners.get(id(result))
        if owner is None:
            return memory.on_card(result, card)
        if owner.shape != result.shape:  # It is an `out=` argument, and has grown.
            owner.data = memory.on_card(result, card)
        return owner


def _copy_name(target: Tensor, source: Tensor) -> str:
    if target.device != source.device:
        return "copy_:transfer"
    return "copy_" if target.dtype == source.dtype else "copy_:cast"


def kernel(name: str, namespace: str = "aten") -> Callable:
    """Returns the twin's kernel for an operator that the CPU can run."""
    operator = operator_named(name, namespace)
    needs_values = rules.needs_values(operator)
    launches = not name.startswith(NO_LAUNCH)

    def waits(args: tuple) -> bool:
        if name == "copy_":
            return rules.copy_waits(*args)
        return rules.indexing_waits(args[1]) if name in rules.INDEXING else needs_values

    def run(*args: Any, **kwargs: Any) -> Any:
        views = HostViews()
        host_args = map_tensors(views.lend, args)
        host_kwargs = map_tensors(views.lend, kwargs)
        rules.check_devices(name, views.given, kwargs)
        if kwargs.get("device") is None:
            card = views.card()
        else:
            card = torch.twin.index_of(kwargs["device"])
            host_kwargs["device"] = "cpu"

        if launches:
            ledger.count_operator(_copy_name(*args[:2]) if name == "copy_" else name, card)
        if waits(args):
            ledger.count_wait()
        for listener in ledger.listeners:
            listener(operator, args, kwargs)
        if operator is torch.ops.aten.remainder.Tensor and not isinstance(host_args[1], torch.Tensor):
            # torch has unwrapped the number, and for this operator does not wrap it again.
            host_args = (host_args[0], torch.tensor(host_args[1]), *host_args[2:])
        if graphs.recording:
            # A number in a tensor of the host is passed by value, and so is fixed in the graph.
            fixed = {id(one): one.clone() for one in views.given if one.is_cpu and one.ndim == 0}
            host_args = map_tensors(lambda one: fixed.get(id(one), one), host_args)
            result = graphs.recording.add(operator, host_args, host_kwargs, launches)
        else:
            result = operator(*host_args, **host_kwargs)
        return map_tensors(partial(views.take_back, card), result)

    return run


def _to_copy(
    tensor: Tensor,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
    **_: Any,
) -> Tensor:
    """Stands in for torch's own, which asks for an allocator of pinned memory."""
    target = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=memory_format or torch.preserve_format)
    if non_blocking and target.is_cpu:
        pinning.mark(target)
    return target.copy_(tensor, non_blocking)


def _is_ours(name: str) -> bool:
    if name.startswith(WITHOUT_CPU_KERNEL):
        return "overrideable" not in name
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CPU")


def install() -> None:
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    for name in filter(_is_ours, names):
        operator = operator_named(name)
        if operator.is_view or name.startswith("set_."):  # These touch only sizes and strides, on any device.
            LIBRARY.impl(name, partial(operator.redispatch, CPU_KEYS), KEY)
        else:
            LIBRARY.impl(name, kernel(name), KEY)
    LIBRARY.impl("_to_copy", _to_copy, KEY)
    LIBRARY.impl("record_stream", lambda tensor, stream: None, KEY)
