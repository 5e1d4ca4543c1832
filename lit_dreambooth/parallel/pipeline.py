"""Pipeline parallelism: each device holds a run of the transformer's blocks, and sends only activations."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import itemgetter
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.parallel import stages as cutting
from lit_dreambooth.parallel.sharded import Sharded
from lit_dreambooth.parallel.stage_passes import Owner, Route, Sizes, StagePasses, pack, sizes_for, unpack
from lit_dreambooth.parallel.strategy import State, norm_in_fp32
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.system import gpu
from lit_dreambooth.weights.components import fill

SUMMED_AT_ONCE = 1 << 24
"""So many gradients are sent together between the copies of a stage."""


def _sum_over(group: Any, tensors: list[Tensor]) -> None:
    start = 0
    for end in range(1, len(tensors) + 1):
        some = tensors[start:end]
        if end == len(tensors) or sum(map(Tensor.numel, some)) >= SUMMED_AT_ONCE:
            flat = torch.cat([tensor.flatten() for tensor in some])
            dist.all_reduce(flat, group=group)
            parts = flat.split([tensor.numel() for tensor in some])
            torch._foreach_copy_(some, [part.view_as(tensor) for part, tensor in zip(parts, some, strict=True)])
            start = end


class _StageModule(nn.Module):
    """torch's schedule takes a module. A pass's number is all that it need hand to this one."""

    work: Callable[[int, Sequence[Tensor]], Any]

    def forward(self, *received: Tensor, number: Tensor) -> Any:
        return self.work(int(number), received)


class Pipeline(Sharded, DDPStrategy):
    """Each device holds one stage of a transformer.

    Args:
        stages: The model is cut into so many stages, and auto makes one for each device. With fewer, neighbouring
            ranks hold copies of a stage, and sum their gradients as under DDP.
        process_group_backend: null is NCCL on GPUs and gloo on the CPU.
    """

    label = "pipeline"

    def __init__(self, stages: int | Literal["auto"] = "auto", process_group_backend: str | None = None) -> None:
        DDPStrategy.__init__(self, process_group_backend=process_group_backend)
        self.stages = stages
        self._module = _StageModule()
        self._schedule: Any = None
        self._scheduled_for: Any = None

    def ranks_per_image(self, devices: int, nodes: int) -> int:
        return devices if self.stages == "auto" else self.stages

    def tp_size(self, on_node: int | None = None) -> int:
        return self.ranks_per_image(self.world_size, self.num_nodes)

    @property
    def dp_rank(self) -> int:
        return self.ranks.rank % self.dp_size

    @property
    def stage(self) -> int:
        """Rank 0 has the last stage, since that one knows the loss, and rank 0 writes the logs."""
        return self.tp_size() - 1 - self.ranks.rank // self.dp_size

    @property
    def leads_its_images(self) -> bool:
        return self.stage == self.tp_size() - 1

    def images_in_pass(self, on_each_device: int) -> int:
        return 1

    def configure_ddp(self) -> None:
        """A stage's copies sum their gradients once the schedule has ended."""

    # ---- Loading ----

    def _make_groups(self) -> None:
        copies = self.dp_size
        everyone = range(self.world_size)
        pipelines = [list(everyone[first::copies]) for first in range(copies)]
        of_a_stage = [list(everyone[first : first + copies]) for first in everyone[::copies]]
        self._by_stage = pipelines[self.dp_rank][::-1]
        self._pipeline, _ = dist.new_subgroups_by_enumeration(pipelines, self.timeout)
        self._pipeline_on_host, _ = dist.new_subgroups_by_enumeration(pipelines, self.timeout, "gloo")
        self._copies, _ = dist.new_subgroups_by_enumeration(of_a_stage, self.timeout)

    def load(self, network: Any, weights: Mapping[str, Lazy], blocks: list[nn.Module]) -> None:
        self._make_groups()
        family = network.family
        device = self.root_device
        units = cutting.units_of(family)
        owners = {}
        stage_of: dict[str, int] = {}
        for stage, some in enumerate(cutting.balance(units, self.tp_size())):
            for unit in some:
                module = network.denoiser.get_submodule(unit.path)
                shapes = {name: weight.shape for name, weight in module.named_parameters()}
                owners[unit.path] = Owner(stage, repr((type(module), shapes)))
                stage_of |= {f"{family.denoiser}.{unit.path}.{name}": stage for name in shapes}
        # Another stage's weights are here with no values, so that every rank's optimizer has the same names.
        nothing = Lazy.of(torch.empty(0))
        fill(
            network,
            {name: lazy if stage_of.get(name, self.stage) == self.stage else nothing for name, lazy in weights.items()},
            device,
        )
        network.to(device)
        self._places = {network.get_parameter(name): (stage, weights[name].shape) for name, stage in stage_of.items()}
        self._trained = list(network.trained().values())
        self._passes = StagePasses(network.denoiser, owners, self.stage, self._by_stage, self._pipeline_on_host, device)
        self.mixed.start_scaling(device)

    # ---- One step ----

    @property
    def gathers_weights(self) -> bool:
        return False

    @property
    def schedules_passes(self) -> bool:
        return self.tp_size() > 1

    def _flats(self, sizes: Sizes, device: torch.device) -> tuple[Tensor, ...]:
        return tuple(torch.empty(size, dtype=dtype, device=device) for dtype, size in sizes.items())

    def _cuts(self, routes: Sequence[Route]) -> tuple[Sizes, Sizes]:
        """Gives the sizes of what this stage receives, and of what it sends."""
        cuts = [{}, *map(sizes_for, zip(*(route.crossing for route in routes), strict=True)), {}]
        return cuts[self.stage], cuts[self.stage + 1]

    def _own_share(self, work: Callable[[], Tensor], route: Route, received: Sequence[Tensor], sent: Sizes) -> Any:
        values = unpack(received, route.crossing[self.stage - 1]) if self.stage else {}
        result, kept = self._passes.run(work, route, values)
        return result if self.leads_its_images else pack(kept, route.crossing[self.stage], sent)

    def _schedule_for(self, passes: int, received: Sizes, sent: Sizes, every_cut: object) -> Any:
        """torch's stages take tensors of one shape, so all ranks make new ones when a step has other sizes."""
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B  # It is slow to import.

        if self._scheduled_for != (passes, every_cut):
            meta = torch.device("meta")
            inputs, outputs = (
                tuple(flat.requires_grad_() for flat in self._flats(sizes or {torch.float32: 1}, meta))
                for sizes in (received, sent)
            )
            count = self.tp_size()
            stage = PipelineStage(
                self._module, self.stage, count, self.root_device, inputs, outputs, group=self._pipeline
            )
            stage.stage_index_to_group_rank = {number: count - 1 - number for number in range(count)}
            self._schedule = Schedule1F1B(stage, passes, loss_fn=self._scaled_loss, scale_grads=False)
            self._scheduled_for = (passes, every_cut)
        return self._schedule

    def _scaled_loss(self, losses: Tensor, _target: Tensor) -> Tensor:
        assert self.lightning_module is not None
        return self.mixed.pre_backward(losses.sum(), self.lightning_module)

    def run_passes(
        self, works: Sequence[Callable[[], Tensor]], muted: Callable[[], AbstractContextManager[None]]
    ) -> list[Tensor]:
        """Runs a step's passes, forward and backward. Each work gives one image's loss.

        The results, summed over a pipeline's ranks and divided by their number, are the losses.
        """
        device = self.root_device
        cards = [device] if gpu.is_gpu(device) else []
        with muted(), torch.random.fork_rng(cards, device_type=gpu.TYPE):
            routes = [self._passes.route(work) for work in works]
        received, sent = self._cuts(routes)
        results = [torch.zeros(1, device=device) for _ in works]

        def own_share(number: int, flats: Sequence[Tensor]) -> Any:
            with nullcontext() if self.leads_its_images else muted():
                output = self._own_share(works[number], routes[number], flats, sent)
            if self.leads_its_images:
                results[number] = output.detach() * self.tp_size()
                return output
            # A stage with nothing to train, and none before it, must still take part in the backward pass.
            return tuple(flat if flat.requires_grad else flat.requires_grad_() for flat in output)

        self._module.work = own_share
        every_cut = [sizes_for(cut) for cut in zip(*(route.crossing for route in routes), strict=True)]
        schedule = self._schedule_for(len(works), received, sent, every_cut)
        numbers = torch.arange(len(works))
        first_inputs = () if self.stage else (torch.zeros(len(works), device=device),)
        schedule.step(*first_inputs, target=numbers, number=numbers)
        assert self.lightning_module is not None
        self.mixed.post_backward(results[-1], self.lightning_module)
        return results

    def forward(self, network: nn.Module, inputs: Inputs) -> Tensor:
        """Outside a step, each row passes through the stages by itself, and all stages get the prediction."""
        if self._passes.is_running or self.tp_size() == 1:
            return network(inputs)
        rows = []
        for row in range(len(inputs.noisy)):
            work = partial(network, tree_map_only(Tensor, itemgetter(slice(row, row + 1)), inputs))
            route = self._passes.route(work)
            received, sent = self._cuts([route])
            flats = self._flats(received, self.root_device)
            for flat in flats:
                dist.recv(flat, self._by_stage[self.stage - 1], self._pipeline)
            with torch.no_grad():
                output = self._own_share(work, route, flats, sent)
            for flat in () if self.leads_its_images else output:
                dist.send(flat, self._by_stage[self.stage + 1], self._pipeline)
            rows.append(output if self.leads_its_images else self._passes.zeros(route.result))
        prediction = torch.cat(rows)
        dist.broadcast(prediction, self._by_stage[-1], self._pipeline)
        return prediction

    def _is_own(self, weight: Tensor) -> bool:
        return weight in self._places and self._places[weight][0] == self.stage

    def _gradients(self, is_wanted: Callable[[Tensor], bool]) -> list[Tensor]:
        return [weight.grad for weight in self._trained if is_wanted(weight)]

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        for weight in self._trained:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        if self.dp_size > 1:
            _sum_over(self._copies, self._gradients(self._is_own))
        _sum_over(None, self._gradients(lambda weight: weight not in self._places))
        return super().optimizer_step(optimizer, closure, model, **kwargs)

    def gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        counted = self._gradients(
            lambda weight: self._is_own(weight) or (weight not in self._places and not self.stage)
        )
        square = norm_in_fp32(counted).square().to(self.root_device)
        dist.all_reduce(square, group=self._pipeline)
        return square.sqrt()

    # ---- State, as whole tensors by parameter ----

    def _whole(self, own: Tensor, parameter: Tensor) -> Lazy:
        if parameter not in self._places:
            return Lazy.of(own)
        stage, shape = self._places[parameter]

        def fetch() -> Tensor:
            whole = (
                own.detach() if stage == self.stage else torch.empty(shape, dtype=own.dtype, device=self.root_device)
            )
            dist.broadcast(whole, self._by_stage[stage], self._pipeline)
            return whole

        return Lazy(shape, own.dtype, fetch)

    def get_weight(self, parameter: nn.Parameter) -> Lazy:
        return self._whole(parameter, parameter)

    def get_state(self, parameter: nn.Parameter) -> State:
        state = super().get_state(parameter)
        spread = {key: value for key, value in state.items() if isinstance(value, Lazy) and value.shape}
        return state | {key: self._whole(value.load(), parameter) for key, value in spread.items()}

    def set_states(self, states: Mapping[Any, State]) -> None:
        for parameter, state in states.items():
            is_foreign = parameter in self._places and not self._is_own(parameter)
            spread = {key: value for key, value in state.items() if isinstance(value, Lazy) and value.shape}
            nothing = {key: Lazy.of(torch.empty(0, dtype=value.dtype)) for key, value in spread.items() if is_foreign}
            super().set_states({parameter: state | nothing})
