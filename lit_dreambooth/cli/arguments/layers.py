"""Finds each key that the variables, the configs and the flags set, in that order. It needs no key's type."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lit_dreambooth.cli.arguments import documents, scalars
from lit_dreambooth.cli.arguments.sources import COMMAND_LINE, ConfigSource, Node
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import shipped

SECTIONS = ("trainer", "model", "data", "samples", "validation", "wandb", "slurm", "vertex")
SUBCLASS_SECTIONS = ("model", "data")
ARGUMENTS = ("init_args", "dict_kwargs")
"""LightningCLI keeps a class's arguments under these."""
LIGHTNINGS_KEYS = {"optimizer": "model.optimizer", "lr_scheduler": "model.lr_schedule"}
NOT_USED = {
    "ckpt_path": "The run in output_dir resumes by itself. To start from other weights, set model.lora_init.",
    "weights_only": "A run's checkpoints hold no pickle. Remove it.",
}
"""LightningCLI saves these keys. They are taken where they are null."""
CLASS_PATH = re.compile(r"([A-Za-z_]\w*\.)+[A-Z]\w*")
VARIABLE_PREFIX = "LIT_DREAMBOOTH_"
FLAG = re.compile(r"(--[^\s=]*|-[ch])(=.*)?", re.DOTALL)
MAX_FILES = 1000
MAX_NESTED_FILES = 16

Entry = tuple[str, Node]
Corrections = Callable[[str], dict[str, Any]]
"""Gives, for the path of a run's saved config, the keys that no longer say what they meant, with values that do."""


def entries(
    argv: Sequence[str], corrections: Corrections | None = None, stored: dict[str, Any] | None = None
) -> list[Entry]:
    """A word of the command line that is no flag and no flag's value comes with an empty key."""
    given = []
    # The config comes first, and a section before its keys, which are to win.
    for variable in sorted(os.environ, key=lambda name: (name != f"{VARIABLE_PREFIX}CONFIG", name)):
        if variable.startswith(VARIABLE_PREFIX):
            key = variable.removeprefix(VARIABLE_PREFIX).replace("__", ".").lower()
            given.append((key, Node(ConfigSource("variable", variable), text=os.environ[variable])))

    if stored:
        given.append(("config", Node(ConfigSource("saved", "the run's config"), text=documents.dump(stored))))

    waiting = deque(argv)
    while waiting:
        argument = waiting.popleft()
        flag, equals, text = argument.partition("=")
        key = {"-c": "config", "-h": "help"}.get(flag, flag.removeprefix("--"))
        if not FLAG.fullmatch(argument):
            given.append(("", Node(COMMAND_LINE, text=argument)))
        elif equals:
            given.append((key, Node(COMMAND_LINE, text=text)))
        elif waiting and not FLAG.fullmatch(waiting[0]):
            given.append((key, Node(COMMAND_LINE, text=waiting.popleft())))
        elif key in ("config", *SECTIONS, *LIGHTNINGS_KEYS, *NOT_USED):
            raise UserError(f"--{key} has no value. Give it one, or leave it out.")
        else:
            given.append((key, Node(COMMAND_LINE, is_blank=True)))
    return list(_Flattener(corrections).keys(given))


def find_config(node: Node) -> str:
    """Gives the file that is named, or else the shipped config of that name."""
    if os.path.isfile(node.as_path):
        return node.as_path
    name = node.text
    location = shipped.resolve(name)
    if os.path.exists(location) and not os.path.isdir(location):
        return location
    configs = {file.stem: file for file in sorted(shipped.configs_folder().glob("*.yaml"))}
    stem = Path(name).name.removesuffix(".yaml")
    if Path(name).parent in (Path(), Path("configs")) and stem in configs:
        return str(configs[stem])
    if os.path.isdir(location):
        node.refuse(f"The config {name} is a folder. Name a YAML file, such as a run's config.yaml.")
    node.refuse(f"The config {name} does not exist. Check the path, or name a shipped one: {', '.join(configs)}.")


def _our_name(key: str) -> str:
    """Gives our key for one in LightningCLI's spelling."""
    if key == "fit":
        return "config"
    section, _, name = key.removeprefix("fit.").partition(".")
    if name.partition(".")[0] in ARGUMENTS and section in (*SUBCLASS_SECTIONS, *LIGHTNINGS_KEYS):
        name = name.partition(".")[2]
    if section in LIGHTNINGS_KEYS and name:
        ours = LIGHTNINGS_KEYS[section]
        special = {"optimizer.lr": "model.learning_rate", f"{section}.class_path": ours}
        return special.get(f"{section}.{name}", f"{ours}_args.{name}")
    return f"{section}.{name}" if name else section


class _Flattener:
    """Puts the keys of sections and of configs in their place, and counts the files, which may name each other."""

    def __init__(self, corrections: Corrections | None) -> None:
        self.corrections = corrections
        self.opened = 0
        self.depth = 0

    def keys(self, pairs: Sequence[Entry], prefix: str = "") -> Iterator[Entry]:
        for name, node in pairs:
            key = _our_name(prefix + name)
            if len(node.text) > documents.MAX_TEXT_CHARACTERS and not node.text.startswith(("[", "{")):
                node.refuse(f"{key} {documents.TOO_LONG}")
            if key in NOT_USED:
                if not scalars.is_nothing(node):
                    node.refuse(f"{key} is not used here. {NOT_USED[key]}")
            elif key == "config":
                yield from self._config(documents.unfolded(key, node))
            elif key in (*SECTIONS, *LIGHTNINGS_KEYS):
                yield from self._section(key, documents.unfolded(key, node))
            elif not key.endswith("$schema"):  # Editors read that one.
                yield key, node

    def _config(self, node: Node) -> Iterator[Entry]:
        if node.pairs is not None:
            yield from self.keys(node.pairs)
        elif node.items is not None:
            for item in node.items:
                yield from self._config(item)
        elif node.source.kind == "flag" or not scalars.is_nothing(node):
            path = find_config(node)
            yield from self._file(path, "")
            if self.corrections and (corrected := self.corrections(path)):
                text = Node(ConfigSource("saved", path), text=documents.dump(corrected))
                yield from self._config(documents.unfolded("config", text))

    def _section(self, section: str, node: Node) -> Iterator[Entry]:
        if scalars.is_nothing(node):  # All of a section's lines may be comments.
            return
        if node.pairs is not None:
            yield from self.keys(node.pairs, f"{section}.")
        elif os.path.isfile(node.as_path):
            yield from self._file(node.as_path, f"{section}.")
        elif section in LIGHTNINGS_KEYS or (section in SUBCLASS_SECTIONS and CLASS_PATH.fullmatch(node.text)):
            yield _our_name(f"{section}.class_path"), node
        else:
            found = repr(node.text[:60]) if node.is_text else "a list"
            in_a_file = "Indent each below it as `key: value`, with a space after the colon and no dash."
            fix = in_a_file if node.source.is_file else f"Set one as --{section}.KEY VALUE, or name a file of them."
            node.refuse(f"{section} is {found}, but must hold keys. {fix}")

    def _file(self, path: str, prefix: str) -> Iterator[Entry]:
        self.opened += 1
        if self.depth == MAX_NESTED_FILES or self.opened > MAX_FILES:
            raise UserError(
                f"{path} passes the limit of {MAX_FILES:,} configs, or of {MAX_NESTED_FILES} inside each other. "
                "Check that no config names itself."
            )
        root = documents.load_file(path)
        if root.pairs is None:
            root.refuse("This config has no keys. Write lines such as `output_dir: runs/dog`.")
        self.depth += 1
        yield from self.keys(root.pairs, prefix)
        self.depth -= 1
