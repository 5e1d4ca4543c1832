"""FSDP2: weights, gradients and optimizer state are split over the ranks, and gathered a block at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from lit_dreambooth.parallel import internals
from lit_dreambooth.parallel.sharded import Sharded
from lit_dreambooth.tensorfile import Lazy


class FSDP(Sharded, ModelParallelStrategy):
    """Each device holds its share of the model.

    Args:
        hybrid: Shard inside each node, and keep a copy on every node, so that only gradients cross between nodes.
        cpu_offload: Keep the shards, and step the optimizer, on the host.
        process_group_backend: null is NCCL on GPUs and gloo on the CPU.
    """

    def __init__(
        self, hybrid: bool = False, cpu_offload: bool = False, process_group_backend: str | None = None
    ) -> None:
        ModelParallelStrategy.__init__(self, tensor_parallel_size=1, process_group_backend=process_group_backend)
        self.hybrid, self.cpu_offload = hybrid, cpu_offload
        self.label = "fsdp" + "_hybrid" * hybrid + "_offload" * cpu_offload

    def setup_environment(self) -> None:
        internals.set_data_parallel_size(self, self.num_nodes * self.num_processes)
        super().setup_environment()
        if self.hybrid and self.num_nodes > 1:
            shape, names = (self.num_nodes, self.num_processes), ("copies", "shards")
            self._mesh = init_device_mesh(self.root_device.type, shape, mesh_dim_names=names)
        else:
            self._mesh = init_device_mesh(self.root_device.type, (self.world_size,), mesh_dim_names=("shards",))

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return nullcontext()

    def model_to_device(self) -> None:
        """`load` has placed everything, and offloaded shards must stay on the host."""

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.setup_optimizers(trainer)
        if isinstance(self.optimizer, torch.optim.SGD):  # Its fused kernel takes no sharded tensors.
            for options in (self.optimizer.defaults, *self.optimizer.param_groups):
                options["fused"] = False

    def load(self, network: nn.Module, weights: Mapping[str, Lazy], blocks: list[nn.Module]) -> None:
        device = self.root_device
        casting = MixedPrecisionPolicy(self.mixed.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if self.cpu_offload else OffloadPolicy()
        buffers = dict(network.named_buffers())
        for block in (*blocks, network):
            fully_shard(block, mesh=self._mesh, mp_policy=casting, offload_policy=offload)
        network.to_empty(device="cpu" if self.cpu_offload else device)
        for name, buffer in buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(owner), attribute, buffer.to(device))
        for name, parameter in network.named_parameters():
            self._local(parameter).copy_(self._shard_of(weights[name].load()))
        self._network: Any = network
        self.mixed.start_scaling(device)

    @staticmethod
    def _local(tensor: Tensor) -> Tensor:
        assert isinstance(tensor, DTensor)
        return tensor.detach().to_local()  # type: ignore[attr-defined]

    def _shard_of(self, whole: Tensor) -> Tensor:
        rows = -(-len(whole) // self._mesh["shards"].size())
        start = rows * self._mesh.get_local_rank("shards")
        return whole[start : start + rows]

    def forward(self, network: nn.Module, *inputs: Any) -> Tensor:
        output = network(*inputs)
        if not torch.is_grad_enabled():
            self._network.reshard()  # The root stays gathered for a backward pass that will not come.
        return output

    @contextmanager
    def one_pass(self, last: bool) -> Iterator[None]:
        # Inside a shard group every pass reduces, or each rank would hold whole gradients.
        self._network.set_requires_all_reduce(last or self._mesh.ndim == 1)
        yield

    @property
    def loss_factor(self) -> float:
        return self.world_size

    def gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        mine = nn.utils.get_total_norm([self._local(gradient) for gradient in gradients])
        square = mine.square().to(self.root_device)
        dist.all_reduce(square, group=self._mesh.get_group("shards"))
        return square.sqrt()

    def whole(self, tensor: Tensor) -> Lazy:
        if not isinstance(tensor, DTensor):
            return Lazy.of(tensor)
        return Lazy(tuple(tensor.shape), tensor.dtype, lambda: tensor.detach().to(self.root_device).full_tensor())  # type: ignore[attr-defined]

    def place(self, whole: Tensor, like: Tensor) -> Tensor:
        placed = torch.empty_like(like, dtype=whole.dtype)
        self._local(placed).copy_(self._shard_of(whole))
        return placed
