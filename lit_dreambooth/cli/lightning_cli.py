"""The LightningCLI: from arguments to the module, the data and the trainer."""

import json
import logging
import os
import secrets
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_dreambooth.cli import checks, inheritance, portable, subclasses
from lit_dreambooth.cli.arguments import overrides
from lit_dreambooth.cli.arguments.layers import Layers
from lit_dreambooth.cli.arguments.parser import Parser
from lit_dreambooth.cli.arguments.reader import Reader, flag_text
from lit_dreambooth.cli.arguments.sources import SourceEntry
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import UserError
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.parallel import children, strategy_names
from lit_dreambooth.run import Run, checkpoint, saved_config
from lit_dreambooth.settings import Settings
from lit_dreambooth.system import console, libraries
from lit_dreambooth.trainer import DreamBoothTrainer, make_trainer

log = logging.getLogger(__name__)

TRAINING_COMMANDS = ("fit", "doctor", "sbatch", "ray", "vertex")


class DreamBoothCLI(LightningCLI):
    """Parses, and builds only what a command asks for."""

    def __init__(self, argv: Sequence[str], command: str = "fit") -> None:
        console.quiet_libraries()
        self.command = command
        # The classes come first, since their arguments are the keys. A config that is a pipe can only be read once.
        self._entries: list[SourceEntry] | None = Layers(saved_config.corrections_for).entries(argv)
        super().__init__(
            subclasses.named_in(self._entries, DreamBooth),
            subclasses.named_in(self._entries, DreamBoothDataModule),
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
        for base in (DreamBooth, DreamBoothDataModule):
            subclasses.add_key(parser, base)

    def parse_arguments(self, parser: Any, args: Any) -> None:
        entries = Layers(saved_config.corrections_for).entries(args) if self._entries is None else self._entries
        self._entries = None
        self.reader = Reader(parser)
        self.config = self.reader.parse(entries)
        self._root_dir_as_output_dir()
        self._wandb_of_our_own()
        with self.reader.locating_errors():
            if self._sees_own_run:
                inheritance.from_own_run(self.config, self.reader.settings)
            if self.command in (*TRAINING_COMMANDS, "fetch"):
                inheritance.from_source_run(self.config, self.reader.settings)
            if self.command in TRAINING_COMMANDS:
                outdated = overrides.outdated(self.config, self.reader.settings)
                inheritance.give_way(self.config, outdated, self._sees_own_run)
            if isinstance(self.config.seed_everything, bool):
                example = secrets.randbelow(1000)
                raise UserError(f"seed_everything must be a number, such as {example}: a resume needs it.")
            checks.check_values(self.config)
        self._give_notices()

    @property
    def _sees_own_run(self) -> bool:
        """Only a job on Vertex can read its bucket."""
        return self.command in TRAINING_COMMANDS and self.command != "vertex"

    def _give_notices(self) -> None:
        """A run that has begun goes on as it began, and a sweep may try keys that are not in use."""
        settings = self.reader.settings
        notices = [*self.reader.notices, *overrides.replaced(settings)]
        if self.command in TRAINING_COMMANDS:
            notices += overrides.outweighed(self.config, self.reader.defaults, settings)
            notices += overrides.for_other_commands(self.command, settings)
        doubts = list(dict.fromkeys(notice.text for notice in notices if notice.is_doubt))
        is_checked = doubts and self.command in TRAINING_COMMANDS and "WANDB_SWEEP_ID" not in os.environ
        if is_checked and not (self._sees_own_run and checkpoint.steps(Run(self.config.output_dir))):
            raise UserError("\n".join(doubts))
        for text in dict.fromkeys(notice.text for notice in notices):
            log.warning(text)

    def _root_dir_as_output_dir(self) -> None:
        """Lightning's name for a run's folder serves where ours is not given."""
        folder = self.config.trainer.default_root_dir
        is_given = any(setting.key == "output_dir" for setting in self.reader.settings)
        if folder and (not is_given or self.config.output_dir == str(folder)):
            self.config.output_dir = str(folder)
            self.config.trainer.default_root_dir = None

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
        defaults = self.parser.get_defaults()
        # At their defaults, these would be taken for forgotten there, or be taken from the run that is forked.
        also = overrides.switches_left_off(config, defaults)
        also += [setting.key for setting in self.reader.settings if setting.source.is_typed and config.start_from]
        values = portable.changed(config, defaults, leave_out, also)
        return {key: flag_text(text) if isinstance(config[key], str) else text for key, text in values.items()}

    def build_elsewhere(self, gpu_precision: str = "bf16-mixed") -> DreamBoothTrainer:
        """Builds for a look from a machine that need not have the run's devices."""
        asked = self.config.trainer
        precision = asked.precision or (None if asked.accelerator == "cpu" else gpu_precision)
        here: dict[str, Any] = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "precision": precision}
        if asked.accelerator in ("tpu", "xla"):
            here["strategy"] = "auto"
        return self.build(joins_cluster=False, **here)

    def instantiate_classes(self) -> None:
        """This is left to `build`."""

    def _strategy_of_our_own(self, config: Namespace) -> None:
        """A class path of Lightning's means our subclass of it."""
        asked = config.trainer.strategy
        if isinstance(asked, str) and "." in asked:
            asked = self._parse_trainer_key("strategy", {"class_path": asked})
            config.trainer.strategy = asked
        if isinstance(asked, Namespace) and asked.class_path.startswith("lightning."):
            ours = strategy_names.for_lightning_class(asked.class_path, self._given_arguments("strategy", asked))
            config.trainer.strategy = self._parse_trainer_key("strategy", ours)

    def build(self, joins_cluster: bool = True, **trainer_overrides: Any) -> DreamBoothTrainer:
        """Gives the trainer, with the module and the data attached. No weights are loaded."""
        libraries.import_bitsandbytes()
        self._strategy_of_our_own(self.config)
        as_given = json.loads(self.parser.dump(self.config, format="json", skip_unset=False))
        built = self.parser.instantiate(self.config)
        own = {field.name: built[field.name] for field in fields(Settings)}
        trainer = make_trainer(
            seed_everything=self.config.seed_everything,
            joins_cluster=joins_cluster,
            config=as_given,
            **own,
            **(vars(built.trainer) | trainer_overrides),
        )
        trainer.attach(built.model, built.data)
        return trainer

    def build_model(self) -> DreamBooth:
        return subclasses.build(self.model_class, self.config.model)

    def build_settings(self) -> Settings:
        built = self.parser.instantiate(self.config)
        return Settings(**{field.name: built[field.name] for field in fields(Settings)})

    def build_data(self) -> DreamBoothDataModule:
        return subclasses.build(self.datamodule_class, self.config.data)


def fit(argv: Sequence[str]) -> DreamBoothTrainer:
    """Trains as `lit-dreambooth fit` does with these arguments."""
    children.follow_parent()
    console.speak_up()
    parsed = DreamBoothCLI(argv)
    with parsed.reader.locating_errors():
        trainer = parsed.build()
        trainer.fit(trainer.module, trainer.data)
    return trainer
