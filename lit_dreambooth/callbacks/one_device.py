"""Times, before a run's first step, what one device would take for it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch

from lit_dreambooth.data.contract import MicroBatch, Step
from lit_dreambooth.families.exchange import Exchange
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model.network import Network
from lit_dreambooth.model.transforms.compiling import eager
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.planning import trial
from lit_dreambooth.planning.alone import Alone, PassTimes, sizes_to_time
from lit_dreambooth.planning.graphs import FEWEST_STEPS, has_room, is_busy
from lit_dreambooth.step.graphs.recording import Recorder
from lit_dreambooth.system import gpu

log = logging.getLogger(__name__)

FEWEST_STEPS_TO_TIME = 8
"""A shorter run would spend as long on the timing as on its steps."""
TIMINGS = 3
STEPS_PER_TIMING = 10
"""A shorter run times each pass fewer times."""


def _records_graphs(module: DreamBooth) -> bool:
    return bool(module.shortcuts and module.shortcuts.graphs)


def is_wanted(trainer: RunTrainer) -> bool:
    """A lone GPU is timed only to see whether it waits for its host, which a CUDA graph would not."""
    parallel = trainer.parallel
    steps = trainer.max_steps - trainer.global_step
    if parallel.ranks.size > 1 or parallel.shards_optimizer:
        return steps >= FEWEST_STEPS_TO_TIME
    module = trainer.module
    is_long = steps >= FEWEST_STEPS
    if not (is_long and module.model.suits_cuda_graphs) or _records_graphs(module):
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
        network = trial.noise_network(module.model, replace(module.spec.memory_plan, quantize=None))
    weights = list(network.trained().values())
    gradients = [weight.grad for weight in weights]
    network.zero_grad()
    try:
        with eager(), module.muted(), module.denoising.through(network):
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


def pass_seconds(trainer: RunTrainer, network: Network, images: MicroBatch, count: int) -> float:
    """Times a pass of so many such images as the run will make it: eager, or as a CUDA graph."""
    module = trainer.module
    repeated = images.repeated(count)

    def work() -> None:
        with network.one_pass():
            module.errors(repeated)[0].sum().backward()

    ready: Callable[[], None] = work
    if _records_graphs(module):
        work()
        recorder = Recorder()
        with suppress(Exception):  # The run's own recording will fail too, and say why.
            recorder.rehearse(work)
            ready = recorder.record(work).replay
    timings = min(TIMINGS, 1 + (trainer.max_steps - trainer.global_step) // STEPS_PER_TIMING)
    return trial.typical_seconds(ready, trainer.parallel.root_device, most_calls=1 + timings)


def _or_none(timing: Callable[[], float]) -> float | None:
    try:
        return timing()
    except torch.OutOfMemoryError:
        return None


def _measure_split(trainer: RunTrainer, images: MicroBatch) -> Alone | None:
    """A whole image is timed where it fits, and else taken for as long as all of its shares."""
    parallel = trainer.parallel
    ranks = parallel.ranks
    sizing = trainer.sizing
    own = sizing.placement()
    own_size = min(own.micro_batch_size, own.images)
    unsplit = sizing.unsplit()
    footprint = unsplit.footprint()
    whole_fits = footprint.peak_on(replace(own, micro_batch_size=1), sizing.device_memory) <= sizing.device_memory
    with _whole_network(trainer) as network:
        timer = partial(pass_seconds, trainer, network, images)
        ranks.share(None)
        with trainer.module.denoising.split(Exchange(sizing.split, parallel.exchange.rank)):
            shares = ranks.share(_or_none(partial(timer, own_size)))

        def by_itself() -> float | None:
            with _with_threads(parallel.threads_alone):
                return _or_none(partial(timer, 1)) if whole_fits else None

        whole = ranks.first(by_itself)
    if None in shares:
        return None
    share = max(filter(None, shares)) / own_size
    lone = unsplit.alone(footprint, sizing.device_memory)
    return Alone(
        passes_seconds=lone.images * (whole or sizing.split * share),
        own_passes_seconds=own.images * share,
        update_seconds=None,
        fixed_share=0.0,
        fits=footprint.peak_on(lone, sizing.device_memory) <= sizing.device_memory,
    )


def measure(trainer: RunTrainer, step: Step) -> Alone | None:
    """Call on all ranks. It gives None if there was no memory for it."""
    parallel = trainer.parallel
    ranks = parallel.ranks
    sizing = trainer.sizing
    if sizing.split > 1:
        return _measure_split(trainer, step.micro_batches[0])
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
        timer = partial(pass_seconds, trainer, network, step.micro_batches[0])
        ranks.share(None)
        together = ranks.share(_or_none(partial(timer, own_size)))

        def by_itself() -> list[float | None]:
            """The other ranks rest meanwhile, since on a CPU they share the cores that one process would have."""
            with _with_threads(parallel.threads_alone):
                found = [_or_none(partial(timer, size)) for size in sizes]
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
