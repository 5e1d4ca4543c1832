"""CUDA graphs: the host records a step's thousands of operators once, and then launches them in a few calls.

There is a graph for each shape of pass that recurs, and one for the update. Ranks exchange between the two, as they do
in an eager step. No graph is used before a replay has given what the eager work gives. The ranks that split an image
pass its tokens inside their graphs, so they record, check and give up together.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lit_dreambooth.data.contract import MicroBatch, Step
from lit_dreambooth.model.network import Network
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.planning.graphs import Worth
from lit_dreambooth.step.graphs.passes import RecordedPass
from lit_dreambooth.step.graphs.recording import Recorder
from lit_dreambooth.step.graphs.update import RecordedUpdate, can_record
from lit_dreambooth.step.pass_trial import Pass, shape_of, size_of, warn_of_fallback
from lit_dreambooth.system import gpu

log = logging.getLogger(__name__)

EAGER_STEPS = 2
"""The first step makes the gradients and the optimizer's state, and in the second DDP moves the gradients."""
MOST_SHAPES = 32


class StepGraphs:
    def __init__(self, network: Network, strategy: Parallel, run: Pass, last_step: float, worth: Worth) -> None:
        self.is_on = True
        self.replayed_passes = 0
        self._network = network
        self._weights = list(network.trained().values())
        self._rank = strategy.ranks.rank
        self._exchange = strategy.exchange
        self._together = strategy.split_ranks
        self._run = run
        self._last_step = last_step
        self._worth = worth
        self._update = RecordedUpdate(strategy) if can_record(strategy.optimizer) else None
        self._recorder: Recorder | None = None
        self._passes: dict[Hashable, RecordedPass] = {}
        self._seen: Counter[Hashable] = Counter()
        self._largest: tuple[int, ...] = ()
        self._over_budget: set[Hashable] = set()
        self._is_judged = False
        self._steps = 0
        self._recorded_for: object = None

    def release(self) -> None:
        """Frees the graphs and their memory. Later steps record them again."""
        self._passes = {}
        self._recorder = None
        if self._update:
            self._update.forget()
        gpu.empty_cache()

    def _turn_off(self) -> None:
        self.is_on = False
        self.release()

    @contextmanager
    def _falling_back(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever went wrong, the eager step does not depend on it.
            warn_of_fallback("CUDA graphs are", error, self._rank)
            self._turn_off()

    def _addresses(self) -> list[int]:
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        return [tensor.data_ptr() for tensor in (*self._weights, *gradients)]

    def prepare(self, step: Step, constants: object, reseed: Callable[[], None]) -> None:
        """Records and checks graphs for the step's passes. `constants` are the numbers that a graph would fix."""
        self._steps += 1
        if not all(self._together.share(self.is_on)):
            if self.is_on:
                self._turn_off()
            return
        shapes = {shape_of(images): images for images in step.micro_batches}
        self._seen.update(shapes.keys())
        if self._steps < EAGER_STEPS + 1:
            return
        now = (constants, self._addresses())
        has_changed = any(self._together.share(self._recorded_for not in (None, now)))
        self._recorded_for = now
        if has_changed:  # A callback may change them in every step, and then nothing is recorded.
            if self._recorder:
                self.release()
            return
        with self._falling_back():
            for shape, images in sorted(shapes.items(), key=lambda item: size_of(item[1]), reverse=True):
                if self.is_on:
                    self._prepare_pass(shape, images, self._last_step - step.number, reseed)

    def _prepare_pass(self, shape: Hashable, images: MicroBatch, steps_left: float, reseed: Callable[[], None]) -> None:
        recorded = self._passes.get(shape)
        if recorded is None:
            expected = steps_left * self._seen[shape] / self._steps
            recurs = self._seen[shape] > 1 and expected >= self._worth.fewest_replays
            if recurs and shape not in self._over_budget and len(self._passes) < MOST_SHAPES:
                self._record(shape, images)
        elif recorded.speed_up is None:
            recorded.check(images, reseed, self._together)
            if recorded.speed_up is not None and not self._is_judged:
                self._judge(recorded.speed_up)

    def _record(self, shape: Hashable, images: MicroBatch) -> None:
        """A smaller pass reuses the memory of a larger one, but not the other way round. So the largest comes first."""
        if self._passes and size_of(images) > self._largest:
            self.release()
        if not self._passes:
            self._largest = size_of(images)
        self._recorder = self._recorder or Recorder()
        recorded = RecordedPass(self._recorder, self._network, self._weights, self._run, images)
        with self._exchange.alone():
            self._together.together(recorded.rehearse)
        self._together.together(recorded.record)
        self._passes[shape] = recorded
        del recorded  # It would keep the pool from being freed.
        if max(self._together.share(self._recorder.pool_bytes)) > self._worth.most_bytes:
            self._over_budget.add(shape)
            self.release()

    def _judge(self, speed_up: float) -> None:
        self._is_judged = True
        measured = f"a replayed pass is {speed_up:.2f} times as fast as an eager one"
        if speed_up >= self._worth.least_speed_up:
            log.info(f"CUDA graphs are on: {measured}, and gives the same result.")
        else:
            log.info(f"CUDA graphs are off, since they would be no faster: {measured}.")
            self._turn_off()

    def replay(self, images: MicroBatch) -> Tensor | None:
        """Adds the images' gradients to the weights', and gives their losses. It gives None if they have no graph."""
        recorded = self._passes.get(shape_of(images)) if self._passes else None
        if recorded is None or recorded.speed_up is None:
            return None
        with self._falling_back():
            losses = recorded.replay(images)
            self.replayed_passes += 1
            return losses
        return None

    def step_arguments(self) -> dict[str, Any]:
        """Gives what the strategy's `optimizer_step` must be told."""
        return {"instead": self._make_update} if self._update else {"keeps_gradients": self.is_on}

    def _make_update(self, max_norm: float | None) -> Tensor:
        update = self._update
        assert update is not None
        update.begin(max_norm)
        with self._falling_back():
            if update.wants_check:
                update.check()
            elif update.wants_recording and self._recorder:
                update.record(self._recorder)
            if update.is_checked:
                update.replay()
        if not update.is_checked:
            update.run()
        return update.norm
