"""The LightningModule: DreamBooth's loss (Ruiz et al., arXiv 2208.12242), and one optimizer step."""

import os
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from PIL.Image import Image
from torch import Tensor
from torch.optim import Optimizer

from lit_dreambooth.data.contract import MicroBatch, Needs, Step
from lit_dreambooth.errors import UserError
from lit_dreambooth.families.contract import Family
from lit_dreambooth.model import lightning_checkpoint, memory_rules, trainer_checks, writing
from lit_dreambooth.model.model import Model
from lit_dreambooth.model.network import Network
from lit_dreambooth.model.sampling import Sampling
from lit_dreambooth.model.transforms.compiling import eager
from lit_dreambooth.optim.eval_weights import evaluating
from lit_dreambooth.parallel import internals
from lit_dreambooth.planning.preparation import Preparation
from lit_dreambooth.settings.model import ModelKeys
from lit_dreambooth.step import ddp_hooks, eight_bit_trial
from lit_dreambooth.step.denoising import Denoising
from lit_dreambooth.step.huber import soften
from lit_dreambooth.step.loss import Loss, Muting, can_replay
from lit_dreambooth.step.runner import Runner
from lit_dreambooth.step.shortcuts import Shortcuts
from lit_dreambooth.step.updater import Updater

NOT_TRAINING_KEYS = frozenset(
    {"base", "base_config", "vae", "text_encoders", "lora_init", "frozen_lora", "train_distilled"}
    | {"gradient_checkpointing", "offload_blocks", "step_in_backward", "compile", "channels_last", "cuda_graphs"}
    | {"modulations_ahead", "keep_attention"}
)
"""Keys that a resume may alter. The base and the LoRAs are compared by their content."""
MONITORED = "lr_monitored"


class DreamBooth(ModelKeys, LightningModule):
    """What is trained, and how."""

    network: Network
    free_keys = NOT_TRAINING_KEYS
    can_replay_loss: ClassVar[bool] = True
    """A subclass that overrides `losses` sets this again, to keep CUDA graphs and compiling."""

    def _finish_init(self, frame: FrameType | None) -> None:
        super()._finish_init(frame)
        self.automatic_optimization = False
        self.model = Model(self)
        self.spec = self.model.spec
        self.sampling = Sampling(self.model)
        self.preparation = Preparation(self.model)
        self.denoising = Denoising(self.model)
        self.updater = Updater(self.model)
        self.muted = Muting()
        self.shortcuts: Shortcuts | None = None

    # ---- The loss ----

    def distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Gives the error of each cell of the latents."""
        return (prediction - target).square()

    def errors(self, images: MicroBatch, noise_offset: float = 0.0) -> tuple[Tensor, Tensor]:
        """Gives each image's mean error, which is squared unless `loss` says otherwise, and its timestep's weight."""
        inputs, target, time_weight = self.denoising.noised(images, noise_offset)
        error = self.distance(self.denoising.predict(inputs), target)
        error = soften(error, self, self.model.objective, inputs.timesteps)
        if images.mask is not None:
            error = error * images.mask
        return error.mean(dim=(1, 2, 3)), time_weight

    def losses(self, images: MicroBatch) -> Tensor:
        """Gives each image's share of the step's loss. The shares add up to mean(instance) + weight * mean(class)."""
        errors, time_weight = self.errors(images, self.noise_offset)
        return errors * time_weight * torch.where(images.is_prior, self.prior_loss_weight, 1.0) * images.weights

    # ---- The step ----

    def training_step(self, step: Step) -> dict[str, Any]:
        """One item is this rank's whole optimizer step, so steps count the same on any number of devices."""
        assert self.shortcuts is not None
        instance_loss, prior_loss = self.shortcuts.accumulate(step)
        norm = self.updater.step(step.number, self.optimizers(), **self.shortcuts.step_arguments())
        figures = torch.stack([instance_loss, prior_loss, norm.to(self.device)])
        outputs = {"figures": figures, "lr": self.model.parallel.optimizer.param_groups[0]["lr"]}
        # A run's own log gathers these figures later, which no rank has to wait for.
        if getattr(self.trainer, "wants_loss_at_once", True):
            outputs["loss"] = self._report(figures, outputs["lr"])
        return outputs

    def _report(self, figures: Tensor, rate: float) -> Tensor:
        """Logs the step's figures over all ranks, and gives its loss."""
        parallel = self.model.parallel
        if parallel.sync.trains_apart:  # The ranks must not meet in each step, so each estimates from its own share.
            instance_loss, prior_loss = figures[:2] * parallel.data_size
        else:
            shares = self.trainer.strategy.reduce(figures[:2].clone(), reduce_op="sum")
            instance_loss, prior_loss = shares / parallel.ranks_per_loss
        loss: Tensor = instance_loss + prior_loss
        # A run's own log passes these on to its loggers.
        to_loggers = bool(self.model.stock_adapter and self.trainer.loggers)
        # A bar reads the number at once, for which the host waits for the device.
        self.log("train/loss", loss, prog_bar=self.trainer.progress_bar_callback is not None, logger=to_loggers)
        others = {"instance_loss": instance_loss, "prior_loss": prior_loss, "grad_norm": figures[2]}
        others["lr"] = torch.full_like(loss, rate)
        self.log_dict({f"train/{name}": value for name, value in others.items()}, logger=to_loggers)
        if self.trainer.is_last_batch:
            self.updater.follow_monitor(after_validation=False)
        return loss

    def runner(self) -> Runner:
        def constants() -> dict[str, Any]:
            return {name: value for name, value in vars(self).items() if type(value) in (int, float, bool, str)}

        subclass = type(self).__name__ if self.class_path else None
        loss = Loss(self.losses, self.manual_backward, constants, self.muted, can_replay(type(self)), subclass)
        return Runner(self.model, loss, self.denoising, self.updater)

    def validation_step(self, step: Step) -> None:
        """Logs the mean error of images whose noise is the same each time."""
        with evaluating(self.network, self.model.parallel), eager():
            shares = [self.errors(images)[0] @ images.weights for images in step.micro_batches]
        loss = self.trainer.strategy.reduce(torch.stack(shares).sum(), reduce_op="sum")
        self.log("val/loss", loss, prog_bar=True, sync_dist=True)

    def predict_step(self, prompts: str | Sequence[str]) -> list[Image]:
        return self.generate(prompts)

    # ---- Using the model ----

    def generate(self, prompt: str | Sequence[str], **options: Any) -> list[Image]:
        """Samples images, with the options of `Sampling.generate`. Under a sharded strategy, call it on all ranks."""
        self._ready()
        return self.sampling.generate(prompt, **options)

    def export(self, path: str | os.PathLike[str], ema: bool = False) -> None:
        """Writes into that folder what a run's model/ holds, or with `ema` its model-ema/. Call it on all ranks."""
        self._ready()
        writing.export(self.model, os.fspath(path), ema)

    def _ready(self) -> None:
        """Loads the network if nothing has, and brings it back from the host, where a stock Trainer leaves it."""
        if not hasattr(self.model, "network"):
            self.configure_model()
        if (stock := self.model.stock_adapter) and self.device != stock.root_device:
            self.to(stock.root_device)
            internals.move_optimizers(stock.optimizers, stock.root_device)

    @property
    def family(self) -> Family:
        return self.spec.family

    def resolved(self) -> dict[str, Any]:
        return self.spec.resolved()

    def data_needs(self) -> Needs:
        model = self.model
        model.settle_edit_model()
        family = self.family
        ranks = model.parallel.ranks
        return Needs(family.resolution, family.size_multiple, model.seed, ranks, self.prior, model.editing)

    # ---- Lightning's hooks, in the order in which it calls them ----

    @property
    def trainer(self) -> Trainer:
        self.muted.has_used_trainer |= self.muted.is_on
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        vars(LightningModule)["trainer"].fset(self, trainer)
        self.model.attached = trainer

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lightning has noted the new device by now."""
        self.model.device_alone = self.device
        return super()._apply(fn, recurse)

    def log(self, *args: Any, **kwargs: Any) -> None:
        """All steps have one size, so each weighs the same in a mean over an epoch."""
        if self.muted.is_on:
            self.muted.has_used_trainer = True
        else:
            super().log(*args, **{**kwargs, "batch_size": kwargs.get("batch_size") or 1})

    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        """This is Lightning's first hook, so a Trainer is refused here before Lightning fails on it."""
        trainer_checks.check(self.trainer)
        if self.trainer.state.fn == "fit":
            lightning_checkpoint.look_ahead(self.model)
        return []

    def setup(self, stage: str) -> None:
        self.preparation.setup(stage)

    def configure_model(self) -> None:
        self.network = self.model.load()
        self._held_for_ddp = ddp_hooks.prepare(self, self.model)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A run's own checkpoints have no `state_dict`: their weights and optimizer are stored apart."""
        model = self.model
        self.updater.monitored = list(checkpoint.get(MONITORED, []))
        if "state_dict" not in checkpoint:
            return
        lightning_checkpoint.keep_layers(checkpoint, model)
        if model.loaded_by is None:
            self._modules.pop("network", None)  # Two networks may not fit.
            self.configure_model()
        ours = lightning_checkpoint.read(checkpoint, self.network)
        has_other_seed = ours["seed"] != model.seed
        model.take_up_facts(ours)
        if model.data and self.trainer.state.fn == "fit":
            memory_rules.check_resume(model, ours["card"]["settings"])
            self.updater.saved = ours if "optimizer" in ours else None
            if has_other_seed:
                model.data.setup("fit")
                self.preparation.encode_for("fit", model.data, checkpoint["global_step"])

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """After `ddp_spawn`, Lightning hands the trained weights to a module that has built nothing."""
        if self.model.loaded_by is None:
            self.configure_model()
        outcome = super().load_state_dict(state_dict, *args, **kwargs)
        if self.network.offloader:  # The weights that wait have been written over each other in their slots.
            self.network.to(next(self.network.parameters()).device)
        return outcome

    def configure_optimizers(self) -> Optimizer:
        for name, weight in self.named_parameters():
            if weight.requires_grad and not name.startswith(lightning_checkpoint.PREFIX):
                raise UserError(
                    f"{name} wants a gradient, but only the base's weights or a LoRA are trained and saved. "
                    "Freeze it with requires_grad_(False)."
                )
        return self.updater.build_optimizer()

    def on_train_start(self) -> None:
        if self.prior == "prediction" and self.model.data and self.model.data.has_prior:
            self.denoising.base()  # A copy of the base must not load inside a recorded or timed pass.
        self.updater.set_next_rates()
        self._held_for_ddp = []
        self._end_shortcuts()  # A fit that raised has left them.
        eight_bit_trial.start(self.runner())
        self.shortcuts = Shortcuts(self.runner())

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.updater.set_next_rates()

    def on_validation_end(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.updater.follow_monitor(after_validation=True)
            self.updater.set_next_rates()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.updater.monitored:
            checkpoint[MONITORED] = list(self.updater.monitored)
        if "state_dict" in checkpoint:
            lightning_checkpoint.store(checkpoint, self.model)

    def on_train_end(self) -> None:
        self._end_shortcuts()

    def teardown(self, stage: str) -> None:
        self.denoising.release_base()
        self._end_shortcuts()
        self.preparation.teardown()

    def _end_shortcuts(self) -> None:
        if self.shortcuts:
            self.shortcuts.end()
        self.shortcuts = None
