"""Refuses the settings and callbacks of a Trainer that the module would have to ignore."""

from lightning.pytorch import Trainer, callbacks

from lit_dreambooth.errors import UserError
from lit_dreambooth.parallel import internals, stock

_BATCH = "Set data.global_batch_size. The gradient accumulation follows from data.micro_batch_size."
REFUSED_CALLBACKS = {
    callbacks.GradientAccumulationScheduler: _BATCH,
    callbacks.BatchSizeFinder: "With data.micro_batch_size null, as many images as fit are taken.",
    callbacks.LearningRateFinder: "Sweep model.learning_rate, or set model.optimizer to prodigy.",
    callbacks.StochasticWeightAveraging: "Set model.ema_decay.",
    callbacks.WeightAveraging: "Set model.ema_decay.",
    callbacks.BaseFinetuning: "What trains is set by model.lora_targets and model.train_text_encoder.",
    callbacks.ModelPruning: "Set model.lora_rank for a small model, or prune the exported one.",
}
"""They replace the optimizer, its steps or the weights, which the module owns."""


def check_callbacks(trainer: Trainer) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        name = type(callback).__name__
        for kind, instead in REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                raise UserError(f"trainer.callbacks: {name} cannot work with this module. {instead}")
        if isinstance(callback, callbacks.ModelCheckpoint) and internals.has_time_interval(callback):
            raise UserError(
                f"trainer.callbacks: {name} ignores train_time_interval under manual optimization. Give it "
                "every_n_train_steps, or set checkpoint_every_minutes for the command or `make_trainer`."
            )


def check(trainer: Trainer) -> None:
    stock.check(trainer)
    check_callbacks(trainer)
    if trainer.accumulate_grad_batches != 1:
        raise UserError(f"The Trainer's accumulate_grad_batches is not used here. {_BATCH}")
    if trainer.gradient_clip_val:
        raise UserError("The Trainer's gradient_clip_val is not used here. Set model.max_grad_norm.")
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise UserError("The Trainer's overfit_batches is not used here. Give data.instance_data fewer images.")
