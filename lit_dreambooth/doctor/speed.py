"""How fast `doctor` finds a job: timed where its hardware is at hand, and else modelled."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from lit_dreambooth.families.exchange import Exchange
from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model.network import Network
from lit_dreambooth.parallel.sync import overheads
from lit_dreambooth.parallel.sync.cost import TOLERATED_SHARE, Link, Sync, Workload, is_compressed
from lit_dreambooth.planning import advice, cards, graphs, roofline, trial
from lit_dreambooth.planning.alone import PassTimes, sizes_to_time
from lit_dreambooth.planning.cards import Card
from lit_dreambooth.planning.choosing import Room
from lit_dreambooth.planning.memory import FP32_BYTES, Footprint, Placement
from lit_dreambooth.planning.pace import LINK_BYTES_PER_SECOND
from lit_dreambooth.system import gpu

Findings = dict[str, Any]

UPDATE_TRAFFIC = 28
"""AdamW reads and writes so many bytes for each weight. The next two say the same of two `sync` modes."""
CASTING_TRAFFIC = 12
POWERSGD_TRAFFIC = 36
POWERSGD_SECONDS_PER_MATRIX = 4e-4
"""Each takes a QR decomposition and a dozen small kernels."""
WITH_PREDICTION = 1.2
"""The base predicts for half of the images, and a forward pass is about 0.4 of a whole one."""


@dataclass(frozen=True)
class Hardware:
    """What the job is meant for. None is measured where it can be."""

    kind: str
    """This is cuda or cpu."""
    devices: int
    nodes: int
    at_hand: bool
    """Whether this process has such a device."""
    memory: int | None = None
    link: Link | None = None
    step_seconds: float | None = None
    started: bool = False
    """Whether all of its ranks are running, and this is one."""
    host_memory: int | None = None
    """A node has this many bytes. None takes this machine's."""
    card: Card | None = None
    """Where there is one, a step's time is modelled for it, and is not timed here."""
    has_bf16: bool = True

    def room(self, memory: int, host_memory: int | None) -> Room:
        """Every GPU with bf16 also multiplies int8."""
        card = self.card
        if not card and self.at_hand and self.kind != "cpu":
            card = cards.of_name(gpu.backend().get_device_name(gpu.visible()[0]))
        return Room(self.kind, memory, host_memory or math.inf, self.devices, self.nodes, card, self.has_bf16)


class Speed:
    def __init__(
        self, trainer: RunTrainer, meant: Hardware, footprint: Footprint, size: tuple[int, int], is_sound: bool
    ) -> None:
        """`is_sound` says that no problem has been found, so that a real step may be tried."""
        self.trainer = trainer
        self.meant = meant
        self.notes: list[str] = []
        self.fixes: list[advice.Fix] = []
        """These would make the job faster, the exact ones first."""
        self._footprint = footprint
        self._size = size
        self._is_sound = is_sound
        self._device = trainer.parallel.root_device

    @cached_property
    def _noise_network(self) -> Network:
        module = self.trainer.module
        return trial.noise_network(module.model, module.spec.memory_plan)

    def _inputs(self, count: int, device: torch.device) -> Inputs:
        return self.trainer.sizing.noise(count, self._size, device)

    def _pass_seconds(self, count: int, split: int = 1) -> float:
        network = self._noise_network
        inputs = self._inputs(count, self._device)._replace(exchange=Exchange(split))
        return trial.typical_seconds(lambda: network(inputs).square().mean().backward(), self._device)

    def _time_sharded_step(self, placement: Placement) -> float:
        """Whole steps on noise. Their many small exchanges and copies cost far more than their bytes would say."""
        module = self.trainer.module
        strategy = self.trainer.parallel
        module.network = module.model.network = network = trial.unfilled_network(module.model, module.spec.memory_plan)
        strategy.load(network, trial.noise_weights(network), network.blocks(module.family.sharded_blocks))
        strategy.setup(self.trainer)
        passes = [
            self._inputs(len(rows), self._device)
            for rows in torch.arange(placement.images).split(placement.micro_batch_size)
        ]

        def step() -> None:
            for inputs in passes:
                with strategy.one_pass(last=inputs is passes[-1]):
                    strategy.backward(strategy.forward(network, inputs).square().mean(), None)
            strategy.optimizer_step(strategy.optimizer, lambda: None, max_norm=module.max_grad_norm)

        return trial.typical_seconds(step, strategy.root_device, strategy.ranks)

    def _sharded_seconds(self, placement: Placement, work: Workload, slowest: Link | None) -> float:
        meant = self.meant
        sizing = self.trainer.sizing
        if placement.stages:
            self.notes.append("No step of the pipeline was timed. Its speed follows from its passes and its bytes.")
            image_seconds = work.compute_seconds * placement.stages / placement.images
            return sizing.pipelining.step_seconds(image_seconds, slowest or Link(math.inf), placement, self._footprint)
        # A rank that ran out of memory inside an exchange would leave the others waiting.
        is_safe = self._is_sound and self._footprint.peak(placement) <= advice.USABLE_SHARE * sizing.device_memory
        is_real = meant.started and sizing.split == 1 and not (meant.link or meant.step_seconds or meant.card)
        if is_real and all(self.trainer.parallel.ranks.share(is_safe)):
            return max(self._time_sharded_step(placement), work.compute_seconds)
        self.notes.append(f"No step of {placement.strategy} was timed, so its speed is the best case for its bytes.")
        sent = sizing.bytes_per_step(work, placement, self._footprint)
        return work.compute_seconds + (sent / slowest.bytes_per_second if slowest else 0.0)

    def _on_card(self, kernels: roofline.Kernels, footprint: Footprint, placement: Placement) -> float:
        """A pass takes as long as its kernels, its offloaded blocks' copies, or the host's launches."""
        replays = graphs.would_record(self.trainer.module.model, footprint, placement, self.meant.memory)
        copying = 2 * footprint.offloaded_bytes(placement) / LINK_BYTES_PER_SECOND
        return max(kernels.device_seconds, copying, 0.0 if replays else kernels.host_seconds)

    def _modelled_seconds(self, card: Card, placement: Placement, count: int) -> float:
        kernels = self.trainer.sizing.modelled_pass(card, count, placement.checkpointing, self._size)
        return self._on_card(kernels, self._footprint, placement)

    def _with_modelled_overheads(self, work: Workload) -> Workload:
        if self.meant.kind == "cpu":
            return work
        one_way = FP32_BYTES * self._footprint.trained / LINK_BYTES_PER_SECOND
        work = replace(work, averaging_seconds=2 * one_way, streaming_seconds=3 * one_way)
        if not self.meant.card:
            return work
        per_byte = self._footprint.trained / self.meant.card.bytes_per_second
        matrices = sum(is_compressed(shape, self.trainer.settings.sync_rank) for shape in work.shapes)
        compress = POWERSGD_TRAFFIC * per_byte + POWERSGD_SECONDS_PER_MATRIX * matrices
        return replace(work, casting_seconds=CASTING_TRAFFIC * per_byte, compress_seconds=compress)

    def _with_timed_overheads(self, work: Workload) -> Workload:
        timing = partial(trial.typical_seconds, device=self._device, ranks=self.trainer.parallel.ranks)
        for mode in overheads.FIELDS:
            work = overheads.priced(work, Sync(mode, rank=self.trainer.settings.sync_rank), self._device, timing)
        return work

    def workload(self, placement: Placement) -> Workload | None:
        """Gives a device's step, and in `alone_seconds` that of one device which takes all of the images."""
        trainer = self.trainer
        meant = self.meant
        footprint = self._footprint
        ranks = trainer.parallel.ranks
        alike = trainer.module.spec.optimizer_choice.needs_ranks_alike
        work = Workload(footprint.trained_shapes, meant.devices, meant.step_seconds or 0.0, needs_ranks_alike=alike)
        lone = trainer.sizing.alone(footprint, meant.memory)
        sharing = trainer.parallel.ranks_per_image(meant.devices, meant.nodes)
        if meant.step_seconds:
            if meant.devices > 1:
                self.notes.append("One device is taken to need as long for each image, however many it has in a pass.")
            alone = meant.step_seconds * sharing * lone.images / placement.images
            return self._with_modelled_overheads(replace(work, alone_seconds=alone))
        if not (meant.card or meant.at_hand):
            self.notes.append("For speeds, name the GPU with --gpu, or give --step_seconds.")
            return None

        own = min(placement.micro_batch_size, placement.images)
        if meant.card:
            self.notes.append("The speeds are modelled from the GPU's ratings, and have not been checked on any.")
            pass_seconds = partial(self._modelled_seconds, meant.card, placement)
            times = PassTimes({count: pass_seconds(count) for count in {own, lone.micro_batch_size}})
            update = UPDATE_TRAFFIC * footprint.trained / meant.card.bytes_per_second
            work = self._with_modelled_overheads(work)
        else:
            timed = self._timed_passes(placement, lone)
            if timed is None:
                self.notes.append("A pass did not fit, so it was not timed. Run doctor again with the settings below.")
                return None
            times = timed
            update = max(ranks.share(trainer.sizing.update_seconds()))
            work = self._with_timed_overheads(work) if meant.devices > 1 else work
        if trainer.module.prior == "prediction" and trainer.data.has_prior:
            times = PassTimes({count: WITH_PREDICTION * seconds for count, seconds in times.seconds.items()})
        compute = times.step(placement.images, own) / sharing + update / (
            meant.devices if trainer.parallel.shards_optimizer else 1
        )
        alone = times.step(lone.images, lone.micro_batch_size) + update
        return replace(work, compute_seconds=compute, alone_seconds=alone)

    def _timed_passes(self, placement: Placement, lone: Placement) -> PassTimes | None:
        own = min(placement.micro_batch_size, placement.images)
        sizes = [own]
        if self.meant.devices > 1:
            fitting = self._footprint.largest_pass(
                replace(placement, images=2 * own), self.trainer.sizing.device_memory
            )
            sizes = sizes_to_time(own, lone.micro_batch_size, fitting)
        try:
            seconds = [self._pass_seconds(count) for count in sizes]
        except torch.OutOfMemoryError:
            seconds = [math.inf] * len(sizes)
        slowest = list(map(max, zip(*self.trainer.parallel.ranks.share(seconds), strict=True)))
        return None if math.inf in slowest else PassTimes(dict(zip(sizes, slowest, strict=True)))

    def examine(self, placement: Placement, slowest: Link | None) -> Findings | None:
        trainer = self.trainer
        meant = self.meant
        images = trainer.data.images_per_step
        work = self.workload(placement)
        if work is None or work.alone_seconds is None:
            return None
        one_device = images / work.alone_seconds
        found: Findings = {"compute_seconds": work.compute_seconds, "one_device_images_per_second": one_device}

        def figures(seconds: float) -> Findings:
            share = 1 - work.compute_seconds / seconds
            return {"seconds_per_step": seconds, "images_per_second": images / seconds, "communication_share": share}

        if meant.devices == 1 and trainer.parallel.shards_optimizer:
            return found | figures(self._sharded_seconds(placement, work, None))
        if meant.devices == 1:
            return found | figures(work.compute_seconds)
        if slowest is None:
            self.notes.append("The link was not timed. Start doctor as you would start fit, or give --link_speed.")
            return found
        asked = Sync(trainer.settings.sync, trainer.settings.sync_period, trainer.settings.sync_rank)
        asked = work.choose(slowest) if asked.mode == "auto" else asked
        modes = {sync.mode: sync for sync in (*work.modes(slowest), asked)}
        whole = replace(placement, strategy="ddp", stages=None, micro_batch_size=1)
        if not meant.memory or self._footprint.peak_on(whole, meant.memory) <= meant.memory:  # They are modes of DDP.
            found["by_sync"] = {
                mode: {"settings": sync.flags, **figures(work.step_seconds(sync, slowest))}
                for mode, sync in modes.items()
            }
        if not work.compress_seconds:
            self.notes.append("PowerSGD's own arithmetic is not counted, since it cannot be timed here.")
        seconds = work.step_seconds(asked, slowest)
        if trainer.parallel.shards_optimizer:
            seconds = self._sharded_seconds(placement, work, slowest)
        found |= figures(seconds)
        now = images / seconds
        found["pays"] = now >= advice.PAYING_EFFICIENCY * meant.devices * one_device
        if found["communication_share"] > TOLERATED_SHARE or not found["pays"]:
            lone = trainer.sizing.alone(self._footprint, meant.memory)
            fits_one = not meant.memory or self._footprint.peak_on(lone, meant.memory) <= meant.memory
            fixes = trainer.sizing.speed_fixes(
                work, slowest, one_device if fits_one else 0.0, meant.nodes, self._footprint
            )
            self.fixes = [fix for fix in fixes if fix.helps(now)]
        return found
