"""What `doctor` finds out about a job: whether it can start, whether it fits, and how fast it will be."""

import math
from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from importlib.util import find_spec

import torch.distributed as dist

from lit_dreambooth import preflight
from lit_dreambooth.clusters import hardware
from lit_dreambooth.doctor import duration
from lit_dreambooth.doctor.speed import Findings, Hardware, Speed
from lit_dreambooth.doctor.split_speed import SplitSpeed
from lit_dreambooth.errors import Fixable, UserError
from lit_dreambooth.job import monitors
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.parallel import strategy_names
from lit_dreambooth.parallel.stages import WHY_NO_UNET
from lit_dreambooth.parallel.sync import link
from lit_dreambooth.parallel.sync.cost import TOLERATED_SHARE, Link
from lit_dreambooth.parallel.traits import traits_of
from lit_dreambooth.planning import advice, choosing, graphs, splitting
from lit_dreambooth.planning.memory import Footprint, Placement, host_capacity
from lit_dreambooth.run import checkpoint
from lit_dreambooth.system import gpu
from lit_dreambooth.system.console import memory_size
from lit_dreambooth.weights.hub import Unreachable

EVERYTHING = ("output", "data", "images", "batch")
"""`data` is the names of the files, and `images` their sizes and captions."""


class Doctor:
    """Where the job has several ranks, call `examine` on each."""

    placement: Placement

    def __init__(
        self, trainer: RunTrainer, meant: Hardware, problems: list[str], looks_at: Collection[str] = EVERYTHING
    ) -> None:
        self.trainer = trainer
        self.meant = meant
        self.problems = problems
        self.looks_at = looks_at
        self.notes: list[str] = []
        self.repairs: list[str] = []
        """Each of these flags may mend the first thing that keeps the job from running. The best comes first."""
        self.speed_ups: list[str] = []
        self.step_seconds = meant.step_seconds
        """One device computes so long for its share of a step, as given, measured or modelled."""

    @property
    def lacks_images(self) -> bool:
        return not (self.trainer.data.instance_data or self.trainer.data.subjects)

    @property
    def host_memory(self) -> int | None:
        """A host that is not at hand is taken to be large enough, unless its size is given."""
        return self.meant.host_memory or (host_capacity() if self.meant.at_hand else None)

    def _passes(self, check: Callable[[], object]) -> bool:
        try:
            check()
        except UserError as error:
            self.problems.append(str(error))
            if isinstance(error, Fixable) and not self.repairs:
                self.repairs += error.fixes
            return False
        return True

    def _check_model(self) -> None:
        model = self.trainer.module
        try:
            preflight.check_model(self.trainer)
        except Unreachable:
            if model.spec.may_outline:
                raise
            model.spec.may_outline = True
            preflight.check_model(self.trainer)
        if model.spec.is_outline:
            self.notes.append(f"{model.base} is not on this machine, so it is sized from our copy of its configs.")

    def _check_validation(self) -> None:
        try:
            preflight.check_validation(self.trainer)
        except Unreachable:
            if not self.trainer.module.spec.is_outline:
                raise
            self.notes.append("The validation's encoders are not on this machine, and were not checked.")

    def _check_data(self) -> bool:
        if "data" not in self.looks_at:
            return False
        if self.lacks_images and not self.meant.at_hand and "images" in self.looks_at:
            self.notes.append("No images are named, so the job is sized for square ones with long captions.")
            return False
        return self._passes(self.trainer.data.check)

    def examine(self, with_speed: bool = True) -> Findings:
        trainer = self.trainer
        meant = self.meant
        found: Findings = {"devices": self._devices()}
        is_resumed = False
        has_work_for_all = True
        if "output" in self.looks_at:
            is_writable = self._passes(lambda: preflight.check_output(trainer))
            found["output"] = {"location": trainer.run.name, "writable": is_writable}
            is_resumed = is_writable and bool(checkpoint.steps(trainer.run))
        has_data = self._check_data()
        if self._passes(self._check_model):
            self._passes(lambda: preflight.check_strategy(trainer, meant.devices // meant.nodes))
            if "batch" in self.looks_at:
                self._passes(lambda: preflight.check_split(trainer, meant.devices, meant.nodes))
            trainer.sizing.split = splitting.size_for(trainer.sizing, meant.devices, meant.nodes)
            found["devices"]["context_parallel_size"] = trainer.sizing.split
            if "batch" in self.looks_at and not is_resumed:
                has_work_for_all = self._passes(lambda: preflight.check_batch(trainer, meant.devices, meant.nodes))
            if "data" in self.looks_at:
                self._passes(self._check_validation)
            self._passes(lambda: monitors.check(trainer))
            family = trainer.module.family
            found["model"] = {"base": trainer.module.base, "family": family.name}
            size = trainer.module.model.square
            if has_data and "images" in self.looks_at and self._passes(trainer.index_alone):
                size = trainer.data.largest_bucket
                cache = trainer.data.cache_bytes(trainer.module.model.frozen, trainer.max_steps)
                found["data"] = {"summary": trainer.data.summary(), "cache_bytes": cache}
                self.notes += trainer.data.warnings()
            found["plan"] = self._plan(size)
            footprint = trainer.sizing.footprint(meant.kind, size=size)
            placement = trainer.sizing.placement(meant.devices, meant.nodes)
            found["memory"], self.placement = self._memory(footprint, placement, size)
            if with_speed and has_work_for_all:
                links = self._links()
                slowest = meant.link or min(links.values(), key=lambda link: link.bytes_per_second, default=None)
                if trainer.sizing.split > 1:
                    found["speed"] = self._split_speed(footprint, size, links, slowest, is_resumed)
                else:
                    found["speed"] = self._speed(footprint, self.placement, size, slowest)
                found["links"] = {name: vars(link) for name, link in links.items()}
        return found | {"notes": self.notes, "problems": self.problems}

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
            if model.spec.keys_to_plan:
                self.notes.append("To see what `auto` takes for the memory keys, give --device_memory.")
            return None
        if not model.spec.keys_to_plan and not model.spec.memory_plan.in_use():
            return None
        room = meant.room(meant.memory, self.host_memory)
        choice = choosing.Chooser(self.trainer.sizing, room, size).choose()
        model.spec.follow(choice.plan)
        if (choice.plan.offload_blocks or choice.plan.modulations_ahead) and not self.host_memory:
            self.notes.append("That RAM is taken to be there. For the plan with less, give --host_memory.")
        lines = choice.lines(model.spec.keys_to_plan or list(choice.plan.in_use()))
        return {**asdict(choice.plan), "host_bytes": choice.host_bytes, "lines": lines}

    def _memory(self, footprint: Footprint, placement: Placement, size: tuple[int, int]) -> tuple[Findings, Placement]:
        trainer = self.trainer
        memory = self.meant.memory
        if memory and trainer.data.micro_batch_size is None and not placement.steps_in_backward:
            placement = replace(placement, micro_batch_size=footprint.largest_pass(placement, memory))
        labels = [placement.strategy]
        if placement.devices > 1:
            unsuited = ["tensor_parallel"]
            if trainer.sizing.split > 1 or trainer.sizing.pipelining.why_not():
                unsuited.append("pipeline")
            labels += [name for name in strategy_names.NAMES if name not in unsuited]
            labels = [
                name for name in labels if not traits_of(name).hybrid or self.meant.nodes > 1 or name == labels[0]
            ]
        placements = {name: replace(placement, strategy=name) for name in labels}
        peaks = {
            name: footprint.peak_on(one, memory) if memory else footprint.peak(one) for name, one in placements.items()
        }
        on_host = {name: choosing.host_bytes(footprint, one) for name, one in placements.items()}
        fits = peaks[placement.strategy] <= memory if memory else None
        fixes = []
        if memory and not fits:
            fixes = self._within_host(
                trainer.sizing.memory_fixes(footprint, placement, memory, size), footprint, placement
            )
            self.repairs = self.repairs or [flags for flags, _ in fixes]
        records = graphs.would_record(trainer.module.model, footprint, placement, memory)
        if self._is_beyond_host(on_host[placement.strategy]):
            cause, fix = "model.offload_blocks", "Lower that, or set model.quantize to auto"
            if placement.modulates_ahead and not placement.offloaded:
                cause, fix = "model.modulations_ahead", "Set that to auto"
            elif not placement.offloaded:
                cause, fix = (
                    placement.strategy if placement.traits.offloads else f"sync: {placement.sync}",
                    "Use more RAM, or a LoRA",
                )
            self.problems.append(
                f"There is too little RAM for {cause}, which takes about "
                f"{memory_size(on_host[placement.strategy])}. {fix}."
            )
            fits = False
        if find_spec("deepspeed") is None and placement.devices > 1:
            self.notes.append("The deepspeed strategies need the deepspeed extra.")
        found = {
            "strategy": placement.strategy,
            "micro_batch_size": min(placement.micro_batch_size, placement.images),
            "peak_bytes": peaks[placement.strategy],
            "graph_bytes": footprint.graph_bytes(placement) if records else 0,
            "host_bytes": on_host[placement.strategy],
            "fits": fits,
            "by_strategy": peaks,
            "host_bytes_by_strategy": {name: size for name, size in on_host.items() if size},
            "fixes": [{"settings": flags, "peak_bytes": peak} for flags, peak in fixes],
        }
        return found, placement

    def _is_beyond_host(self, size: int) -> bool:
        return self.host_memory is not None and size > choosing.HOST_SHARE * self.host_memory

    def _within_host(
        self, fixes: list[tuple[str, int]], footprint: Footprint, placement: Placement
    ) -> list[tuple[str, int]]:
        """Says what fsdp_offload takes of the host, and leaves it out where that is too much."""
        offloading = [fix for fix in fixes if "fsdp_offload" in fix[0] and "lora_rank" not in fix[0]]
        size = choosing.host_bytes(footprint, replace(placement, strategy="fsdp_offload"))
        if offloading and size:
            verdict = ", which is too much for this one" if self._is_beyond_host(size) else ""
            self.notes.append(f"fsdp_offload would take about {memory_size(size)} of each node's RAM{verdict}.")
        return [fix for fix in fixes if fix not in offloading or not self._is_beyond_host(size)]

    def _complete(self, speed: Speed, found: Findings | None) -> None:
        """Adds the whole run's time, and the lines of the fixes."""
        trainer = self.trainer
        self.notes += speed.notes
        if not found:
            return
        self.step_seconds = found["compute_seconds"]
        if "seconds_per_step" in found and trainer.max_steps > 0:
            image_seconds = 1 / found["one_device_images_per_second"]
            found["seconds_by_activity"] = duration.seconds_by_activity(
                trainer, found["seconds_per_step"], image_seconds, self.meant.devices, self.meant.kind != "cpu"
            )
            found["total_seconds"] = sum(found["seconds_by_activity"].values())
        if "pays" in found:
            now = found["images_per_second"]
            found["fixes"] = [{"settings": fix.flags, "line": fix.line(now)} for fix in speed.fixes]

    def _split_speed(
        self,
        footprint: Footprint,
        size: tuple[int, int],
        links: dict[str, Link],
        slowest: Link | None,
        is_resumed: bool,
    ) -> Findings | None:
        trainer = self.trainer
        meant = self.meant
        tokens_link = slowest
        if meant.nodes > 1 and not meant.devices // meant.nodes % trainer.sizing.split:
            tokens_link = links.get("inside a node", meant.card.link if meant.card else slowest)
        speed = SplitSpeed(trainer, meant, footprint, size, is_sound=not self.problems)
        found = speed.examine_split(self.placement, tokens_link, slowest)
        self._complete(speed, found)
        # Processes on one CPU have no link between them.
        has_link = meant.kind != "cpu" or meant.nodes > 1 or meant.link
        is_chosen = not (trainer.settings.context_parallel_size or is_resumed)
        if speed.price and tokens_link and speed.price.is_slower and has_link and is_chosen:
            refusal = speed.price.refusal(tokens_link)
            self.problems.append(str(refusal))
            self.repairs = self.repairs or list(refusal.fixes)
        elif found and found.get("images_per_second", math.inf) < found["one_device_images_per_second"]:
            self.speed_ups += [fix.flags for fix in speed.fixes if fix.exact]
        return found

    def _speed(
        self, footprint: Footprint, placement: Placement, size: tuple[int, int], slowest: Link | None
    ) -> Findings | None:
        trainer = self.trainer
        speed = Speed(trainer, self.meant, footprint, size, is_sound=not self.problems)
        found = speed.examine(placement, slowest)
        self._complete(speed, found)
        if not found:
            return None
        if "pays" not in found:
            return found
        if found["communication_share"] > TOLERATED_SHARE and trainer.module.family.denoiser == "unet":
            self.notes.append(f"trainer.strategy: pipeline would not help. {WHY_NO_UNET}")
        exact_and_faster = [fix for fix in speed.fixes if fix.flags.startswith("--trainer.strategy pipeline")]
        paying = advice.PAYING_EFFICIENCY * self.meant.devices * found["one_device_images_per_second"]
        may_compress = not trainer.parallel.shards_optimizer and trainer.settings.sync != "auto"
        if exact_and_faster and exact_and_faster[0].images_per_second >= paying:
            self.speed_ups.append(exact_and_faster[0].flags)
        if may_compress and found["communication_share"] > TOLERATED_SHARE:
            self.speed_ups.append("--sync auto")
        if not found["pays"]:
            # Another batch or a LoRA is another job, so what only changes the devices or the exchange comes first.
            fixes = sorted(speed.fixes, key=lambda fix: fix.flags.startswith(("--model.", "--data.")))
            self.speed_ups += [fix.flags for fix in fixes]
        return found

    def _links(self) -> dict[str, Link]:
        strategy = self.trainer.parallel
        meant = self.meant
        if meant.card and not meant.link and meant.devices > 1 and meant.nodes == 1:
            return {"usual for this GPU": meant.card.link}
        if meant.link or strategy.ranks.size == 1:
            return {"given": meant.link} if meant.link else {}
        ranks = strategy.ranks
        device = strategy.root_device
        on_node = meant.devices // meant.nodes
        links = {"between nodes" if meant.nodes > 1 else "inside the node": link.measure(ranks, device)}
        if meant.nodes > 1 and on_node > 1:
            links["inside a node"] = link.measure(ranks, device, group=dist.new_subgroups(on_node)[0])
        return links
