"""Which settings make a run faster, or make it fit. `fit` and `doctor` give the same advice."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lit_dreambooth.parallel.cost import TOLERATED_SHARE, Link, Sync, Workload
from lit_dreambooth.process.console import gigabytes
from lit_dreambooth.sizing.memory import Footprint, Placement

PAYING_EFFICIENCY = 0.7
"""Added devices pay when the run is at least this share of their number times as fast as on one."""
LORA_RANK = 16
USABLE_SHARE = 0.95


@dataclass(frozen=True)
class Fix:
    flags: str
    images_per_second: float
    exact: bool
    note: str = ""

    def helps(self, now: float) -> bool:
        return self.images_per_second > 1.05 * now

    def line(self, now: float) -> str:
        gain = f"{self.images_per_second:.3g} images/s ({self.images_per_second / now:.1f} times as fast)"
        return f"{self.flags}: about {gain}{self.note}"


def speed_fixes(
    work: Workload,
    link: Link,
    *,
    images: int,
    batch: int,
    nodes: int,
    one_device: float,
    lora_shapes: list[tuple[int, ...]] | None,
    can_sync: bool,
) -> list[Fix]:
    """The exact ones first. `images` are a step's, and `one_device` is the images/s of one device alone."""
    exact, fixes = Sync(), []
    if lora_shapes:
        rate = images / replace(work, shapes=lora_shapes).step_seconds(exact, link)
        fixes.append(Fix(f"--model.lora_rank {LORA_RANK}", rate, True, "; trains a LoRA, not all weights"))
    factor = next((2**n for n in range(1, 4) if work.times(2**n).share(exact, link) <= TOLERATED_SHARE), 16)
    rate = factor * images / work.times(factor).step_seconds(exact, link)
    fixes.append(Fix(f"--data.global_batch_size {factor * batch}", rate, True, f"; with 1/{factor} of the steps"))
    if nodes > 1:
        on_node = work.devices // nodes
        note = "; if the links inside the node are fast" * (on_node > 1)
        fixes.append(Fix("--trainer.num_nodes 1", one_device * on_node, True, note))
    else:
        fixes.append(Fix("--trainer.devices 1", one_device, True))
    for sync in work.modes(link)[1:]:
        flags = sync.flags if can_sync else f"--trainer.strategy ddp {sync.flags}"
        note = "; the result then depends on the number of devices"
        fixes.append(Fix(flags, images / work.step_seconds(sync, link), False, note))
    return sorted(fixes, key=lambda fix: (not fix.exact, -fix.images_per_second))


def _leaner(placement: Placement, optimizer_bytes: float) -> Iterator[tuple[str, Placement]]:
    """Ever leaner settings, each building on those before. The ones that keep the result come first."""
    flags = []
    if min(placement.micro_batch_size, placement.images) > 1:
        flags.append("--data.micro_batch_size 1")
        yield " ".join(flags), (placement := replace(placement, micro_batch_size=1))
    if not placement.checkpointing:
        flags.append("--model.gradient_checkpointing true")
        yield " ".join(flags), (placement := replace(placement, checkpointing=True))
    exact = " --sync exact" * (placement.sync != "exact")
    if placement.devices > 1 and placement.strategy != "fsdp":
        yield " ".join([*flags, f"--trainer.strategy fsdp{exact}"]), replace(placement, strategy="fsdp", sync="exact")
    if optimizer_bytes > 2.1:
        whole = "ddp" if placement.devices > 1 else "one device"
        back = [f"--trainer.strategy {'ddp' if placement.devices > 1 else 'auto'}"] * (placement.strategy != whole)
        lean = replace(placement, strategy=whole, state_bytes=placement.state_bytes - optimizer_bytes + 2.1)
        yield " ".join([*flags, *back, "--model.optimizer adamw8bit"]), lean
    if placement.strategy != "fsdp_offload":
        offloaded = replace(placement, strategy="fsdp_offload", sync="exact")
        yield " ".join([*flags, f"--trainer.strategy fsdp_offload{exact}"]), offloaded


def memory_fixes(
    footprint: Footprint, lora: Footprint | None, placement: Placement, optimizer_bytes: float, memory: int
) -> list[tuple[str, int]]:
    """Flags that are predicted to fit, each with its peak. `lora` is the footprint if a LoRA were trained."""
    options = [(flags, footprint.peak(leaner)) for flags, leaner in _leaner(placement, optimizer_bytes)]
    fitting = [option for option in options if option[1] <= USABLE_SHARE * memory][:3]
    if lora:
        plain = [("", placement), *_leaner(placement, 0)]
        with_lora = [(f"--model.lora_rank {LORA_RANK} {flags}".strip(), lora.peak(leaner)) for flags, leaner in plain]
        fitting += [option for option in with_lora if option[1] <= USABLE_SHARE * memory][:1]
    return fitting


def memory_lines(fixes: list[tuple[str, int]]) -> list[str]:
    lines = [f"{flags}: about {gigabytes(peak)}" for flags, peak in fixes]
    return lines or ["No setting is predicted to fit. Lower data.resolution, or use more or larger devices."]


def too_few_images(images: int, batch: int, devices: int, steps: int | None, rate: float, scales_rate: bool) -> str:
    new_batch = math.ceil(devices / (images // batch))
    flags = f"--data.global_batch_size {new_batch}"
    if steps:
        flags += f" --trainer.max_steps {math.ceil(steps * batch / new_batch)}"
    flags += f" --model.learning_rate {rate * (math.sqrt(new_batch / batch) if scales_rate else 1):.3g}"
    return (
        f"A step has {images} image{'s' * (images > 1)}, too few for {devices} devices. To see as many images in all, "
        f"use {flags}; or use at most {images} device{'s' * (images > 1)}."
    )
