"""Every use of Lightning's private attributes. pyproject.toml pins Lightning's minor version for this."""

import traceback
from collections.abc import Callable
from datetime import timedelta
from subprocess import Popen
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from torch.optim import Optimizer

from lit_dreambooth.parallel import children


def set_global_step(trainer: Trainer, step: int) -> None:
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total
    progress.ready = progress.completed = step
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def set_place_in_epochs(trainer: Trainer, step: int, steps_per_epoch: int) -> None:
    """Puts the loop where it was after that step, as Lightning would from a checkpoint of its own."""
    epoch, batch = divmod(step, steps_per_epoch)
    epochs = trainer.fit_loop.epoch_progress
    batches = trainer.fit_loop.epoch_loop.batch_progress
    counts = [(epochs.total, epoch), (epochs.current, epoch), (batches.total, step), (batches.current, batch)]
    for tracker, count in counts:
        vars(tracker).update(ready=count, started=count, processed=count, completed=count)
    trainer.fit_loop.epoch_loop.restarting = True


def checkpoint_to_come(trainer: Trainer) -> dict[str, Any]:
    """Reads in `setup` the checkpoint that Lightning restores after it. Until then only its own call has the path."""
    for frame, _ in traceback.walk_stack(None):
        call = frame.f_locals if frame.f_code.co_name == "_run" else {}
        if call.get("self") is trainer and call.get("ckpt_path"):
            return trainer.strategy.load_checkpoint(call["ckpt_path"], weights_only=call["weights_only"])
    return {}


def batches_read(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]


def set_max_epochs(trainer: Trainer, epochs: int | None) -> None:
    trainer.fit_loop.max_epochs = epochs


def set_max_steps(trainer: Trainer, steps: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps = steps


def leave_signals_to_us(trainer: Trainer) -> None:
    """Lightning's handlers run collectives and save in mid-step, and its check waits for the device every step."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def call_before_setup(trainer: Trainer, start: Callable[[], None]) -> None:
    """Lightning has no hook for all ranks between their meeting and the datamodule's `setup`."""
    prepare_data = trainer._data_connector.prepare_data

    def start_and_prepare() -> None:
        start()
        prepare_data()

    trainer._data_connector.prepare_data = start_and_prepare  # type: ignore[method-assign]


def logged_in_step(trainer: Trainer) -> dict[str, Any]:
    """Gives what `self.log` has been given for the loggers in this step."""
    return dict(trainer._logger_connector.metrics["log"]) if trainer._results else {}


def act_after_validations(callback: EarlyStopping | ModelCheckpoint) -> None:
    """Has it act after each validation. At any other time it would see the scores of an earlier step."""
    if isinstance(callback, EarlyStopping):
        callback._check_on_train_epoch_end = False
    else:
        callback._save_on_train_epoch_end = False
        callback._every_n_train_steps = 0
        callback._every_n_epochs = 1


def saving_intervals(callback: ModelCheckpoint) -> tuple[int, int]:
    """Gives the steps and the epochs between its checkpoints. One of the two is 0."""
    return callback._every_n_train_steps, callback._every_n_epochs


def has_time_interval(callback: ModelCheckpoint) -> bool:
    return callback._train_time_interval is not None


def move_optimizers(optimizers: list[Optimizer], device: torch.device) -> None:
    _optimizers_to_device(optimizers, device)


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    owner, _, name = buffer.rpartition(".")
    return name not in module.get_submodule(owner)._non_persistent_buffers_set


def set_timeout(strategy: Strategy, timeout: timedelta) -> None:
    strategy._timeout = timeout  # type: ignore[attr-defined]


def set_data_parallel_size(strategy: Strategy, size: int) -> None:
    strategy._data_parallel_size = size  # type: ignore[attr-defined]


def watch_children_with(strategy: Strategy, watch: Callable[[list[Popen]], None]) -> None:
    """Lightning's own observer kills rank 0 when another rank exits with any status but 0, such as our 75."""
    launcher = strategy.launcher
    if not isinstance(launcher, _SubprocessScriptLauncher):
        return

    def launch(function: Callable, *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        environment = launcher.cluster_environment
        environment.validate_settings(num_devices=launcher.num_processes, num_nodes=launcher.num_nodes)
        if not environment.creates_processes_externally:
            with children.starting():
                launcher._call_children_scripts()
            watch(launcher.procs)
        _set_num_threads_if_needed(num_processes=launcher.num_processes)
        return function(*args, **kwargs)

    launcher.launch = launch  # type: ignore[method-assign]


def own_store_client() -> Any:
    """A connection of its own to the store through which the ranks met."""
    return dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]


def collectives(group: Any) -> int:
    """How many this rank has entered, in the default group and that one."""
    groups: list[Any] = [dist.distributed_c10d._get_default_group(), group]
    return sum(one._get_sequence_number_for_group() for one in groups)


def announce_optimizer_step(precision: Precision, module: Any, optimizer: Optimizer) -> None:
    """Calls the `on_before_optimizer_step` hooks, for an update that does not go through the optimizer's `step`."""
    precision._after_closure(module, optimizer)


def keep_from_ddp(module: torch.nn.Module, names: list[str]) -> None:
    """A stock DDP would broadcast these buffers before each pass, and these parameters before the first."""
    vars(module)["_ddp_params_and_buffers_to_ignore"] = names
