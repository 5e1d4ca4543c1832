"""The ranks that split an image's tokens, and the collectives between them."""

from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from lit_dreambooth.families.exchange import Exchange, Pending
from lit_dreambooth.parallel.clock import Stopwatch

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # torch 2.13 renamed it.


class RankExchange(Exchange):
    """It joins `size` neighbouring ranks. Build it on all ranks."""

    def __init__(self, size: int, device: torch.device, timeout: timedelta) -> None:
        self.group, _ = dist.new_subgroups(size, timeout=timeout)
        super().__init__(size, dist.get_rank(self.group))
        self.watch = Stopwatch(device)
        """It runs while this rank waits for another's tokens."""

    def _pending(self, work: dist.Work | None, result: Tensor) -> Pending:
        def finish() -> Tensor:
            assert work is not None
            with self.watch.running() if self.is_timed else nullcontext():
                work.wait()
            return result

        return finish

    def gather(self, own: Tensor) -> Pending:
        if self.is_alone:
            return super().gather(own)
        everyones = own.new_empty(self.size * len(own), *own.shape[1:])
        return self._pending(_all_gather(everyones, own, self.group, async_op=True), everyones)

    def swap(self, parts: Tensor) -> Pending:
        if self.is_alone:
            return super().swap(parts)
        received = torch.empty_like(parts)
        return self._pending(dist.all_to_all_single(received, parts, group=self.group, async_op=True), received)
