"""The config's parser, with short errors and no abbreviations."""

import argparse
import difflib
import re
from typing import Any, NoReturn

from jsonargparse import Namespace
from jsonargparse._loaders_dumpers import get_yaml_default_loader
from lightning.pytorch.cli import LightningArgumentParser

from lit_dreambooth.cli.arguments.layers import SUBCLASS_SECTIONS
from lit_dreambooth.cli.arguments.scalars import Allowed, bare
from lit_dreambooth.errors import UserError

UNKNOWN_KEY = (
    re.compile(r"[Uu]nrecognized arguments: -*([^\s=]+)"),
    re.compile(r"Group '([^']+)' does not accept (?:option|nested key) '([^']+)'"),
    re.compile(r"(?:Option|Key) '([^']+)' is not (?:accepted|expected)"),
)

# YAML 1.1 reads a time such as 2:00:00 as the number 7200, and jsonargparse reads a class's arguments once more.
for digit in "0123456789":
    resolvers = get_yaml_default_loader().yaml_implicit_resolvers
    resolvers[digit] = [("tag:yaml.org,2002:str", re.compile(r"\d+(:\d+)+$")), *resolvers[digit]]


def _allowed(action: argparse.Action) -> Allowed:
    return Allowed.of(getattr(action, "_typehint", None))


class Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **kwargs})

    def _check_value_key(self, action: argparse.Action, value: Any, key: str, cfg: Any, append: bool = False) -> Any:
        allowed = _allowed(action)
        if (isinstance(value, str) and allowed.is_text) or (isinstance(value, dict) and allowed.is_mapping):
            return value  # jsonargparse would read it as YAML once more, and take the prompt `#sks` for null.
        is_whole_list = isinstance(value, list) and all(isinstance(item, str | Namespace) for item in value)
        check = super()._check_value_key
        if is_whole_list and allowed.item and not (append or allowed.takes_objects):
            # jsonargparse copies the whole list for each item, which takes 20 s for 1,000 subjects.
            return [check(action, [item], key, None)[0] for item in value]
        return check(action, value, key, cfg, append=append)

    def _dump_cleanup_actions(self, cfg: Any, actions: Any, *args: Any, **kwargs: Any) -> None:
        """Writes mappings and subjects as they are. jsonargparse would write their texts "off" and "1e5" unquoted."""
        others = [action for action in actions if not (_allowed(action).is_mapping or _allowed(action).has_records)]
        super()._dump_cleanup_actions(cfg, others, *args, **kwargs)

    def instantiate(self, namespace: Namespace, *args: Any, **kwargs: Any) -> Namespace:
        """A section's class_path has chosen its class already, and is none of that class's arguments."""
        config = namespace.clone()
        for section in SUBCLASS_SECTIONS:
            config.pop(f"{section}.class_path", None)
        return super().instantiate(config, *args, **kwargs)

    def hints(self) -> dict[str, Any]:
        """Gives the type of each config key."""
        keys = set(self.get_defaults().keys())
        typed = [action for action in self._actions if action.dest in keys]
        return {action.dest: bare(action._typehint) for action in typed if hasattr(action, "_typehint")}

    def unknown_key(self, key: str) -> str:
        """Gives the message for a key that does not exist."""
        keys = [action.dest for action in self._actions]
        same_end = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
        close = same_end or difflib.get_close_matches(key.lower(), keys, n=1)
        guess = f" Did you mean {' or '.join(close)}?" if close else ""
        # The parser of a class's arguments has no command of its own.
        listing = f" `{self.prog} --help` lists all keys." if "config" in keys else ""
        return f"Unknown key {key}.{guess}{listing}"

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        # Inside a class's arguments, the message begins with the key that holds the class.
        message, is_inside_a_key = re.subn(r'^Parser key "([^"]+)"', r"\1", message)
        for pattern in () if is_inside_a_key else UNKNOWN_KEY:
            if found := pattern.search(message):
                raise UserError(self.unknown_key(".".join(found.groups())))
        lines = [line.strip() for line in message.splitlines() if line.strip()]
        lines = [line for line in lines if "NoneType" not in line and line not in ("Subtype errors:", "Errors:")]
        raise UserError(" ".join(lines[:5])[:600])
