"""The LightningModule: DreamBooth's loss (Ruiz et al., arXiv 2208.12242), and one optimizer step."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from PIL.Image import Image
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from lit_dreambooth.data.contract import MicroBatch, Needs, Step
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import UserError
from lit_dreambooth.model import checks, lightning_checkpoint, memory_plan, trainer_checks
from lit_dreambooth.model.model import Model
from lit_dreambooth.model.transforms.compiling import eager
from lit_dreambooth.optim.ema import MovingAverage
from lit_dreambooth.optim.eval_weights import evaluating
from lit_dreambooth.optim.optimizers import is_well_known
from lit_dreambooth.optim.piecewise import Piecewise
from lit_dreambooth.optim.schedules import RateSchedule
from lit_dreambooth.parallel import internals
from lit_dreambooth.parallel.pipeline import Pipeline
from lit_dreambooth.parallel.stock import StockAdapter
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.planning import choosing
from lit_dreambooth.planning import graphs as graph_sizing
from lit_dreambooth.planning.choosing import Choice
from lit_dreambooth.planning.compiling import blocks_that_repay, seconds_per_byte
from lit_dreambooth.planning.planner import Sizing
from lit_dreambooth.planning.step_down import StepDown
from lit_dreambooth.settings import DEFAULT_STEPS, SampleSettings
from lit_dreambooth.step.compile_trial import CompileTrial
from lit_dreambooth.step.graphs import StepGraphs, Worth
from lit_dreambooth.step.huber import soften
from lit_dreambooth.step.pass_trial import size_of
from lit_dreambooth.step.prior import BasePredictor, Inputs
from lit_dreambooth.storage.secrecy import without_secrets
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.system import gpu

log = logging.getLogger(__name__)

NOT_TRAINING_KEYS = frozenset(
    {"base", "base_config", "vae", "text_encoders", "lora_init", "frozen_lora", "train_distilled"}
    | {"gradient_checkpointing", "offload_blocks", "step_in_backward", "compile", "channels_last", "cuda_graphs"}
)
"""Keys that a resume may alter. The base and the LoRAs are compared by their content."""
OPTIMIZER_STREAM = 2**31
"""Keeps the optimizer's random numbers apart from the dropout's, which are keyed by the rank."""
MONITORED = "lr_monitored"
HOW_TO_FORK = "To start from these weights, fit what load_from_checkpoint gives."


def _seed_torch(*key: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


class DreamBooth(Model):
    """What is trained, and how."""

    free_keys = NOT_TRAINING_KEYS
    _schedule: RateSchedule | None = None
    _saved_optimizer: dict[str, Any] | None = None
    _spread_for: tuple[Parallel, DreamBoothDataModule] | None = None
    _graphs: StepGraphs | None = None
    _compile_trial: CompileTrial | None = None
    _step_down: StepDown | None = None
    _planned_for: tuple[Parallel, DreamBoothDataModule] | None = None
    memory_choice: Choice | None = None
    """What was chosen for the keys that are `auto`, and its price."""
    _accumulators: Sequence[object] = ()
    _base_copy: BasePredictor | None = None
    _is_muted = False
    _given_max_steps: int | None = None

    def _finish_init(self, frame: FrameType | None) -> None:
        super()._finish_init(frame)
        self.automatic_optimization = False
        self._monitored: list[float] = []
        self._targets_ahead: dict[MicroBatch, Tensor] = {}

    # ---- The loss ----

    def errors(self, images: MicroBatch, noise_offset: float = 0.0) -> tuple[Tensor, Tensor]:
        """Gives each image's mean error, which is squared unless `loss` says otherwise, and its timestep's weight."""
        return self.errors_of(partial(self.parallel.forward, self.network), images, noise_offset)

    def errors_of(
        self,
        predict: Callable[..., Tensor],
        images: MicroBatch,
        noise_offset: float = 0.0,
        base: BasePredictor | None = None,
    ) -> tuple[Tensor, Tensor]:
        inputs, target, time_weight = self._noised(images, noise_offset)
        if images in self._targets_ahead:
            target = self._targets_ahead[images]
        elif images.follows_base:
            target = (base or self._base_predictor()).targets(inputs, images.follows_base, target)
        error = soften(self.distance(predict(*inputs), target), self, self.objective, inputs.timesteps)
        if images.mask is not None:
            error = error * images.mask
        return error.mean(dim=(1, 2, 3)), time_weight

    def _noised(self, images: MicroBatch, noise_offset: float) -> tuple[Inputs, Tensor, Tensor]:
        """Gives the network's inputs, the usual target, and the timesteps' weights."""
        moments = self.frozen.moments(images.pixels) if images.pixels is not None else images.moments
        assert moments is not None
        latents = self.family.draw_latents(moments, images.latent_draw)
        noise = images.noise + noise_offset * images.offset_draw if noise_offset else images.noise
        noisy, timesteps, target, time_weight = self.objective.add_noise(latents, noise, images.time_draw)

        text = images.text or images.tokens
        assert text is not None
        if images.text is None and not self.train_text_encoder:
            text = self.frozen.embed(text)
        conditions = self.family.conditions(images.geometry, self.guidance)
        return Inputs(noisy, timesteps, text, conditions), target, time_weight

    def _base_predictor(self) -> BasePredictor:
        """Where all weights train, it loads a copy of the base on first use."""
        parallel = self.parallel
        if self.lora:
            in_lockstep = parallel.equal_passes and not isinstance(parallel, Pipeline)
            return BasePredictor(partial(parallel.forward, self.network), self.network, in_lockstep)
        if self._base_copy is None:
            with torch.inference_mode(False):
                network = self.network_with({}).eval()
            if self.frozen_loras:
                self.frozen_loras.attach(network.denoiser, parallel.mixed.dtype, parallel.root_device)
            self._base_copy = BasePredictor(network)
        return self._base_copy

    def distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Gives the error of each cell of the latents."""
        return (prediction - target).square()

    def losses(self, images: MicroBatch) -> Tensor:
        """Gives each image's share of the step's loss. The shares add up to mean(instance) + weight * mean(class)."""
        errors, time_weight = self.errors(images, self.noise_offset)
        return errors * time_weight * torch.where(images.is_prior, self.prior_loss_weight, 1.0) * images.weights

    # ---- The step ----

    def training_step(self, step: Step) -> dict[str, Any]:
        """One item is this rank's whole optimizer step, so steps count the same on any number of devices."""
        parallel = self.parallel
        if self._compile_trial:
            self._compile_trial.prepare(step)
        if self._graphs:
            constants = (self.prior_loss_weight, self.noise_offset, self.guidance, self.huber_c)
            self._graphs.prepare(step, constants, reseed=partial(self._seed_passes, step.number))
        if isinstance(parallel.optimizer, Piecewise):
            parallel.optimizer.number = step.number
        instance_loss, prior_loss = self._passes_that_fit(step)
        norm = self._update(step.number)
        figures = torch.stack([instance_loss, prior_loss, norm.to(self.device)])
        rate = parallel.optimizer.param_groups[0]["lr"]
        outputs = {"figures": figures, "lr": rate}
        # A run's own log gathers these figures later, which no rank has to wait for.
        if getattr(self.trainer, "wants_loss_at_once", True):
            outputs["loss"] = self._log_step(figures, rate)
        return outputs

    def _passes(self, step: Step) -> tuple[Tensor, Tensor]:
        """Runs them all, and gives this rank's share of the instance loss and of the prior loss."""
        self._seed_passes(step.number)
        passes = self._step_down.passes_of(step) if self._step_down else step.micro_batches
        instance_loss = prior_loss = torch.zeros((), device=self.device)
        for images, losses in zip(passes, self._losses_of(passes, step), strict=True):
            instance_loss = instance_loss + torch.where(images.is_prior, 0.0, losses).sum()
            prior_loss = prior_loss + torch.where(images.is_prior, losses, 0.0).sum()
        return instance_loss, prior_loss

    def _losses_of(self, passes: list[MicroBatch], step: Step) -> Iterator[Tensor]:
        parallel = self.parallel
        if isinstance(parallel, Pipeline) and parallel.tp_size() > 1:
            yield from self._in_pipeline(parallel, passes)
            return
        for images in passes:
            gpu.make_room_for("a pass", size_of(images))
            is_last = images is passes[-1]
            with parallel.one_pass(last=is_last), self._updating(step) if is_last else nullcontext():
                losses = self._one_pass(images)
            yield losses

    def _in_pipeline(self, pipeline: Pipeline, passes: list[MicroBatch]) -> list[Tensor]:
        """Its schedule runs the network once for each image, so the base's predictions are made before it."""
        try:
            for images in passes:
                if images.follows_base and any(images.follows_base):
                    inputs, usual, _ = self._noised(images, self.noise_offset)
                    self._targets_ahead[images] = self._base_predictor().targets(inputs, images.follows_base, usual)
            return pipeline.run_passes([partial(self._checked_losses, one) for one in passes], self.without_logging)
        finally:
            self._targets_ahead.clear()

    def _updating(self, step: Step) -> AbstractContextManager[None]:
        optimizer = self.parallel.optimizer
        if not (isinstance(optimizer, Piecewise) and self.memory_plan.step_in_backward):
            return nullcontext()
        self._set_rates(step.number)
        return optimizer.in_backward()

    def _passes_that_fit(self, step: Step) -> tuple[Tensor, Tensor]:
        """Passes that fail are run again, with a leaner setting or without compiled blocks, while that can help."""
        while True:
            try:
                return self._passes(step)
            except Exception as error:
                is_compiled = self._compile_trial is not None and self._compile_trial.is_on
                may_help = is_compiled or isinstance(error, torch.OutOfMemoryError)
                if not (may_help and self._step_down) or getattr(self.parallel.optimizer, "stepped_norms", None):
                    raise
                failure = error.with_traceback(None)  # Its frames hold the activations.
            self.parallel.clear_gradients(self.parallel.optimizer)
            self._step_back(step, self._step_down, failure)

    def _step_back(self, step: Step, step_down: StepDown, failure: Exception) -> None:
        is_memory = isinstance(failure, torch.OutOfMemoryError)
        if is_memory and (setting := self._without_graphs() or step_down.take_next(step)):
            log.warning(f"Step {step.number + 1:,} ran out of memory. It goes on with {setting}, to the same model.")
        elif self._compile_trial and self._compile_trial.is_on:
            self._forget_addresses()
            self._compile_trial.fall_back(failure)
        else:
            raise failure

    def _without_graphs(self) -> str | None:
        if not self._graphs:
            return None
        self._graphs.release()
        self._graphs = None
        return "--model.cuda_graphs false"

    def _seed_passes(self, number: int) -> None:
        if self.network.has_dropout or type(self) is not DreamBooth:  # A subclass's loss may draw random numbers.
            _seed_torch(self.seed, number, self.parallel.dp_rank)

    def _checked_losses(self, images: MicroBatch) -> Tensor:
        losses = self.losses(images)
        if losses.shape != images.weights.shape:
            raise UserError(
                f"{type(self).__name__}.losses gave the shape {tuple(losses.shape)}. It must give one number "
                "for each image, multiplied by the batch's `weights`, or the model would depend on the devices."
            )
        return losses

    def _one_pass(self, images: MicroBatch) -> Tensor:
        """Adds the images' gradients to the weights', and gives their losses."""
        replayed = self._graphs.replay(images) if self._graphs else None
        with self.network.one_pass() if replayed is None else nullcontext():
            losses = self._checked_losses(images) if replayed is None else replayed
            self.manual_backward(losses.sum() * self.parallel.loss_factor)
        return losses.detach()

    def _bare_pass(self, images: MicroBatch) -> Tensor:
        """Does the same with no hook, log or exchange."""
        with self.without_logging(), self.network.one_pass():
            losses = self.losses(images)
            (losses.sum() * self.parallel.loss_factor * self.parallel.mixed.scale).backward()
        return losses.detach()

    def _start_compile_trial(self) -> CompileTrial | None:
        # A subclass's loss, like dropout, may draw random numbers, and then no two passes can be compared.
        if self.compiles is not None or not self.suits_compile_trial or type(self) is not DreamBooth or not self.data:
            return None
        price = seconds_per_byte(self.parallel.root_device)
        blocks = blocks_that_repay(self._sizing(self.data), self.network.denoiser, self.trainer.max_steps, price)
        if not blocks:
            return None
        rank = self.parallel.ranks.rank
        return CompileTrial(self.network, blocks, self.compile_cache, self._bare_pass, rank, bool(self._step_down))

    def _end_shortcuts(self) -> None:
        if self._compile_trial:
            self._compile_trial.end()
        self._compile_trial = None
        self._graphs = None

    @property
    def records_graphs(self) -> bool:
        return self._graphs is not None

    def _forget_addresses(self) -> None:
        if self._graphs:
            self._graphs.release()

    def _start_graphs(self) -> StepGraphs | None:
        if self.cuda_graphs is False or not self.suits_cuda_graphs:
            return None
        last_step = self.trainer.max_steps if self.trainer.max_steps >= 0 else math.inf
        worth = None
        if self.cuda_graphs:
            worth = Worth()
        elif type(self) is DreamBooth and self.data:  # A replay would leave out what a subclass does in Python.
            worth = graph_sizing.worth(self._sizing(self.data), last_step)
        return StepGraphs(self.network, self.parallel, self._bare_pass, last_step, worth) if worth else None

    def _set_rates(self, number: int) -> None:
        if self._schedule is None:
            raise UserError("configure_optimizers was replaced. Set model.optimizer and model.lr_schedule instead.")
        scale = self.parallel.rate_factor if self.optimizer_choice.kind.normalises else 1.0
        self._schedule.apply(number, self.trainer.max_steps, scale, self._monitored)

    def _set_next_rates(self) -> None:
        """LearningRateMonitor reads a step's rates before any hook of the module's is called for that step."""
        if self.trainer.global_step != self.trainer.max_steps:
            self._set_rates(self.trainer.global_step)

    def on_train_start(self) -> None:
        if self.prior == "prediction" and self.data and self.data.has_prior:
            self._base_predictor()  # A copy of the base must not load inside a recorded or timed pass.
        self._set_next_rates()
        self._accumulators = ()
        self._end_shortcuts()  # A fit that raised has left them.
        # Other ranks would wait in an exchange, and a recorded graph would not follow a change.
        is_free = self.parallel.ranks.size == 1 and not self.parallel.shards_optimizer and not self.cuda_graphs
        may_split = bool(self.data and self.data.micro_batch_size is None)
        self._step_down = StepDown(self, may_split) if is_free else None
        self._compile_trial = self._start_compile_trial()
        self._graphs = self._start_graphs()

    def on_train_end(self) -> None:
        self._end_shortcuts()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._set_next_rates()

    def _update(self, number: int) -> Tensor:
        """Makes the optimizer's step, and gives the gradient's norm."""
        self._set_rates(number)
        if self.average:
            self.average.step = number
        if not is_well_known(type(self.parallel.optimizer)):
            # If it draws random numbers, they must be the same on every rank and after a resume.
            _seed_torch(self.seed, number, OPTIMIZER_STREAM)
        self.note_step(number + 1)
        for_graphs = self._graphs.step_arguments() if self._graphs else {}
        norm: Tensor = self.optimizers().step(max_norm=self.max_grad_norm, **for_graphs)  # type: ignore[union-attr]
        return norm

    def _log_step(self, figures: Tensor, rate: float) -> Tensor:
        """Logs the step's figures over all ranks, and gives its loss."""
        parallel = self.parallel
        if parallel.sync.trains_apart:  # The ranks must not meet in each step, so each estimates from its own share.
            instance_loss, prior_loss = figures[:2] * parallel.dp_size
        else:
            shares = self.trainer.strategy.reduce(figures[:2].clone(), reduce_op="sum")
            instance_loss, prior_loss = shares / parallel.tp_size()
        loss: Tensor = instance_loss + prior_loss
        # A run's own log passes these on to its loggers.
        to_loggers = isinstance(parallel, StockAdapter) and bool(self.trainer.loggers)
        # A bar reads the number at once, for which the host waits for the device.
        self.log("train/loss", loss, prog_bar=self.trainer.progress_bar_callback is not None, logger=to_loggers)
        others = {"instance_loss": instance_loss, "prior_loss": prior_loss, "grad_norm": figures[2]}
        others["lr"] = torch.full_like(loss, rate)
        self.log_dict({f"train/{name}": value for name, value in others.items()}, logger=to_loggers)
        if self.trainer.is_last_batch:
            self._follow_monitor(after_validation=False)
        return loss

    @property
    def monitor(self) -> str | None:
        """The metric that the learning rate follows, once the optimizer is built."""
        return self._schedule.monitor if self._schedule else None

    def _follow_monitor(self, after_validation: bool) -> None:
        """A ReduceLROnPlateau gets a `val/` metric after each validation, and any other after each epoch."""
        monitor = self.monitor
        if monitor and monitor.startswith("val/") == after_validation:
            metrics = self.trainer.callback_metrics
            if monitor not in metrics:
                raise UserError(f"model.lr_schedule monitors {monitor}, which is not one of {', '.join(metrics)}.")
            self._monitored.append(self.parallel.ranks.first(lambda: float(metrics[monitor])))

    def rehearse(self, step: Step) -> None:
        """Runs a step's micro-batches with no exchange and no update, to time them."""
        for images in step.micro_batches:
            self._bare_pass(images)

    @contextmanager
    def without_logging(self) -> Iterator[None]:
        """Keeps what a subclass logs in its loss out of the log, where that loss belongs to no step."""
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False

    def log(self, *args: Any, **kwargs: Any) -> None:
        """All steps have one size, so each weighs the same in a mean over an epoch."""
        if not self._is_muted:
            super().log(*args, **{**kwargs, "batch_size": kwargs.get("batch_size") or 1})

    def validation_step(self, step: Step) -> None:
        """Logs the mean error of images whose noise is the same each time."""
        with evaluating(self.network, self.parallel), eager():
            shares = [self.errors(images)[0] @ images.weights for images in step.micro_batches]
        loss = self.trainer.strategy.reduce(torch.stack(shares).sum(), reduce_op="sum")
        self.log("val/loss", loss, prog_bar=True, sync_dist=True)

    def on_validation_end(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._follow_monitor(after_validation=True)
            self._set_next_rates()

    def predict_step(self, prompts: str | Sequence[str]) -> list[Image]:
        """Samples an image of each prompt."""
        return self.generate(prompts)

    # ---- Setting itself up ----

    def data_needs(self) -> Needs:
        return Needs(self.family.resolution, self.family.size_multiple, self.seed, self.parallel.ranks, self.prior)

    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        """This is Lightning's first hook, so a Trainer is refused here before Lightning fails on it."""
        trainer_checks.check(self.trainer)
        if self.trainer.state.fn == "fit":
            self._look_ahead_at_checkpoint()
        return []

    def setup(self, stage: str) -> None:
        """Encodes the data before the denoiser loads, since the text encoders may not fit beside it."""
        if isinstance(self.parallel, StockAdapter):
            trainer_checks.check(self.trainer)
            checks.check_keys(self)
            checks.check_layout(self)
            if stage == "fit":
                self._begin_or_go_on()
            self.parallel.take_over_precision()
        elif stage != "fit" and self.parallel.shards_optimizer:
            raise UserError(
                f"trainer.{stage} cannot run under {self.parallel.label}. Call model.generate on all ranks, or open "
                "the run with load_run."
            )
        if stage == "predict":
            return
        if self.data is None:
            raise UserError(
                f"DreamBooth needs our datamodule, as in trainer.{stage}(model, DreamBoothDataModule(...))."
            )
        if not self.data.is_indexed:
            raise UserError(f"{type(self.data).__name__}.setup has indexed nothing. It must call super().setup(stage).")
        self.spread(self.data)
        if stage == "fit":
            self.settle_length(self.data)
        self._encode_for(stage, self.data, self.trainer.global_step)
        if stage == "fit" and isinstance(self.parallel, StockAdapter):
            self.data.say_repeated_faults(HOW_TO_FORK)

    def _look_ahead_at_checkpoint(self) -> None:
        """A checkpoint's keys must be known before its run's data is read, and before any refusal."""
        checkpoint = internals.checkpoint_to_come(self.trainer)
        if ours := checkpoint.get(lightning_checkpoint.KEY):
            self.trained_with = ours["card"]["settings"]
            self._keep_layers_of(checkpoint)
            if self.data:
                self.data.keep_reading_of({"reading_version": lightning_checkpoint.FIRST_READING_VERSION, **ours})

    def _begin_or_go_on(self) -> None:
        if self.trained_with:
            checks.warn_stored_run(self, HOW_TO_FORK)
        else:
            checks.refuse(checks.doubts_of(self))

    def _encode_for(self, stage: str, data: DreamBoothDataModule, first_step: int) -> None:
        if stage == "fit":
            self.prepare(data, first_step)
        if stage != "fit" or self.trainer.enable_validation:
            data.prepare_validation(self.frozen)
        self.release_frozen()

    def configure_model(self) -> None:
        super().configure_model()
        parallel = self.parallel
        if self._trainer and self.trainer.state.fn == "fit" and self.suits_cuda_graphs and parallel.ranks.size > 1:
            # DDP's hooks run on the stream on which the weights' autograd nodes were made, and Lightning builds DDP on
            # a side stream. That one would not wait for gradients that a replay or a joined LoRA adds by itself. So
            # the nodes are made here, on the stream that computes, and are held until DDP holds them.
            self.to(parallel.root_device)
            self._accumulators = [get_gradient_edge(weight).node for weight in self.network.trained().values()]

    def _sizing(self, data: DreamBoothDataModule) -> Sizing:
        return getattr(self._trainer, "sizing", None) or Sizing(self, data)

    def plan_memory(self, data: DreamBoothDataModule) -> None:
        """Chooses the memory keys that are `auto`, unless they are chosen for this Trainer already."""
        gpu.cap_allocator(self.parallel.root_device)
        # A network that is loaded keeps the form that it has.
        if self.keys_to_plan and self._planned_for != (self.parallel, data) and self._loaded_by is None:
            self.memory_choice = choosing.for_training(self._sizing(data))
            self.follow(self.memory_choice.plan)
            self._planned_for = (self.parallel, data)
            for line in self.memory_choice.lines(self.keys_to_plan) if isinstance(self.parallel, StockAdapter) else ():
                log.info(line)

    def load_for_sampling(
        self, weights: Mapping[str, Lazy], prompts: Sequence[str], samples: SampleSettings | None = None
    ) -> None:
        gpu.cap_allocator(self.parallel.root_device)
        if "offload_blocks" in self.keys_to_plan:
            count = choosing.blocks_for_sampling(self._sizing(self.data or DreamBoothDataModule()))
            self.follow(replace(self.memory_plan, offload_blocks=count))
        super().load_for_sampling(weights, prompts, samples)

    def spread(self, data: DreamBoothDataModule) -> None:
        """Spreads the data's steps over this Trainer's devices, unless they are spread over them already."""
        if self._spread_for != (self.parallel, data):
            self.plan_memory(data)
            self._sizing(data).spread_steps()
            self.frozen.decodes_in_tiles = self._sizing(data).decodes_in_tiles()
            self._spread_for = (self.parallel, data)

    def settle_length(self, data: DreamBoothDataModule) -> None:
        """Turns the Trainer's max_epochs into max_steps. An epoch need not end at the end of a step."""
        trainer = self.trainer
        if self._given_max_steps is None:
            self._given_max_steps = trainer.max_steps
        limits = [trainer.max_steps] if trainer.max_steps >= 0 else []
        if (trainer.max_epochs or -1) > 0:
            limits.append(data.steps_for_epochs(trainer.max_epochs or 0))
        schedule = self.schedule_choice
        if limits:
            internals.set_max_steps(trainer, min(limits))
            schedule.check(self.optimizer_choice, list(self.rates().values()), trainer.max_steps)
        elif schedule.depends_on_length:
            raise UserError(f"model.lr_schedule {schedule.name} needs the run's length. Give the Trainer max_steps.")

    def prepare(self, data: DreamBoothDataModule, first_step: int) -> None:
        """Has the data encoded for the steps from that one on, unless it is already."""
        last_step = self.trainer.max_steps if self.trainer.max_steps >= 0 else first_step + DEFAULT_STEPS
        if not data.is_prepared_for(self.frozen, last_step):
            ranks = self.parallel.ranks
            data.prepare(base=self.frozen, ranks=ranks, first_step=first_step, last_step=max(first_step, last_step))
        self.note_training(data)

    def configure_optimizers(self) -> Optimizer:
        strays = [name for name, weight in self.named_parameters() if weight.requires_grad]
        strays = [name for name in strays if not name.startswith(lightning_checkpoint.PREFIX)]
        if strays:
            raise UserError(
                f"{strays[0]} wants a gradient, but only the base's weights or a LoRA are trained and saved. "
                "Freeze it with requires_grad_(False)."
            )
        piecewise_seed = self.seed if self.memory_plan.is_piecewise else None
        optimizer = self.optimizer_choice.build_for(self.network.trained(), self.rates(), piecewise_seed)
        self.average = MovingAverage(optimizer, self.ema_decay) if self.ema_decay else None
        self._schedule = self.schedule_choice.start(optimizer)
        if isinstance(self.parallel, StockAdapter):
            self.parallel.optimizers = [optimizer]
        if self._saved_optimizer:
            lightning_checkpoint.restore_optimizer(self._saved_optimizer, self.network, self.parallel)
            self._saved_optimizer = None
        else:
            self._monitored = []
        return optimizer

    def teardown(self, stage: str) -> None:
        if isinstance(self.parallel, StockAdapter):
            self.parallel.hand_back_precision()
            if self._given_max_steps is not None:  # The script may raise max_epochs, and fit again.
                internals.set_max_steps(self.trainer, self._given_max_steps)
        self._given_max_steps = None
        self._base_copy = None
        self._end_shortcuts()
        gpu.lift_cap(self.parallel.root_device)

    # ---- Checkpoints. A run's own have no `state_dict`: their weights and optimizer are stored apart. ----

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._monitored:
            checkpoint[MONITORED] = list(self._monitored)
        if "state_dict" in checkpoint:
            facts = self.facts() | ({"reading_version": self.data.reading_version} if self.data else {})
            lightning_checkpoint.store(checkpoint, self.network, self.parallel, without_secrets(facts))
            for name in (self.CHECKPOINT_HYPER_PARAMS_KEY, DreamBoothDataModule.CHECKPOINT_HYPER_PARAMS_KEY):
                if name in checkpoint:
                    checkpoint[name] = without_secrets(checkpoint[name])

    def _keep_layers_of(self, checkpoint: dict[str, Any]) -> None:
        """`load_from_checkpoint` builds the network before it shows the checkpoint, so that may be built again."""
        if not self.lora or lightning_checkpoint.KEY not in checkpoint:
            return
        prefix = lightning_checkpoint.PREFIX
        names = {name.removeprefix(prefix) for name in checkpoint["state_dict"] if name.startswith(prefix)}
        self.keep_layers(checkpoint[lightning_checkpoint.KEY]["card"]["settings"], names)
        has_other_layers = self._loaded_by is not None and names != self.network.trained().keys()
        if has_other_layers and names == self.empty_network(torch.float32).trained().keys():
            del self.network
            self._loaded_by = None

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._monitored = list(checkpoint.get(MONITORED, []))
        if "state_dict" not in checkpoint:
            return
        self._keep_layers_of(checkpoint)
        if self._loaded_by is None:
            self.configure_model()
        ours = lightning_checkpoint.read(checkpoint, self.network)
        has_other_seed = ours["seed"] != self.seed
        self.take_up_facts(ours)
        if self._trainer and self.trainer.state.fn == "fit" and self.data:
            memory_plan.check_resume(self, ours["card"]["settings"])
            self._saved_optimizer = ours if "optimizer" in ours else None
            if has_other_seed:
                self.data.setup("fit")
                self._encode_for("fit", self.data, checkpoint["global_step"])
