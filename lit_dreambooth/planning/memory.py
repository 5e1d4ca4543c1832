"""Predicts a device's peak memory from shapes alone."""

import math
import resource
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import psutil
import torch
from torch import nn

from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.vision import VisionLanguageEncoding
from lit_dreambooth.model.frozen import TILE_CELLS, class_image_shares, vae_batch_size
from lit_dreambooth.model.layered import layers_of
from lit_dreambooth.model.network import Network
from lit_dreambooth.model.transforms import modulations, offloading
from lit_dreambooth.model.transforms.checkpointing import recomputed_count
from lit_dreambooth.optim.piecewise import PIECE_SIZE
from lit_dreambooth.parallel.stages import WEIGHT_ALLOWANCE
from lit_dreambooth.parallel.sync.cost import Sync
from lit_dreambooth.parallel.traits import Traits, traits_of
from lit_dreambooth.planning import activations
from lit_dreambooth.quality.sampling import images_at_once
from lit_dreambooth.settings import Mode
from lit_dreambooth.system import gpu
from lit_dreambooth.weights.components import build_empty, cast

# These are fitted to whole runs with five buckets on CUDA's own allocator: see tools/peak_memory.py.
WORKSPACE_BYTES = 145 << 20
"""cuBLAS's workspaces and the steps that are loaded ahead take this much of a GPU."""
WEIGHT_SLACK = 1.01
PASS_SLACK = 1.03
"""Smaller buckets cut up the blocks of the largest one."""
SPARE_BLOCKS = 0.9
"""Beside that, a pass leaves this share of its largest block's activations unused in torch's cache."""
SAMPLING_SLACK = 1.05
SAMPLING_GAP_BYTES = 200 << 20
TRIAL_COPIES = 1.75
"""The compile trial has a LoRA of its own, with gradients."""
CUDNN_SHARE = 1.0
"""A UNet is allowed this share of a checkpointed pass for cuDNN's workspaces and its small weights' gaps."""
UNET_WORKSPACE_BYTES = 45 << 20
"""It takes this much more whatever its pass."""
PROCESS_BYTES = 0.62e9
"""Python and its libraries take this much RAM."""
CPU_SLACK = 1.15
CPU_DECODER_FACTOR = 1.67
"""A CPU's convolutions also hold their operands in another layout."""
SHARDED_CPU_SLACK = {"deepspeed_stage_3": 1.9, "deepspeed": 1.45, "fsdp": 1.45}
"""Whole weights and gradients come and go between the activations, and malloc keeps the gaps. Fitted to CPU runs."""
FP32_BYTES = 4
USABLE_SHARE = 0.95
SHARE_FOR_LARGER_PASSES = 0.9
"""More images in a pass gain little, so they must leave more to spare."""
PIECE_COPIES = 3
"""A piece of the weights that is being updated has its fp32 values, its gradients and the optimizer's temporaries."""


def _count(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def _saved_bytes(waiting: Sequence[int]) -> int:
    """Blocks of those sizes free this much of a device when they wait on the host."""
    return sum(waiting) - sum(max(waiting[first :: offloading.SLOTS], default=0) for first in range(offloading.SLOTS))


def capacity(device: torch.device, ranks_on_node: int) -> int:
    """A rank may plan with this much. Of a GPU it is what other programs leave."""
    if gpu.is_gpu(device):
        return gpu.usable_memory(device)
    return host_capacity() // ranks_on_node


def _job_limit() -> int:
    """The least limit of this process's control groups, as containers and SLURM set them."""
    limits = [sys.maxsize]
    root = Path("/sys/fs/cgroup")
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.partition(":/")[2])
            for folder in (group, *group.parents):
                files = root / folder / "memory.max", root / "memory" / folder / "memory.limit_in_bytes"
                texts = [file.read_text().strip() for file in files if file.is_file()]
                limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def host_capacity() -> int:
    return min(psutil.virtual_memory().total, _job_limit())


def host_room() -> int:
    return min(psutil.virtual_memory().available, _job_limit() - psutil.Process().memory_info().rss)


def peak_so_far(device: torch.device) -> int:
    if gpu.is_gpu(device):
        return int(gpu.backend().max_memory_reserved(device))
    if (status := Path("/proc/self/status")).is_file():  # getrusage would count the process that started us.
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass(frozen=True)
class Placement:
    """The settings that decide what a device holds."""

    strategy: str
    devices: int
    devices_per_node: int
    images: int
    """That this device takes in a step."""
    micro_batch_size: int
    state_bytes: float
    """Of the optimizer and the moving average, for each trained weight."""
    checkpointing: bool | float = False
    """This is the share of the blocks that are computed again."""
    sync: Mode = "exact"
    offloaded: int = 0
    """So many blocks wait on the host."""
    steps_in_backward: bool = False
    stages: int | None = None
    """A pipeline has so many. With None it has one for each device."""
    modulates_ahead: bool = False
    keeps_attention: bool = False
    tries_compiling: bool = False

    @property
    def traits(self) -> Traits:
        return traits_of(self.strategy)

    @property
    def keeps_anchors(self) -> bool:
        """Ranks that train apart keep their last average on the host."""
        return Sync(self.sync).trains_apart


@dataclass(frozen=True)
class Footprint:
    """What a model needs, wherever it is put."""

    device_type: str
    element_bytes: int
    trained_shapes: list[tuple[int, ...]]
    frozen: int
    largest_block: int
    image_bytes: int
    checkpointed_image_bytes: int
    helper_bytes: int
    """The frozen text encoders and the VAE, which are done with before the network loads."""
    decode_bytes: int
    buffer_bytes: int
    """No strategy shards them, and a quantized base is among them."""
    block_bytes: dict[str, int] = field(default_factory=dict)
    """Each repeated block, by its path in the denoiser, keeps this much of `image_bytes`."""
    input_bytes: dict[str, int] = field(default_factory=dict)
    """It keeps this much if it is checkpointed."""
    sample_base_bytes: int = 0
    """Under a sharded strategy, `samples.base` is whole on the device while it samples."""
    waiting_bytes: tuple[int, ...] = ()
    """Each block that can wait on the host would take this much there."""
    layered_helper_bytes: int = 0
    """This much of `helper_bytes` waits on the host if any block does."""
    crossing_bytes: int = 0
    """One image's activations between two blocks take this much."""
    trained_bytes: int = FP32_BYTES
    """A trained weight takes so many bytes, and so does its gradient."""
    tile_bytes: int | None = None
    """This includes the VAE's weights, which are no longer small beside it."""
    encode_bytes: int = 0
    scoring_bytes: int = 0
    """The encoders that score take this much, once the images are decoded."""
    convolution_bytes: int = 0
    """This is allowed for cuDNN's workspaces, for each image in a pass."""
    gaps: float = 1.0
    """CUDA's allocator reserves this many times a pass's activations."""
    decoded_image_bytes: int = 1
    sampling_bytes: int = 0
    """A GPU's allocator reserves this much for the denoiser's passes of a grid."""
    attended_bytes: dict[str, int] = field(default_factory=dict)
    """A checkpointed block keeps this much more with its attention's output."""
    modulation_bytes: tuple[int, ...] = ()
    """This much of each of `waiting_bytes` is modulations."""
    modulation_row_bytes: int = 0
    product_flops: int = 0
    attention_flops: int = 0
    """An image's forward pass has this much arithmetic in its linear layers, and in its attention."""

    @classmethod
    def of(
        cls,
        family: Family,
        network: Network,
        size: tuple[int, int],
        tokens: int,
        dtype: torch.dtype,
        device_type: str,
        split: int = 1,
        references: Sequence[tuple[int, int]] = (),
        sampled_references: Sequence[tuple[int, int]] = (),
    ) -> "Footprint":
        """`network` is empty, and is used up. `split` ranks share each training image's tokens."""
        trained = [tuple(p.shape) for p in network.parameters() if p.requires_grad]
        trained_bytes = next((p.element_size() for p in network.parameters() if p.requires_grad), FP32_BYTES)
        frozen = sum(p.numel() for p in network.parameters() if not p.requires_grad)
        largest = max(map(_count, network.blocks(family.sharded_blocks)))
        denoiser = network.get_submodule(family.denoiser)
        uses_autocast = dtype.itemsize == 2 and not network.is_plain
        norms_in_fp32 = uses_autocast and device_type == "cuda"
        can_wait = network.offloadable_blocks().values() if network.lora else ()
        waiting = tuple(map(offloading.waiting_bytes, can_wait))
        modulating = [
            nn.ModuleList(map(block.get_submodule, modulations.block_layers(family, block))) for block in can_wait
        ]
        modulation_bytes = tuple(map(offloading.waiting_bytes, modulating))
        row_width = sum(len(getattr(layer, "weight", ())) for layers in modulating for layer in layers)
        is_gpu = device_type != "cpu"
        mode = activations.AsOnDevice(is_gpu, norms_in_fp32)
        nn.Module.to(denoiser, "meta", dtype)
        with network.settle().one_pass() if is_gpu and network.lora else nullcontext([]) as copies:
            kept = activations.kept_for_backward(family, denoiser, size, tokens, dtype, mode, copies, split, references)
        product_flops, attention_flops = mode.product_flops, mode.attention_flops
        sampled = images_at_once(size) * (2 if family.needs_negative(family.usual_guidance) else 1)
        sampling = 0
        if is_gpu:
            reserved_for = partial(activations.reserved_for_sampling, family, denoiser)
            sampling = reserved_for(sampled, size, tokens, dtype, mode)
            if seen := sampled_references:  # An edit's negative prompt has a pass of its own.
                sampling = max(sampling, reserved_for(images_at_once(size), size, tokens, dtype, mode, seen))

        tile = (TILE_CELLS * family.downscale,) * 2
        decoded_values = family.vae.activation_count(size) * (CPU_DECODER_FACTOR if device_type == "cpu" else 1)
        decoded_values += family.vae.weight_count if device_type != "cpu" else 0
        text_activation_bytes = 0
        layered_bytes = 0
        helper_bytes = FP32_BYTES * family.vae.weight_count
        if (references or sampled_references) and isinstance(family.text, VisionLanguageEncoding):
            helper_bytes += dtype.itemsize * _count(family.text.empty_tower())
        for encoder in family.text_encoders:
            if not hasattr(network, encoder):
                model = cast(build_empty(family, encoder), dtype)
                helper_bytes += dtype.itemsize * _count(model)
                layered_bytes += _saved_bytes([offloading.waiting_bytes(one) for one in layers_of(model).values()])
            elif family.text.trains(encoder):
                text_activation_bytes += dtype.itemsize * family.text.activation_count(encoder, tokens)
        return cls(
            device_type=device_type,
            element_bytes=dtype.itemsize,
            trained_shapes=trained,
            frozen=frozen,
            largest_block=largest,
            image_bytes=kept.plain + text_activation_bytes,
            checkpointed_image_bytes=kept.checkpointed + text_activation_bytes,
            helper_bytes=helper_bytes,
            decode_bytes=int(FP32_BYTES * decoded_values),
            convolution_bytes=int(CUDNN_SHARE * kept.checkpointed) if family.denoiser == "unet" else 0,
            buffer_bytes=sum(buffer.nbytes for buffer in network.buffers()),
            block_bytes=kept.by_block,
            input_bytes=kept.inputs,
            gaps=kept.gaps,
            crossing_bytes=kept.crossing,
            sampling_bytes=sampling,
            decoded_image_bytes=FP32_BYTES * family.vae.activation_count(size),
            waiting_bytes=waiting,
            layered_helper_bytes=layered_bytes,
            trained_bytes=trained_bytes,
            tile_bytes=FP32_BYTES * (family.vae.activation_count(tile) + family.vae.weight_count),
            encode_bytes=FP32_BYTES * family.vae.encoder_activation_count(size),
            attended_bytes=kept.attended,
            modulation_bytes=modulation_bytes,
            modulation_row_bytes=dtype.itemsize * row_width,
            product_flops=product_flops,
            attention_flops=attention_flops,
        )

    @cached_property
    def trained(self) -> int:
        return sum(map(math.prod, self.trained_shapes))

    def bytes_of_image(self, checkpointing: bool | float) -> int:
        """One image's pass takes this much, with that share of the blocks computed again."""
        if not checkpointing:
            return self.image_bytes
        count = recomputed_count(checkpointing, len(self.block_bytes))
        freed = sum(self.block_bytes[path] - self.input_bytes[path] for path in list(self.block_bytes)[:count])
        return max(self.image_bytes - freed, self.checkpointed_image_bytes)

    def _attention_kept(self, placement: Placement) -> int:
        count = recomputed_count(placement.checkpointing, len(self.block_bytes)) if placement.keeps_attention else 0
        return sum(list(self.attended_bytes.values())[:count]) * min(placement.micro_batch_size, placement.images)

    def _ahead_bytes(self, placement: Placement) -> int:
        return sum(self.modulation_bytes) if placement.modulates_ahead else 0

    def _offloaded(self, placement: Placement) -> list[int]:
        sizes = list(self.waiting_bytes)
        if placement.modulates_ahead:
            sizes = [whole - ahead for whole, ahead in zip(sizes, self.modulation_bytes, strict=True)]
        return offloading.spread(sizes, placement.offloaded)

    def offloaded_bytes(self, placement: Placement) -> int:
        return sum(self._offloaded(placement))

    def host_bytes(self, placement: Placement) -> int:
        """What waits on the host takes this much there, for each device."""
        traits = placement.traits
        if traits.offloads and self.device_type != "cpu":
            frozen = self.element_bytes * self.frozen if traits.shards_weights else 0
            shards = placement.devices_per_node if traits.hybrid else placement.devices
            return int(((2 * FP32_BYTES + placement.state_bytes) * self.trained + frozen) / shards)
        anchors = FP32_BYTES * self.trained if placement.keeps_anchors and self.device_type != "cpu" else 0
        each = self.offloaded_bytes(placement) + self._ahead_bytes(placement)
        each += modulations.MOST_ROWS * self.modulation_row_bytes if placement.modulates_ahead else 0
        models = 2 if self.sample_base_bytes else 1
        return anchors + max(models * each, self.layered_helper_bytes if placement.offloaded else 0)

    def graph_bytes(self, placement: Placement) -> int:
        """CUDA graphs hold a pass and the gradients for good. Eager passes and sampling need their room beside that."""
        return int(self._reserved_for(self._pass_bytes(placement), placement) + self.trained_bytes * self.trained)

    def needs_tiles(self, placement: Placement, memory: int) -> bool:
        """A GPU decodes in tiles where a whole image does not fit."""
        return self.device_type != "cpu" and self.peak(placement) > USABLE_SHARE * memory

    def peak_on(self, placement: Placement, memory: int) -> int:
        """Gives the peak on a device of that size."""
        if self.device_type == "cpu":
            return self.peak(placement)
        if self.needs_tiles(placement, memory):
            return self.peak(placement, tiled=True)
        # A larger GPU decodes more images at once, and makes more class images at once.
        decoded = self.decoded_image_bytes * (vae_batch_size(self.decoded_image_bytes, memory) - 1)
        sampled = self.sampling_bytes * class_image_shares(memory)
        return replace(self, decode_bytes=self.decode_bytes + decoded, sampling_bytes=sampled).peak(placement)

    def peak(self, placement: Placement, tiled: bool = False) -> int:
        """Bytes on one device, over training and sampling."""
        decoding = min(self.decode_bytes, self.tile_bytes or math.inf) if tiled else self.decode_bytes
        held = self._sharded if placement.traits.stage else self._whole
        is_pipeline = placement.traits.engine == "pipeline"
        resting, passing = self._staged(placement) if is_pipeline else held(placement, self._pass_bytes(placement))
        sampling = max(decoding, SAMPLING_SLACK * self.sampling_bytes + self.convolution_bytes)
        sampling = max(sampling + (self.sample_base_bytes if placement.traits.stage else 0), self.scoring_bytes)
        helpers = self.helper_bytes
        coding = max(decoding, self.encode_bytes)
        if placement.offloaded and self.device_type != "cpu":
            resting -= _saved_bytes(self._offloaded(placement))
            helpers -= self.layered_helper_bytes
        resting += self.buffer_bytes - (self._ahead_bytes(placement) if self.device_type != "cpu" else 0)
        if self.device_type == "cpu":
            tensors = max(resting + max(passing, sampling), helpers + coding)
            return int(PROCESS_BYTES + self._cpu_slack(placement.traits) * tensors)
        beside_weights = max(self._reserved_for(passing, placement), sampling + SAMPLING_GAP_BYTES)
        reserved = max(WEIGHT_SLACK * resting + beside_weights, WEIGHT_SLACK * helpers + coding)
        workspaces = WORKSPACE_BYTES + (UNET_WORKSPACE_BYTES if self.convolution_bytes else 0)
        return int(gpu.CONTEXT_BYTES + workspaces + reserved)

    def _pass_bytes(self, placement: Placement) -> int:
        images = min(placement.micro_batch_size, placement.images)
        return self.bytes_of_image(placement.checkpointing) * images + self._attention_kept(placement)

    def _reserved_for(self, passing: float, placement: Placement) -> float:
        """CUDA's allocator reserves this much for a pass whose tensors take so many bytes."""
        gaps = (self.gaps - 1) * max(passing - self.checkpointed_image_bytes, 0)  # A checkpointed block reuses them.
        workspaces = self.convolution_bytes * min(placement.micro_batch_size, placement.images)
        return PASS_SLACK * (passing + gaps) + SPARE_BLOCKS * max(self.block_bytes.values()) + workspaces

    def _whole(self, placement: Placement, activations: float) -> tuple[float, float]:
        """Gives the bytes that rest on a device with a whole model, and those that come and go with a pass."""
        weights = self.trained_bytes * self.trained
        resting = weights + self.element_bytes * self.frozen + placement.state_bytes * self.trained
        if self.element_bytes < self.trained_bytes:  # Autocast's 16-bit copies are kept for the backward pass.
            kept_share = 1 if self.waiting_bytes else 1 - placement.checkpointing  # A LoRA's are cast all at once.
            activations += kept_share * self.element_bytes * self.trained
        if placement.tries_compiling and self.waiting_bytes and self.device_type != "cpu":
            activations += TRIAL_COPIES * weights
        if placement.steps_in_backward or self.trained_bytes < FP32_BYTES:
            activations += PIECE_COPIES * FP32_BYTES * min(PIECE_SIZE, self.trained)
        if placement.traits.engine != "ddp" and placement.micro_batch_size >= placement.images:
            if placement.steps_in_backward:
                return resting, activations
            # The gradients grow as the activations go.
            return resting, max(activations, weights) + min(activations, weights) / 2
        resting += weights  # The gradients stay between passes.
        if placement.sync == "powersgd" or (placement.keeps_anchors and self.device_type == "cpu"):
            resting += weights  # This is PowerSGD's error, or the last average, which a GPU run keeps on the host.
        return resting, activations

    def _sharded(self, placement: Placement, activations: float) -> tuple[float, float]:
        """Gives the same for FSDP and ZeRO."""
        traits = placement.traits
        shards = placement.devices_per_node if traits.hybrid else placement.devices
        share = 0.0 if traits.offloads and self.device_type != "cpu" else 1 / shards
        in_fp32 = FP32_BYTES * self.trained
        frozen = self.element_bytes * self.frozen
        state = placement.state_bytes * self.trained
        if traits.shards_weights:
            gathered = self.largest_block * 2 * (self.element_bytes + FP32_BYTES)
            return share * (2 * in_fp32 + frozen + state), activations + gathered
        weights = self.element_bytes * self.trained
        gradients = share * weights if traits.shards_gradients else weights
        resting = weights + frozen + gradients + share * (in_fp32 + state)
        return resting, max(activations + FP32_BYTES * self.largest_block, share * in_fp32)

    def _staged(self, placement: Placement) -> tuple[float, float]:
        """Gives the same for a pipeline. Its first stage has as many images under way as there are stages."""
        stages = placement.stages or placement.devices
        share = min(WEIGHT_ALLOWANCE / stages, 1.0)
        held = (2 * FP32_BYTES + placement.state_bytes) * self.trained + self.element_bytes * self.frozen
        passing: float = self.bytes_of_image(placement.checkpointing)
        if self.element_bytes < FP32_BYTES:  # Each of those images keeps autocast's copies of the stage's weights.
            passing += (1 - placement.checkpointing) * self.element_bytes * self.trained * share * stages
        images = placement.images * (1 if placement.stages else stages)
        return share * held + 2 * images * self.crossing_bytes, passing

    def _cpu_slack(self, traits: Traits) -> float:
        if traits.engine not in ("fsdp", "deepspeed"):
            return CPU_SLACK
        is_zero_3 = traits.engine == "deepspeed" and traits.shards_weights
        return SHARDED_CPU_SLACK["deepspeed_stage_3" if is_zero_3 else traits.engine]

    def largest_pass(self, placement: Placement, memory: int) -> int:
        """The most images that fit in a pass, with room to spare; 1 if none do."""
        sizes = range(1 if placement.stages else placement.images, 1, -1)  # A pipeline passes one image at a time.
        return next(
            (
                n
                for n in sizes
                if self.peak_on(replace(placement, micro_batch_size=n), memory) < SHARE_FOR_LARGER_PASSES * memory
            ),
            1,
        )
