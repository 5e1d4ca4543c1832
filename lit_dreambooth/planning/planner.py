"""A run's sizes, from its configs alone, and the settings that would make it fit or make it faster."""

import math
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from lit_dreambooth.adapters.adapter import Adapter
from lit_dreambooth.adapters.lora import Lora
from lit_dreambooth.data.contract import Layout
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.families.exchange import Exchange
from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.model.memory_plan import MemoryPlan
from lit_dreambooth.model.model import Model
from lit_dreambooth.model.network import Network
from lit_dreambooth.parallel.pipeline import Pipeline
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.parallel.sync.cost import Link, Shape, Workload, sharded_bytes
from lit_dreambooth.planning import advice, memory, roofline, trial
from lit_dreambooth.planning.cards import Card
from lit_dreambooth.planning.memory import Footprint, Placement
from lit_dreambooth.planning.pipelining import Pipelining
from lit_dreambooth.settings import Settings
from lit_dreambooth.system import gpu
from lit_dreambooth.weights.components import cast

FEWEST_STEPS_TO_COMPILE = 100
META = torch.device("meta")
ADVISED_LORA = Lora(advice.LORA_RANK, advice.LORA_RANK)
LONG_CAPTION = "a " * 128
"""It stands in for the captions while the data is not known."""
WEIGHT_BYTES = 4
"""The moving average is kept in fp32, and as a rule so is a trained weight."""
SCORING_BYTES = 1_400_000_000
"""The default encoders take about this much while they score. Larger ones are not foreseen."""


@dataclass
class Sizing:
    model: Model
    data: DreamBoothDataModule
    config: Settings = field(default_factory=Settings)
    """The run's settings, of which `sync`, `context_parallel_size`, `samples.base` and `validation.every` are read."""
    split: int = 1
    """So many devices share each image's tokens."""
    gradients_link: Link | None = None
    """A run that splits its images has timed this."""
    given_references: Sequence[tuple[int, int]] | None = None
    """A model that only samples has references of these sizes, whatever its data has."""
    _unused: Network | None = field(default=None, init=False, repr=False, compare=False)
    """Only this empty network's shapes have been read, so a footprint need not build another."""
    _built_as: Hashable = field(default=None, init=False, repr=False, compare=False)
    _footprints: dict[Hashable, Footprint] = field(default_factory=dict, init=False, repr=False, compare=False)

    def share_footprints(self, other: "Sizing") -> None:
        """Saves counting them again, for a job that differs from the other in its devices, batch or plan alone."""
        self._footprints = other._footprints

    def unsplit(self) -> "Sizing":
        """Gives the same job with whole images on each device."""
        if self.split == 1:
            return self
        other = replace(self, split=1)
        other.share_footprints(self)
        return other

    def _network(self, lora: Adapter | None, plan: MemoryPlan) -> Network:
        model = self.model
        dtype = model.parallel.mixed.dtype
        unused = self._unused
        self._unused = None
        plan = replace(plan, quantized_matmul=False)  # It takes the same memory.
        built_as = (repr(lora), dtype, plan.quantize, plan.weights_dtype)
        if unused is not None and self._built_as == built_as:
            return unused
        self._built_as = built_as
        return Network.planned(model.family, model.keys.train_text_encoder, lora, dtype, plan)

    def _shapes(self, lora: Adapter | None) -> dict[str, Shape]:
        self._unused = self._network(lora, self.model.spec.memory_plan)
        return {name: tuple(weight.shape) for name, weight in self._unused.trained().items()}

    @cached_property
    def trained_shapes(self) -> dict[str, Shape]:
        return self._shapes(self.model.spec.lora)

    @property
    def trained_weights(self) -> int:
        return sum(map(math.prod, self.trained_shapes.values()))

    @property
    def _optimizer_bytes(self) -> float:
        return self.model.spec.optimizer_choice.state_bytes(list(self.trained_shapes.values()))

    @property
    def _state_bytes(self) -> float:
        return self._optimizer_bytes + (WEIGHT_BYTES if self.model.keys.ema_decay else 0)

    @property
    def caption_tokens(self) -> int:
        """The longest caption's embedding has so many tokens."""
        caption = self.data.longest_caption if self.data.is_indexed else LONG_CAPTION
        return self.model.frozen.tokenizers.length_of(caption)

    def references(self, size: tuple[int, int]) -> tuple[tuple[int, int], ...]:
        """Gives the sizes of the references of the largest pass. While they are not known, they have its `size`."""
        if self.given_references is not None:
            return tuple(self.given_references)
        if self.data.is_indexed:
            return self.data.largest_references
        return (size,) * min(self.data.reference_folder_count, self.model.family.most_references)

    def _sampled_references(self, size: tuple[int, int]) -> tuple[tuple[int, int], ...]:
        trained = self.references(size)
        asked = (
            0 if self.given_references is not None else max(map(len, self.config.samples.reference_lists), default=0)
        )
        return trained if asked <= len(trained) else (size,) * min(asked, self.model.family.most_references)

    @property
    def may_compile(self) -> bool:
        """Says whether the keys have the blocks compiled on a GPU, where that repays."""
        model = self.model
        if model.keys.compiles is not None:
            return model.keys.compiles
        is_excluded = model.parallel.shards_optimizer or model.keys.lora_dropout
        is_long = model.attached is not None and model.trainer.max_steps >= FEWEST_STEPS_TO_COMPILE
        return is_long and not (is_excluded or torch.are_deterministic_algorithms_enabled())

    def checkpoint_bytes(self) -> float:
        weight_bytes = torch.bfloat16.itemsize if self.model.spec.memory_plan.has_bf16_weights else WEIGHT_BYTES
        return self.trained_weights * (weight_bytes + self._state_bytes)

    def footprint(
        self,
        device_type: str | None = None,
        size: tuple[int, int] | None = None,
        lora: Adapter | None = None,
        plan: MemoryPlan | None = None,
    ) -> Footprint:
        """For images of that size, or of the largest bucket; with that LoRA and plan, or as configured."""
        model = self.model
        kind = device_type or ("cuda" if gpu.is_gpu(model.parallel.root_device) else "cpu")
        size = size or self.data.largest_bucket
        dtype = model.parallel.mixed.dtype
        plan = plan or model.spec.memory_plan
        references = self.references(size), self._sampled_references(size)
        built_as = (repr(lora or model.spec.lora), dtype, plan.quantize, plan.weights_dtype)
        key = (kind, size, references, built_as, self.split)
        if key not in self._footprints:
            network = self._network(lora or model.spec.lora, plan)
            network.quantize(None, META)
            tokens = self.caption_tokens
            self._footprints[key] = self._with_others(
                Footprint.of(model.family, network, size, tokens, dtype, kind, self.split, *references),
                not network.lora,
            )
        return self._footprints[key]

    def _with_others(self, own: Footprint, trains_all: bool) -> Footprint:
        """Adds the frozen LoRAs, the prior's copy of the base, the model that samples, and those that score."""
        loras = self.model.spec.frozen_loras
        lora_bytes = own.element_bytes * loras.weight_count if loras else 0
        needs_copy = trains_all and self.model.keys.prior == "prediction" and self.data.has_prior
        copy_bytes = own.element_bytes * (own.trained + own.frozen) if needs_copy else 0
        other_base = own.element_bytes * own.frozen + own.buffer_bytes if self.config.samples.base else 0
        scoring = SCORING_BYTES if self.config.validation.every else 0
        return replace(
            own,
            buffer_bytes=own.buffer_bytes + lora_bytes + copy_bytes,
            sample_base_bytes=other_base,
            scoring_bytes=scoring,
        )

    def placement(
        self, devices: int | None = None, nodes: int | None = None, plan: MemoryPlan | None = None
    ) -> Placement:
        plan = plan or self.model.spec.memory_plan
        strategy = self.model.parallel
        devices = devices or self.model.trainer.world_size
        nodes = nodes or self.model.trainer.num_nodes
        sharing = strategy.ranks_per_image(devices, nodes) * self.split
        images = math.ceil(self.data.images_per_step * sharing / devices)
        return Placement(
            strategy="ddp" if strategy.label == Parallel.label and devices > 1 else strategy.label,
            devices=devices,
            devices_per_node=devices // nodes,
            images=images,
            micro_batch_size=1 if isinstance(strategy, Pipeline) else self.data.images_at_once or images,
            state_bytes=self._state_bytes,
            checkpointing=plan.gradient_checkpointing,
            sync=self.config.sync if devices > 1 else "exact",
            offloaded=plan.offload_blocks,
            steps_in_backward=plan.step_in_backward,
            stages=sharing if isinstance(strategy, Pipeline) else None,
            modulates_ahead=plan.modulations_ahead,
            keeps_attention=plan.keep_attention,
            tries_compiling=self.may_compile and self.model.spec.is_large_transformer,
        )

    def alone(self, footprint: Footprint, room: int | None) -> Placement:
        """Gives the placement of one device that takes all of a step's images, as many at once as fit."""
        placement = replace(
            self.placement(1, 1),
            strategy=Parallel.label,
            stages=None,
            images=self.data.images_per_step,
            micro_batch_size=1,
        )
        fitting = footprint.largest_pass(placement, room) if room else placement.images
        return replace(placement, micro_batch_size=min(self.data.micro_batch_size or fitting, placement.images))

    def noise(self, images: int, size: tuple[int, int], device: torch.device) -> Inputs:
        """Gives what the network takes for a pass of so many images."""
        model = self.model
        dtype = model.parallel.mixed.dtype
        inputs = Inputs.stand_in(model.family, images, size, self.caption_tokens, dtype, device, self.references(size))
        if not model.keys.train_text_encoder:
            return inputs
        ids = model.frozen.tokenizers([""] * images)
        return inputs._replace(text={name: value.to(device) for name, value in ids.items()})

    def modelled_pass(
        self,
        card: Card,
        images: int,
        recomputed_share: float,
        size: tuple[int, int] | None = None,
        link: Link | None = None,
        plan: MemoryPlan | None = None,
    ) -> roofline.Kernels:
        """Counts a device's pass on empty tensors."""
        model = self.model
        dtype = model.parallel.mixed.dtype
        plan = plan or model.spec.memory_plan
        is_in_8_bits = plan.quantized_matmul
        layout = replace(plan, quantize=None if is_in_8_bits else plan.quantize)  # Nothing is expanded then.
        network = Network.planned(model.family, model.keys.train_text_encoder, model.spec.lora, dtype, layout)
        network.take_modulations(None, META)
        network.quantize(None, META)
        cast(torch.nn.Module.to(network, META), dtype)
        network.is_plain = True
        inputs = self.noise(images, size or self.data.largest_bucket, META)
        card = card.in_fp32() if dtype == torch.float32 else card
        if not (plan.offload_blocks or model.parallel.shards_optimizer):
            network.settle()
        is_fused = network.is_transformer and self.may_compile and card.memory > 0  # A CPU does not compile.
        savings = roofline.Savings(
            is_fused=is_fused,
            product_gain=card.gain_in(plan.quantize) if is_in_8_bits else 1,
            keeps_attention=plan.keep_attention,
            skips_products=self.split == 1 if is_fused else bool(network.skipped_in_checkpoints()),
        )
        with ExitStack() as stack:

            def forward(exchange: Exchange) -> Tensor:
                stack.enter_context(network.one_pass())
                return network(inputs._replace(exchange=exchange))

            return roofline.count(forward, card, recomputed_share, self.split, link, savings)

    def larger_batch_flags(self, devices: int) -> str:
        model = self.model
        steps = model.trainer.max_steps if model.trainer.max_steps > 0 else None
        rate = model.spec.resolved()["learning_rate"]
        scales = not model.spec.optimizer_choice.kind.finds_rate
        return advice.larger_batch(self.data.images_per_step, self.data.global_batch_size, devices, steps, rate, scales)

    def update_seconds(self, sampled: int = trial.SAMPLED_WEIGHTS) -> float:
        """Times the whole optimizer's step, on about so many of the weights."""
        build = self.model.spec.optimizer_choice.build
        return trial.update_seconds(
            list(self.trained_shapes.values()),
            lambda weights: build([{"params": weights, "lr": 1e-6}]),
            self.model.parallel.root_device,
            max(sampled, 1),
        )

    def spread_steps(self) -> None:
        """Tells the data how to spread a step, and takes as many images at once as fit. Call on all ranks."""
        strategy = self.model.parallel
        size = self.data.micro_batch_size or self._largest_micro_batch()
        images = strategy.images_in_pass(size)
        self.data.spread(Layout(strategy.data_rank, strategy.data_size, images, strategy.equal_passes), size)

    def _largest_micro_batch(self) -> int:
        strategy = self.model.parallel
        placement = self.placement()
        if strategy.root_device.type == "xla":  # Each size is padded to and compiled, so a small one is best.
            return 1
        if placement.images == 1 or placement.stages:
            return 1
        if placement.steps_in_backward:  # Several passes would keep the gradients between them.
            return placement.images
        return self.footprint().largest_pass(placement, min(strategy.ranks.share(self.device_memory)))

    @cached_property
    def device_memory(self) -> int:
        return memory.capacity(self.model.parallel.root_device, self.model.trainer.num_devices)

    def decodes_in_tiles(self) -> bool:
        if not gpu.is_gpu(self.model.parallel.root_device):
            return False
        return self.footprint().needs_tiles(self.placement(), self.device_memory)

    def memory_fixes(
        self, footprint: Footprint, placement: Placement, room: int, size: tuple[int, int] | None = None
    ) -> list[tuple[str, int]]:
        lora = None if self.model.spec.lora else self.footprint(footprint.device_type, size, ADVISED_LORA)
        return advice.memory_fixes(footprint, lora, placement, self._optimizer_bytes, room)

    def bytes_per_step(
        self, work: Workload, placement: Placement | None = None, footprint: Footprint | None = None
    ) -> float:
        """Each rank sends this much in a step of that placement, or of the run as it is."""
        placement = placement or self.placement()
        if not placement.traits.stage:
            return work.bytes_per_step(self.model.parallel.sync)
        footprint = footprint or self.footprint()
        if placement.traits.engine == "pipeline":
            return self.pipelining.bytes_per_step(placement, footprint)
        return sharded_bytes(
            placement.strategy,
            devices=placement.devices,
            nodes=placement.devices // placement.devices_per_node,
            passes=math.ceil(placement.images / placement.micro_batch_size),
            trained=footprint.trained,
            frozen=footprint.frozen,
            element=footprint.element_bytes,
        )

    @cached_property
    def pipelining(self) -> Pipelining:
        return Pipelining(self.model, self.data)

    def _pipeline_fix(self, work: Workload, link: Link, nodes: int, footprint: Footprint) -> list[advice.Fix]:
        model = self.model
        if (
            isinstance(model.parallel, Pipeline)
            or self.pipelining.why_not()
            or not model.spec.optimizer_choice.kind.elementwise
        ):
            return []
        images = self.data.images_per_step
        placement = replace(self.placement(work.devices, nodes), strategy=Pipeline.label)
        seconds = self.pipelining.step_seconds(work.compute_seconds * work.devices / images, link, placement, footprint)
        exact = "" if self.config.sync in ("exact", "auto") else " --sync exact"
        return [advice.Fix(f"--trainer.strategy pipeline{exact}", images / seconds, exact=True)]

    def speed_fixes(
        self, work: Workload, link: Link, one_device: float, nodes: int, footprint: Footprint | None = None
    ) -> list[advice.Fix]:
        fixes = advice.speed_fixes(
            replace(work, needs_ranks_alike=self.model.spec.optimizer_choice.needs_ranks_alike),
            link,
            images=self.data.images_per_step,
            batch=self.data.global_batch_size,
            steps=self.model.trainer.max_steps,
            nodes=nodes,
            one_device=one_device,
            lora_shapes=None if self.model.spec.lora else list(self._shapes(ADVISED_LORA).values()),
            can_sync=not self.model.parallel.shards_optimizer,
        )
        fixes += self._pipeline_fix(work, link, nodes, footprint or self.footprint())
        return sorted(fixes, key=lambda fix: (not fix.exact, -fix.images_per_second))


def sizing_of(model: Model, data: DreamBoothDataModule) -> Sizing:
    """A run's Trainer has one, which knows the run's settings and keeps its counts."""
    return getattr(model.attached, "sizing", None) or Sizing(model, data)
