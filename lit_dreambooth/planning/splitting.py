"""Whether and how far a job splits each image's tokens over its devices, and what that costs."""

import logging
import math
from dataclasses import dataclass
from functools import partial

import torch

from lit_dreambooth.errors import Fixable
from lit_dreambooth.model.model import Model
from lit_dreambooth.parallel.clock import timed
from lit_dreambooth.parallel.context import RankExchange
from lit_dreambooth.parallel.sync import link as links
from lit_dreambooth.parallel.sync.cost import Link, Sync, Workload
from lit_dreambooth.planning import advice, cards
from lit_dreambooth.planning.cards import Card
from lit_dreambooth.planning.planner import Sizing
from lit_dreambooth.system import gpu

log = logging.getLogger(__name__)

KEY = "context_parallel_size"
PAYING_EFFICIENCY = 0.5
"""Splitting is the only way to the same model on more devices, so less is asked of it than of a larger batch."""
TIMED_BYTES = 1 << 24
TIMED_SIDE = 1024
CPU_GB_PER_SECOND = 10


def why_not(model: Model, devices: int, nodes: int) -> str | None:
    """Says what keeps this job's images from being split."""
    family = model.family
    parallel = model.parallel
    if family.denoiser == "unet":
        return f"{family.name} is a UNet, whose images cannot be split over devices"
    if not family.split_attentions:
        return f"{family.name} has no split_attentions, so its images cannot be split over devices"
    if parallel.ranks_per_image(devices, nodes) > 1 or not (
        parallel.can_split_images or parallel.label == "one device"
    ):
        return f"{parallel.label} cannot split an image's tokens, as ddp and fsdp can"
    return None


def size_for(sizing: Sizing, devices: int, nodes: int) -> int:
    """Gives the size that is asked for, or else the least one that leaves no device without work."""
    if sizing.model.stock_adapter or why_not(sizing.model, devices, nodes):
        return 1
    if asked := sizing.config.context_parallel_size:
        return 1 if devices % asked else asked
    images = sizing.data.images_per_step
    return next(size for size in range(1, devices + 1) if not devices % size and devices // size <= images)


def card_of(device: torch.device) -> Card:
    """Gives a device's ratings. A CPU's arithmetic is timed."""
    if gpu.is_gpu(device):
        return cards.of_name(gpu.backend().get_device_name(device))
    square = torch.ones(TIMED_SIDE, TIMED_SIDE)
    seconds = min(timed(partial(torch.mm, square, square), device) for _ in range(3))
    return Card(0, (0, 0), 2 * TIMED_SIDE**3 / seconds / 1e12, CPU_GB_PER_SECOND, Link(math.inf), reached_share=1)


@dataclass(frozen=True)
class Price:
    """A step whose images are split, beside the other ways to use the devices. Times are in seconds."""

    sizing: Sizing
    devices: int
    nodes: int
    image_seconds: float
    """One device takes this long for a whole image."""
    step_seconds: float
    gradient_seconds: float
    """This much of the step goes to exchanging the gradients."""

    @property
    def images_per_second(self) -> float:
        return self.sizing.data.images_per_step / self.step_seconds

    @property
    def is_slower(self) -> bool:
        """Says whether one device would be faster, or as many devices as there are images."""
        alone = self.sizing.data.images_per_step * self.image_seconds
        return self.step_seconds > min(alone, self.image_seconds + self.gradient_seconds)

    def larger_batch(self) -> advice.Fix:
        data = self.sizing.data
        images = math.ceil(self.devices / data.images_per_step * data.global_batch_size)
        images *= data.images_per_step // data.global_batch_size
        seconds = math.ceil(images / self.devices) * self.image_seconds + self.gradient_seconds
        flags = self.sizing.larger_batch_flags(self.devices)
        if self.sizing.config.context_parallel_size:
            flags += f" --{KEY} 1"
        return advice.Fix(flags, images / seconds, exact=False, note="; a larger batch trains another model")

    def fixes(self) -> list[advice.Fix]:
        """Gives what would be faster. Fewer devices come first, since they train the same model."""
        on_node = self.devices // self.nodes
        unasked = f" --{KEY} null" if self.sizing.config.context_parallel_size else ""
        if self.nodes > 1:
            note = "; if the links inside the node are fast" if on_node > 1 else ""
            fewer = advice.Fix(f"--trainer.num_nodes 1{unasked}", on_node / self.image_seconds, exact=True, note=note)
        else:
            fewer = advice.Fix(f"--trainer.devices 1{unasked}", 1 / self.image_seconds, exact=True)
        return [fix for fix in (fewer, self.larger_batch()) if fix.images_per_second > self.images_per_second]

    def refusal(self, link: Link) -> Fixable:
        now = self.images_per_second
        fixes = self.fixes()
        cause = (
            f"A step has too few images for {self.devices} devices, and their link of {link} is too slow to split an "
            f"image: a step would take about {self.step_seconds:.3g} s, where one device takes "
            f"{self.image_seconds:.3g} s for an image. This is faster:"
        )
        force = f"To split all the same, add --{KEY} {self.sizing.split}."
        return Fixable("\n  ".join([cause, *(fix.line(now) for fix in fixes), force]), *(fix.flags for fix in fixes))


def gradient_seconds(sizing: Sizing, devices: int, link: Link) -> float:
    return Workload(list(sizing.trained_shapes.values()), devices, 0.0).exchange_seconds(Sync(), link)


def _modelled_price(sizing: Sizing, tokens_link: Link, gradients_link: Link) -> Price:
    """It leaves out latencies and the work that every rank repeats, which matter only to a toy model."""
    trainer = sizing.model.trainer
    devices = trainer.world_size
    card = card_of(sizing.model.parallel.root_device)
    kernels = sizing.modelled_pass(card, 1, recomputed_share=0, link=Link(tokens_link.bytes_per_second))
    share = max(kernels.device_seconds, kernels.host_seconds)
    turns = math.ceil(sizing.data.images_per_step * sizing.split / devices)
    gradients = gradient_seconds(sizing, devices, Link(gradients_link.bytes_per_second))
    step = turns * (share + kernels.waited_seconds) + (gradients if sizing.config.sync == "exact" else 0.0)
    return Price(sizing, devices, trainer.num_nodes, sizing.split * share, step, gradients)


def settle(sizing: Sizing) -> None:
    """Has the strategy split the images as far as is needed, unless its link is too slow. Call it on all ranks."""
    trainer = sizing.model.trainer
    parallel = sizing.model.parallel
    sizing.split = size_for(sizing, trainer.world_size, trainer.num_nodes)
    parallel.split_images(sizing.split)
    if not isinstance(parallel.exchange, RankExchange) or (sizing.model.is_on_cpu and trainer.num_nodes == 1):
        return
    measure = partial(links.measure, parallel.ranks, parallel.root_device, TIMED_BYTES)
    tokens_link = measure(group=parallel.exchange.group)
    gradients_link = tokens_link if sizing.split == trainer.world_size else measure()
    sizing.gradients_link = gradients_link
    if sizing.config.context_parallel_size:
        return

    def check() -> None:
        price = _modelled_price(sizing, tokens_link, gradients_link)
        if price.is_slower:
            raise price.refusal(tokens_link)

    try:
        parallel.ranks.first(check)
    except Fixable as refusal:
        if not sizing.model.spec.resumes:
            raise
        sizing.split = 1  # A run that goes on keeps its batch.
        parallel.split_images(1)
        log.warning(f"Some devices idle, since their link is too slow to split an image. Add {refusal.fixes[0]}.")
