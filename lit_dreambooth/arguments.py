"""The argument parser: short errors, no abbreviations, and shipped configs found from anywhere."""

import argparse
import difflib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse._loaders_dumpers import get_yaml_default_loader
from lightning.pytorch.cli import LightningArgumentParser

from lit_dreambooth import shipped
from lit_dreambooth.errors import UserError

CONFIG_VARIABLE = "LIT_DREAMBOOTH_CONFIG"
TEXT_KEYS = ("prompt", "trigger", "_dir", "_data", "name", "base")
UNKNOWN_KEY = (
    re.compile(r"[Uu]nrecognized arguments: -*([^\s=]+)"),
    re.compile(r"Group '([^']+)' does not accept (?:option|nested key) '([^']+)'"),
    re.compile(r"(?:Option|Key) '([^']+)' is not (?:accepted|expected)"),
)

# YAML 1.1 reads the time limit 2:00:00 as the number 7200, which SLURM would take for minutes.
for digit in "0123456789":
    resolvers = get_yaml_default_loader().yaml_implicit_resolvers
    resolvers[digit] = [("tag:yaml.org,2002:str", re.compile(r"\d+(:\d+)+$")), *resolvers[digit]]


class Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **kwargs})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        for pattern in UNKNOWN_KEY:
            if found := pattern.search(message):
                key = ".".join(found.groups())
                keys = [action.dest for action in self._actions]
                same_end = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
                close = same_end or difflib.get_close_matches(key, keys, n=1)
                guess = f"Did you mean {close[0]}? " if close else ""
                raise UserError(f"Unknown key {key}. {guess}`{self.prog} --help` lists all keys.")
        lines = [line.strip() for line in message.splitlines() if line.strip()]
        lines = [line for line in lines if "NoneType" not in line and line not in ("Subtype errors:", "Errors:")]
        raise UserError(" ".join(lines[:5])[:600])


class OwnFlags(argparse.ArgumentParser):
    """A command's own flags. `parse_known_args` leaves the config's for `Parser`."""

    def __init__(self, command: str, description: str, takes_config: bool = True) -> None:
        more = " It also takes the arguments of `fit`: [--config FILE]... [--key value]..." * takes_config
        super().__init__(prog=f"lit-dreambooth {command}", description=description + more, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def at_least(low: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < low:
            raise argparse.ArgumentTypeError(f"it must be at least {low}")
        return int(text)

    return whole_number


def _check_syntax(path: Path) -> None:
    """jsonargparse's own message does not say which file it means."""
    try:
        if path.is_file() and yaml.compose(path.read_text(encoding="utf-8")) is None:
            raise UserError(f"The config {path} is empty. Write its keys, or leave it out.")
    except UnicodeDecodeError:
        raise UserError(f"The config {path} is not in UTF-8. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "context_mark", None) or getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "unreadable characters"
        raise UserError(
            f"The config {path} is no valid YAML{place}: {problem}. Check quotes and indentation."
        ) from None


def find_config(name: str) -> str:
    """A file that is here, or else the shipped config of that name."""
    if Path(name).exists():
        _check_syntax(Path(name))
        return name
    folder, path = shipped.configs_folder(), Path(name)
    if (
        path.parent in (Path(), Path("configs"))
        and (found := folder / f"{path.name.removesuffix('.yaml')}.yaml").is_file()
    ):
        return str(found)
    names = ", ".join(sorted(file.stem for file in folder.glob("*.yaml")))
    raise UserError(f"The config {name} does not exist. Check the path, or name a shipped one: {names}.")


def normalise(argv: Sequence[str]) -> list[str]:
    """Finds configs, and reads `None` and `8.0`, which is how `wandb agent` writes null and a whole number."""
    result: list[str] = []
    if os.environ.get(CONFIG_VARIABLE):
        os.environ[CONFIG_VARIABLE] = find_config(os.environ[CONFIG_VARIABLE])
    for argument in argv:
        key, equals, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
        owner = key or (result[-1] if result else "")
        if owner in ("--config", "-c") and (equals or not key):
            value = find_config(value)
        elif re.fullmatch(r"-?\d+\.0", value) and not owner.endswith(TEXT_KEYS):
            value = value.removesuffix(".0")
        result.append(key + equals + ("null" if value == "None" else value))
    return result
