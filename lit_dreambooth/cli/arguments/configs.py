"""Finds a config by its path, or by the name of a shipped one."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import shipped

CONFIG_VARIABLE = "LIT_DREAMBOOTH_CONFIG"
TEXT_KEYS = ("prompt", "trigger", "_dir", "_data", "name", "base")


def find_config(name: str) -> str:
    """Gives a file that is here, or else the shipped config of that name."""
    location = shipped.resolve(name)
    if os.path.exists(location) and not os.path.isdir(location):
        return location
    folder = shipped.configs_folder()
    configs = {file.stem: file for file in sorted(folder.glob("*.yaml"))}
    stem = Path(name).name.removesuffix(".yaml")
    if Path(name).parent in (Path(), Path("configs")) and stem in configs:
        return str(configs[stem])
    if os.path.isdir(location):
        raise UserError(f"The config {name} is a folder. Name a YAML file, such as a run's config.yaml.")
    raise UserError(f"The config {name} does not exist. Check the path, or name a shipped one: {', '.join(configs)}.")


def normalise(argv: Sequence[str]) -> list[str]:
    """Finds configs, and reads `None` and `8.0`, which is how `wandb agent` writes null and a whole number.

    This serves parsers other than ours, since it needs no types. Ours takes its arguments from `reader.Reader`.
    """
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
