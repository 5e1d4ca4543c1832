"""FSDP2: weights, gradients and optimizer state are split over the ranks, and gathered a block at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.parallel import internals, tensor
from lit_dreambooth.parallel.sharded import Sharded
from lit_dreambooth.parallel.strategy import State
from lit_dreambooth.parallel.traits import Traits
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.system import gpu, pinning


def _local(sharded: Any) -> Tensor:
    return sharded.detach().to_local()


def _shard_of(whole: Tensor, like: Any, device: torch.device) -> Tensor:
    return _local(distribute_tensor(whole.to(device), like.device_mesh, like.placements, src_data_rank=None))


class FSDP(Sharded, ModelParallelStrategy):
    """Each device holds its share of the model.

    Args:
        hybrid: Shard inside each node, and keep a copy on every node, so that only gradients cross between nodes.
        cpu_offload: Keep the shards, and step the optimizer, on the host.
        tensor_parallel_size: So many devices of a node work on the same images, each on some of a transformer's
            heads. auto takes all of them.
        process_group_backend: null is NCCL on GPUs and gloo on the CPU.
    """

    can_split_images = True

    def __init__(
        self,
        hybrid: bool = False,
        cpu_offload: bool = False,
        tensor_parallel_size: int | Literal["auto"] = 1,
        process_group_backend: str | None = None,
    ) -> None:
        ModelParallelStrategy.__init__(self, tensor_parallel_size=1, process_group_backend=process_group_backend)
        self.hybrid = hybrid
        self.cpu_offload = cpu_offload
        self.tensor_parallel_size = tensor_parallel_size
        splits_tensors = tensor_parallel_size != 1
        self.label = Traits("fsdp", 3, hybrid=hybrid, offloads=cpu_offload, splits_tensors=splits_tensors).label
        self._partial: list[str] = []

    def tp_size(self, on_node: int | None = None) -> int:
        size = self.tensor_parallel_size
        return (on_node or self.num_processes) if size == "auto" else size

    def setup_environment(self) -> None:
        internals.set_data_parallel_size(self, self.num_nodes * self.num_processes)
        super().setup_environment()
        copies = self.num_nodes if self.hybrid else 1
        tp_size = self.tp_size()
        sizes = {"copies": copies, "shards": self.world_size // copies // tp_size, "heads": tp_size}
        names = tuple(name for name, size in sizes.items() if size > 1 or name == "shards")
        self._mesh = init_device_mesh(self.root_device.type, tuple(sizes[n] for n in names), mesh_dim_names=names)
        self._data_mesh = self._mesh[tuple(name for name in names if name != "heads")]

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return nullcontext()

    def model_to_device(self) -> None:
        """`load` has placed everything, and offloaded shards must stay on the host."""

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.setup_optimizers(trainer)
        # The optimizer steps plain views of this rank's shards. Its kernels then need no sharding rules, which
        # fused SGD lacks, and no common mesh.
        self._shards: dict[Tensor, Tensor] = {}
        for group in self.optimizer.param_groups:
            self._shards |= {weight: nn.Parameter(_local(weight)) for weight in group["params"]}
            group["params"] = [self._shards[weight] for weight in group["params"]]

    def _split_heads(self, network: Any, blocks: list[nn.Module]) -> None:
        family = network.family
        names = {module: name for name, module in network.named_modules()}
        for block in blocks:
            if names[block].startswith(f"{family.denoiser}."):
                summed = tensor.split(block, self._mesh["heads"], family.tensor_plan_for(block))
                self._partial += [f"{names[block]}.{name}" for name in summed]

    def load(self, network: nn.Module, weights: Mapping[str, Lazy], blocks: list[nn.Module]) -> None:
        device = self.root_device
        if self.tp_size() > 1:
            self._split_heads(network, blocks)
        pins = gpu.is_gpu(device) and pinning.is_unlimited()
        offload = CPUOffloadPolicy(pin_memory=pins) if self.cpu_offload else OffloadPolicy()
        buffers = [(owner, *pair) for owner in network.modules() for pair in owner.named_buffers(recurse=False)]
        # A frozen text encoder that overflows fp16 has a type of its own, and must not be cast with the rest.
        uncast = [model for model in network.children() if self._has_own_dtype(model)]
        for block in (*blocks, *uncast, network):
            dtype = None if self._has_own_dtype(block) else self.mixed.dtype
            casting = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
            fully_shard(block, mesh=self._data_mesh, mp_policy=casting, offload_policy=offload)
        for owner, name, _ in buffers:  # `to_empty` would make a second, empty copy of a quantized base.
            setattr(owner, name, None)
        network.to_empty(device="cpu" if self.cpu_offload else device)
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer.to(device))
        for name, parameter in network.named_parameters():
            _local(parameter).copy_(_shard_of(weights[name].load(), parameter, device))
        self._network: Any = network
        self.mixed.start_scaling(device)

    def _has_own_dtype(self, module: nn.Module) -> bool:
        kinds = {(weight.dtype, weight.requires_grad) for weight in module.parameters()}
        return bool(kinds) and all(dtype != self.mixed.dtype and not trains for dtype, trains in kinds)

    def forward(self, network: nn.Module, inputs: Inputs) -> Tensor:
        output = network(inputs)
        if not torch.is_grad_enabled():
            self._network.reshard()  # The root stays gathered for a backward pass that will not come.
        return output

    @contextmanager
    def one_pass(self, last: bool) -> Iterator[None]:
        # Inside a shard group every pass reduces, or each rank would hold whole gradients.
        self._network.set_requires_all_reduce(last or self._data_mesh.ndim == 1)
        yield

    @property
    def loss_factor(self) -> float:
        return self._data_mesh.size() / self.exchange.size

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        for weight, shard in self._shards.items():
            shard.data = _local(weight)
            shard.grad = _local(weight.grad)
            weight.grad = None
        partial = [self._shards.get(self._network.get_parameter(name)) for name in self._partial]
        for gradient in (shard.grad for shard in partial if shard is not None and shard.grad is not None):
            total = gradient.to(self.root_device)
            dist.all_reduce(total, group=self._mesh.get_group("heads"))
            gradient.copy_(total)
        return super().optimizer_step(optimizer, closure, model, **kwargs)

    def _copies(self, weight: Any) -> int:
        """Says how many ranks hold each of its values."""
        pairs = zip(weight.device_mesh.shape, weight.placements, strict=True)
        return self.world_size // math.prod(size for size, placement in pairs if not placement.is_replicate())

    def gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        by_copies: dict[int, list[Tensor]] = {}
        for weight, gradient in zip(self._shards, gradients, strict=True):
            by_copies.setdefault(self._copies(weight), []).append(gradient)
        squares = [nn.utils.get_total_norm(some).square() / copies for copies, some in by_copies.items()]
        square = torch.stack(squares).sum().to(self.root_device)
        dist.all_reduce(square)
        return square.sqrt()

    def _whole(self, shard: Tensor, like: Any) -> Lazy:
        def gather() -> Tensor:
            mine = shard.detach().to(self.root_device)
            layout = {"shape": like.shape, "stride": like.stride()}
            return DTensor.from_local(mine, like.device_mesh, like.placements, **layout).full_tensor()

        return Lazy(tuple(like.shape), shard.dtype, gather)

    def get_weight(self, parameter: nn.Parameter) -> Lazy:
        return self._whole(_local(parameter), parameter)

    def get_state(self, parameter: nn.Parameter) -> State:
        state = super().get_state(self._shards[parameter])
        spread = {key: value for key, value in state.items() if isinstance(value, Lazy) and value.shape}
        return state | {key: self._whole(value.load(), parameter) for key, value in spread.items()}

    def set_states(self, states: Mapping[Any, State]) -> None:
        for parameter, state in states.items():
            spread = {key: value for key, value in state.items() if isinstance(value, Lazy) and value.shape}
            mine = {key: Lazy.of(_shard_of(value.load(), parameter, self.root_device)) for key, value in spread.items()}
            super().set_states({self._shards[parameter]: state | mine})
