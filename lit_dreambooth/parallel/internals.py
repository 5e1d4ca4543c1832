"""Every use of Lightning's and torch's private attributes. pyproject.toml pins Lightning's minor version for this."""

from collections.abc import Callable
from datetime import timedelta
from subprocess import Popen
from typing import Any

import torch.distributed as dist
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher


def set_global_step(trainer: Trainer, step: int) -> None:
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total
    progress.ready = progress.completed = step
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def set_max_steps(trainer: Trainer, steps: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps = steps


def leave_signals_to_us(trainer: Trainer) -> None:
    """Lightning's handlers run collectives and save in mid-step, and its check waits for the device every step."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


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
