"""Makes Lightning's EarlyStopping and ModelCheckpoint work in a run, and refuses what they could not follow."""

import logging
from collections.abc import Collection

from lightning.pytorch.callbacks import (
    DeviceStatsMonitor,
    EarlyStopping,
    LearningRateMonitor,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)

from lit_dreambooth.errors import UserError
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model import trainer_checks
from lit_dreambooth.parallel import internals
from lit_dreambooth.quality.scoring import BEST_SCORE, EDIT_METRICS, SCORE
from lit_dreambooth.run import checkpoint

log = logging.getLogger(__name__)

STEP_METRICS = ("train/loss", "train/instance_loss", "train/prior_loss", "train/grad_norm", "train/lr")
COUNTERS = ("step", "epoch")
"""ModelCheckpoint offers these itself."""
FOLDER = "lightning-checkpoints"
"""The run's own checkpoints have Lightning's usual folder."""

Monitor = EarlyStopping | ModelCheckpoint


def _monitors(trainer: RunTrainer) -> list[Monitor]:
    return [one for one in trainer.users_callbacks if isinstance(one, Monitor)]


def follows_validation(metric: str | None) -> bool:
    return bool(metric and metric.startswith("val/"))


def monitored(trainer: RunTrainer) -> list[tuple[str, str]]:
    """Gives each metric that something follows, after the config key and the class that ask for it."""
    found = [(f"trainer.callbacks: {type(one).__name__}", one.monitor) for one in _monitors(trainer)]
    found.append(("model.lr_schedule", trainer.module.spec.schedule_choice.monitor))
    return [(owner, metric) for owner, metric in found if metric and metric not in COUNTERS]


def check_is_logged(owner: str, metric: str, logged: Collection[str]) -> None:
    if metric not in logged:
        raise UserError(f"{owner} monitors {metric}, which the run does not log. Choose from {', '.join(logged)}.")


def _validation_metrics(trainer: RunTrainer) -> list[str]:
    validation = trainer.settings.validation
    if not validation.every:
        return []
    names = [SCORE, *EDIT_METRICS, *trainer.evaluation().scorer.encoder_names]
    if validation.data:
        names.append("loss")
    if not (validation.class_prompt or trainer.data.has_prior):
        names.remove("pres")
    if validation.images_per_prompt == 1:
        names.remove("div")
    return [*(f"val/{name}" for name in names), BEST_SCORE]


def _check_metrics(trainer: RunTrainer) -> None:
    """A user's own code may log any name. Such a name is checked when the first epoch ends."""
    is_stock = all(type(one).__module__.startswith("lightning.") for one in trainer.users_callbacks)
    is_known = is_stock and not trainer.module.class_path
    validation = trainer.settings.validation
    for owner, metric in monitored(trainer):
        if follows_validation(metric) and not validation.every:
            raise UserError(f"{owner} monitors {metric}, which needs validation.every. Set that, such as to 100.")
        if metric == "val/loss" and not validation.data:
            raise UserError(f"{owner} monitors val/loss, which needs held-out images. Set validation.data.")
        if is_known or follows_validation(metric):
            check_is_logged(owner, metric, [*STEP_METRICS, *_validation_metrics(trainer)])


def _check_saving(trainer: RunTrainer, saver: ModelCheckpoint) -> None:
    steps, epochs = internals.saving_intervals(saver)
    every = trainer.settings.validation.every
    if follows_validation(saver.monitor) and (steps not in (0, every) or epochs > 1):
        raise UserError(
            f"trainer.callbacks: ModelCheckpoint monitors {saver.monitor}, which is new every {every} steps. Remove "
            "its every_n_train_steps and every_n_epochs: validation.every sets how often it saves."
        )


def _check_direction(trainer: RunTrainer) -> None:
    for monitor in _monitors(trainer):
        if monitor.monitor in (f"val/{SCORE}", BEST_SCORE) and monitor.mode == "min":
            problem = (
                f"trainer.callbacks: {type(monitor).__name__} takes the lowest {monitor.monitor} for the best, but a "
                "higher score is better. Give it mode: max."
            )
            if not checkpoint.steps(trainer.run):
                raise UserError(problem)
            log.warning(problem)


def check(trainer: RunTrainer) -> None:
    trainer_checks.check_callbacks(trainer)
    _check_metrics(trainer)
    _check_direction(trainer)
    for callback in trainer.users_callbacks:
        name = type(callback).__name__
        if isinstance(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False):
            raise UserError(
                f"trainer.callbacks: {name} would save in the middle of a step that failed. A signal already saves "
                "the run, and checkpoint_every_minutes bounds what a crash can lose."
            )
        if isinstance(callback, ModelCheckpoint):
            _check_saving(trainer, callback)
        has_logger = trainer.loggers or trainer.settings.uses_wandb
        if isinstance(callback, LearningRateMonitor | DeviceStatsMonitor) and not has_logger:
            raise UserError(f"trainer.callbacks: {name} writes to a logger. Set trainer.logger or wandb.project.")


def adapt(trainer: RunTrainer) -> None:
    """Call before the callbacks' `setup`, in which they settle when they act and where they write."""
    for monitor in _monitors(trainer):
        if follows_validation(monitor.monitor):
            internals.act_after_validations(monitor)
        if isinstance(monitor, ModelCheckpoint) and monitor.dirpath is None:
            run = trainer.run
            monitor.dirpath = f"{run.location if run.is_remote else run.root}/{FOLDER}"


def _rule_of(stopper: EarlyStopping) -> str:
    limits = ("patience", "min_delta", "stopping_threshold", "divergence_threshold")
    return " ".join([stopper.state_key, *(f"{name}={getattr(stopper, name)}" for name in limits)])


def stopping_rules(trainer: RunTrainer) -> list[str]:
    """Gives a text for each EarlyStopping's settings. A run that one has stopped is finished while they stay."""
    return [_rule_of(one) for one in _monitors(trainer) if isinstance(one, EarlyStopping)]


def stopper(trainer: RunTrainer) -> EarlyStopping | None:
    """Gives the EarlyStopping that has ended the run before its last step."""
    stoppers = [one for one in _monitors(trainer) if isinstance(one, EarlyStopping) and one.stopping_reason_message]
    return stoppers[0] if stoppers and trainer.global_step < trainer.max_steps else None


def rule_that_stopped(trainer: RunTrainer) -> str | None:
    found = stopper(trainer)
    return _rule_of(found) if found else None
