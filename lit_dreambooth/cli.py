"""The LightningCLI: from arguments to a job, and the job's training."""

import logging
import os
import secrets
import signal
from collections.abc import Sequence
from dataclasses import fields
from datetime import timedelta
from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace
from lightning.fabric.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_dreambooth import callbacks, portable, preflight, storage
from lit_dreambooth.arguments import overrides
from lit_dreambooth.arguments.parser import Parser
from lit_dreambooth.arguments.reader import Reader, flag_text
from lit_dreambooth.callbacks.setup import AlreadyFinished
from lit_dreambooth.clusters import hardware, launch, slurm
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import RunError, Stopped, UserError
from lit_dreambooth.job import Job
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.parallel import children, internals, names
from lit_dreambooth.parallel.cost import Sync
from lit_dreambooth.parallel.ddp import DDP
from lit_dreambooth.parallel.precision import MixedPrecision
from lit_dreambooth.parallel.xla import SpmdAccelerator
from lit_dreambooth.portable import saved_config
from lit_dreambooth.process import console, libraries
from lit_dreambooth.settings import Settings
from lit_dreambooth.sizing import advice

log = logging.getLogger(__name__)

TRAINING_COMMANDS = ("fit", "doctor", "sbatch", "ray", "vertex")


class DreamBoothCLI(LightningCLI):
    """Parses, and builds only what a command asks for."""

    def __init__(self, argv: Sequence[str], command: str = "fit") -> None:
        console.quiet_libraries()
        self.command = command
        super().__init__(
            DreamBooth,
            DreamBoothDataModule,
            args=list(argv),
            run=False,
            save_config_callback=None,
            seed_everything_default=0,
            trainer_defaults={"devices": 1},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_class=Parser,
            parser_kwargs={
                "prog": f"lit-dreambooth {command}",
                "description": "Configs stack: each --config and --key overrides what came before it.",
                "env_prefix": "LIT_DREAMBOOTH",
                "default_env": True,
                "dump_header": None,
            },
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(Settings, instantiate=False)

    def parse_arguments(self, parser: Any, args: Any) -> None:
        self.reader = Reader(parser, saved_config.corrections_for)
        self.config = self.reader.parse(args)
        with self.reader.locating_errors():
            if isinstance(self.config.seed_everything, bool):
                example = secrets.randbelow(1000)
                raise UserError(f"seed_everything must be a number, such as {example}: a resume needs it.")
            preflight.check_values(self.config, self.reader.defaults)
        self._wandb_of_our_own()
        notices = overrides.replaced(self.reader.settings)
        if self.command in TRAINING_COMMANDS:
            notices += overrides.outweighed(self.config, self.reader.defaults, self.reader.settings)
        for notice in notices:
            log.warning(notice)

    def _wandb_of_our_own(self) -> None:
        """Lightning's own logger would start a new run at each restart. A sweep's trial has a folder of its own."""
        config = self.config
        loggers = config.trainer.logger if isinstance(config.trainer.logger, list) else [config.trainer.logger]
        for logger in [one for one in loggers if isinstance(one, Namespace) and one.class_path.endswith("WandbLogger")]:
            self._take_wandb_keys(logger)
            config.trainer.logger = loggers = [one for one in loggers if one is not logger]
        trial = f"/trial-{os.environ.get('WANDB_RUN_ID')}"
        if "WANDB_SWEEP_ID" in os.environ and not config.output_dir.endswith(trial):
            config.output_dir = config.output_dir.rstrip("/") + trial

    def _parse_trainer_key(self, name: str, value: Any) -> Any:
        return self.parser.parse_object({"trainer": {name: value}}, env=False).trainer[name]

    def _given_arguments(self, name: str, asked: Namespace) -> dict[str, Any]:
        """Gives the arguments of the class in `trainer.NAME` that are not at their defaults."""
        defaults = self._parse_trainer_key(name, {"class_path": asked.class_path}).init_args
        given = {key: value for key, value in asked.init_args.items() if value != defaults.get(key)}
        return given | asked.get("dict_kwargs", {})

    def _take_wandb_keys(self, logger: Namespace) -> None:
        wandb = self.config.wandb
        given = self._given_arguments("logger", logger)
        for key in ("project", "entity", "name", "offline", "tags"):
            wandb[key] = given.pop(key, None) or wandb[key]
        wandb.project = wandb.project or "lit-dreambooth"
        is_typed = any(setting.key == "wandb.log_model" for setting in self.reader.settings)
        wandb.log_model = bool(given.pop("log_model", is_typed and wandb.log_model))
        if given:
            log.warning(f"trainer.logger: WandbLogger's {', '.join(given)} is not used. The `wandb` keys set up W&B.")

    def changed(self, leave_out: tuple[str, ...] = (), absolute: bool = False) -> dict[str, str]:
        """The keys that are not at their defaults, as text, for a command that runs elsewhere."""
        config = portable.with_absolute_paths(self.config) if absolute else self.config
        values = portable.changed(config, self.parser.get_defaults(), leave_out)
        return {key: flag_text(text) if isinstance(config[key], str) else text for key, text in values.items()}

    def job_elsewhere(self) -> Job:
        """For a look from a machine that need not have the job's devices."""
        asked = self.config.trainer
        precision = asked.precision or (None if asked.accelerator == "cpu" else "bf16-mixed")
        return self.job(alone=True, accelerator="cpu", devices=1, num_nodes=1, precision=precision)

    def instantiate_classes(self) -> None:
        """Left to `job`."""

    def _strategy_of_our_own(self, config: Namespace) -> None:
        """A class path of Lightning's means our subclass of it."""
        asked = config.trainer.strategy
        if isinstance(asked, str) and "." in asked:
            asked = self._parse_trainer_key("strategy", {"class_path": asked})
            config.trainer.strategy = asked
        if isinstance(asked, Namespace) and asked.class_path.startswith("lightning."):
            ours = names.for_lightning_class(asked.class_path, self._given_arguments("strategy", asked))
            config.trainer.strategy = self._parse_trainer_key("strategy", ours)

    def job(self, alone: bool = False, **trainer_overrides: Any) -> Job:
        """A job that is `alone` is only looked at, so it joins no cluster."""
        config = self.config
        libraries.import_bitsandbytes()
        self._strategy_of_our_own(config)
        built = self.parser.instantiate(config)
        settings = Settings(**{field.name: built[field.name] for field in fields(Settings)})
        options = {**vars(built.trainer), **trainer_overrides}

        accelerator = hardware.accelerator(options["accelerator"])
        if accelerator == "tpu":
            strategy = hardware.tpu_strategy(options["strategy"], options["devices"], options["num_nodes"])
            devices, world_size = [strategy.root_device], 1
        else:
            devices = hardware.devices(accelerator, options["devices"])
            world_size = len(devices) * options["num_nodes"]
            strategy = hardware.strategy(options["strategy"], devices[0], world_size)
            options["devices"] = hardware.assign(strategy, devices)
        precision = hardware.precision(options["precision"], devices[0])
        hardware.set_tf32(precision)
        mode = settings.sync if isinstance(strategy, DDP) and world_size > 1 else "exact"
        strategy.configure(Sync(mode, settings.sync_period, settings.sync_rank), timedelta(seconds=settings.timeout))

        plugins = options["plugins"] or []
        plugins = list(plugins) if isinstance(plugins, list) else [plugins]
        if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
            plugins.append(LightningEnvironment() if alone else launch.environment(len(devices), options["num_nodes"]))
        options |= {
            "accelerator": SpmdAccelerator() if accelerator == "tpu" else accelerator,
            "strategy": strategy,
            "precision": None,
            "plugins": [MixedPrecision(precision), *plugins],
            "logger": options["logger"] or False,
            "default_root_dir": None if storage.is_url(settings.output_dir) else settings.output_dir,
            "max_epochs": -1,
            "use_distributed_sampler": False,
            **dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
        }
        try:
            trainer = Trainer(**options)
        except (ValueError, hardware.MisconfigurationException) as error:
            raise UserError(f"trainer: {error}") from error
        internals.leave_signals_to_us(trainer)
        internals.watch_children_with(strategy, children.watch)
        built.model.seed, built.model.trainer = config.seed_everything, trainer
        built.model.cache_root = storage.cache_root(built.data.cache_dir)
        job = Job(config, self.parser.dump, settings, built.model, built.data, trainer)
        job.choose("trainer", {"precision": precision})
        return job


def parse_config(argv: Sequence[str], command: str = "fit") -> Namespace:
    return DreamBoothCLI(argv, command).config


def build_data(config: Namespace) -> DreamBoothDataModule:
    parser = ArgumentParser()
    parser.add_class_arguments(DreamBoothDataModule, "data")
    return parser.instantiate(Namespace(data=config.data)).data


def is_out_of_memory(error: BaseException) -> bool:
    on_host = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_host or isinstance(error, torch.OutOfMemoryError | MemoryError)


def out_of_memory_advice(job: Job) -> str:
    footprint, placement, memory = job.sizing.footprint(), job.sizing.placement(), job.sizing.device_memory
    # What ran out was evidently too much, whatever the prediction says.
    size = int(min(memory, (footprint.peak(placement) - 1) / advice.USABLE_SHARE))
    lines = advice.memory_lines(job.sizing.memory_fixes(footprint, placement, size))
    return "\n  ".join(
        [
            f"Out of memory on {hardware.describe(job.strategy.root_device)} ({console.gigabytes(memory)}); "
            f"this run needs about {console.gigabytes(footprint.peak(placement))} of it to itself. Add one of:",
            *lines,
        ]
    )


def fit(argv: Sequence[str]) -> Job:
    """Trains as `lit-dreambooth fit` does with these arguments."""
    children.follow_parent()
    parsed = DreamBoothCLI(argv)
    with parsed.reader.locating_errors():
        return train(parsed.job())


def train(job: Job) -> Job:
    trainer, device = job.trainer, job.strategy.root_device
    devices = trainer.world_size * job.strategy.images_in_pass(1)
    count = f"{devices} x " * (devices > 1)
    nodes = f" on {trainer.num_nodes} nodes" * (trainer.num_nodes > 1)
    how = f", {job.strategy.label}, sync {job.strategy.sync}" * (job.strategy.label != "one device")
    log.info(f"Device:   {count}{hardware.describe(device)}{nodes}, {job.config.trainer.precision}{how}")
    preflight.check(job, trainer.world_size, trainer.num_nodes)
    trainer.callbacks += callbacks.for_job(job)  # type: ignore[attr-defined]
    try:
        trainer.fit(job.model, datamodule=job.data)
    except AlreadyFinished as finished:
        log.info(str(finished))
    except Stopped as stop:
        if stop.signal == signal.SIGUSR1 and slurm.is_batch_job():
            job.run.unlock()
            job.strategy.ranks.first(slurm.requeue)
        raise
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(out_of_memory_advice(job)) from error
    finally:
        job.data.teardown("fit")
        job.run.unlock()
    return job
