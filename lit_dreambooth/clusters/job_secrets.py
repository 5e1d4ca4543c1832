"""Moves the secrets of the `slurm` keys out of a job's script, and into the environment that it is submitted in."""

import re
import shlex
from dataclasses import replace

from lit_dreambooth.settings import Slurm
from lit_dreambooth.storage.secrecy import is_secret, is_secret_line

_PLAIN_EXPORT = re.compile(r"""\s*export\s+\w+=([\w./+=:@-]+|'[^']*'|"[^"$`\\]*")\s*""")


def _line(number: int, line: str, variables: dict[str, str]) -> str:
    if not is_secret_line(line):
        return line
    if _PLAIN_EXPORT.fullmatch(line):
        name, _, value = shlex.split(line)[1].partition("=")
        variables[name] = value
        return f"export {name}"
    name = f"SETUP_LINE_{number}"
    variables[name] = line
    return f'eval "${{{name}?}}"'


def _exported(item: str, variables: dict[str, str]) -> str:
    name, equals, value = item.partition("=")
    if not (equals and is_secret(name, value)):
        return item
    variables[name] = value
    return name


def moved_out(slurm: Slurm) -> tuple[Slurm, dict[str, str]]:
    """Gives the keys without their secrets, and the variables that hold those."""
    variables: dict[str, str] = {}
    setup = [_line(number, line, variables) for number, line in enumerate(slurm.setup, 1)]
    options = dict(slurm.options)
    for name, value in slurm.options.items():
        if name.lstrip("-") == "export" and isinstance(value, str):
            options[name] = ",".join(_exported(item, variables) for item in value.split(","))
    return replace(slurm, setup=setup, options=options), variables
