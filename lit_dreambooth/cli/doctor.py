"""What `doctor` finds out about a job: whether it can start, whether it fits, and how fast it will be."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist

from lit_dreambooth.clusters import hardware
from lit_dreambooth.errors import UserError
from lit_dreambooth.fitting import monitors, preflight
from lit_dreambooth.fitting.base import RunTrainer
from lit_dreambooth.parallel import link, names
from lit_dreambooth.parallel.cost import TOLERATED_SHARE, Link, Sync, Workload, sharded_bytes
from lit_dreambooth.parallel.traits import traits_of
from lit_dreambooth.process import gpu
from lit_dreambooth.sizing import advice, choosing, trial
from lit_dreambooth.sizing.memory import Footprint, Placement, host_capacity
from lit_dreambooth.training.network import Network

Findings = dict[str, Any]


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


class Doctor:
    """Where the job has several ranks, call `examine` on each."""

    def __init__(self, trainer: RunTrainer, meant: Hardware, problems: list[str]) -> None:
        self.trainer = trainer
        self.meant = meant
        self.problems = problems
        self.settings: list[str] = []
        self.notes: list[str] = []

    def _passes(self, check: Callable[[], object]) -> bool:
        try:
            check()
        except UserError as error:
            self.problems.append(str(error))
            return False
        return True

    def examine(self) -> Findings:
        trainer = self.trainer
        meant = self.meant
        found: Findings = {"devices": self._devices()}
        found["output"] = {
            "location": trainer.run.name,
            "writable": self._passes(lambda: preflight.check_output(trainer)),
        }
        has_data = self._passes(trainer.data.check)
        if self._passes(lambda: preflight.check_model(trainer)):
            self._passes(lambda: preflight.check_strategy(trainer, meant.devices // meant.nodes))
            self._passes(lambda: preflight.check_batch(trainer, meant.devices, meant.nodes))
            self._passes(lambda: preflight.check_validation(trainer))
            self._passes(lambda: monitors.check(trainer))
            family = trainer.module.family
            found["model"] = {"base": trainer.module.base, "family": family.name}
            size = (trainer.data.resolution or family.resolution,) * 2
            if has_data and self._passes(trainer.index_alone):
                size = trainer.data.largest_bucket
                cache = trainer.data.cache_bytes(trainer.module.frozen, trainer.max_steps)
                found["data"] = {"summary": trainer.data.summary(), "cache_bytes": cache}
                self.notes += trainer.data.warnings()
            found["plan"] = self._plan(size)
            footprint = trainer.sizing.footprint(meant.kind, size=size)
            placement = trainer.sizing.placement(meant.devices, meant.nodes)
            found["memory"], placement = self._memory(footprint, placement, size)
            found["links"] = links = self._links()
            slowest = meant.link or min(links.values(), key=lambda one: one.bytes_per_second, default=None)
            found["speed"] = self._speed(footprint, placement, size, slowest)
            found["links"] = {name: vars(one) for name, one in links.items()}
        return found | {"notes": self.notes, "problems": self.problems, "settings": " ".join(self.settings)}

    def _devices(self) -> Findings:
        meant = self.meant
        seen = [hardware.describe(device) for device in gpu.visible()]
        return {
            "torch": hardware.torch_build(),
            "gpus_seen": seen,
            "kind": meant.kind,
            "count": meant.devices,
            "nodes": meant.nodes,
            "memory_bytes": meant.memory,
            "precision": self.trainer.precision,
        }

    def _plan(self, size: tuple[int, int]) -> Findings | None:
        """Chooses as `fit` would on that hardware, and gives the price of the memory keys that are in use."""
        model = self.trainer.module
        meant = self.meant
        if not meant.memory:
            if model.keys_to_plan:
                self.notes.append("To see what `auto` takes for the memory keys, give --device_memory.")
            return None
        if not model.keys_to_plan and not model.memory_plan.in_use():
            return None
        host = meant.host_memory or host_capacity()
        room = choosing.Room(meant.kind, meant.memory, host, meant.devices, meant.nodes)
        choice = choosing.Chooser(self.trainer.sizing, room, size).choose()
        model.follow(choice.plan)
        if not choice.fits_host:
            self.problems.append(
                "The host has too little memory for model.offload_blocks. Lower that, or set model.quantize to auto."
            )
        lines = choice.lines(model.keys_to_plan or list(choice.plan.in_use()))
        return {**asdict(choice.plan), "host_bytes": choice.host_bytes, "lines": lines}

    def _memory(self, footprint: Footprint, placement: Placement, size: tuple[int, int]) -> tuple[Findings, Placement]:
        trainer = self.trainer
        memory = self.meant.memory
        if memory and trainer.data.micro_batch_size is None and not placement.steps_in_backward:
            placement = replace(placement, micro_batch_size=footprint.largest_pass(placement, memory))
        labels = [placement.strategy]
        if placement.devices > 1:
            labels += [name for name in names.NAMES if name != "tensor_parallel"]
            labels = [
                name for name in labels if not traits_of(name).hybrid or self.meant.nodes > 1 or name == labels[0]
            ]
        placements = {name: replace(placement, strategy=name) for name in labels}
        peaks = {
            name: footprint.peak_on(one, memory) if memory else footprint.peak(one) for name, one in placements.items()
        }
        fits = memory and peaks[placement.strategy] <= memory
        fixes = []
        if memory and not fits:
            fixes = trainer.sizing.memory_fixes(footprint, placement, memory, size)
            self.settings += [flags for flags, _ in fixes[:1]]
            if not fixes:
                self.problems.append(advice.memory_lines([])[0])
        if find_spec("deepspeed") is None and placement.devices > 1:
            self.notes.append("The deepspeed strategies need the deepspeed extra.")
        found = {
            "strategy": placement.strategy,
            "micro_batch_size": min(placement.micro_batch_size, placement.images),
            "peak_bytes": peaks[placement.strategy],
            "fits": fits,
            "by_strategy": peaks,
            "fixes": [{"settings": flags, "peak_bytes": peak} for flags, peak in fixes],
        }
        return found, placement

    def _links(self) -> dict[str, Link]:
        strategy = self.trainer.parallel
        meant = self.meant
        if meant.link or strategy.ranks.size == 1:
            return {"given": meant.link} if meant.link else {}
        ranks = strategy.ranks
        device = strategy.root_device
        on_node = meant.devices // meant.nodes
        links = {"between nodes" if meant.nodes > 1 else "inside the node": link.measure(ranks, device)}
        if meant.nodes > 1 and on_node > 1:
            links["inside a node"] = link.measure(ranks, device, group=dist.new_subgroups(on_node)[0])
        return links

    def _empty_network(self) -> Network:
        model = self.trainer.module
        strategy = self.trainer.parallel
        network = model.empty_network(strategy.mixed.dtype)
        if share := model.memory_plan.gradient_checkpointing:
            network.recompute_activations(share)
        network.load_blocks(None, strategy.root_device)
        return network

    def _inputs(self, count: int, size: tuple[int, int]) -> tuple[Any, ...]:
        """Noise, as the network takes it for a pass of so many images."""
        model = self.trainer.module
        device = self.trainer.parallel.root_device
        family = model.family
        dtype = self.trainer.parallel.mixed.dtype
        tokenizers = model.frozen.tokenizers
        shapes = family.embedding_shapes(self.trainer.sizing.caption_tokens)
        text = {name: torch.randn(count, *shape, dtype=dtype) for name, shape in shapes.items()}
        text = tokenizers([""] * count) if model.train_text_encoder else text
        shape = (count, family.latent_channels, size[1] // family.downscale, size[0] // family.downscale)
        return (
            torch.randn(shape, device=device),
            torch.full((count,), 500, device=device),
            {name: value.to(device) for name, value in text.items()},
            torch.zeros(count, 6, device=device),
        )

    def _time_passes(self, placement: Placement, size: tuple[int, int]) -> float:
        network = self._empty_network()
        device = self.trainer.parallel.root_device
        trial.fill_with_noise(network, device)
        count = min(placement.micro_batch_size, placement.images)
        inputs = self._inputs(count, size)
        seconds = trial.typical_seconds(lambda: network(*inputs).square().mean().backward(), device)
        return seconds * placement.images / count

    def _time_sharded_step(self, placement: Placement, size: tuple[int, int]) -> float:
        """Whole steps on noise. Their many small exchanges and copies cost far more than their bytes would say."""
        model = self.trainer.module
        strategy = self.trainer.parallel
        model.network = network = self._empty_network()
        strategy.load(network, trial.noise_weights(network), network.blocks(model.family.sharded_blocks))
        strategy.setup(self.trainer)
        passes = [
            self._inputs(len(rows), size) for rows in torch.arange(placement.images).split(placement.micro_batch_size)
        ]

        def step() -> None:
            for inputs in passes:
                with strategy.one_pass(last=inputs is passes[-1]):
                    strategy.backward(strategy.forward(network, *inputs).square().mean(), None)
            strategy.optimizer_step(strategy.optimizer, lambda: None, max_norm=model.max_grad_norm)

        return trial.typical_seconds(step, strategy.root_device, strategy.ranks)

    def _sharded_seconds(
        self, footprint: Footprint, placement: Placement, size: tuple[int, int], work: Workload, slowest: Link | None
    ) -> float:
        meant = self.meant
        # A rank that ran out of memory inside an exchange would leave the others waiting.
        is_safe = (
            not self.problems and footprint.peak(placement) <= advice.USABLE_SHARE * self.trainer.sizing.device_memory
        )
        if meant.started and not (meant.link or meant.step_seconds) and all(self.trainer.parallel.ranks.share(is_safe)):
            return max(self._time_sharded_step(placement, size), work.compute_seconds)
        self.notes.append(f"No step of {placement.strategy} was timed, so its speed is the best case for its bytes.")
        passes = math.ceil(placement.images / placement.micro_batch_size)
        sent = sharded_bytes(
            placement.strategy,
            devices=meant.devices,
            nodes=meant.nodes,
            passes=passes,
            trained=footprint.trained,
            frozen=footprint.frozen,
            element=footprint.element_bytes,
        )
        return work.compute_seconds + (sent / slowest.bytes_per_second if slowest else 0.0)

    def _workload(self, footprint: Footprint, placement: Placement, size: tuple[int, int]) -> Workload | None:
        trainer = self.trainer
        meant = self.meant
        shapes = footprint.trained_shapes
        if meant.step_seconds:
            return Workload(shapes, meant.devices, meant.step_seconds)
        if not meant.at_hand:
            self.notes.append("For speeds, give --step_seconds: what one device takes for its share of a step.")
            return None
        device = trainer.parallel.root_device
        ranks = trainer.parallel.ranks
        try:
            compute = self._time_passes(placement, size)
        except torch.OutOfMemoryError:
            compute = math.inf
        compute = max(ranks.share(compute))
        if math.isinf(compute):
            self.notes.append("A pass did not fit, so it was not timed. Run doctor again with the settings below.")
            return None
        build = trainer.module.optimizer_choice.build
        update = trial.update_seconds(shapes, lambda weights: build([{"params": weights, "lr": 1e-6}]), device)
        update /= meant.devices if trainer.parallel.shards_optimizer else 1
        compress = trial.compress_seconds(shapes, trainer.settings.sync_rank, device) if meant.devices > 1 else 0.0
        return Workload(shapes, meant.devices, compute + max(ranks.share(update)), max(ranks.share(compress)))

    def _speed(
        self, footprint: Footprint, placement: Placement, size: tuple[int, int], slowest: Link | None
    ) -> Findings | None:
        trainer = self.trainer
        meant = self.meant
        images = trainer.data.images_per_step
        work = self._workload(footprint, placement, size)
        if work is None:
            return None
        one_device = placement.images / work.compute_seconds
        found: Findings = {"compute_seconds": work.compute_seconds, "one_device_images_per_second": one_device}

        def figures(seconds: float) -> Findings:
            share = 1 - work.compute_seconds / seconds
            return {"seconds_per_step": seconds, "images_per_second": images / seconds, "communication_share": share}

        if meant.devices == 1 and trainer.parallel.shards_optimizer:
            return found | figures(self._sharded_seconds(footprint, placement, size, work, None))
        if meant.devices == 1:
            return found | figures(work.compute_seconds)
        if slowest is None:
            self.notes.append("The link was not timed. Start doctor as you would start fit, or give --link_speed.")
            return found
        allowed = replace(work, needs_ranks_alike=trainer.module.optimizer_choice.needs_ranks_alike)
        asked = Sync(trainer.settings.sync, trainer.settings.sync_period, trainer.settings.sync_rank)
        asked = allowed.choose(slowest) if asked.mode == "auto" else asked
        modes = {sync.mode: sync for sync in (*allowed.modes(slowest), asked)}
        found["by_sync"] = {
            mode: {"settings": sync.flags, **figures(work.step_seconds(sync, slowest))} for mode, sync in modes.items()
        }
        if not work.compress_seconds:
            self.notes.append("PowerSGD's own arithmetic is not counted, since it cannot be timed here.")
        seconds = work.step_seconds(asked, slowest)
        if trainer.parallel.shards_optimizer:
            seconds = self._sharded_seconds(footprint, placement, size, work, slowest)
        found |= figures(seconds)
        found["pays"] = images / seconds >= advice.PAYING_EFFICIENCY * meant.devices * one_device
        if found["communication_share"] > TOLERATED_SHARE:
            fixes = trainer.sizing.speed_fixes(work, slowest, one_device, meant.nodes)
            found["fixes"] = [fix.line(images / seconds) for fix in fixes if fix.helps(images / seconds)]
            shards = trainer.parallel.shards_optimizer or any("trainer.strategy" in flags for flags in self.settings)
            if not shards and trainer.settings.sync != "auto":
                self.settings.append("--sync auto")
        return found
