"""What the module and the checkpoints ask of a strategy, answered for weights that are whole on each device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar

import torch
from lightning.pytorch.strategies import ParallelStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_dreambooth.families.exchange import Exchange
from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.parallel import interface, internals
from lit_dreambooth.parallel.clock import Seconds, Stopwatch
from lit_dreambooth.parallel.context import RankExchange
from lit_dreambooth.parallel.precision import MixedPrecision
from lit_dreambooth.parallel.ranks import Ranks
from lit_dreambooth.parallel.sync.cost import Sync
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.system import console
from lit_dreambooth.weights.components import fill

LONGEST_TIMEOUT = timedelta(days=20)
"""Sockets count milliseconds in 31 bits."""
State = dict[str, Any]
"""One parameter's optimizer state: `Lazy` tensors, and plain numbers."""


def own_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Gives the persistent buffers that a subclass has registered beside the network."""
    return {
        name: module.get_buffer(name)
        for name, _ in module.named_buffers()
        if not name.startswith("network.") and internals.is_persistent(module, name)
    }


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight.grad for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]


def norm_in_fp32(gradients: list[Tensor]) -> Tensor:
    if all(gradient.dtype == torch.float32 for gradient in gradients):
        return nn.utils.get_total_norm(gradients)
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients, 2, dtype=torch.float32)))


def skips_on_device(optimizer: Optimizer) -> bool:
    """Says whether it divides by `grad_scale` and skips on `found_inf` itself, which spares a wait for the device."""
    return bool(optimizer.defaults.get("fused") or getattr(optimizer, "_step_supports_amp_scaling", False))


class Parallel(Strategy):
    shards_optimizer: ClassVar[bool] = False
    """Then only element-wise optimizers are right, and all ranks take part in reading any tensor."""

    label = "one device"
    equal_passes = False
    """Whether every pass, in sampling too, needs all ranks."""
    sync = Sync()
    timeout = timedelta(minutes=30)
    ranks = Ranks()
    can_split_images: ClassVar[bool] = False
    exchange = Exchange()
    """The ranks that split an image's tokens pass them through this."""
    split_ranks = Ranks()
    """They agree through this."""

    def configure(self, sync: Sync, timeout: timedelta) -> None:
        # The collectives give up later than the watchdog, which can name the rank.
        self.sync = sync
        self.threads_alone = torch.get_num_threads()  # The launcher then shares them out among a node's ranks.
        self.timeout = min(timeout + timedelta(minutes=1), LONGEST_TIMEOUT)
        internals.set_timeout(self, self.timeout)

    def setup_environment(self) -> None:
        self._choose_interface()
        super().setup_environment()
        self.ranks = Ranks(self.timeout)
        console.set_rank(self.ranks.rank)
        self.exchange_watch = Stopwatch(self.root_device)
        self.update_watch = Stopwatch(self.root_device)

    def _choose_interface(self) -> None:
        if not isinstance(self, ParallelStrategy) or self.world_size == len(self.parallel_devices or ()):
            return
        cluster = self.cluster_environment
        assert cluster is not None
        self._store = interface.choose(
            cluster.main_address, cluster.main_port, self.global_rank, self.world_size, self.timeout
        )

    def teardown(self) -> None:
        """Lightning would copy the weights and the optimizer to the host, though the process is about to end."""

    @property
    def mixed(self) -> MixedPrecision:
        assert isinstance(self.precision_plugin, MixedPrecision)
        return self.precision_plugin

    def tp_size(self, on_node: int | None = None) -> int:
        """Gives the tensor-parallel size, on nodes of that many devices or on this job's."""
        return 1

    def ranks_per_image(self, devices: int, nodes: int) -> int:
        """Says how many ranks would work on the same images, in a job of that size."""
        return self.tp_size(devices // nodes)

    @property
    def leads_its_images(self) -> bool:
        """Of the ranks that work on the same images, one does what need be done only once."""
        return self.ranks.rank % self.tp_size() == 0

    def images_in_pass(self, on_each_device: int) -> int:
        return on_each_device

    @property
    def dp_rank(self) -> int:
        return self.ranks.rank // self.tp_size()

    @property
    def dp_size(self) -> int:
        return self.ranks.size // self.tp_size()

    def split_images(self, size: int) -> None:
        """Has so many neighbouring ranks share each training image's tokens. Call it on all ranks."""
        if size != self.exchange.size:
            self.exchange = RankExchange(size, self.root_device, self.timeout) if size > 1 else Exchange()
            self.split_ranks = Ranks(self.timeout, size) if size > 1 else Ranks()

    @property
    def data_rank(self) -> int:
        """In training, ranks with the same number have the same images. Sampling splits no tokens."""
        return self.dp_rank // self.exchange.size

    @property
    def data_size(self) -> int:
        return self.dp_size // self.exchange.size

    @property
    def ranks_per_loss(self) -> int:
        """So many ranks report each image's loss."""
        return self.ranks.size // self.data_size

    # ---- Loading ----

    def load(self, network: nn.Module, weights: Mapping[str, Lazy], blocks: list[nn.Module]) -> None:
        """Fills an empty network. `blocks` are its units of sharding, inner ones first."""
        fill(network, weights, self.root_device)
        network.to(self.root_device)
        self.mixed.start_scaling(self.root_device)

    # ---- One step ----

    def forward(self, network: nn.Module, inputs: Inputs) -> Tensor:
        return network(inputs)

    @property
    def gathers_weights(self) -> bool:
        """Whether each rank must call `forward` whenever another does."""
        return self.equal_passes

    @property
    def schedules_passes(self) -> bool:
        """Whether it interleaves a step's passes, which are then all handed to `run_passes`."""
        return False

    def run_passes(
        self, works: Sequence[Callable[[], Tensor]], muted: Callable[[], AbstractContextManager[None]]
    ) -> list[Tensor]:
        raise NotImplementedError

    @contextmanager
    def one_pass(self, last: bool) -> Iterator[None]:
        yield

    @property
    def loss_factor(self) -> float:
        """Undoes the strategy's averaging over ranks: the loss is a sum over the step's images."""
        return 1.0

    @property
    def rate_factor(self) -> float:
        """For optimizers that normalise their gradients."""
        return 1.0

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        """Makes the update, and returns the gradient's norm.

        `kwargs` holds `max_norm`. With CUDA graphs it also holds `keeps_gradients`, or `instead`, which updates.
        """
        with self.update_watch.running():
            if "instead" in kwargs:
                internals.announce_optimizer_step(self.precision_plugin, model or self.lightning_module, optimizer)
                return kwargs["instead"](kwargs["max_norm"])
            step = partial(super().optimizer_step, optimizer, closure, model)
            return self.update(optimizer, kwargs["max_norm"], step, kwargs.get("keeps_gradients", False))

    def update(
        self, optimizer: Optimizer, max_norm: float | None, step: Callable[[], Any], keeps_gradients: bool
    ) -> Tensor:
        """Unscales, clips and steps, and returns the gradient's norm. A step with a non-finite norm is skipped."""
        # Where weights were updated in the backward pass, only their gradients' norms are left.
        gradients = gradients_of(optimizer) + getattr(optimizer, "stepped_norms", [])
        norm = self.gradient_norm(gradients) / self.mixed.scale
        overflow = ~norm.isfinite()
        excess = torch.ones_like(norm) if max_norm is None else ((norm + 1e-6) / max_norm).clamp(min=1.0)
        home = gradients[0].device
        divisor = (excess * self.mixed.scale).to(home)
        if skips_on_device(optimizer):
            vars(optimizer).update(grad_scale=divisor, found_inf=overflow.to(home, torch.float32))
            step()
        elif not overflow:
            torch._foreach_div_(gradients, divisor)
            step()
        self.mixed.update_scale(overflow)
        if keeps_gradients:
            torch._foreach_zero_(gradients)
        else:
            self.clear_gradients(optimizer)
        return norm

    def gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        return norm_in_fp32(gradients)

    def clear_gradients(self, optimizer: Optimizer) -> None:
        optimizer.zero_grad(set_to_none=True)

    def exchange_seconds(self) -> Seconds:
        """The time spent exchanging since the last call."""
        watches = [self.exchange_watch, *([self.exchange.watch] if isinstance(self.exchange, RankExchange) else [])]
        spans = [watch.take() for watch in watches]
        return lambda: sum(seconds() for seconds in spans)

    def start(self, rehearse: Callable[[], None]) -> None:
        """Called before the first step. `rehearse` runs a step's passes and changes no weight."""

    def settle(self) -> bool:
        """Makes all ranks hold one model, and says whether they did not before."""
        return False

    # ---- Lightning's own checkpoints. The module adds its weights and its optimizer's state, whole. ----

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return own_buffers(self.lightning_module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        Strategy.save_checkpoint(self, checkpoint, filepath, storage_options)

    # ---- State, as whole tensors by parameter ----

    @property
    def optimizer(self) -> Optimizer:
        """The one that the module built."""
        return self.optimizers[0]

    def replica_of(self, section: str) -> int:
        """The first rank that holds the same of a checkpoint's section as this one."""
        return 0

    @property
    def replicas(self) -> list[Any]:
        """Equal for two runs whose ranks can take over each other's state."""
        return []

    def get_weight(self, parameter: nn.Parameter) -> Lazy:
        return Lazy.of(parameter)

    def get_state(self, parameter: Any) -> State:
        state = self.optimizer.state.get(parameter, {})
        return {key: Lazy.of(value) if isinstance(value, Tensor) else value for key, value in state.items()}

    def set_states(self, states: Mapping[Any, State]) -> None:
        for parameter, state in states.items():
            for key, value in state.items():
                if isinstance(value, Lazy) and value.shape == tuple(parameter.shape):
                    value = torch.empty_like(parameter, dtype=value.dtype).copy_(value.load())  # In its memory format.
                elif isinstance(value, Lazy):
                    on_host = key == "step" and not any(map(self.optimizer.defaults.get, ("fused", "capturable")))
                    value = value.load().to("cpu" if on_host else parameter.device)
                self.optimizer.state[parameter][key] = value

    def get_scaling(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.mixed.scaling.items()}

    def set_scaling(self, scaling: Mapping[str, Tensor]) -> None:
        if self.mixed.scaling:
            self.mixed.scaling |= {name: value.to(self.root_device, copy=True) for name, value in scaling.items()}

    def get_sync_state(self) -> dict[str, Lazy]:
        return {}

    def set_sync_state(self, state: Mapping[str, Lazy], merged: bool) -> None:
        """`merged` says that the state is the mean over another layout's replicas."""


class SingleDevice(Parallel, SingleDeviceStrategy):
    pass
