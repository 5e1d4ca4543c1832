"""CUDA graphs and compiled blocks around a step's runner, and the way back from them or from too little memory."""

import logging
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_dreambooth.data.contract import MicroBatch, Step
from lit_dreambooth.errors import RunError
from lit_dreambooth.planning import graphs as graph_sizing
from lit_dreambooth.planning.compiling import blocks_that_repay, seconds_per_byte
from lit_dreambooth.planning.graphs import Worth
from lit_dreambooth.planning.planner import sizing_of
from lit_dreambooth.step.compile_trial import CompileTrial
from lit_dreambooth.step.graphs import StepGraphs
from lit_dreambooth.step.runner import Runner
from lit_dreambooth.step.step_down import StepDown
from lit_dreambooth.system import gpu

log = logging.getLogger(__name__)


class Shortcuts:
    """It lasts for one `fit`."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._model = model = runner.model
        parallel = model.parallel
        # Other ranks would wait in an exchange, and a recorded graph would not follow a change.
        is_free = parallel.ranks.size == 1 and not parallel.shards_optimizer and not model.keys.cuda_graphs
        may_split = bool(model.data and model.data.micro_batch_size is None)
        self._step_down = StepDown(model, may_split) if is_free else None
        self.compile_trial = self._start_compile_trial()
        self.graphs = self._start_graphs()
        model.before_weights_move = self._forget_addresses

    def _start_compile_trial(self) -> CompileTrial | None:
        model = self._model
        parallel = model.parallel
        if model.keys.compiles is not None or not self._runner.loss.can_replay or not model.data:
            return None
        # Compiled kernels follow the first shapes that they meet, so a resumed run may round in another way.
        if parallel.shards_optimizer or model.network.has_dropout or torch.are_deterministic_algorithms_enabled():
            return None
        # The trial compares whole gradients, for which step_in_backward has no room.
        if model.spec.memory_plan.step_in_backward or not (model.is_on_cpu or gpu.is_gpu(parallel.root_device)):
            return None
        price = seconds_per_byte(parallel.root_device)
        sizing = sizing_of(model, model.data)
        blocks = blocks_that_repay(sizing, model.network.denoiser, model.trainer.max_steps, price)
        if not blocks:
            return None
        can_repeat_step = self._step_down is not None
        run = self._runner.lone_pass
        return CompileTrial(model.network, blocks, model.compile_cache, run, parallel.ranks.rank, can_repeat_step)

    def _start_graphs(self) -> StepGraphs | None:
        model = self._model
        if model.keys.cuda_graphs is False or not model.suits_cuda_graphs:
            return None
        last_step = model.trainer.max_steps if model.trainer.max_steps >= 0 else math.inf
        if model.keys.cuda_graphs:
            return StepGraphs(model.network, model.parallel, self._runner.bare_pass, last_step, Worth())
        if not (self._runner.loss.can_replay and model.data):
            return None
        worth = graph_sizing.worth(sizing_of(model, model.data), last_step)
        return StepGraphs(model.network, model.parallel, self._replayable_pass, last_step, worth) if worth else None

    def _replayable_pass(self, images: MicroBatch) -> Tensor:
        """A replay leaves out what a loss does in Python, so graphs that nobody asked for give way to such a loss."""
        muted = self._runner.loss.muted
        muted.has_used_trainer = False
        losses = self._runner.bare_pass(images)
        if muted.has_used_trainer:
            raise RunError("the loss logs or reads the Trainer, which a replay would leave out")
        return losses

    def _forget_addresses(self) -> None:
        if self.graphs:
            self.graphs.release()

    def end(self) -> None:
        if self.compile_trial:
            self.compile_trial.end()
        self._forget_addresses()  # NCCL cannot shut down while a graph holds one of its collectives.
        self._model.before_weights_move = None

    def accumulate(self, step: Step) -> tuple[Tensor, Tensor]:
        """Passes that fail are run again, with a leaner setting or without compiled blocks, while that can help."""
        runner = self._runner
        reseed = partial(runner.seed, step.number)
        if self.compile_trial:
            self.compile_trial.prepare(step, reseed)
        if self.graphs:
            self.graphs.prepare(step, runner.loss.constants(), reseed)
        while True:
            try:
                passes = self._step_down.passes_of(step) if self._step_down else step.micro_batches
                return runner.accumulate(step.number, passes, self.graphs)
            except Exception as error:
                is_compiled = self.compile_trial is not None and self.compile_trial.is_on
                may_help = is_compiled or isinstance(error, torch.OutOfMemoryError)
                if not (may_help and self._step_down) or runner.updater.has_begun:
                    raise
                failure = error.with_traceback(None)  # Its frames hold the activations.
            self._model.parallel.clear_gradients(self._model.parallel.optimizer)
            self._step_back(step, self._step_down, failure)

    def _step_back(self, step: Step, step_down: StepDown, failure: Exception) -> None:
        setting = None
        if isinstance(failure, torch.OutOfMemoryError) and self.graphs:
            self.graphs.release()
            self.graphs = None
            setting = "--model.cuda_graphs false"
        elif isinstance(failure, torch.OutOfMemoryError):
            setting = step_down.take_next(step)

        if setting:
            log.warning(f"Step {step.number + 1:,} ran out of memory. It goes on with {setting}, to the same model.")
        elif self.compile_trial and self.compile_trial.is_on:
            self._forget_addresses()
            self.compile_trial.fall_back(failure)
        else:
            raise failure

    def step_arguments(self) -> dict[str, Any]:
        """Gives what the optimizer's step must be told."""
        return self.graphs.step_arguments() if self.graphs else {}
