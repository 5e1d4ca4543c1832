"""Local SGD: islands of ranks train apart for some steps, then average how far their weights have moved."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import nn

CHUNK_WEIGHTS = 1 << 24


class Averager:
    """Sending the movement, and not the weights, lets bf16 do: its rounding is relative to what is sent."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], exchanges: bool = True) -> None:
        """One that `exchanges` nothing is for timing the rest of its work."""
        self.parameters = parameters
        self._ranks = dist.get_world_size() if exchanges else 1
        self.anchors = {name: parameter.detach().to("cpu", copy=True) for name, parameter in parameters.items()}
        """The anchors are the last average. They stay on the host, to cost the device no memory."""
        self.chunks: list[list[str]] = [[]]
        size = 0
        for name, parameter in parameters.items():
            if size >= CHUNK_WEIGHTS:
                self.chunks.append([])
                size = 0
            self.chunks[-1].append(name)
            size += parameter.numel()

    @torch.no_grad()
    def average(self) -> None:
        for names in self.chunks:
            weights = [self.parameters[name] for name in names]
            anchors = [self.anchors[name].to(weights[0].device) for name in names]
            pairs = zip(weights, anchors, strict=True)
            moves = torch.cat([(weight - anchor).bfloat16().reshape(-1) for weight, anchor in pairs])
            if self._ranks > 1:
                dist.all_reduce(moves)
            parts = moves.split([weight.numel() for weight in weights])
            for name, weight, anchor, move in zip(names, weights, anchors, parts, strict=True):
                weight.copy_(anchor).add_(move.view(weight.shape), alpha=1 / self._ranks)
                self.anchors[name].copy_(weight)
