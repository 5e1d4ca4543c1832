"""Finds each key that the variables, the configs and the flags set, in that order. It needs no key's type."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from lit_dreambooth.cli.arguments import documents, nodes, scalars
from lit_dreambooth.cli.arguments.configs import CONFIG_VARIABLE, find_config
from lit_dreambooth.cli.arguments.sizes import MAX_TEXT_CHARACTERS
from lit_dreambooth.cli.arguments.sources import COMMAND_LINE, ConfigSource, SourceEntry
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
"""Configs may name other configs, and so each other."""

Corrections = Callable[[str], dict[str, Any]]
"""Gives, for the path of a run's saved config, the keys that no longer say what they meant, with values that do."""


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


def _is_saved(root: yaml.Node) -> bool:
    """A run writes its config with a version and an absolute output_dir. `--print_config` keeps a relative one."""
    if not isinstance(root, yaml.MappingNode):
        return False
    values = {name.value: node.value for name, node in root.value if isinstance(name, yaml.ScalarNode)}
    output_dir = str(values.get("output_dir"))
    return "config_version" in values and (os.path.isabs(output_dir) or "://" in output_dir)


def open_file(path: str) -> tuple[yaml.Node, ConfigSource]:
    text = documents.read_text(path)
    root = documents.compose_file(path, text)
    lines = documents.lines_of(text)
    if _is_saved(root):
        return root, ConfigSource("saved", path, lines)
    is_shipped = Path(path).resolve().parent == shipped.configs_folder().resolve()
    return root, ConfigSource("recipe" if is_shipped else "file", path, lines)


class Layers:
    """A word of the command line that is no flag and no flag's value comes as an entry with no key."""

    def __init__(self, corrections: Corrections | None = None, reads_pipes: bool = True) -> None:
        self.corrections = corrections
        self.reads_pipes = reads_pipes
        self._opened = 0
        self._depth = 0

    def entries(self, argv: Sequence[str]) -> list[SourceEntry]:
        return [*self._variables(), *self._flags(argv)]

    def _variables(self) -> Iterator[SourceEntry]:
        # The config comes first, and a section before its keys, which are to win.
        for variable in sorted(os.environ, key=lambda name: (name != CONFIG_VARIABLE, name)):
            if variable.startswith(VARIABLE_PREFIX):
                key = variable.removeprefix(VARIABLE_PREFIX).replace("__", ".").lower()
                value = documents.scalar(os.environ[variable])
                yield from self._key(key, value, value, ConfigSource("variable", variable))

    def _flags(self, argv: Sequence[str]) -> Iterator[SourceEntry]:
        waiting = deque(argv)
        while waiting:
            argument = waiting.popleft()
            flag, equals, text = argument.partition("=")
            key = {"-c": "config", "-h": "help"}.get(flag, flag.removeprefix("--"))
            name = documents.scalar(argument)
            if not FLAG.fullmatch(argument):
                yield SourceEntry("", name, None, COMMAND_LINE)
            elif equals:
                yield from self._key(key, name, documents.scalar(text), COMMAND_LINE)
            elif waiting and not FLAG.fullmatch(waiting[0]):
                yield from self._key(key, name, documents.scalar(waiting.popleft()), COMMAND_LINE)
            else:
                yield SourceEntry(key, name, None, COMMAND_LINE)

    def _key(self, key: str, name: yaml.Node, node: yaml.Node, source: ConfigSource) -> Iterator[SourceEntry]:
        if not source.is_file and len(node.value) > MAX_TEXT_CHARACTERS and not str(node.value).startswith(("[", "{")):
            source.refuse(node, f"{key} passes the limit of {MAX_TEXT_CHARACTERS:,} characters in a text. Shorten it.")
        key = _our_name(key)
        if key in NOT_USED:
            if not (isinstance(node, yaml.ScalarNode) and scalars.is_nothing(node.value)):
                source.refuse(name, f"{key} is not used here. {NOT_USED[key]}")
        elif key in LIGHTNINGS_KEYS:
            if not (isinstance(node, yaml.ScalarNode) and scalars.is_nothing(node.value)):
                yield from self._lightnings_class(key, name, node, source)
        elif key == "config":
            yield from self._config(nodes.unfolded(key, node, source), source)
        elif key in SECTIONS:
            yield from self._section(key, nodes.unfolded(key, node, source), source)
        elif not key.endswith("$schema"):  # Editors read that one.
            yield SourceEntry(key, name, node, source)

    def _lightnings_class(
        self, key: str, name: yaml.Node, node: yaml.Node, source: ConfigSource
    ) -> Iterator[SourceEntry]:
        """Reads LightningCLI's `optimizer` or `lr_scheduler`, which is a class path or has one beside its arguments."""
        node = nodes.unfolded(key, node, source)
        if not isinstance(node, yaml.MappingNode):
            yield from self._key(f"{key}.class_path", name, node, source)
            return
        for inner, value in nodes.plain_keys(node, source):
            if inner.value in ARGUMENTS and isinstance(value, yaml.MappingNode):
                yield from self._keys(value, f"{key}.", source)
            else:
                yield from self._key(f"{key}.{inner.value}", inner, value, source)

    def _keys(self, node: yaml.MappingNode, prefix: str, source: ConfigSource) -> Iterator[SourceEntry]:
        for name, value in nodes.plain_keys(node, source):
            yield from self._key(prefix + name.value, name, value, source)

    def _config(self, node: yaml.Node, source: ConfigSource) -> Iterator[SourceEntry]:
        if isinstance(node, yaml.MappingNode):
            yield from self._keys(node, "", source)
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                yield from self._config(item, source)
        elif source.kind == "flag" or not scalars.is_nothing(node.value):
            beside = source.beside(node.value)
            try:
                path = beside if os.path.isfile(beside) else find_config(node.value)
            except UserError as error:
                source.refuse(node, str(error))
            yield from self._file(path, "")

    def _section(self, section: str, node: yaml.Node, source: ConfigSource) -> Iterator[SourceEntry]:
        is_word = isinstance(node, yaml.ScalarNode)
        if isinstance(node, yaml.MappingNode):
            yield from self._keys(node, f"{section}.", source)
        elif is_word and os.path.isfile(source.beside(node.value)):
            yield from self._file(source.beside(node.value), f"{section}.")
        elif is_word and section in SUBCLASS_SECTIONS and CLASS_PATH.fullmatch(node.value):
            yield SourceEntry(f"{section}.class_path", node, node, source)
        elif not (is_word and scalars.is_nothing(node.value)):  # All of a section's lines may be comments.
            found = repr(node.value[:60]) if is_word else "a list"
            in_a_file = "Indent each below it as `key: value`, with a space after the colon and no dash."
            fix = in_a_file if source.is_file else f"Set one as --{section}.KEY VALUE, or name a file of them."
            source.refuse(node, f"{section} is {found}, but must hold keys. {fix}")

    def _file(self, path: str, prefix: str) -> Iterator[SourceEntry]:
        if not (self.reads_pipes or os.path.isfile(path)):
            return
        self._opened += 1
        if self._depth == MAX_NESTED_FILES or self._opened > MAX_FILES:
            raise UserError(
                f"{path} passes the limit of {MAX_FILES:,} configs, or of {MAX_NESTED_FILES} inside each other. "
                "Check that no config names itself."
            )
        root, source = open_file(path)
        if not isinstance(root, yaml.MappingNode):
            source.refuse(root, "This config has no keys. Write lines such as `output_dir: runs/dog`.")
        self._depth += 1
        yield from self._keys(root, prefix, source)
        self._depth -= 1
        if self.corrections and not prefix and (corrected := self.corrections(path)):
            node = documents.compose_file(path, documents.dump(corrected))
            yield from self._config(node, ConfigSource("saved", path))
