"""Runs an optimizer on a few weights at a time, so that they can be kept in bf16 or updated in the backward pass.

Each piece of the weights has an optimizer of the library's own. It sees fp32 weights and gradients, and keeps the state
that it always does, so a checkpoint is the same as without pieces.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_dreambooth.optim.chunked.chunk import split
from lit_dreambooth.optim.rounding import TABLE_SIZE, StochasticRounding
from lit_dreambooth.parallel.strategy import norm_in_fp32, skips_on_device

PIECE_SIZE = 2**25
"""A piece holds at most so many weights, or one larger tensor."""
ALIGNMENT = 64
Build = Callable[[list[dict[str, Any]]], Optimizer]


def _round_up(size: int, unit: int) -> int:
    return unit * math.ceil(size / unit)


class _Piece:
    def __init__(self, number: int, group: dict[str, Any], weights: list[Tensor], build: Build) -> None:
        self.number = number
        self.weights = weights
        self.group = group
        self.missing = len(weights)
        """So many of its gradients are still to come in this backward pass."""
        self._is_narrow = weights[0].dtype != torch.float32
        sizes = (_round_up(weight.numel(), ALIGNMENT) for weight in weights)
        *self._starts, size = itertools.accumulate(sizes, initial=0)
        self._size = _round_up(size, TABLE_SIZE)
        self._wide = [nn.Parameter(weight.detach().float()) for weight in weights] if self._is_narrow else weights
        self.optimizer = build([{**group, "params": self._wide}])
        self._free_copies()

    def _free_copies(self) -> None:
        for wide in self._wide if self._is_narrow else ():
            wide.grad = None
            wide.data = wide.new_empty(0)

    def _widened(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        flat = torch.zeros(self._size, device=tensors[0].device)
        places = zip(self.weights, self._starts, strict=True)
        views = [flat.as_strided(weight.shape, weight.stride(), start) for weight, start in places]
        torch._foreach_copy_(views, list(tensors))
        return flat, views

    @contextmanager
    def _in_fp32(self, round_: Callable[[Tensor], None]) -> Iterator[None]:
        if not self._is_narrow:
            yield
            return
        flat, values = self._widened(self.weights)
        _, gradients = self._widened([weight if weight.grad is None else weight.grad for weight in self.weights])
        for weight, wide, value, gradient in zip(self.weights, self._wide, values, gradients, strict=True):
            wide.data = value
            wide.grad = None if weight.grad is None else gradient
        yield
        round_(flat)
        torch._foreach_copy_(self.weights, values)
        self._free_copies()

    @property
    def gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.weights if weight.grad is not None]

    @torch.no_grad()
    def step(self, state: dict, divisor: Tensor | None, skip: Tensor, round_: Callable[[Tensor], None]) -> None:
        optimizer = self.optimizer
        if not skips_on_device(optimizer) and skip:
            return
        optimizer.param_groups[0].update({key: value for key, value in self.group.items() if key != "params"})
        optimizer.state.update({wide: state[weight] for wide, weight in zip(self._wide, self.weights, strict=True)})
        with self._in_fp32(round_):
            if skips_on_device(optimizer):
                vars(optimizer).update(grad_scale=divisor, found_inf=skip)
            elif divisor is not None:
                torch._foreach_div_([wide.grad for wide in self._wide if wide.grad is not None], divisor)
            optimizer.step()


class Piecewise(Optimizer):
    """It suits an optimizer whose update of a tensor depends on that tensor alone. Set `number` before each step."""

    _step_supports_amp_scaling = True
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(self, groups: list[dict[str, Any]], build: Build, seed: int) -> None:
        super().__init__(groups, {})
        self.number = 0
        """The number of the step that is being made."""
        self.stepped_norms: list[Tensor] = []
        """The gradients' norm of each piece that this step has updated already."""
        self._pieces: list[_Piece] = []
        for group in self.param_groups:
            # The backward pass reaches the last weights first.
            for weights in split(group["params"][::-1], PIECE_SIZE):
                self._pieces.append(_Piece(len(self._pieces), group, weights, build))
            group.update({**self._pieces[-1].optimizer.param_groups[0], "params": group["params"]})
        self.defaults = self.inner.defaults
        self._rounding = StochasticRounding(seed, self._pieces[0].weights[0].device)

    @property
    def inner(self) -> Optimizer:
        """One of the optimizers that do the work."""
        return self._pieces[0].optimizer

    def _step_piece(self, piece: _Piece, divisor: Tensor | None, skip: Tensor) -> None:
        piece.step(self.state, divisor, skip, partial(self._rounding.round_, step=self.number, piece=piece.number))

    def _on_gradient(self, piece: _Piece, _weight: Tensor) -> None:
        piece.missing -= 1
        if piece.missing:
            return
        norm = norm_in_fp32(piece.gradients)
        self.stepped_norms.append(norm)
        self._step_piece(piece, None, (~norm.isfinite()).float())
        for weight in piece.weights:
            weight.grad = None

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """Holds a step's last pass. Each piece is updated once its gradients are there, and they are freed."""
        hooks = []
        for piece in self._pieces:
            piece.missing = len(piece.weights)
            hooks += [
                one.register_post_accumulate_grad_hook(partial(self._on_gradient, piece)) for one in piece.weights
            ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the pieces that still have gradients."""
        loss = closure() if closure else None
        skip = (
            self._pieces[0].weights[0].new_zeros((), dtype=torch.float32) if self.found_inf is None else self.found_inf
        )
        for piece in self._pieces:
            if piece.gradients:
                self._step_piece(piece, self.grad_scale, skip)
        self.stepped_norms = []
        return loss
