"""The jsonargparse parser, which has each key's default and help, and parses whatever names a class."""

import argparse
import functools
import operator
import re
from typing import Any, NoReturn, get_args

import yaml
from jsonargparse import ArgumentParser, Namespace, get_loader, set_dumper, set_loader

from lit_dreambooth.cli.arguments import documents
from lit_dreambooth.cli.arguments.reader import Reader, unknown_key
from lit_dreambooth.cli.arguments.values import SUBJECT_HINTS
from lit_dreambooth.errors import UserError
from lit_dreambooth.settings import Settings, limits
from lit_dreambooth.settings import trainer as trainer_keys
from lit_dreambooth.settings.data import DataKeys
from lit_dreambooth.settings.keys import Keys
from lit_dreambooth.settings.model import ModelKeys

UNKNOWN_KEY = re.compile(
    r"[Uu]nrecognized arguments: -*([^\s=]+)|(?:Option|Key) '([^']+)' is not (?:accepted|expected)"
)
MODE = "lit-dreambooth"


def _load(text: str) -> Any:
    """jsonargparse loads every text that it meets. As YAML, `#sks` would be null, and 2:00:00 the number 7200."""
    return get_loader("yaml")(text) if text.lstrip().startswith(("[", "{")) else text


set_loader(MODE, _load, exceptions=(yaml.YAMLError,))
set_dumper(MODE, documents.dump)


class Parser(ArgumentParser):
    """jsonargparse makes one of these for each class's arguments too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, "parser_mode": MODE, **kwargs})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        # Inside a class's arguments, the message begins with the key that holds the class.
        message, is_inside_a_key = re.subn(r'^Parser key "([^"]+)"', r"\1", message)
        if not is_inside_a_key and (found := UNKNOWN_KEY.search(message)):
            raise UserError(unknown_key(found[1] or found[2], list(self.get_defaults().keys())))
        lines = [line.strip() for line in message.splitlines() if line.strip()]
        lines = [line for line in lines if "NoneType" not in line and line not in ("Subtype errors:", "Errors:")]
        raise UserError(" ".join(lines[:5])[:600])


@functools.cache
def make_parser(
    command: str, model: type[Keys] = ModelKeys, data: type[Keys] = DataKeys, trainer: type | None = None
) -> Parser:
    """Without Lightning's class as `trainer`, it has only the most used of Lightning's keys, and serves for help."""
    parser = Parser(
        prog=f"lit-dreambooth {command}",
        usage="%(prog)s [--config FILE]... [--key value]...",
        description="Configs stack: each --config and --key overrides what came before it. Beside a --config or a key, "
        "--help takes longer, and also lists all of Lightning's keys and a subclass's own.",
    )
    add = functools.partial(parser.add_argument, default=argparse.SUPPRESS)
    add("-c", "--config", metavar="FILE", help="Read keys from this file, or from the recipe of this name.")
    add("--print_config", action="store_true", help="Print the config, and do nothing else.")
    add("--seed_everything", type=int, default=0, help=trainer_keys.SEED_HELP)
    if trainer:
        parser.add_class_arguments(trainer, "trainer", instantiate=False, fail_untyped=False)
        parser.set_defaults({"trainer.devices": 1})
    else:
        group = parser.add_argument_group("The most used of Lightning's own keys")
        for name, (default, text) in trainer_keys.COMMON_KEYS.items():
            group.add_argument(f"--trainer.{name}", metavar="VALUE", default=default, help=text.replace("`", ""))
    for kind in (model, data):
        parser.add_class_arguments(kind, kind.section, instantiate=False, fail_untyped=False)
    parser.add_class_arguments(Settings, instantiate=False)
    for section, name in (("model", "DreamBooth"), ("data", "DreamBoothDataModule")):
        text = f"This subclass of {name} is used. Its arguments are keys of this section too."
        add(f"--{section}.class_path", type=str | None, default=None, help=text)
    return parser


def is_own(key: str, reader: Reader) -> bool:
    """jsonargparse neither checks nor dumps the package's own keys.

    Whatever its loader, it takes the prompt "null" for null, and it needs 20 s for 1,000 subjects.
    """
    return bool(reader.hints[key] == limits.HINTS.get(key))


def parse(parser: Parser, reader: Reader) -> Namespace:
    """Gives the config for all that the reader has read."""
    others = Namespace({key: value for key, value in reader.values.items() if not is_own(key, reader)})
    config: Namespace = parser.parse_args(reader.flags, namespace=others, env=False)
    for key, value in reader.values.items():
        if is_own(key, reader) or isinstance(value, str):
            config[key] = value

    if subjects := reader.values.get("data.subjects"):
        config.data.subjects = [Namespace(dict.fromkeys(SUBJECT_HINTS) | subject) for subject in subjects]
        for number, subject in enumerate(config.data.subjects):
            if subject.instance_data is None:
                fix = "Add it; only a subject's first key takes a dash."
                raise UserError(f"data.subjects[{number}] has no instance_data. {fix}")

    # Where a key takes a name too, jsonargparse keeps a class with wrong arguments as a name. This says what is wrong.
    for key, value in {setting.key: setting.value for setting in reader.settings}.items():
        if key in reader.hints and isinstance(value, dict) and isinstance(config[key], str):
            kinds = [kind for kind in get_args(reader.hints[key]) if kind is not str]
            strict = Parser()
            strict.add_argument(f"--{key}", type=functools.reduce(operator.or_, kinds))
            try:
                strict.parse_args([f"--{key}={config[key]}"])
            except UserError as error:
                raise UserError(f"{key}: {str(error).removeprefix(f'{key}: ')}") from None
    return config
