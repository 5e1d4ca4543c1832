"""Holds each layer's 8-bit products against its plain ones on the run's own images, and switches on those that pass."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from lit_dreambooth.data.contract import Layout, MicroBatch
from lit_dreambooth.families.blocks import find_blocks
from lit_dreambooth.model.network import Network
from lit_dreambooth.model.transforms import eight_bit
from lit_dreambooth.model.transforms.compiling import eager
from lit_dreambooth.model.transforms.eight_bit import RotatedLinear
from lit_dreambooth.step.pass_trial import try_pass
from lit_dreambooth.step.runner import Runner
from lit_dreambooth.system import gpu
from lit_dreambooth.weights.rotation import rotated

log = logging.getLogger(__name__)

TRIED_STEPS = 3
"""The first image of so many steps is tried, whichever rank would train on it."""
TOLERANCE = 0.05
"""A token's product may be off by this share on average. Normal values lose 1% in int8, and 3% in fp8."""


def _errors(tokens: Tensor, product: Callable[[Tensor], Tensor], plain: Callable[[Tensor], Tensor]) -> Tensor:
    """Gives the sum of the tokens' relative errors, and their number. So a few huge tokens hide no others."""
    totals = torch.zeros(2, device=tokens.device)
    for rows in tokens.flatten(0, -2).split(eight_bit.ROWS_AT_ONCE):
        wanted = plain(rows).float()
        sizes = wanted.norm(dim=1)
        errors = (product(rows) - wanted).norm(dim=1) / sizes
        totals += torch.stack([torch.where(sizes > 0, errors, 0).sum(), (sizes > 0).sum()])
    return totals


class _Watch:
    def __init__(self, layer: RotatedLinear) -> None:
        self.totals = torch.zeros(2, 2, device=layer.rotation.device)
        """A row holds the forward or the backward products' `_errors`."""
        self._layer = layer

    def note_forward(self, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        layer = self._layer
        with torch.no_grad():
            weight = layer.rotated_weight
            self.totals[0] += _errors(
                inputs[0].to(layer.dtype),
                lambda rows: eight_bit.forward_product(rows, *layer.operands),
                lambda rows: rotated(rows, layer.rotation) @ weight.T,
            )
        if output.requires_grad:
            output.register_hook(self._note_backward)

    def _note_backward(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            layer = self._layer
            weight = layer.rotated_weight
            self.totals[1] += _errors(
                gradient,
                lambda rows: eight_bit.backward_product(rows, *layer.operands),
                lambda rows: rotated(rows @ weight, layer.rotation),
            )


def _plain_pass(runner: Runner, images: MicroBatch) -> Tensor:
    """A subclass's own loss may count its calls, so it is left out."""
    model = runner.model
    with runner.denoising.split(model.parallel.exchange), model.network.one_pass():
        inputs, target, _ = runner.denoising.noised(images, 0.0)
        loss = (runner.denoising.predict(inputs) - target).square().mean()
        (loss * model.parallel.mixed.scale).backward()
    return loss.detach()


def _failing(runner: Runner, layers: dict[str, RotatedLinear]) -> list[str]:
    model = runner.model
    parallel = model.parallel
    assert model.data is not None
    watches = {path: _Watch(layer) for path, layer in layers.items()}
    with ExitStack() as hooks, eager():
        for path, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(watches[path].note_forward))
        for number in range(min(TRIED_STEPS, model.data.last_step)):
            step = model.data.steps.load(number, Layout(micro_batch_size=1))
            del step.micro_batches[1:]
            runner.seed(number)
            try_pass(model.network, partial(_plain_pass, runner, step.to(parallel.root_device).micro_batches[0]))
    gpu.empty_cache()
    own = torch.stack([watch.totals for watch in watches.values()]).cpu()
    totals = torch.stack(parallel.split_ranks.share(own)).sum(dim=0)
    passes = (totals[..., 0] <= TOLERANCE * totals[..., 1]).all(dim=1).tolist()
    return [path for path, has_passed in zip(layers, passes, strict=True) if not has_passed]


def _in_few_variants(network: Network, failing: Iterable[str]) -> list[str]:
    """Each variant of a block is compiled apart. So a block with a fault leaves out all that fails in its class."""
    failing = set(failing)
    names: dict[type, set[str]] = {}
    faulty = {}
    for path, block in find_blocks(network, network.family.repeated_blocks).items():
        if own := {name for name, _ in block.named_modules() if f"{path}.{name}" in failing}:
            names.setdefault(type(block), set()).update(own)
            faulty[path] = type(block)
    return [f"{path}.{name}" for path, kind in faulty.items() for name in names[kind]]


def start(runner: Runner) -> None:
    """Call it on all ranks, before the first step. A run that goes on keeps its layers' choices."""
    model = runner.model
    layers = {path: layer for path, layer in model.network.named_modules() if isinstance(layer, RotatedLinear)}
    if not layers:
        return
    ranks = model.parallel.ranks
    kind = model.spec.memory_plan.quantize
    if not all(ranks.share(eight_bit.can_multiply(kind, model.parallel.root_device))):
        log.warning(f"This GPU cannot multiply in {kind}. The run goes on in 16 bits, to a slightly different model.")
        return
    if model.plain_layers is None:
        fitting = {path: layer for path, layer in layers.items() if layer.has_fitting_shape}
        failing = ranks.share(_failing(runner, fitting) if fitting else [])[0]
        left_out = {*_in_few_variants(model.network, failing), *(layers.keys() - fitting.keys())}
        model.plain_layers = sorted(left_out & layers.keys())
    for path, layer in layers.items():
        layer.in_8_bits = path not in model.plain_layers
    log.info(f"{len(layers) - len(model.plain_layers)} of the blocks' {len(layers)} layers multiply in {kind}.")
