"""A LoRA's linear layers in few operators, for weights that are whole on the device.

All fp32 weights are cast together before a pass, and all gradients after it. Layers that read the same input, such as
an attention's q, k and v, are computed as one. The parameters, their names and the results stay peft's.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn import functional

from lit_dreambooth.adapters.lora_layer import ADAPTER, LeanLinear

HIGHEST_JOINED_RANK = 64
"""Joined layers share one block-diagonal matrix. At a higher rank its zeros cost more than joining saves."""


class _Cast(torch.autograd.Function):
    """Gives all the weights as one flat tensor of another type."""

    @staticmethod
    def forward(context: Any, dtype: torch.dtype, *weights: Tensor) -> Tensor:
        context.weights = weights
        flat: Tensor = _flatten_dense_tensors(weights)
        return flat.to(dtype)

    @staticmethod
    def backward(context: Any, *flat: Tensor) -> tuple[Tensor | None, ...]:
        weights = context.weights
        gradients = _unflatten_dense_tensors(flat[0].to(weights[0].dtype), weights)
        earlier = [weight.grad for weight in weights]
        if any(gradient is None for gradient in earlier):
            return None, *gradients
        # Autograd would add them one by one. It still calls each weight's hooks, and so DDP's.
        torch._foreach_add_(earlier, gradients)
        return None, *[None] * len(weights)


def _side_by_side(parameters: Sequence[Tensor]) -> Tensor:
    """Joins frozen parameters along their outputs, and makes each a view of the result, so that none is kept twice."""
    joined = torch.cat([parameter.detach() for parameter in parameters])
    for parameter, part in zip(parameters, joined.chunk(len(parameters)), strict=True):
        parameter.data = part
    return joined


class _Shape(NamedTuple):
    parts: int
    outputs: int
    rank: int
    inputs: int
    scale: float

    @classmethod
    def of(cls, layer: Any, parts: int = 1) -> "_Shape":
        return cls(parts, layer.out_features, layer.r[ADAPTER], layer.in_features, layer.scaling[ADAPTER])


class _Projection:
    """One layer, or several of one shape that read the same input."""

    down: Tensor
    up: Tensor

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = layers
        self.shape = _Shape.of(layers[0], parts=len(layers))
        self._dropout = layers[0].lora_dropout[ADAPTER]
        self._drops = not isinstance(self._dropout, nn.Identity)
        self._base = layers[0].base_layer
        self._input: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}
        if len(layers) > 1:
            bases = [layer.base_layer for layer in layers]
            weight = _side_by_side([base.weight for base in bases])
            bias = None if bases[0].bias is None else _side_by_side([base.bias for base in bases])
            self._base = partial(functional.linear, weight=weight, bias=bias)

    def begin(self, down: Tensor, up: Tensor) -> None:
        self.down = down
        self.up = up
        for place, layer in enumerate(self.layers):
            vars(layer)["shortcut"] = self._project if len(self.layers) == 1 else partial(self._part, place)

    def end(self) -> None:
        for layer in self.layers:
            vars(layer)["shortcut"] = None
        del self.down, self.up
        self._input = None
        self._waiting = {}

    def _project(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        narrow = functional.linear(self._dropout(rows) if self._drops else rows, self.down)
        output: Tensor = self._base(rows)
        if torch.compiler.is_compiling():  # The sum then joins the next kernel.
            output = output + narrow @ self.up
        else:
            output.addmm_(narrow, self.up)
        return output.unflatten(0, x.shape[:-1])

    def _part(self, place: int, x: Tensor) -> Tensor:
        """The first layer to be called computes all the outputs, and the others take theirs."""
        if x is not self._input or place not in self._waiting:
            self._waiting = dict(enumerate(self._project(x).chunk(len(self.layers), dim=-1)))
        output = self._waiting.pop(place)
        self._input = x if self._waiting else None
        return output


def _trains(layer: nn.Module | None) -> bool:
    return isinstance(layer, LeanLinear) and layer.lora_A[ADAPTER].weight.requires_grad


def _can_join(layer: Any) -> bool:
    """A quantized layer has no weights to join, and each layer's dropout draws a mask of its own."""
    if not _trains(layer) or type(layer.base_layer) is not nn.Linear:
        return False
    return isinstance(layer.lora_dropout[ADAPTER], nn.Identity) and layer.r[ADAPTER] <= HIGHEST_JOINED_RANK


def _joinable(owner: nn.Module, names: Sequence[str]) -> list[list[Any]]:
    if getattr(owner, "is_cross_attention", False):  # Its query reads the image, and the others read the text.
        names = names[1:]
    alike: dict[tuple[_Shape, bool], list[Any]] = {}
    for layer in filter(_can_join, (getattr(owner, name, None) for name in names)):
        assert layer is not None
        alike.setdefault((_Shape.of(layer), layer.base_layer.bias is None), []).append(layer)
    return list(alike.values())


class JoinedLora:
    def __init__(self, network: nn.Module, same_input: Sequence[Sequence[str]], dtype: torch.dtype) -> None:
        """`same_input` holds the names of sibling layers that read the same input."""
        self._dtype = dtype
        groups = [group for owner in network.modules() for names in same_input for group in _joinable(owner, names)]
        grouped = {layer for group in groups for layer in group}
        groups += [[layer] for layer in network.modules() if _trains(layer) and layer not in grouped]
        self._by_shape: dict[_Shape, list[_Projection]] = {}
        for projection in map(_Projection, groups):
            self._by_shape.setdefault(projection.shape, []).append(projection)
        # The flat tensor holds, for each shape, all down matrices and then all up matrices.
        self._matrices: list[Any] = []
        self._sizes: list[int] = []
        for projections in self._by_shape.values():
            layers = [layer for projection in projections for layer in projection.layers]
            for side in ([layer.lora_A[ADAPTER] for layer in layers], [layer.lora_B[ADAPTER] for layer in layers]):
                self._matrices += side
                self._sizes.append(sum(matrix.weight.numel() for matrix in side))

    def _begin(self) -> list[Tensor]:
        flat = _Cast.apply(self._dtype, *[matrix.weight for matrix in self._matrices])
        copies = [flat]
        pieces = iter(flat.split(self._sizes))
        for (parts, outputs, rank, inputs, scale), projections in self._by_shape.items():
            downs = next(pieces).view(-1, parts * rank, inputs)
            ups = next(pieces).view(-1, parts, outputs, rank)
            if scale != 1:
                ups = ups * scale
            if parts > 1:
                ups = torch.diag_embed(ups.movedim(1, -1), dim1=1, dim2=3)
            ups = ups.view(-1, parts * outputs, parts * rank)
            copies.append(ups)
            for projection, down, up in zip(projections, downs.unbind(), ups.mT.unbind(), strict=True):
                projection.begin(down, up)
        return copies

    @contextmanager
    def one_pass(self) -> Iterator[list[Tensor]]:
        """Holds a forward pass and its backward pass, which may compute blocks again. It gives the LoRA's copies."""
        copies = self._begin() if self._matrices else []
        try:
            yield copies
        finally:
            for projections in self._by_shape.values():
                for projection in projections:
                    projection.end()
