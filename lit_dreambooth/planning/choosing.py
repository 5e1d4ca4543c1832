"""Chooses the memory keys that are `auto`: the fastest settings that fit, and those that keep the model first."""

import bisect
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from lit_dreambooth.errors import UserError
from lit_dreambooth.model.memory_plan import LOSSY_KEYS, UNASKED_KEYS, MemoryPlan
from lit_dreambooth.model.memory_rules import why_not
from lit_dreambooth.model.transforms.eight_bit import can_multiply
from lit_dreambooth.parallel.pipeline import Pipeline
from lit_dreambooth.planning import advice, cards, pace
from lit_dreambooth.planning.cards import Card
from lit_dreambooth.planning.memory import USABLE_SHARE, Footprint, Placement, host_capacity
from lit_dreambooth.planning.pace import LINK_BYTES_PER_SECOND
from lit_dreambooth.planning.planner import Sizing
from lit_dreambooth.system import gpu
from lit_dreambooth.system.console import gigabytes, memory_size

HOST_RESERVED_BYTES = 4 * 10**9
"""Each process takes this much of the host beside what it offloads: its libraries, its data and a block in transit."""
HOST_SHARE = 0.85
"""Pinned memory cannot be swapped out, so the rest of the host is left to the system and other programs."""
NOTABLY_TAKEN_BYTES = 500 << 20
SHARES = (False, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, True)
LOSSY_VALUES = {"quantize": ("int8", "nf4"), "weights_dtype": ("bf16",)}
"""They stand in the order of what they cost the model. fp8 is as large as int8, and less exact."""
FORWARD_SHARE = {"lora": 1 / 2, "full": 1 / 3}
"""The forward pass is this much of a pass's arithmetic, since a frozen weight needs no gradient."""


def host_bytes(footprint: Footprint, placement: Placement) -> int:
    """A node's processes take this much of its memory, if they keep any part of the model there."""
    each = footprint.host_bytes(placement)
    return placement.devices_per_node * (each + HOST_RESERVED_BYTES) if each else 0


def _setting(key: str, value: object) -> str:
    return f"model.{key} {value if isinstance(value, str) else json.dumps(value)}"


@dataclass(frozen=True)
class Room:
    """The hardware that is planned for."""

    device_type: str
    device_bytes: int
    host_bytes: float
    """It is infinite for a host that is taken to be large enough."""
    devices: int = 1
    nodes: int = 1
    card: Card | None = None
    """Plans are priced for this GPU, or else for a usual one."""
    compiles_int8: bool = True
    """It can multiply in int8, and has a compiler without which that would be slower."""


@dataclass(frozen=True)
class Choice:
    plan: MemoryPlan
    footprint: Footprint
    placement: Placement
    room: Room

    @property
    def peak(self) -> int:
        return self.footprint.peak_on(self.placement, self.room.device_bytes)

    @property
    def host_bytes(self) -> int:
        return host_bytes(self.footprint, self.placement)

    @property
    def fits_host(self) -> bool:
        """Only offloaded blocks and modulations are the planner's to change."""
        waits = self.plan.offload_blocks or self.plan.modulations_ahead
        return not waits or self.host_bytes <= HOST_SHARE * self.room.host_bytes

    @property
    def fits(self) -> bool:
        return self.fits_host and self.peak <= self.room.device_bytes

    @property
    def leaves_room(self) -> bool:
        return self.fits_host and self.peak <= USABLE_SHARE * self.room.device_bytes

    def costs(self) -> list[str]:
        """Says what each setting costs in speed or in precision. All of it is arithmetic, and none is timed."""
        plan = self.plan
        said = []
        ram = "RAM" if math.isinf(self.room.host_bytes) else f"the {memory_size(self.room.host_bytes)} of RAM"
        if plan.gradient_checkpointing:
            more = plan.gradient_checkpointing * FORWARD_SHARE["lora" if self.footprint.waiting_bytes else "full"]
            said.append(f"Checkpointing adds up to {more:.0%} to a pass's arithmetic.")
        if plan.offload_blocks:
            copied = 2 * self.footprint.offloaded_bytes(self.placement)
            said.append(
                f"Block swapping takes about {memory_size(self.host_bytes)} of {ram}. "
                f"It copies {gigabytes(copied)} beside each pass, so a pass takes at least "
                f"{copied / LINK_BYTES_PER_SECOND:.1f} s at {gigabytes(LINK_BYTES_PER_SECOND)}/s."
            )
        elif plan.modulations_ahead:
            said.append(f"With the modulations' weights, the run takes about {memory_size(self.host_bytes)} of {ram}.")
        lossy = [_setting(key, value) for key, value in plan.in_use().items() if key in LOSSY_KEYS]
        return said + [f"{setting} changes the model a little, and a resume keeps it." for setting in lossy]

    def lines(self, keys: list[str]) -> list[str]:
        """Says what was chosen for those keys, and what it costs."""
        values = {key: getattr(self.plan, key) for key in keys}
        shown = [_setting(key, value) for key, value in values.items() if value or key not in UNASKED_KEYS]
        size = f"about {memory_size(self.peak)} of the device's {memory_size(self.room.device_bytes)}"
        return [f"Plan:     {', '.join(shown) or 'as given'}: {size}", *(f"          {one}" for one in self.costs())]


class Chooser:
    def __init__(self, sizing: Sizing, room: Room, size: tuple[int, int] | None = None) -> None:
        self._sizing = sizing
        self._model = sizing.model
        self._room = room
        self._size = size
        self._given = self._model.spec.unplanned
        self._open = self._model.spec.keys_to_plan

    def _values(self, key: str, leaner: tuple[Any, ...]) -> list[Any]:
        """Gives the values that a key may take, the fastest first."""
        allowed = [
            one for one in leaner if key in self._open and not why_not(self._model, key, one, self._room.devices)
        ]
        return [getattr(self._given, key), *allowed]

    def _levels(self) -> Iterator[MemoryPlan]:
        """Yields the settings that are taken only where no plan fits without them, the least harmful first."""
        parallel = self._model.parallel
        splits_model = isinstance(parallel, Pipeline) or parallel.tp_size(self._room.devices // self._room.nodes) != 1
        quantized = self._values("quantize", () if splits_model else LOSSY_VALUES["quantize"])
        if self._given.quantized_matmul and "quantize" in self._open:
            quantized = ["int8"]
        dtypes = self._values("weights_dtype", LOSSY_VALUES["weights_dtype"])
        in_backward = self._values("step_in_backward", (True,))
        for quantize, dtype, steps in itertools.product(quantized, dtypes, in_backward):
            plan = replace(self._given, quantize=quantize, weights_dtype=dtype, step_in_backward=steps)
            gains = self._room.device_type != "cpu" and self._room.compiles_int8 and self._sizing.may_compile
            if quantize == "int8" and gains:
                plan = replace(plan, quantized_matmul=self._values("quantized_matmul", (True,))[-1])
            yield plan

    def _with_fewest_offloaded(self, plan: MemoryPlan) -> Choice:
        """Gives the plan with the fewest blocks that leave room on the device, or with as many as the host takes."""
        blocks = 0 if self._room.device_type == "cpu" else len(self._footprint(plan).waiting_bytes)
        counts = self._values("offload_blocks", tuple(range(1, blocks + 1)))

        def is_enough(count: int) -> bool:
            choice = self.price(replace(plan, offload_blocks=count))
            return not choice.fits_host or choice.peak <= USABLE_SHARE * self._room.device_bytes

        place = min(bisect.bisect_left(counts, True, key=is_enough), len(counts) - 1)
        choice = self.price(replace(plan, offload_blocks=counts[place]))
        return choice if choice.fits_host or not place else self.price(replace(plan, offload_blocks=counts[place - 1]))

    def _choices(self, level: MemoryPlan) -> Iterator[Choice]:
        """Yields the plans that give that level's model, the plainest first."""
        yield self.price(level)
        shares = self._values("gradient_checkpointing", SHARES[1:])
        if self._model.family.denoiser == "unet":  # Its step waits for the host, so copies never hide.
            yield from (self.price(replace(level, gradient_checkpointing=share)) for share in shares[1:])
            yield self._with_fewest_offloaded(replace(level, gradient_checkpointing=shares[-1]))
            return
        ahead = self._values("modulations_ahead", () if self._room.device_type == "cpu" else (True,))
        for is_ahead, share, keeps in itertools.product(ahead, shares, self._values("keep_attention", (True,))):
            if share or keeps == level.keep_attention:
                plan = replace(level, modulations_ahead=is_ahead, gradient_checkpointing=share, keep_attention=keeps)
                yield self._with_fewest_offloaded(plan)

    def _seconds(self, choice: Choice) -> float:
        return pace.image_seconds(choice.footprint, choice.placement, choice.plan, self._room.card or cards.of_name(""))

    def _footprint(self, plan: MemoryPlan) -> Footprint:
        return self._sizing.footprint(self._room.device_type, self._size, plan=plan)

    def price(self, plan: MemoryPlan) -> Choice:
        """Takes as many images in a pass as fit, unless the config says how many."""
        footprint = self._footprint(plan)
        placement = self._sizing.placement(self._room.devices, self._room.nodes, plan)
        if self._sizing.data.micro_batch_size is None and plan.step_in_backward:
            placement = replace(placement, micro_batch_size=placement.images)
        elif self._sizing.data.micro_batch_size is None:
            placement = replace(placement, micro_batch_size=footprint.largest_pass(placement, self._room.device_bytes))
        return Choice(plan, footprint, placement, self._room)

    def choose(self) -> Choice:
        """Where nothing fits, it gives what comes nearest."""
        tried: list[Choice] = []
        for level in self._levels():
            plainest = self.price(level)
            if plainest.leaves_room and not level.gradient_checkpointing:
                return plainest
            choices = list(self._choices(level))
            if roomy := [choice for choice in choices if choice.leaves_room]:
                return min(roomy, key=self._seconds)
            tried += sorted(choices, key=lambda choice: choice.peak)
        nearest = min(tried, key=lambda choice: (not choice.fits_host, choice.peak))
        return next((choice for choice in tried if choice.fits), nearest)


def _asked_keys(sizing: Sizing) -> list[str]:
    return [key for key in sizing.model.spec.keys_to_plan if key not in UNASKED_KEYS]


def _refusal(sizing: Sizing, nearest: Choice) -> UserError:
    room = nearest.room
    device = sizing.model.parallel.root_device
    taken = gpu.total_memory(device) - sizing.device_memory if gpu.is_gpu(device) else 0
    others = f" Other programs hold {memory_size(taken)} more: close them." if taken >= NOTABLY_TAKEN_BYTES else ""
    open_keys = ", ".join(f"model.{key}" for key in _asked_keys(sizing))
    cause = (
        f"This run does not fit. With the leanest settings that {memory_size(room.host_bytes)} of RAM allow, it needs "
        f"about {memory_size(nearest.peak)} of the device, which has {memory_size(room.device_bytes)} free.{others} "
        f"To try all the same, give values in place of `auto` for {open_keys}."
    )
    fixes = sizing.memory_fixes(nearest.footprint, nearest.placement, room.device_bytes) if nearest.fits_host else []
    on_gpu_alone = [fix for fix in fixes if "offload_blocks" not in fix[0]]  # The host has no room for more blocks.
    return UserError("\n  ".join([cause, *advice.memory_lines(on_gpu_alone)]))


def for_training(sizing: Sizing) -> Choice:
    """Plans for the smallest of the job's devices and hosts. Call it on all ranks."""
    trainer = sizing.model.trainer
    parallel = sizing.model.parallel
    device = parallel.root_device
    is_gpu = gpu.is_gpu(device)
    own = (sizing.device_memory, host_capacity(), can_multiply("int8", device) and find_spec("triton") is not None)
    device_bytes, host_bytes, compiles_int8 = map(min, zip(*parallel.ranks.share(own), strict=True))
    card = parallel.ranks.share(cards.of_name(gpu.backend().get_device_name(device)) if is_gpu else None)[0]
    kind = "cuda" if is_gpu else "cpu"
    room = Room(kind, device_bytes, host_bytes, trainer.world_size, trainer.num_nodes, card, compiles_int8)
    chooser = Chooser(sizing, room)
    if parallel.root_device.type == "xla":  # A TPU's memory is not modelled.
        return chooser.price(replace(sizing.model.spec.unplanned, gradient_checkpointing=True))
    choice = chooser.choose()
    if not choice.fits and _asked_keys(sizing):
        raise _refusal(sizing, choice)
    return choice


def _blocks_for_sampling(sizing: Sizing, modulates_ahead: bool) -> int:
    """Gives the fewest blocks that must wait on the host where a model only samples."""
    model = sizing.model
    device = model.parallel.root_device
    if not gpu.is_gpu(device) or why_not(model, "offload_blocks", 1, devices=1):
        return 0
    room = Room("cuda", gpu.usable_memory(device), host_capacity())
    footprint = sizing.footprint(room.device_type, model.square)
    # Sampling with guidance holds no more than one image's checkpointed pass.
    alone = Placement("one device", 1, 1, images=1, micro_batch_size=1, state_bytes=0, checkpointing=True)
    alone = replace(alone, modulates_ahead=modulates_ahead)
    most = len(footprint.waiting_bytes)
    peaks = (footprint.peak_on(replace(alone, offloaded=count), room.device_bytes) for count in range(most))
    return next((count for count, peak in enumerate(peaks) if peak <= USABLE_SHARE * room.device_bytes), most)


def plan_sampling(sizing: Sizing) -> None:
    """Chooses what waits on the host, where that is `auto`, for a model that only samples."""
    model = sizing.model
    spec = model.spec
    gpu.cap_allocator(model.parallel.root_device)
    is_ahead = spec.memory_plan.modulations_ahead
    if is_ahead and (reason := why_not(model, "modulations_ahead", True, devices=1)):
        raise UserError(reason)
    if "offload_blocks" not in spec.keys_to_plan:
        return
    blocks = _blocks_for_sampling(sizing, is_ahead)
    if blocks and "modulations_ahead" in spec.keys_to_plan and not why_not(model, "modulations_ahead", True, devices=1):
        is_ahead = True
        blocks = _blocks_for_sampling(sizing, is_ahead)
    spec.follow(replace(spec.memory_plan, offload_blocks=blocks, modulations_ahead=is_ahead))
