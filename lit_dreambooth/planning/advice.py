"""Which settings make a run faster, or make it fit. `fit` and `doctor` give the same advice."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lit_dreambooth.parallel.sync.cost import TOLERATED_SHARE, Link, Sync, Workload
from lit_dreambooth.planning.memory import USABLE_SHARE, Footprint, Placement
from lit_dreambooth.system.console import memory_size

PAYING_EFFICIENCY = 0.7
"""Added devices pay when the run is at least this share of their number times as fast as on one."""
LORA_RANK = 16
_WORTHWHILE_GAIN = 1.05
_BATCH_FACTORS = (2, 4, 8, 16)
_ADAMW_8BIT_BYTES = 2.1
_MEMORY_FIXES_SHOWN = 3


@dataclass(frozen=True)
class Fix:
    flags: str
    images_per_second: float
    exact: bool
    note: str = ""

    def helps(self, now: float) -> bool:
        return self.images_per_second > _WORTHWHILE_GAIN * now

    def line(self, now: float) -> str:
        gain = f"{self.images_per_second:.3g} images/s ({self.images_per_second / now:.1f} times as fast)"
        return f"{self.flags}: about {gain}{self.note}"


def _batch_factor(work: Workload, link: Link) -> int:
    """Returns the least factor on the batch that makes an exact exchange tolerable, or else the largest."""
    for factor in _BATCH_FACTORS:
        if work.times(factor).share(Sync(), link) <= TOLERATED_SHARE:
            return factor
    return _BATCH_FACTORS[-1]


def speed_fixes(
    work: Workload,
    link: Link,
    *,
    images: int,
    batch: int,
    steps: int,
    nodes: int,
    one_device: float,
    lora_shapes: list[tuple[int, ...]] | None,
    can_sync: bool,
) -> list[Fix]:
    """Returns the fixes, the exact ones first. `images` are a step's, and `one_device` is one device's images/s."""
    exact = Sync()
    fixes = []
    if lora_shapes:
        rate = images / replace(work, shapes=lora_shapes).step_seconds(exact, link)
        note = "; trains a LoRA, not all weights"
        fixes.append(Fix(f"--model.lora_rank {LORA_RANK}", rate, exact=True, note=note))
    factor = _batch_factor(work, link)
    rate = factor * images / work.times(factor).step_seconds(exact, link)
    flags = f"--data.global_batch_size {factor * batch}"
    if steps > 0:  # A run that counts epochs sees as many images by itself.
        flags += f" --trainer.max_steps {math.ceil(steps / factor)}"
    fixes.append(Fix(flags, rate, exact=True, note="; it sees as many images"))
    if nodes > 1:
        on_node = work.devices // nodes
        note = "; if the links inside the node are fast" if on_node > 1 else ""
        fixes.append(Fix("--trainer.num_nodes 1", one_device * on_node, exact=True, note=note))
    else:
        fixes.append(Fix("--trainer.devices 1", one_device, exact=True))
    for sync in work.modes(link)[1:]:
        flags = sync.flags if can_sync else f"--trainer.strategy ddp {sync.flags}"
        note = "; the result then depends on the number of devices"
        fixes.append(Fix(flags, images / work.step_seconds(sync, link), exact=False, note=note))
    return sorted(fixes, key=lambda fix: (not fix.exact, -fix.images_per_second))


def _leaner(placement: Placement, optimizer_bytes: float) -> Iterator[tuple[str, Placement]]:
    """Yields ever leaner settings, each building on those before. The ones that keep the result come first."""
    flags = []
    if min(placement.micro_batch_size, placement.images) > 1:
        flags.append("--data.micro_batch_size 1")
        placement = replace(placement, micro_batch_size=1)
        yield " ".join(flags), placement
    if placement.checkpointing < 1:
        flags.append("--model.gradient_checkpointing true")
        placement = replace(placement, checkpointing=True)
        yield " ".join(flags), placement
    exact = "" if placement.sync == "exact" else " --sync exact"
    if placement.offloaded or placement.steps_in_backward or placement.modulates_ahead:  # None works with shards.
        return
    if placement.devices > 1 and placement.strategy != "fsdp":
        yield " ".join([*flags, f"--trainer.strategy fsdp{exact}"]), replace(placement, strategy="fsdp", sync="exact")
    if optimizer_bytes > _ADAMW_8BIT_BYTES:
        # The 8-bit optimizer cannot be sharded, so every device must hold the whole model.
        unsharded = "ddp" if placement.devices > 1 else "one device"
        changes = list(flags)
        if placement.strategy != unsharded:
            changes.append("--trainer.strategy ddp" if placement.devices > 1 else "--trainer.strategy auto")
        changes.append("--model.optimizer adamw8bit")
        state_bytes = placement.state_bytes - optimizer_bytes + _ADAMW_8BIT_BYTES
        yield " ".join(changes), replace(placement, strategy=unsharded, state_bytes=state_bytes)
    if placement.strategy != "fsdp_offload":
        offloaded = replace(placement, strategy="fsdp_offload", sync="exact")
        yield " ".join([*flags, f"--trainer.strategy fsdp_offload{exact}"]), offloaded


def _with_offloading(footprint: Footprint, placement: Placement, usable: float) -> list[tuple[str, int]]:
    """Gives the fewest blocks that must wait on the host, where smaller passes and checkpointing are not enough."""
    lean = replace(placement, micro_batch_size=1, checkpointing=True)
    if placement.traits.stage or footprint.device_type == "cpu" or footprint.peak(lean, tiled=True) <= usable:
        return []
    flags = ["--data.micro_batch_size 1"] if min(placement.micro_batch_size, placement.images) > 1 else []
    flags += ["--model.gradient_checkpointing true"] if placement.checkpointing < 1 else []
    for count in range(placement.offloaded + 1, len(footprint.waiting_bytes) + 1):
        peak = footprint.peak(replace(lean, offloaded=count), tiled=True)
        if peak <= usable:
            return [(" ".join([*flags, f"--model.offload_blocks {count}"]), peak)]
    return []


def memory_fixes(
    footprint: Footprint, lora: Footprint | None, placement: Placement, optimizer_bytes: float, memory: int
) -> list[tuple[str, int]]:
    """Returns flags that are predicted to fit, each with its peak. `lora` is the footprint if a LoRA were trained."""
    usable = USABLE_SHARE * memory
    options = [(flags, footprint.peak_on(leaner, memory)) for flags, leaner in _leaner(placement, optimizer_bytes)]
    options = _with_offloading(footprint, placement, usable) + options
    fitting = [(flags, peak) for flags, peak in options if peak <= usable][:_MEMORY_FIXES_SHOWN]
    if lora:
        for flags, leaner in [("", placement), *_leaner(placement, optimizer_bytes=0)]:
            peak = lora.peak_on(leaner, memory)
            if peak <= usable:
                fitting.append((f"--model.lora_rank {LORA_RANK} {flags}".strip(), peak))
                break
    return fitting


def memory_lines(fixes: list[tuple[str, int]]) -> list[str]:
    lines = [f"{flags}: about {memory_size(peak)}" for flags, peak in fixes]
    return lines or ["No setting is predicted to fit. Lower data.resolution, or use more or larger devices."]


def larger_batch(images: int, batch: int, devices: int, steps: int | None, rate: float, scales_rate: bool) -> str:
    """Gives the flags with which each device has an image, and the run sees as many in all.

    `images` are a step's, so they include the class images.
    """
    new_batch = math.ceil(devices / (images // batch))
    flags = f"--data.global_batch_size {new_batch}"
    if steps:
        flags += f" --trainer.max_steps {math.ceil(steps * batch / new_batch)}"
    new_rate = rate * math.sqrt(new_batch / batch) if scales_rate else rate
    return f"{flags} --model.learning_rate {new_rate:.3g}"
