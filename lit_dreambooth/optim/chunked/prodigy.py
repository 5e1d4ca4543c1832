"""prodigyopt's Prodigy, with its estimate of the step size kept on the device."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import prodigyopt
import torch
from torch import Tensor

from lit_dreambooth.optim.chunked.chunk import Chunk, assign
from lit_dreambooth.optim.chunked.optimizer import ChunkedOptimizer

_ESTIMATE = {"k": int, "d": float, "d_max": float, "d_hat": float, "d_numerator": float, "d_denom": float}
"""All groups hold the same values of these."""


def _began_at_zero(state: Mapping[str, Any]) -> bool:
    """The library keeps one zero as the first value of such a weight, which half of a LoRA's are."""
    return bool(state["p0"].ndim == 0)


class Prodigy(ChunkedOptimizer, prodigyopt.Prodigy):
    NUMBERS: ClassVar[dict[str, type]] = {"step": int, **_ESTIMATE}

    @classmethod
    def takes(cls, arguments: Mapping[str, Any]) -> bool:
        has_momentum = "betas" not in arguments or arguments["betas"][0] > 0
        return has_momentum and arguments.get("slice_p", 1) == 1 and not arguments.get("fsdp_in_use")

    def _start_state(self, group_index: int, weight_index: int) -> None:
        weight = self.param_groups[group_index]["params"][weight_index]
        self.state[weight].update(
            step=0,
            s=weight.new_zeros(weight.numel()),
            p0=weight.flatten().clone() if weight.any() else weight.new_zeros(()),
            exp_avg=torch.zeros_like(weight),
            exp_avg_sq=torch.zeros_like(weight),
        )

    def _chunk_key(self, weight: Tensor) -> Hashable:
        return _began_at_zero(self.state[weight])

    def _make_chunk(self, group: dict[str, Any], weights: list[Tensor]) -> Chunk:
        chunk = Chunk(group, weights, [self.state[weight] for weight in weights], alignment=1)
        for key in ("s", "exp_avg", "exp_avg_sq"):
            chunk.join_state(key)
        if not _began_at_zero(chunk.states[0]):
            chunk.join_state("p0")
        return chunk

    def _estimate_on(self, device: torch.device) -> dict[str, Tensor]:
        first = self.param_groups[0]
        estimate = {key: torch.as_tensor(first.get(key, 0), dtype=torch.float64, device=device) for key in _ESTIMATE}
        for group in self.param_groups:
            group.update(estimate)
        return estimate

    def _update(self, chunks: Sequence[Chunk], divisor: Tensor, skip: Tensor) -> None:
        rate = max(group["lr"] for group in self.param_groups)
        if any(group["lr"] not in (rate, 0) for group in self.param_groups):
            raise RuntimeError("Prodigy takes one learning rate for all groups, or 0 for some of them.")
        learning = [chunk for chunk in chunks if chunk.group["lr"] > 0]
        if not learning:
            return
        settings = self.param_groups[0]
        estimate = self._estimate_on(chunks[0].device)
        d = estimate["d"]
        beta1, beta2 = settings["betas"]
        beta3 = math.sqrt(beta2) if settings["beta3"] is None else settings["beta3"]
        step = estimate["k"] + 1
        step_size = d * rate
        if settings["use_bias_correction"]:
            step_size = step_size * (1 - beta2**step).sqrt() / (1 - beta1**step)

        # In a skipped step the gradient is taken as 0, and the averages do not decay.
        growth = d / settings["d0"]
        decays = {"exp_avg": beta1, "exp_avg_sq": beta2, "s": beta3}
        kept = {key: torch.where(skip, 1.0, decay) for key, decay in decays.items()}
        added = {
            "exp_avg": d * (1 - beta1),
            "exp_avg_sq": d * d * (1 - beta2),
            "s": growth * (d if settings["safeguard_warmup"] else step_size),
        }
        sums = [self._accumulate(chunk, divisor, skip, kept, added) for chunk in learning]
        progress, denominator = torch.stack(sums).sum(dim=0, dtype=torch.float64)

        stands_still = skip | (denominator == 0)
        numerator = beta3 * estimate["d_numerator"] + growth * step_size * progress
        for key, value in {**self._next_estimate(estimate, numerator, denominator), "k": step}.items():
            assign(estimate[key], value, unless=stands_still)
        for chunk in chunks:
            self._descend(chunk, d, step_size, stands_still)

    def _accumulate(
        self, chunk: Chunk, divisor: Tensor, skip: Tensor, kept: dict[str, Tensor], added: dict[str, Tensor]
    ) -> Tensor:
        """Updates the averages. Gives the gradient's product with the way back to the start, and the L1 norm of `s`."""
        state = chunk.state
        gradient = chunk.gradient(divisor)
        scratch = chunk.gather(chunk.weights)
        if not chunk.group["decouple"]:
            gradient.add_(scratch, alpha=chunk.group["weight_decay"])
        gradient.masked_fill_(skip, 0)
        if "p0" in state:
            scratch.sub_(state["p0"])
        progress = -torch.dot(gradient, scratch)

        squares = torch.square(gradient, out=scratch)
        for key, news in (("exp_avg", gradient), ("exp_avg_sq", squares), ("s", gradient)):
            state[key].mul_(kept[key]).addcmul_(news, added[key].float())
        return torch.stack([progress, torch.abs(state["s"], out=scratch).sum()])

    def _next_estimate(self, estimate: dict[str, Tensor], numerator: Tensor, denominator: Tensor) -> dict[str, Tensor]:
        settings = self.param_groups[0]
        d = estimate["d"]
        d_hat = settings["d_coef"] * numerator / denominator
        d = torch.where(d == settings["d0"], d.fmax(d_hat), d)
        d_max = estimate["d_max"].fmax(d_hat)
        d = d_max.fmin(d * settings["growth_rate"])
        return {"d": d, "d_max": d_max, "d_hat": d_hat, "d_numerator": numerator, "d_denom": denominator}

    def _descend(self, chunk: Chunk, d: Tensor, step_size: Tensor, skip: Tensor) -> None:
        group = chunk.group
        direction = chunk.state["exp_avg_sq"].sqrt().add_(d.float() * group["eps"])
        torch.div(chunk.state["exp_avg"], direction, out=direction)
        chunk.descend(direction, step_size, group["weight_decay"] if group["decouple"] else 0, skip)
        chunk.step.add_(~skip)
