"""DDP: whole weights on every rank, and one exchange per optimizer step, in any `sync` mode."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lit_dreambooth.parallel.clock import timed
from lit_dreambooth.parallel.strategy import Parallel, gradients_of
from lit_dreambooth.parallel.sync import link, overheads
from lit_dreambooth.parallel.sync.cost import Link, Sync, Workload
from lit_dreambooth.parallel.sync.local_sgd import Averager
from lit_dreambooth.parallel.sync.powersgd import PowerSGD, sum_over_ranks
from lit_dreambooth.parallel.sync.streaming import Islands, Streamer
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.system import gpu

log = logging.getLogger(__name__)

_FP32_BYTES = 4
_TIMINGS = 2
"""The first call of some work also warms it up, so the faster of this many counts."""


class DDP(Parallel, DDPStrategy):
    """Every device holds the whole model.

    Args:
        bucket_cap_mb: This many megabytes of gradients are sent together.
        process_group_backend: The backend of torch.distributed to use. With null, GPUs use NCCL and CPUs use gloo.
    """

    label = "ddp"
    can_split_images = True

    def __init__(self, bucket_cap_mb: int = 25, process_group_backend: str | None = None) -> None:
        # Every rank loads the same files, so DDP's first broadcast of all weights would only cost time.
        DDPStrategy.__init__(
            self,
            process_group_backend=process_group_backend,
            bucket_cap_mb=bucket_cap_mb,
            gradient_as_bucket_view=True,
            broadcast_buffers=False,
            init_sync=False,
        )
        self.link: Link | None = None
        self.workload: Workload | None = None
        """This holds the overheads that were timed at the start."""
        self._island_group: Any = None
        self._powersgd: PowerSGD | None = None
        self._averager: Averager | None = None
        self._streamer: Streamer | None = None
        self._saved_state: Mapping[str, Lazy] = {}
        self._saved_state_is_merged = False
        self._apart = False

    def load(self, network: nn.Module, weights: Mapping[str, Lazy], blocks: list[nn.Module]) -> None:
        super().load(network, weights, blocks)
        self._network = network

    @property
    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self._network.named_parameters() if parameter.requires_grad}

    @property
    def island_size(self) -> int:
        """Returns how many ranks exchange exactly under `local` and `sparse`.

        They are a node's. On a single node the slow link is inside it, so each rank is an island.
        """
        return self.num_processes if self.num_nodes > 1 else 1

    @property
    def _islands(self) -> int:
        return self.world_size // self.island_size if self.sync.trains_apart else 1

    @property
    def loss_factor(self) -> float:
        return self._islands / self.exchange.size

    @property
    def rate_factor(self) -> float:
        """Adam divides by the gradient's noise, which on 1/N of the batch is sqrt(N) times as large."""
        return math.sqrt(self._islands)

    def configure_ddp(self) -> None:
        super().configure_ddp()
        assert isinstance(self.model, DistributedDataParallel)
        # Lightning registers hooks only on CUDA. DDP takes one hook for good, and `auto` chooses later.
        self.model.register_comm_hook(None, self._exchange_bucket)

    def _exchange_bucket(self, _state: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        gradients = bucket.buffer()
        mode = self.sync.mode
        # These modes exchange around the optimizer's step, and not during the backward pass.
        if mode == "powersgd" or (self.sync.trains_apart and self.island_size == 1):
            untouched: torch.futures.Future[Tensor] = torch.futures.Future(
                devices=[gradients.device] if gpu.is_gpu(gradients.device) else None
            )
            untouched.set_result(gradients)
            return untouched
        if bucket.is_last():
            self.exchange_watch.start()
        sent = gradients.bfloat16() if mode == "bf16" else gradients
        work = dist.all_reduce(sent, group=self._island_group, async_op=True)
        return work.get_future().then(lambda done: gradients.copy_(done.value()[0]))

    @contextmanager
    def one_pass(self, last: bool) -> Iterator[None]:
        assert isinstance(self.model, DistributedDataParallel)
        with nullcontext() if last else self.model.no_sync():
            yield
        self.exchange_watch.stop()

    def clear_gradients(self, optimizer: Optimizer) -> None:
        torch._foreach_zero_(gradients_of(optimizer))  # They are views of DDP's buckets; new ones would be a copy.

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        if self._powersgd:
            with self.exchange_watch.running():
                self._powersgd.exchange(self.mixed.scale, sum_over_ranks, self.world_size)
        norm = super().optimizer_step(optimizer, closure, model, **kwargs)
        if self.sync.trains_apart:
            self._apart = True
            assert self.lightning_module is not None
            trainer = self.lightning_module.trainer
            step = trainer.global_step + 1
            if step == trainer.max_steps or (self._averager and step % self.sync.period == 0):
                self.settle()
            elif self._streamer:
                with self.exchange_watch.running():
                    self._streamer.after_step(step)
        return norm

    def settle(self) -> bool:
        was_apart = self._apart
        self._apart = False
        if self._averager and was_apart:
            with self.exchange_watch.running():
                self._averager.average()
        if self._streamer and was_apart:
            with self.exchange_watch.running():
                self._streamer.settle()
        return was_apart

    def start(self, rehearse: Callable[[], None]) -> None:
        trained = self._trained
        if self.sync.mode == "auto" or self.sync.trains_apart:
            gradient_bytes = _FP32_BYTES * sum(parameter.numel() for parameter in trained.values())
            self.link = link.measure(self.ranks, self.root_device, gradient_bytes)
        if self.sync.mode == "auto":
            self._choose(rehearse)
        elif self.sync.trains_apart:
            self.workload = overheads.priced(
                self._workload(0.0), self.sync, self.root_device, self._seconds_on_slowest_rank
            )
        if self.sync.mode != "exact":
            log.info(f"With sync: {self.sync.mode} the result depends on the number of devices.")
        if self.sync.mode == "powersgd":
            self._powersgd = PowerSGD(trained, self.sync.rank)
        if self.sync.trains_apart:
            self._apart = bool(self._saved_state) and not self._saved_state_is_merged
            if self.island_size > 1:
                self._island_group, _ = dist.new_subgroups(self.island_size, timeout=self.timeout)
        if self.sync.mode == "local":
            self._averager = Averager(trained)
        if self.sync.mode == "sparse":
            first_ranks = dist.new_group(list(range(0, self.world_size, self.island_size)), timeout=self.timeout)
            is_first = self.ranks.rank % self.island_size == 0
            islands = Islands(self._islands, first_ranks if is_first else None, self._island_group)
            self._streamer = Streamer(trained, self.sync.period, islands)
        self._restore_sync_state()

    def _restore_sync_state(self) -> None:
        state = self._saved_state
        # Once the replicas are merged into one, the loaded weights are the anchors.
        if not (self.sync.trains_apart and self._saved_state_is_merged):
            for name, tensor in self._sync_tensors().items():
                if name in state and state[name].shape == tuple(tensor.shape):
                    tensor.copy_(state[name].load())
            if self._streamer:
                self._streamer.send_again(state)
        self._saved_state = {}
        self._saved_state_is_merged = False

    def _seconds_on_slowest_rank(self, work: Callable[[], object]) -> float:
        own = min(timed(work, self.root_device) for _ in range(_TIMINGS))
        return max(self.ranks.share(own))

    def _workload(self, compute_seconds: float) -> Workload:
        shapes = [tuple(parameter.shape) for parameter in self._trained.values()]
        module: Any = self.lightning_module
        alike = module.spec.optimizer_choice.needs_ranks_alike or bool(self.island_size % self.exchange.size)
        return Workload(shapes, self.world_size, compute_seconds, needs_ranks_alike=alike)

    def _choose(self, rehearse: Callable[[], None]) -> None:
        assert self.link is not None
        workload = self._workload(self._seconds_on_slowest_rank(rehearse))
        self.optimizer.zero_grad(set_to_none=True)
        priced = set()
        # An overhead only makes a mode worse, so it need be timed only once that mode would be chosen.
        while (chosen := workload.choose(self.link)).mode not in priced:
            workload = overheads.priced(workload, chosen, self.root_device, self._seconds_on_slowest_rank)
            priced.add(chosen.mode)
        self.sync = chosen
        self.workload = workload
        why = f"a step computes for {workload.compute_seconds:.3g} s and the link carries {self.link}, so exchanging"
        shares = f"{workload.share(self.sync, self.link):.0%} of a step"
        if self.sync.mode != "exact":
            shares += f", where exact would take {workload.share(Sync(), self.link):.0%}"
        log.info(f"sync: auto chose {self.sync}: {why} takes about {shares}.")

    def _sync_tensors(self) -> dict[str, Tensor]:
        kinds: dict[str, dict[str, Tensor]] = {}
        if self._powersgd:
            kinds = {"error": self._powersgd.errors, "basis": self._powersgd.bases}
        elif self._averager:
            kinds = {"anchor": self._averager.anchors}
        elif self._streamer:
            kinds = {"anchor": self._streamer.anchors}
        return {f"{name}/{kind}": tensor for kind, tensors in kinds.items() for name, tensor in tensors.items()}

    def replica_of(self, section: str) -> int:
        rank = self.ranks.rank
        if self.sync.mode == "powersgd" and section == "sync":
            return rank
        if self.sync.mode == "sparse" or (self.sync.mode == "local" and section != "sync"):
            return rank - rank % self.island_size  # An island's first rank stands for it.
        return 0

    @property
    def replicas(self) -> list[Any]:
        if self.sync.mode == "powersgd":
            return ["powersgd", self.world_size]
        if self.sync.trains_apart:
            return [self.sync.mode, self.world_size, self.island_size]
        return []

    def get_sync_state(self) -> dict[str, Lazy]:
        in_flight = self._streamer.in_flight() if self._streamer else {}
        return {name: Lazy.of(tensor) for name, tensor in (self._sync_tensors() | in_flight).items()}

    def set_sync_state(self, state: Mapping[str, Lazy], merged: bool) -> None:
        self._saved_state = state
        self._saved_state_is_merged = merged
