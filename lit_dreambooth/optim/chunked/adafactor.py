"""transformers' Adafactor, on stacks of tensors of one shape."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
import transformers.optimization
from torch import Tensor
from torch.linalg import vector_norm

from lit_dreambooth.optim.chunked.chunk import Chunk, assign
from lit_dreambooth.optim.chunked.optimizer import ChunkedOptimizer


def _moment_shapes(shape: torch.Size) -> dict[str, tuple[int, ...]]:
    if len(shape) < 2:
        return {"exp_avg_sq": shape}
    return {"exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": (*shape[:-2], shape[-1])}


def _mean_square(tensor: Tensor, dim: int) -> Tensor:
    """Unlike `square().mean()`, this makes no copy of the tensor."""
    return vector_norm(tensor, dim=dim).square_().div_(tensor.shape[dim])


class Adafactor(ChunkedOptimizer, transformers.optimization.Adafactor):
    @classmethod
    def takes(cls, arguments: Mapping[str, Any]) -> bool:
        return arguments.get("beta1") is None and not arguments["scale_parameter"] and not arguments["relative_step"]

    def _start_state(self, group_index: int, weight_index: int) -> None:
        weight = self.param_groups[group_index]["params"][weight_index]
        moments = {key: weight.new_zeros(shape) for key, shape in _moment_shapes(weight.shape).items()}
        self.state[weight].update(step=0, **moments, RMS=weight.new_zeros(()))

    def _chunk_key(self, weight: Tensor) -> Hashable:
        return weight.shape

    def _make_chunk(self, group: dict[str, Any], weights: list[Tensor]) -> Chunk:
        chunk = Chunk(group, weights, [self.state[weight] for weight in weights], alignment=1)
        for key in (*_moment_shapes(weights[0].shape), "RMS"):
            chunk.join_state(key)
        return chunk

    def _update(self, chunks: Sequence[Chunk], divisor: Tensor, skip: Tensor) -> None:
        for chunk in chunks:
            self._update_chunk(chunk, divisor, skip)

    def _update_chunk(self, chunk: Chunk, divisor: Tensor, skip: Tensor) -> None:
        group = chunk.group
        count = len(chunk.weights)
        shape = chunk.weights[0].shape
        root_of_size = math.sqrt(shape.numel())
        assign(chunk.state["RMS"], torch.stack(torch._foreach_norm(chunk.weights)).div_(root_of_size), unless=skip)
        step = chunk.step + 1
        assign(chunk.step, step, unless=skip)
        new_share = step.pow(group["decay_rate"]).float()

        def average(key: str, squares: Tensor) -> Tensor:
            moment = chunk.state[key].view_as(squares)
            assign(moment, moment.lerp(squares.add_(group["eps"][0]), new_share), unless=skip)
            return moment

        direction = chunk.gradient(divisor)
        stack = direction.view(count, *shape)
        if len(shape) < 2:
            stack.mul_(average("exp_avg_sq", stack.square()).rsqrt())
        else:
            rows = average("exp_avg_sq_row", _mean_square(stack, dim=-1))
            columns = average("exp_avg_sq_col", _mean_square(stack, dim=-2))
            stack.mul_((rows / rows.mean(dim=-1, keepdim=True)).rsqrt_().unsqueeze(-1))
            stack.mul_(columns.rsqrt().unsqueeze(-2))

        by_tensor = direction.view(count, -1)
        excess = vector_norm(by_tensor, dim=1, keepdim=True).div_(root_of_size * group["clip_threshold"])
        by_tensor.div_(excess.clamp_(min=1.0))
        chunk.descend(direction, group["lr"], group["weight_decay"], skip)
