"""PowerSGD (Vogels et al., arXiv 1905.13727): low-rank gradients, with what was left out carried to the next step.

Torch's hook keys its state by DDP's buckets, which change after the first step and with the number of ranks. Ours
is keyed by parameter, so a checkpoint can hold it.
"""

from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_dreambooth.parallel.sync.cost import is_compressed


def sum_over_ranks(tensors: list[Tensor]) -> None:
    if not tensors:
        return
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    dist.all_reduce(flat)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view(tensor.shape))


class PowerSGD:
    def __init__(self, parameters: Mapping[str, nn.Parameter], rank: int) -> None:
        self.parameters = parameters
        generator = torch.Generator().manual_seed(0)  # All ranks must start from the same bases.
        self.errors: dict[str, Tensor] = {}
        self.bases: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            if is_compressed(tuple(parameter.shape), rank):
                rows = len(parameter)
                columns = parameter[0].numel()
                self.errors[name] = parameter.new_zeros(rows, columns)
                self.bases[name] = torch.randn(columns, rank, generator=generator).to(parameter.device)

    @torch.no_grad()
    def exchange(self, scale: Tensor | float, add_up: Callable[[list[Tensor]], None], ranks: int) -> None:
        """Replaces each rank's gradient by the low-rank part of the sum over ranks. `scale` is the loss scale."""
        gradients = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        # After an overflow on any rank, all must skip the step, and none may keep the overflow.
        finite = nn.utils.get_total_norm(list(gradients.values())).isfinite()
        overflow = torch.where(finite, 0.0, torch.nan).reshape(1)
        for name, error in self.errors.items():
            gradient = gradients[name]
            if isinstance(scale, Tensor):
                gradient = torch.where(finite, gradient / scale, 0.0)
            error.view(gradient.shape).add_(gradient)

        lefts = {name: error @ self.bases[name] for name, error in self.errors.items()}
        uncompressed = [gradient for name, gradient in gradients.items() if name not in self.errors]
        add_up([*lefts.values(), *uncompressed, overflow])
        lefts = {name: torch.linalg.qr(left).Q for name, left in lefts.items()}
        rights = {name: error.T @ lefts[name] for name, error in self.errors.items()}
        add_up(list(rights.values()))

        for name, error in self.errors.items():
            left = lefts[name]
            right = rights[name]
            error.addmm_(left, right.T, alpha=-1 / ranks)
            scaled_left = left * (scale + overflow)  # `overflow` is 0, or a NaN that makes every rank skip the step.
            gradients[name].copy_((scaled_left @ right.T).view(gradients[name].shape))
            # A zero gradient, as LoRA's first is, would leave a basis that can never grow again.
            self.bases[name] = torch.where(right.abs().amax(0) > 0, right, self.bases[name])
