"""Lets the module train under Lightning's own strategies for one device and for DDP."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

from lightning.pytorch import Trainer, plugins
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
)

from lit_dreambooth.errors import UserError
from lit_dreambooth.parallel.clock import Stopwatch
from lit_dreambooth.parallel.precision import DTYPES, MixedPrecision
from lit_dreambooth.parallel.ranks import Ranks
from lit_dreambooth.parallel.strategy import Parallel, SingleDevice
from lit_dreambooth.system import console

OURS_FOR = {
    DeepSpeedStrategy: 'strategy="deepspeed_stage_2"), or lit_dreambooth.parallel.deepspeed.DeepSpeed',
    FSDPStrategy: 'strategy="fsdp"), or lit_dreambooth.parallel.fsdp.FSDP',
    ModelParallelStrategy: 'strategy="fsdp"), or lit_dreambooth.parallel.fsdp.FSDP',
}


def check(trainer: Trainer) -> None:
    """Refuses a strategy or a precision under which a step would not be the module's own."""
    strategy = trainer.strategy
    precision = strategy.precision_plugin
    name = type(strategy).__name__
    if isinstance(strategy, Parallel):
        if not isinstance(precision, MixedPrecision):
            raise UserError(f"{name} needs our precision plugin too. Give it to lit_dreambooth.make_trainer.")
        return
    for kind, ours in OURS_FOR.items():
        if isinstance(strategy, kind):
            raise UserError(
                f"Lightning's {name} cannot load, clip and save this module's shards. Use "
                f"lit_dreambooth.make_trainer(output_dir, {ours} as its strategy."
            )
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or strategy.root_device.type == "xla":
        raise UserError(f"A stock Trainer cannot run this module under {name}. Use lit_dreambooth.make_trainer.")
    is_plain = type(precision) in (plugins.Precision, plugins.MixedPrecision) or isinstance(precision, MixedPrecision)
    if not is_plain or precision.precision not in DTYPES:
        raise UserError(
            f"The Trainer's precision, {precision.precision}, is not supported: trained weights stay in fp32, since an "
            f"update is smaller than 16 bits can hold. Use {', '.join(DTYPES)}."
        )


class _Handover(MixedPrecision):
    """Takes the place of Lightning's plugin, and hands the clipping and the update to the adapter."""

    def __init__(self, precision: str, step: Callable[..., Any]) -> None:
        super().__init__(precision)
        self._step = step

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:  # type: ignore[override]
        if "max_norm" in kwargs:
            return self._step(optimizer, closure, model, **kwargs)
        return super().optimizer_step(optimizer, model, closure, **kwargs)


class StockAdapter(SingleDevice):
    """Answers for a stock strategy what the module asks of ours. No Trainer is ever given it."""

    def __init__(self, stock: Strategy) -> None:
        self.stock = stock
        self._their_precision = stock.precision_plugin
        handover = _Handover(self._their_precision.precision, self.optimizer_step)
        super().__init__(stock.root_device, precision_plugin=handover)
        self.update_watch = Stopwatch(stock.root_device)

    @cached_property
    def ranks(self) -> Ranks:  # type: ignore[override]
        ranks = Ranks(self.timeout if isinstance(self.stock, DDPStrategy) else None)
        console.set_rank(ranks.rank)
        return ranks

    def take_over_precision(self) -> None:
        self.stock.precision_plugin = self.mixed

    def hand_back_precision(self) -> None:
        self.stock.precision_plugin = self._their_precision

    @contextmanager
    def one_pass(self, last: bool) -> Iterator[None]:
        is_early = isinstance(self.stock, DDPStrategy) and not last
        with self.stock.block_backward_sync() if is_early else nullcontext():  # type: ignore[attr-defined]
            yield
        self.update_watch.take()  # Nobody reads these times.

    @property
    def loss_factor(self) -> float:
        return self.ranks.size
