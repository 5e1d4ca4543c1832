"""The LightningCLI: from a command's arguments to its config, and from that to the module, the data and the trainer."""

import json
import logging
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any, get_type_hints

import torch
from jsonargparse import Namespace, register_unresolvable_import_paths
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningCLI

from lit_dreambooth import storage
from lit_dreambooth.cli import inheritance, portable, subclasses
from lit_dreambooth.cli.arguments import layers, overrides
from lit_dreambooth.cli.arguments.parser import Parser, is_own, make_parser, parse
from lit_dreambooth.cli.arguments.reader import Reader
from lit_dreambooth.cli.arguments.scalars import flag_text
from lit_dreambooth.clusters import trial
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import Fixable, UserError
from lit_dreambooth.job import options
from lit_dreambooth.parallel import children
from lit_dreambooth.run import Run, checkpoint, saved_config
from lit_dreambooth.settings import Settings, limits
from lit_dreambooth.settings.model import ModelKeys, check_together
from lit_dreambooth.system import console, libraries

if TYPE_CHECKING:  # They are imported where they are built, which `inspect` never does.
    from lit_dreambooth.module import DreamBooth
    from lit_dreambooth.trainer import DreamBoothTrainer

log = logging.getLogger(__name__)
register_unresolvable_import_paths(torch)  # A class's argument may be one of torch's functions.

TRAINING_COMMANDS = ("fit", "doctor", "sbatch", "ray", "vertex")


class DreamBoothCLI(LightningCLI):
    """Parses, and builds only what a command asks for. The arguments stack on `stored`, which is a run's config."""

    def __init__(self, argv: Sequence[str], command: str = "fit", stored: saved_config.Values | None = None) -> None:
        console.quiet_libraries()
        self.command = command
        self._entries = layers.entries(argv, saved_config.corrections_for, stored)
        # The classes come first, since their arguments are the keys.
        model_class: Any = subclasses.named_in("model", self._entries)
        data_class: Any = subclasses.named_in("data", self._entries)
        super().__init__(
            model_class,
            data_class or DreamBoothDataModule,
            args=[],
            run=False,
            save_config_callback=None,
            load_from_checkpoint_support=False,
        )

    @property
    def _classes(self) -> tuple[Any, Any]:
        return self.model_class or ModelKeys, self.datamodule_class

    def setup_parser(self, *_: Any) -> None:
        self.parser: Any = make_parser(self.command, *self._classes, trainer=Trainer)

    def instantiate_classes(self) -> None:
        """This is left to the `build` methods."""

    def parse_arguments(self, *_: Any) -> None:
        command = self.command
        defaults = dict(self.parser.get_defaults().items())
        stated = limits.HINTS | {f"trainer.{name}": hint for name, hint in get_type_hints(Trainer.__init__).items()}
        for kind in self._classes:
            stated |= subclasses.hints_of(kind, defaults)

        self.reader = Reader(command, {key: stated.get(key, Any) for key in defaults}, defaults)
        self.reader.add(self._entries)
        with self.reader.locating_errors():
            self.config = parse(self.parser, self.reader)
        if self.reader.prints_config:
            print(saved_config.as_yaml(self.as_dict()).decode(), end="")
            sys.exit(0)

        self._root_dir_as_output_dir()
        self._wandb_of_our_own()
        with self.reader.locating_errors():
            if self._sees_own_run:
                inheritance.from_own_run(self.config, self.reader.settings)
            if command in (*TRAINING_COMMANDS, "fetch"):
                inheritance.from_source_run(self.config, self.reader.settings)
            if command in TRAINING_COMMANDS:
                outdated = overrides.outdated(self.config, self.reader.settings)
                inheritance.give_way(self.config, outdated, self._sees_own_run)
            options.check(dict(self.config.items()))
            check_together(self.config.model)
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
        is_checked = doubts and self.command in TRAINING_COMMANDS and not trial.is_in_sweep()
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
        own = f"/trial-{os.environ.get('WANDB_RUN_ID')}"
        if "WANDB_SWEEP_ID" in os.environ and not config.output_dir.endswith(own):
            config.output_dir = config.output_dir.rstrip("/") + own

    def _parse_trainer_key(self, name: str, value: Any) -> Any:
        # The whole parser would ask for the keys that a subclass requires.
        parser = Parser()
        parser.add_argument(f"--trainer.{name}", type=self.reader.hints[f"trainer.{name}"])
        return parser.parse_object({"trainer": {name: value}}, env=False).trainer[name]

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
        defaults = self.reader.defaults
        # At their defaults, these would be taken for forgotten there, or be taken from the run that is forked.
        also = overrides.switches_left_off(config, defaults)
        also += [setting.key for setting in self.reader.settings if setting.source.is_typed and config.start_from]
        values = portable.changed(config, defaults, leave_out, also)
        return {key: flag_text(text) if isinstance(config[key], str) else text for key, text in values.items()}

    def build_elsewhere(self, gpu_precision: str = "bf16-mixed") -> "DreamBoothTrainer":
        """Builds for a look from a machine that need not have the run's devices."""
        asked = self.config.trainer
        precision = asked.precision or (None if asked.accelerator == "cpu" else gpu_precision)
        here: dict[str, Any] = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "precision": precision}
        if asked.accelerator in ("tpu", "xla"):
            here["strategy"] = "auto"
        return self.build(joins_cluster=False, **here)

    def _strategy_of_our_own(self, config: Namespace) -> None:
        """A class path of Lightning's means our subclass of it."""
        from lit_dreambooth.parallel import strategy_names

        asked = config.trainer.strategy
        if isinstance(asked, str) and "." in asked:
            asked = self._parse_trainer_key("strategy", {"class_path": asked})
            config.trainer.strategy = asked
        if isinstance(asked, Namespace) and asked.class_path.startswith("lightning."):
            ours = strategy_names.for_lightning_class(asked.class_path, self._given_arguments("strategy", asked))
            config.trainer.strategy = self._parse_trainer_key("strategy", ours)

    def _not_own(self, prefix: str = "") -> Namespace:
        """Gives the keys of Lightning's and of a subclass's, which may hold any type."""
        keys = [key for key in self.reader.hints if key.startswith(prefix) and not is_own(key, self.reader)]
        return Namespace({key: self.config[key] for key in keys})

    def as_dict(self) -> saved_config.Values:
        """Gives the config as plain data, in which each object is a class path with arguments."""
        values: saved_config.Values = self.config.as_dict()
        dumped = self.parser.dump(self._not_own(), format="json", skip_unset=False, skip_validation=True)
        for section, inside in json.loads(dumped).items():
            values[section] |= inside
        return values

    def _arguments(self, section: str) -> dict[str, Any]:
        """Gives a section's keys as its class takes them, with the objects built."""
        values: dict[str, Any] = self.config[section].as_dict()
        values.pop("class_path", None)
        built = self.parser.instantiate(self._not_own(f"{section}."))
        return {name: built.get(f"{section}.{name}", value) for name, value in values.items()}

    def build_settings(self) -> Settings:
        values = self.config.as_dict()
        for field in fields(Settings):
            if is_dataclass(field.type):
                values[field.name] = field.type(**values[field.name])  # type: ignore[operator]
        return Settings(**{field.name: values[field.name] for field in fields(Settings)})

    def build_data(self) -> DreamBoothDataModule:
        data: DreamBoothDataModule = self._classes[1](**self._arguments("data"))
        return data

    def build_model(self) -> "DreamBooth":
        """No weights are loaded."""
        from lit_dreambooth.module import DreamBooth

        console.quiet_libraries()
        kind: Any = self.model_class or DreamBooth
        model: DreamBooth = kind(**self._arguments("model"))
        return model

    def build(self, joins_cluster: bool = True, **trainer_overrides: Any) -> "DreamBoothTrainer":
        """Gives the trainer, with the module and the data attached."""
        from lit_dreambooth.trainer import make_trainer

        libraries.import_bitsandbytes()
        model = self.build_model()
        data = self.build_data()
        self._strategy_of_our_own(self.config)
        trainer = make_trainer(
            seed_everything=self.config.seed_everything,
            joins_cluster=joins_cluster,
            config=self.as_dict(),
            **vars(self.build_settings()),
            **(self._arguments("trainer") | trainer_overrides),
        )
        trainer.attach(model, data)
        return trainer


def fit(argv: Sequence[str]) -> "DreamBoothTrainer":
    """Trains as `lit-dreambooth fit` does with these arguments."""
    children.follow_parent()
    console.speak_up()
    parsed = DreamBoothCLI(argv)
    with parsed.reader.locating_errors():
        trainer = parsed.build()
        try:
            trainer.fit(trainer.module, trainer.data)
        except Fixable as error:
            words = ["lit-dreambooth", "fit", *map(storage.redact, argv), *shlex.split(error.fixes[0])]
            raise Fixable(f"{error}\nUse:      {shlex.join(words)}", *error.fixes) from error
    return trainer
