"""What the `model` and the `data` keys have in common: they are a class's arguments, and its hyperparameters."""

import dataclasses
import inspect
import json
import os
from enum import Enum
from types import FrameType
from typing import Any, ClassVar, get_type_hints

from lit_dreambooth.settings import ranges


def class_path_of(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def plain(value: Any) -> Any:
    """Gives a value as a config holds it: a path as a text, a class as its class path, and a dataclass as a dict."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if inspect.isclass(value) or inspect.isfunction(value):
        return class_path_of(value)
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {name: plain(one) for name, one in value.items()}
    if isinstance(value, list):
        return [plain(one) for one in value]
    if isinstance(value, Enum):
        return value.name
    return value


class Keys:
    """An attribute holds each key as it was given, with None where the value is left to be chosen."""

    section: ClassVar[str]
    attribute_of: ClassVar[dict[str, str]] = {}
    """The attributes that are not named like their keys."""
    free_keys: ClassVar[frozenset[str]] = frozenset()
    """The keys that a resume may alter. Another value of any other key is refused."""

    def _finish_init(self, frame: FrameType | None) -> None:
        """Saves the hyperparameters, with the arguments of any subclass whose constructor led to that frame."""
        owner: Any = self
        if hasattr(owner, "save_hyperparameters"):
            owner.save_hyperparameters(frame=frame)
            # Lightning loads checkpoints with `weights_only`, which takes no paths and no dataclasses.
            for saved in (owner.hparams, owner._hparams_initial):
                saved.update({name: plain(value) for name, value in saved.items()})

    @classmethod
    def _constructors(cls) -> list[Any]:
        """Gives the constructors that declare keys, the package's own first."""
        owners = [owner for owner in reversed(cls.__mro__) if issubclass(owner, Keys) and "__init__" in vars(owner)]
        return [owner.__init__ for owner in owners]

    @classmethod
    def parameters_of_keys(cls) -> dict[str, inspect.Parameter]:
        """Gives each key's parameter, which holds its default. A subclass's replaces its base's."""
        found: dict[str, inspect.Parameter] = {}
        for constructor in cls._constructors():
            _, *parameters = inspect.signature(constructor).parameters.values()
            found |= {one.name: one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
        return found

    @classmethod
    def own_hints(cls) -> dict[str, Any]:
        """Gives the types of the package's own keys."""
        return get_type_hints(cls._constructors()[0])

    def given(self) -> dict[str, Any]:
        """Gives every key's value. A subclass's own keys are read from its hyperparameters."""
        _, *own = inspect.signature(self._constructors()[0]).parameters
        values = {name: getattr(self, self.attribute_of.get(name, name)) for name in own}
        saved = getattr(self, "hparams", {})
        values |= {name: saved[name] for name in self.parameters_of_keys() if name in saved and name not in own}
        return plain(values)

    def resolved(self) -> dict[str, Any]:
        """Gives the values in force for the keys that may be null."""
        return {}

    @property
    def class_path(self) -> str | None:
        """The class path of a user's subclass, or None for the package's own class."""
        path = class_path_of(type(self))
        return None if path.startswith("lit_dreambooth.") else path

    def training_keys(self) -> dict[str, Any]:
        """Gives the values in force of the keys that decide what is trained, by their names in a config."""
        values = {"class_path": self.class_path, **self.given(), **self.resolved()}
        compared = {f"{self.section}.{name}": value for name, value in values.items() if name not in self.free_keys}
        # From Python, a subclass may be given objects, of which only the class can be compared.
        return dict(json.loads(json.dumps(compared, default=lambda value: class_path_of(type(value)))))

    def check_ranges(self) -> None:
        values = self.given()
        for name, parameter in self.parameters_of_keys().items():
            for allowed in getattr(parameter.annotation, "__metadata__", ()):
                if isinstance(allowed, ranges.Range):
                    ranges.check(f"{self.section}.{name}", values.get(name), allowed)
