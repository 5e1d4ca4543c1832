"""Times, before a run's first step, what one device would take for it."""

import logging
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from lit_dreambooth.data.contract import MicroBatch, Step
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model.network import Network
from lit_dreambooth.model.transforms.compiling import eager
from lit_dreambooth.parallel.clock import timed
from lit_dreambooth.planning import trial
from lit_dreambooth.planning.alone import Alone, PassTimes, sizes_to_time
from lit_dreambooth.planning.graphs import FEWEST_STEPS, has_room, is_busy
from lit_dreambooth.step.graphs.recording import Recorder
from lit_dreambooth.step.prior import BasePredictor
from lit_dreambooth.system import gpu

log = logging.getLogger(__name__)

FEWEST_STEPS_TO_TIME = 8
"""A shorter run would spend as long on the timing as on its steps."""
TIMINGS = 3
STEPS_PER_TIMING = 10
"""A shorter run times each pass fewer times."""


def is_wanted(trainer: RunTrainer) -> bool:
    """A lone GPU is timed only to see whether it waits for its host, which a CUDA graph would not."""
    parallel = trainer.parallel
    steps = trainer.max_steps - trainer.global_step
    if parallel.ranks.size > 1 or parallel.shards_optimizer:
        return steps >= FEWEST_STEPS_TO_TIME
    module = trainer.module
    is_long = steps >= FEWEST_STEPS
    if not (is_long and module.suits_cuda_graphs) or module.records_graphs:
        return False
    sizing = trainer.sizing
    footprint, placement = sizing.footprint(), sizing.placement()
    return not is_busy(footprint, placement) and has_room(footprint, placement, sizing.device_memory)


@contextmanager
def _whole_network(trainer: RunTrainer) -> Iterator[Network]:
    """Gives the run's own network, or one of noise that takes almost no memory where that is sharded."""
    module = trainer.module
    parallel = trainer.parallel
    network = module.network
    if parallel.shards_optimizer:
        plan = replace(module.memory_plan, quantize=None)
        network = Network.planned(module.family, module.train_text_encoder, module.lora, parallel.mixed.dtype, plan)
        if plan.gradient_checkpointing:
            network.recompute_activations(plan.gradient_checkpointing)
        trial.fill_with_noise(network, parallel.root_device)
    weights = list(network.trained().values())
    gradients = [weight.grad for weight in weights]
    network.zero_grad()
    try:
        with eager(), module.without_logging():
            yield network
    finally:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        gpu.empty_cache()


@contextmanager
def _with_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _Timer:
    def __init__(self, trainer: RunTrainer, network: Network, images: MicroBatch) -> None:
        self._module = trainer.module
        self._device = trainer.parallel.root_device
        self._network = network
        self._images = images
        self._base = BasePredictor(network, network)  # A copy of the base would take as long as the network itself.
        self._timings = min(TIMINGS, 1 + (trainer.max_steps - trainer.global_step) // STEPS_PER_TIMING)

    def _pass(self, images: MicroBatch) -> None:
        with self._network.one_pass():
            self._module.errors_of(self._network, images, base=self._base)[0].sum().backward()

    def _as_it_will_run(self, work: Callable[[], None]) -> Callable[[], None]:
        if not self._module.records_graphs:
            return work
        recorder = Recorder()
        try:
            recorder.rehearse(work)
            replay: Callable[[], None] = recorder.record(work).replay
        except Exception:  # The run's own recording will fail too, and say why.
            return work
        return replay

    def seconds(self, count: int) -> float:
        work = partial(self._pass, self._images.repeated(count))
        work()
        ready = self._as_it_will_run(work)
        return statistics.median(timed(ready, self._device) for _ in range(self._timings))


def _or_none(timing: Callable[[], float]) -> float | None:
    try:
        return timing()
    except torch.OutOfMemoryError:
        return None


def measure(trainer: RunTrainer, step: Step) -> Alone | None:
    """Call on all ranks. It gives None if there was no memory for it."""
    parallel = trainer.parallel
    ranks = parallel.ranks
    sizing = trainer.sizing
    footprint = sizing.footprint()
    memory = sizing.device_memory
    own = sizing.placement()
    own_size = min(own.micro_batch_size, own.images)
    lone = sizing.alone(footprint, memory)
    roomy = replace(own, images=2 * own_size)
    sizes = sizes_to_time(own_size, lone.micro_batch_size, footprint.largest_pass(roomy, memory))

    # The sample's weights and state must stay well within the rank's own share.
    update_on_sample = partial(sizing.update_seconds, min(trial.SAMPLED_WEIGHTS, footprint.trained // (4 * ranks.size)))

    with _whole_network(trainer) as network:
        timer = _Timer(trainer, network, step.micro_batches[0])
        ranks.share(None)
        together = ranks.share(_or_none(partial(timer.seconds, own_size)))

        def by_itself() -> list[float | None]:
            """The other ranks rest meanwhile, since on a CPU they share the cores that one process would have."""
            with _with_threads(parallel.threads_alone):
                found = [_or_none(partial(timer.seconds, size)) for size in sizes]
                return [*found, _or_none(update_on_sample) if parallel.shards_optimizer else 0.0]

        *passes, update = found = ranks.first(by_itself)
    if None in (*found, *together):
        log.info("The device has too little spare memory to time what one device alone would take.")
        return None
    times = PassTimes(dict(zip(sizes, filter(None, passes), strict=True)))
    own_seconds = times.step(own.images, own_size) * max(filter(None, together)) / times.of(own_size)
    return Alone(
        passes_seconds=times.step(lone.images, lone.micro_batch_size),
        own_passes_seconds=own_seconds / parallel.tp_size(),
        update_seconds=update or None,
        fixed_share=times.fixed_share(own_size),
        fits=footprint.peak_on(lone, memory) <= memory,
    )
