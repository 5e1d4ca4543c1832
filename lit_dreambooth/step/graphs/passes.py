"""The forward and backward pass of one shape of micro-batch, recorded, checked and replayed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lit_dreambooth.data.contract import MicroBatch
from lit_dreambooth.parallel.ranks import Ranks
from lit_dreambooth.step.graphs.recording import Recorder
from lit_dreambooth.step.pass_trial import Differs, Outcome, Pass, stand_ins, tensors_of, try_pass

TOLERANCE = 1e-4
NOISE_MARGIN = 4
"""Some kernels add in no fixed order. A replay may differ by this many times what two eager passes differ by."""


def _copy_of(images: MicroBatch) -> MicroBatch:
    def copy(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: copy(tensor) for name, tensor in value.items()}
        return value.clone() if isinstance(value, Tensor) else value

    return replace(images, **copy(vars(images)))


class _Replayed(torch.autograd.Function):
    """Ties a replay's losses to the weights, whose gradients it has already added.

    A backward pass from them computes nothing, and calls the weights' hooks. So DDP exchanges as after an eager pass,
    and one rank may replay while another does not.
    """

    @staticmethod
    def forward(context: Any, losses: Tensor, *weights: Tensor) -> Tensor:
        return losses.clone()

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)


class RecordedPass:
    """Rehearse, record and check it between steps, while the gradients are zero. It leaves them so."""

    def __init__(
        self, recorder: Recorder, network: nn.Module, weights: Sequence[Tensor], run: Pass, images: MicroBatch
    ) -> None:
        self.speed_up: float | None = None
        """The eager pass takes this many times as long. It is None until the check has passed."""
        self._network = network
        self._weights = weights
        self._run = run
        self._recorder = recorder
        self._images = _copy_of(images)
        self._inputs = list(tensors_of(self._images).values())
        self._losses = torch.empty_like(images.weights)

    @contextmanager
    def _leaving_no_gradient(self) -> Iterator[None]:
        try:
            with stand_ins(self._network):
                yield
        finally:
            torch._foreach_zero_([weight.grad for weight in self._weights if weight.grad is not None])

    def rehearse(self) -> None:
        with self._leaving_no_gradient():
            self._recorder.rehearse(lambda: self._run(self._images))

    def record(self) -> None:
        with self._leaving_no_gradient():
            self._graph = self._recorder.record(lambda: self._losses.copy_(self._run(self._images)))

    def _launch(self, images: MicroBatch) -> Tensor:
        torch._foreach_copy_(self._inputs, list(tensors_of(images).values()))
        self._graph.replay()
        return self._losses

    def replay(self, images: MicroBatch) -> Tensor:
        losses: Tensor = _Replayed.apply(self._launch(images), *self._weights)
        return losses

    def _result(self, run: Pass, images: MicroBatch, reseed: Callable[[], None]) -> Outcome:
        reseed()
        return try_pass(self._network, lambda: run(images))

    def check(self, images: MicroBatch, reseed: Callable[[], None], ranks: Ranks) -> None:
        """Compares a replay with the eager pass, and raises if they differ on any of the ranks that split the images.

        Only images and weights of a later step than the recorded one show what the graph holds that is stale.
        """
        eager = self._result(self._run, images, reseed)
        if not all(ranks.share(eager.is_finite)):  # fp16 has overflowed, so this step can tell nothing.
            return
        distances = eager.distances(self._result(self._launch, images, reseed))
        if not all(ranks.share(bool((distances <= TOLERANCE).all()))):
            noise = eager.distances(self._result(self._run, images, reseed))
            if not all(ranks.share(bool((distances <= TOLERANCE + NOISE_MARGIN * noise).all()))):
                raise Differs(f"a replayed pass differs from the eager one by {distances.max():.2g} of its size")
        # A graph's first replay also uploads it, so the second is timed.
        self.speed_up = min(ranks.share(eager.seconds / self._result(self._launch, images, reseed).seconds))
