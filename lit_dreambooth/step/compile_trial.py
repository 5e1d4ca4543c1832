"""Compiled blocks that nobody asked for, and that must therefore never cost a run its result."""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from lit_dreambooth.data.contract import MicroBatch, Step
from lit_dreambooth.model.network import Network
from lit_dreambooth.model.transforms.compiling import compile_blocks, eager, uncompile_blocks
from lit_dreambooth.step.pass_trial import Differs, Pass, shape_of, try_pass, warn_of_fallback
from lit_dreambooth.system import gpu

log = logging.getLogger(__name__)

TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.1}
"""Fused kernels keep in fp32 what eager ones round to 16 bits, so the two differ by that rounding."""
TOLERANCE_IN_8_BITS = 0.25
"""The least such difference makes 8-bit products round otherwise."""


def _kind_of(images: MicroBatch) -> Hashable:
    """Leaves out the captions' lengths, which are symbolic in compiled code and may differ in every step."""
    names = (*(images.text or ()), *(images.tokens or ()))
    return shape_of(replace(images, text=None, tokens=None)), names


class CompileTrial:
    """Holds the first pass of each shape against an eager one. On a difference or an error, all blocks go back."""

    def __init__(
        self, network: Network, blocks: Sequence[nn.Module], cache: Path, run: Pass, rank: int, can_repeat_step: bool
    ) -> None:
        self._network = network
        self._blocks = blocks
        self._cache = cache
        self._run = run
        self._rank = rank
        # Another caption length may have a block compiled again. That must fail here, unless a step can be repeated.
        self._kind_of = _kind_of if can_repeat_step else shape_of
        self._is_compiled = False
        self._checked: set[Hashable] = set()

    def prepare(self, step: Step, reseed: Callable[[], None]) -> None:
        """Call it before the step's passes, while the gradients are zero."""
        for images in step.micro_batches:
            if self._blocks and self._kind_of(images) not in self._checked:
                try:
                    self._check(images, reseed)
                except Exception as error:  # Whatever went wrong, the eager step does not depend on it.
                    self.fall_back(error)

    @property
    def is_on(self) -> bool:
        return bool(self._blocks)

    def fall_back(self, error: Exception) -> None:
        warn_of_fallback("Compiling is", error, self._rank)
        self.end()

    def _check(self, images: MicroBatch, reseed: Callable[[], None]) -> None:
        started = time.monotonic()
        is_first = not self._is_compiled
        if is_first:
            log.info(f"Compiling {len(self._blocks)} blocks, which this run is long enough to repay.")
            self._is_compiled = True
            compile_blocks(self._blocks, self._cache, self._network.is_transformer)
        gpu.empty_cache()  # The two kinds of pass take blocks of different sizes.
        reseed()
        with eager():
            wanted = try_pass(self._network, lambda: self._run(images), off_zero=True)
        gpu.empty_cache()
        reseed()
        found = try_pass(self._network, lambda: self._run(images), off_zero=True)
        if is_first:
            log.info(f"Compiling took {time.monotonic() - started:.0f} s. model.compile: false does without.")
        if not wanted.is_finite:  # fp16 has overflowed, so this step can tell nothing.
            return
        distances = wanted.distances(found)
        tolerance = TOLERANCE_IN_8_BITS if self._network.rotates else TOLERANCES[self._network.compute_dtype]
        if not (distances <= tolerance).all():
            raise Differs(f"a compiled pass differs from the eager one by {distances.max():.2g} of its size")
        self._checked.add(self._kind_of(images))

    def end(self) -> None:
        if self._is_compiled:
            uncompile_blocks(self._blocks)
        self._blocks = ()
