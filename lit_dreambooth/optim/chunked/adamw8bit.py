"""bitsandbytes' 8-bit AdamW, with one launch of its kernel for each chunk."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby
from typing import Any

import bitsandbytes
import torch
from bitsandbytes import functional
from torch import Tensor

from lit_dreambooth.optim.chunked.chunk import Chunk, assign
from lit_dreambooth.optim.chunked.optimizer import ChunkedOptimizer

BLOCK_SIZE = 256
"""This many moments share one `absmax`. A tensor starts a new block, as it does in the library."""
_LATE_STEP = 2**31 - 1
"""At this step the kernel's own bias corrections are 1."""


def _is_quantized(state: Mapping[str, Any]) -> bool:
    """The library keeps the moments of small tensors in 32 bits."""
    return "absmax1" in state


class AdamW8bit(ChunkedOptimizer, bitsandbytes.optim.AdamW8bit):
    """The kernel takes its step number from the host, and cannot skip.

    So it works on a copy of the moments, with no bias correction, and gives a direction in place of new weights. The
    correction of the second moment goes into the scale of its inputs, and that of the first into the rate.
    """

    @classmethod
    def takes(cls, arguments: Mapping[str, Any]) -> bool:
        manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
        has_overrides = manager.pid2config or manager.index2config or manager.module_weight_config_triple
        return not (has_overrides or arguments.get("is_paged") or arguments.get("args"))

    def _start_state(self, group_index: int, weight_index: int) -> None:
        group = self.param_groups[group_index]
        self.init_state(group, group["params"][weight_index], group_index, weight_index)

    def _chunk_key(self, weight: Tensor) -> Hashable:
        return _is_quantized(self.state[weight])

    def _make_chunk(self, group: dict[str, Any], weights: list[Tensor]) -> Chunk:
        states = [self.state[weight] for weight in weights]
        if not _is_quantized(states[0]):
            chunk = Chunk(group, weights, states, alignment=1)
            chunk.join_state("state1")
            chunk.join_state("state2")
            return chunk
        chunk = Chunk(group, weights, states, BLOCK_SIZE)
        for moment in ("1", "2"):
            code_of_zero = int(states[0][f"qmap{moment}"].abs().argmin())
            chunk.join_state(f"state{moment}", BLOCK_SIZE, padding=code_of_zero)
            chunk.join_state(f"absmax{moment}")
        return chunk

    def _update(self, chunks: Sequence[Chunk], divisor: Tensor, skip: Tensor) -> None:
        for _, in_group in groupby(chunks, key=lambda chunk: id(chunk.group)):
            self._update_group(list(in_group), divisor, skip)

    def _update_group(self, chunks: list[Chunk], divisor: Tensor, skip: Tensor) -> None:
        group = chunks[0].group
        steps_made = torch.stack([chunk.step for chunk in chunks])
        torch._foreach_copy_([chunk.step for chunk in chunks], (steps_made + ~skip).unbind())
        first_corrections = (1 - group["betas"][0] ** (steps_made + 1)).float()
        second_corrections = (1 - group["betas"][1] ** (steps_made + 1)).float()
        roots = second_corrections.sqrt()
        divisors = divisor * roots
        factors = -roots / first_corrections

        for index, chunk in enumerate(chunks):
            first, second = ("absmax1", "absmax2") if _is_quantized(chunk.state) else ("state1", "state2")
            scales = {first: roots[index], second: second_corrections[index]}
            moments = {key: kept / scales[key] if key in scales else kept.clone() for key, kept in chunk.state.items()}
            change = self._run_kernel(chunk, chunk.gradient(divisors[index]), moments)
            for key, moment in moments.items():
                assign(chunk.state[key], moment.mul_(scales[key]) if key in scales else moment, unless=skip)
            chunk.descend(change.mul_(factors[index]), group["lr"], group["weight_decay"], skip)
            del change, moments  # Or two chunks' temporaries would be alive at once.

    def _run_kernel(self, chunk: Chunk, gradient: Tensor, moments: dict[str, Tensor]) -> Tensor:
        """Updates the moments, and gives what a step at the rate 1 would add to the weights."""
        change = torch.zeros_like(gradient)
        beta1, beta2 = chunk.group["betas"][:2]
        settings = {"beta1": beta1, "beta2": beta2, "eps": chunk.group["eps"], "step": _LATE_STEP, "lr": 1.0}
        if _is_quantized(moments):
            codes = {key: chunk.states[0][key] for key in ("qmap1", "qmap2")}
            functional.optimizer_update_8bit_blockwise(
                "adam", gradient, change, **moments, **codes, **settings, beta3=0.0, alpha=0.0
            )
        else:
            functional.optimizer_update_32bit("adam", gradient, change, **moments, **settings)
        return change
