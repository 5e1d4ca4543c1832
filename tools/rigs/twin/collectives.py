"""The twin's NCCL: real sums between real processes, carried by gloo.

A group of the twin has a backend for twin tensors alone, so torch refuses a CPU tensor in it just as it does with
NCCL. A collective on twin tensors is passed on to that backend with host views of them.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Work, _create_work_from_future
from torch.distributed.fsdp._fully_shard import _fsdp_param

from twin import graphs, ledger
from twin.backend import NAME
from twin.kernels import KEY, HostViews, map_tensors, operator_named

BACKEND = f"{NAME}:gloo"
LIBRARY = torch.library.Library("c10d", "IMPL")
COLLECTIVES = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "scatter_", "gather_", "barrier", "send", "recv_"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "alltoall_base_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)


def _for_host_tensors(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Returns a group over the same connections that takes CPU tensors."""
    host_group = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    gloo = group._get_backend(torch.device(NAME))
    host_group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    return host_group


def _wait(result: Any) -> None:
    Work.unbox(result[1] if isinstance(result, tuple) else result).wait()


def _collective(name: str) -> Callable:
    operator = operator_named(name, "c10d")
    group_at = [argument.name for argument in operator._schema.arguments].index("process_group")

    def run(*args: Any) -> Any:
        views = HostViews()
        host_args = map_tensors(views.lend, list(args))
        devices = {tensor.device for tensor in views.given}
        if len(devices) > 1:
            raise RuntimeError(f"The tensors of {name} must be on one card, but are on {sorted(map(str, devices))}")
        ledger.count_operator(f"collective:{name}", views.card())
        host_args[group_at] = _for_host_tensors(dist.ProcessGroup.unbox(args[group_at])).boxed()
        result = operator(*host_args)
        if name in ("send", "recv_"):  # Two ranks may each send before they receive. The views share the memory.
            return result

        # Some collectives return their tensors and the work, and others the work alone.
        has_tensors = isinstance(result, tuple)
        _wait(result)
        if graphs.recording:
            graphs.recording.add_collective(lambda: _wait(operator(*host_args)))
        tensors = map_tensors(partial(views.take_back, views.card()), result[0]) if has_tensors else []
        done: torch.futures.Future = torch.futures.Future()
        done.set_result(tensors)
        work = _create_work_from_future(done).boxed()
        return (tensors, work) if has_tensors else work

    return run


def _never_bind_groups_to_a_card() -> None:
    """torch makes the subgroups of a bound group by splitting NCCL's communicator, which gloo cannot do."""
    init_process_group = dist.init_process_group

    def unbound(*args: Any, device_id: torch.device | None = None, **kwargs: Any) -> None:
        init_process_group(*args, **kwargs)

    dist.init_process_group = unbound


def _send_objects_from_the_current_card() -> None:
    """torch names the device without an index. CUDA reads that as the current card, but the twin's is card 0."""
    device_for = dist.distributed_c10d._get_object_coll_device

    def with_index(group: dist.ProcessGroup | None = None) -> str:
        kind = device_for(group)
        return f"{NAME}:{torch.twin.current_device()}" if kind == NAME else kind

    dist.distributed_c10d._get_object_coll_device = with_index


def install() -> None:
    dist.Backend.default_device_backend_map[NAME] = BACKEND
    dist.Backend.backend_capability["gloo"].append(NAME)  # As it takes CUDA tensors too.
    with warnings.catch_warnings(action="ignore"):  # torch warns that its own kernels are replaced.
        for name in COLLECTIVES:
            LIBRARY.impl(name, _collective(name), KEY)
    _never_bind_groups_to_a_card()
    _send_objects_from_the_current_card()
    # FSDP frees a gathered weight by resizing its storage, which borrowed memory does not allow.
    _fsdp_param.alloc_storage = lambda tensor: None
    _fsdp_param.free_storage = lambda tensor: None
