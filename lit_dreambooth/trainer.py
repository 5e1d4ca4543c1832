"""`make_trainer`: a Trainer that does all that `lit-dreambooth fit` does."""

import atexit
import dataclasses
import difflib
import logging
import os
import signal
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, get_args

import torch
from lightning.fabric.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar

from lit_dreambooth import callbacks, preflight, storage
from lit_dreambooth.callbacks.run_callback import RunCallback
from lit_dreambooth.callbacks.setup import AlreadyFinished
from lit_dreambooth.clusters import hardware, launch, slurm
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import RunError, Stopped, UserError
from lit_dreambooth.job import identity
from lit_dreambooth.job import options as option_checks
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.parallel import children, internals, strategy_names
from lit_dreambooth.parallel.ddp import DDP
from lit_dreambooth.parallel.precision import MixedPrecision
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.parallel.sync.cost import Sync
from lit_dreambooth.parallel.xla import SpmdAccelerator
from lit_dreambooth.planning import advice
from lit_dreambooth.settings import DEFAULT_STEPS, Mode, Settings
from lit_dreambooth.settings.keys import plain
from lit_dreambooth.system import console, libraries, signals, told

log = logging.getLogger(__name__)

LOG_EVERY = 10
SECONDS_FOR_RANKS_TO_END = 10
RAM_ADVICE = (
    "The machine ran out of RAM. Close other programs, or ask for more. Where blocks are offloaded, "
    "--model.quantize int8 halves what they take."
)


def is_out_of_ram(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error))


def out_of_memory_advice(trainer: RunTrainer) -> str:
    sizing = trainer.sizing
    footprint = sizing.footprint()
    placement = sizing.placement()
    peak = footprint.peak(placement)
    # What ran out was evidently too much, whatever the prediction says.
    room = int(min(sizing.device_memory, (peak - 1) / advice.USABLE_SHARE))
    cause = (
        f"Out of memory on {hardware.describe(trainer.strategy.root_device)} "
        f"({console.memory_size(sizing.device_memory)}); this run needs about {console.memory_size(peak)} of it "
        "to itself. Add one of:"
    )
    return "\n  ".join([cause, *advice.memory_lines(sizing.memory_fixes(footprint, placement, room))])


class DreamBoothTrainer(RunTrainer):
    """Trains into a run's folder, and resumes the run that is there. `make_trainer` builds it."""

    def fit(  # type: ignore[override]
        self,
        module: LightningModule,
        train_dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
        ckpt_path: None = None,
    ) -> None:
        """Raises `UserError` for what cannot work, and `Stopped` once a signal has had the run saved."""
        data = datamodule or train_dataloaders
        if not isinstance(module, DreamBooth) or not isinstance(data, DreamBoothDataModule):
            raise UserError(
                "This trainer takes a DreamBooth and a DreamBoothDataModule, or subclasses of them. Train another "
                "module with Lightning's own Trainer."
            )
        if ckpt_path is not None:
            raise UserError("ckpt_path is not used here: the run in output_dir resumes by itself. Leave it out.")
        self.attach(module, data)
        self._say_devices()
        preflight.check(self, self.world_size, self.num_nodes)
        given = list(self.callbacks)
        loggers = list(self.loggers)
        max_epochs = self.max_epochs
        if not any(isinstance(callback, RunCallback) for callback in given):
            self.callbacks += callbacks.for_run(self)
        self.limit_val_batches = 0  # A run scores its samples, in place of Lightning's validation loop.
        try:
            with signals.caught():
                self._fit_run(module, data)
        finally:
            data.teardown("fit")
            self.run.unlock()
            told.forget()
            self.callbacks = given
            self.loggers = loggers
            internals.set_max_epochs(self, max_epochs)
            self.limit_val_batches = 1.0

    def _say_devices(self) -> None:
        strategy = self.parallel
        count = self.world_size * strategy.images_in_pass(1)
        devices = hardware.describe(strategy.root_device)
        if count > 1:
            devices = f"{count} x {devices}"
        if self.num_nodes > 1:
            devices += f" on {self.num_nodes} nodes"
        how = "" if strategy.label == Parallel.label else f", {strategy.label}, sync {strategy.sync}"
        log.info(f"Device:   {devices}, {self.precision}{how}")

    def _fit_run(self, module: DreamBooth, data: DreamBoothDataModule) -> None:
        try:
            super().fit(module, datamodule=data)
        except AlreadyFinished as finished:
            log.info(str(finished))
        except Stopped as stop:
            if stop.signal == signal.SIGUSR1 and slurm.is_batch_job():
                self.run.unlock()
                self.parallel.ranks.first(slurm.requeue)
            raise
        except MisconfigurationException as error:
            raise UserError(f"trainer: {error}") from error
        except Exception as error:
            if is_out_of_ram(error) and not module.model.is_on_cpu:
                raise RunError(RAM_ADVICE) from error
            if not (is_out_of_ram(error) or isinstance(error, torch.OutOfMemoryError)):
                raise
            raise RunError(out_of_memory_advice(self)) from error

    def start_callbacks(self) -> None:
        for callback in self.callbacks:
            if isinstance(callback, RunCallback):
                callback.before_setup()


def _settings_from(given: Mapping[str, Any]) -> Settings:
    """A section, such as `samples`, may be given as a dict."""
    values = dict(given)
    for field in dataclasses.fields(Settings):
        section: Any = field.type
        if dataclasses.is_dataclass(section) and isinstance(values.get(field.name), Mapping):
            _check_names(values[field.name], [one.name for one in dataclasses.fields(section)], f"{field.name}.")
            values[field.name] = section(**values[field.name])  # type: ignore[operator]
    settings = Settings(**values)
    if settings.sync not in get_args(Mode):
        raise UserError(f"sync is {settings.sync!r}, but must be one of {', '.join(get_args(Mode))}.")
    return settings


def _check_names(given: Mapping[str, Any], known: list[str], prefix: str = "") -> None:
    for name in given:
        if name not in known:
            guess = "".join(f" Did you mean {prefix}{close}?" for close in difflib.get_close_matches(name, known, 1))
            raise UserError(f"make_trainer takes no {prefix}{name}.{guess}")


def _by_dotted_name(values: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            found |= {f"{name}.{inner}": one for inner, one in value.items()}
        else:
            found[name] = value
    return found


def _recorded(options: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the options that a config can hold. Of the objects, only a strategy of ours has a name."""
    values = {name: value for name, value in options.items() if identity.is_data(value)}
    label = getattr(options.get("strategy"), "label", None)
    return values | ({"strategy": label} if label in strategy_names.NAMES else {})


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _hardware_options(settings: Settings, options: Mapping[str, Any], joins_cluster: bool) -> dict[str, Any]:
    """Gives the accelerator, the devices, the strategy and the plugins that the options come to on this machine."""
    nodes = options["num_nodes"]
    accelerator = hardware.accelerator(options["accelerator"])
    if accelerator == "tpu":
        strategy = hardware.tpu_strategy(options["strategy"], options["devices"], nodes)
        devices = [strategy.root_device]
        assigned = options["devices"]
    else:
        devices = hardware.devices(accelerator, options["devices"])
        strategy = hardware.strategy(options["strategy"], devices[0], len(devices) * nodes)
        assigned = hardware.assign(strategy, devices)
    precision = hardware.precision(options["precision"], devices[0])
    hardware.set_tf32(precision)
    exchanges = isinstance(strategy, DDP) and len(devices) * nodes > 1
    sync = Sync(settings.sync if exchanges else "exact", settings.sync_period, settings.sync_rank)
    strategy.configure(sync, timedelta(seconds=settings.timeout))

    plugins = _as_list(options["plugins"])
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        plugins.append(launch.environment(len(devices), nodes) if joins_cluster else LightningEnvironment())
    return {
        "accelerator": SpmdAccelerator() if accelerator == "tpu" else accelerator,
        "devices": assigned,
        "strategy": strategy,
        "precision": None,
        "plugins": [MixedPrecision(precision), *plugins],
    }


def _loop_options(settings: Settings, options: Mapping[str, Any]) -> dict[str, Any]:
    """Switches off what Lightning would add beside the run's own checkpoints, bar, validation and hyperparameters."""
    given = _as_list(options["callbacks"])
    max_epochs = options["max_epochs"] or -1
    has_length = options["max_steps"] >= 0 or max_epochs > 0
    has_bar = any(isinstance(callback, ProgressBar) for callback in given)
    if has_bar and options["enable_progress_bar"] is False:
        raise UserError("trainer.enable_progress_bar is false, but trainer.callbacks holds a progress bar. Remove one.")
    has_summary = any(isinstance(callback, ModelSummary) for callback in given)
    return {
        "callbacks": given,
        "logger": options["logger"] or False,
        "default_root_dir": None if storage.is_url(settings.output_dir) else settings.output_dir,
        "max_steps": options["max_steps"] if has_length else DEFAULT_STEPS,
        "max_epochs": max_epochs,
        "log_every_n_steps": options["log_every_n_steps"] or LOG_EVERY,
        "limit_val_batches": None,
        "use_distributed_sampler": False,
        "enable_autolog_hparams": False,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in given),
        "enable_progress_bar": has_bar,
        "enable_model_summary": bool(options["enable_model_summary"]) or has_summary,
    }


def make_trainer(
    output_dir: str | os.PathLike[str] = Settings.output_dir,
    *,
    seed_everything: int | None = None,
    joins_cluster: bool = True,
    config: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> DreamBoothTrainer:
    """Gives a Trainer whose `fit` does all that the command does, with the same keys.

    Args:
        output_dir: The run is written to this folder or bucket. A run that is in it is resumed.
        seed_everything: The run has this seed. None takes that of `lightning.seed_everything`, or 0.
        joins_cluster: False gives a trainer that is only looked at, and so ignores how its process was launched.
        config: The keys were read from this config, which names each object's class for the saved config.
        keywords: These are the run's keys, such as `checkpoint_every` and `samples`, and the arguments of Lightning's
            Trainer, such as `devices` and `callbacks`. `devices` is 1 by default.
    """
    own_names = [field.name for field in dataclasses.fields(Settings)]
    _check_names(keywords, [*own_names, *option_checks.TRAINER_DEFAULTS])
    own = {name: value for name, value in keywords.items() if name in own_names}
    settings = _settings_from(own | {"output_dir": os.fspath(output_dir)})
    given = {name: value for name, value in keywords.items() if name not in own_names}
    options = option_checks.TRAINER_DEFAULTS | {"devices": 1} | given
    values = {"seed_everything": seed_everything, "trainer": options, **plain(settings)}
    option_checks.check(_by_dotted_name(values))

    console.speak_up()
    if options["profiler"] or options["callbacks"] or options["enable_model_summary"]:
        console.let_lightnings_parts_speak()
    libraries.import_bitsandbytes()
    asked = config or {"trainer": _recorded(options)}
    options |= _hardware_options(settings, options, joins_cluster) | _loop_options(settings, options)
    try:
        trainer = DreamBoothTrainer(settings, seed_everything, asked, **options)
    except (ValueError, MisconfigurationException) as error:
        raise UserError(f"trainer: {error}") from error
    internals.leave_signals_to_us(trainer)
    internals.call_before_setup(trainer, trainer.start_callbacks)
    internals.watch_children_with(trainer.strategy, children.watch)
    if joins_cluster and trainer.world_size > 1:
        children.follow_parent()
        atexit.register(children.end, grace=SECONDS_FOR_RANKS_TO_END)
    return trainer
