"""Fits the user's own callbacks into a run, and keeps their state and a subclass's in its checkpoints."""

import logging
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ProgressBar

from lit_dreambooth.callbacks.run_callback import RunCallback
from lit_dreambooth.errors import UserError
from lit_dreambooth.job import monitors
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model.state import STATES
from lit_dreambooth.parallel.strategy import own_buffers
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.storage.nested import Packer
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.system import console

log = logging.getLogger(__name__)

CALLBACKS = "callbacks"
DATA = "datamodule"
BUFFERS = "buffers"
STOPPED_BY = "stopped_by_callback"
FIX = "It may hold numbers, texts, paths, tensors and arrays, in lists, tuples, sets, deques and dicts."


def _collect(trainer: RunTrainer) -> dict[str, Any]:
    """Gives what Lightning would put into a checkpoint of its own, but for the weights, the optimizer and the loop."""
    states = {callback.state_key: callback.state_dict() for callback in trainer.users_callbacks}
    found: dict[str, Any] = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        CALLBACKS: {key: state for key, state in states.items() if state},
        DATA: trainer.data.state_dict(),
        BUFFERS: own_buffers(trainer.module),
    }
    for callback in trainer.users_callbacks:
        callback.on_save_checkpoint(trainer, trainer.module, found)
    trainer.module.on_save_checkpoint(found)
    return found


def pack_states(trainer: RunTrainer, strict: bool = False) -> tuple[dict[str, Any], dict[str, Lazy]]:
    """Gives the states as JSON, and their tensors. One that is no data must not cost a run its checkpoint."""
    tensors: dict[str, Lazy] = {}
    packer = Packer({}, tensors, trainer.strategy.root_device)
    states = _collect(trainer)

    def pack_each(values: dict[str, Any], key: str) -> dict[str, Any]:
        packed = {}
        for name, value in values.items():
            try:
                packed[name] = packer.pack(value)
            except TypeError as error:
                problem = f"{key}: the state of {name} cannot be saved without pickle, since {error}. {FIX}"
                if strict:
                    raise UserError(problem) from None
                log.warning(f"{problem} This checkpoint leaves it out.")
        return packed

    callbacks = pack_each(states.pop(CALLBACKS), "trainer.callbacks")
    data = pack_each({DATA: states.pop(DATA)}, "data.class_path")
    return {CALLBACKS: callbacks, **data, **pack_each(states, "model.class_path")}, tensors


def _unpack_states(saved: Checkpoint, trainer: RunTrainer) -> dict[str, Any]:
    packer = Packer({}, saved.section(STATES), trainer.strategy.root_device)
    packed = dict(saved.manifest[STATES])
    callbacks = {key: packer.unpack(state) for key, state in packed.pop(CALLBACKS).items()}
    return {CALLBACKS: callbacks} | {name: packer.unpack(value) for name, value in packed.items()}


def call_validation_hooks(trainer: RunTrainer, *names: str) -> None:
    """A run's validation is not Lightning's loop, so a progress bar has nothing to show of it."""
    for name in names:
        for callback in trainer.users_callbacks:
            if not isinstance(callback, ProgressBar):
                getattr(callback, name)(trainer, trainer.module)
        getattr(trainer.module, name)()


class UsersParts(RunCallback):
    def __init__(self, trainer: RunTrainer) -> None:
        super().__init__(trainer)
        self._states: dict[str, Any] = {}

    def before_setup(self) -> None:
        monitors.check(self.trainer)  # A module's `configure_callbacks` may have added some since the first check.
        monitors.adapt(self.trainer)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pack_states(self.trainer, strict=True)
        saved = self.trainer.module.spec.resumes
        if saved and STATES in saved.manifest:
            self._states = _unpack_states(saved, self.trainer)
            self._restore_callbacks(saved.manifest.get(STOPPED_BY))

    def _restore_callbacks(self, stopped_by: str | None) -> None:
        trainer = self.trainer
        is_stopped = stopped_by in monitors.stopping_rules(trainer)
        for callback in trainer.users_callbacks:
            callback.on_load_checkpoint(trainer, trainer.module, self._states)
            state = self._states[CALLBACKS].get(callback.state_key)
            if state and isinstance(callback, EarlyStopping):
                state = state | {"patience": callback.patience}  # A run can be told to be more patient.
                if not is_stopped:
                    state = {name: value for name, value in state.items() if not name.startswith("stopping_reason")}
            if state:
                callback.load_state_dict(state)
        trainer.should_stop = is_stopped

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The module's state comes only now, since building the optimizer resets the schedule's."""
        if any(getattr(callback, "verbose", False) for callback in self.trainer.users_callbacks):
            console.let_lightning_speak()
        if not self._states:
            return
        module = self.trainer.module
        module.on_load_checkpoint(self._states)
        for name, buffer in own_buffers(module).items():
            buffer.copy_(self._states.get(BUFFERS, {}).get(name, buffer))
        if self._states.get(DATA):
            self.trainer.data.load_state_dict(self._states[DATA])
        self._states = {}

    def after_step(self) -> None:
        """ModelCheckpoint would only warn of a metric that nothing logs, and never save."""
        if self.trainer.is_last_batch and self.trainer.wants_loss_at_once:
            for owner, metric in monitors.monitored(self.trainer):
                if not monitors.follows_validation(metric):
                    monitors.check_is_logged(owner, metric, self.trainer.callback_metrics)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stopper = monitors.stopper(self.trainer)
        if stopper:
            log.info(f"Stopping early, at step {trainer.global_step:,}: {stopper.stopping_reason_message}")
