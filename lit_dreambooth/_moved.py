"""The names that a release offered and that have since moved. Each one still works, through these tables alone.

Nothing in the package uses an old name. An import hook adds them, so that no other file has to mention one.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from types import ModuleType
from typing import Any

PACKAGE = "lit_dreambooth"

MODULES = {
    "checkpoint": "run.checkpoint",
    "console": "process.console",
    "hardware": "clusters.hardware",
    "lease": "run.lease",
    "libraries": "process.libraries",
    "parallel.advice": "sizing.advice",
    "parallel.memory": "sizing.memory",
    "parallel.trial": "sizing.trial",
    "shipped": "storage.shipped",
    "signals": "process.signals",
    "tensorfile": "storage.tensorfile",
    "training.painter": "training.generation",
}
"""Each old module, and the one that it is now."""

NAMES = {
    "clusters.slurm:Step": "clusters.slurm:JobStep",
    "convert.draft:Options": "convert.draft:ForeignOptions",
    "convert.shell:Script": "convert.shell:ShellScript",
    "data.contract:Pass": "data.contract:MicroBatch",
    "data.contract:Ranks": "data.contract:RankGroup",
    "data.folders:Folder": "data.folders:ImageFolder",
    "data.ranks:each": "data.ranks:run_on_all",
    "families.components:OLD_ATTENTION_NAMES": "families.vae:OLD_ATTENTION_NAMES",
    "families.objectives:Exercise": "families.objectives:NoisyLatents",
    "families.objectives:Timing": "families.objectives:TimestepSettings",
    "families.source:Source": "families.source:ModelSource",
    "parallel.tensor:GATHERED": "families.tensor_plan:JOINT_ATTENTION.gathered",
    "parallel.tensor:HEAD_NORMS": "families.tensor_plan:JOINT_ATTENTION.head_norms",
    "parallel.tensor:SPLIT_INPUT": "families.tensor_plan:JOINT_ATTENTION.split_input",
    "parallel.tensor:SPLIT_OUTPUT": "families.tensor_plan:JOINT_ATTENTION.split_output",
    "parallel.xla:Chips": "parallel.xla:SpmdAccelerator",
    "quality.subjects:Subject": "quality.subjects:ScoredSubject",
    "run.lease:Folder": "run.lease:LockableFolder",
    "settings:Samples": "settings:SampleSettings",
    "settings:Validation": "settings:ValidationSettings",
    "training.generation:Painter": "training.generation:ImageGenerator",
    "training.optimizers:Choice": "training.optimizers:OptimizerSpec",
}
"""Each old name in a module, and where that thing is now. The key names the module as it is called today."""

METHODS = {
    "families.objectives:Diffusion": {"exercise": "add_noise"},
    "families.objectives:FlowMatching": {"exercise": "add_noise"},
    "parallel.strategy:Parallel": {"team": "dp_rank", "teams": "dp_size", "team_size": "tp_size"},
    "training.generation:ImageGenerator": {"paint": "generate"},
}
"""The old names of methods and properties. A subclass may override either name."""

ATTRIBUTES = {
    "data.contract:Step": {"passes": "micro_batches"},
    "families.contract:Family": {"clips": "trainable_encoders"},
}
"""The old names of an instance's attributes."""

PARAMETERS = {
    "data.contract:Step.__init__": {"passes": "micro_batches"},
    "families.contract:Family.objective": {"timing": "settings"},
    "families.flow:FlowFamily.objective": {"timing": "settings"},
    "families.objectives:FlowMatching.__init__": {"timing": "settings"},
    "training.network:Network.forward": {"heard": "text_mask"},
}
"""The old names of a function's parameters."""


def _load(place: str) -> Any:
    module, _, name = place.partition(":")
    found = import_module(f"{PACKAGE}.{module}")
    return attrgetter(name)(found) if name else found


def _entries(table: dict[str, Any], module: str) -> dict[str, Any]:
    """Gives a table's entries for one module, by their names within it."""
    return {place.partition(":")[2]: value for place, value in table.items() if place.partition(":")[0] == module}


def _old_names(module: str) -> dict[str, str]:
    """A package also keeps, as attributes, the modules that have left it."""
    left = {old.rpartition(".")[2]: new for old, new in MODULES.items() if old.rpartition(".")[0] == module}
    return left | _entries(NAMES, module)


def _add_names(module: ModuleType, places: dict[str, str]) -> None:
    """They load on first use, since some now live in a module that imports this one."""
    own_lookup = vars(module).get("__getattr__")

    def lookup(name: str) -> Any:
        if name in places:
            return _load(places[name])
        if own_lookup:
            return own_lookup(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = lookup


def _add_methods(base: Any, names: dict[str, str]) -> None:
    def link(cls: Any) -> None:
        for old, new in names.items():
            if new in vars(cls):
                setattr(cls, old, vars(cls)[new])
            elif old in vars(cls):
                setattr(cls, new, vars(cls)[old])
        for subclass in cls.__subclasses__():
            link(subclass)

    def on_subclass(cls: type, **arguments: Any) -> None:
        super(base, cls).__init_subclass__(**arguments)
        link(cls)

    link(base)
    base.__init_subclass__ = classmethod(on_subclass)


def _forwarding(name: str) -> property:
    return property(attrgetter(name), lambda self, value: setattr(self, name, value))


def _with_parameters(function: Callable[..., Any], names: dict[str, str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*positional: Any, **named: Any) -> Any:
        return function(*positional, **{names.get(name, name): value for name, value in named.items()})

    signature = inspect.signature(function)
    old_names = {new: old for old, new in names.items()}
    released = [one.replace(name=old_names.get(name, name)) for name, one in signature.parameters.items()]
    call.__signature__ = signature.replace(parameters=released)  # type: ignore[attr-defined]
    return call


def _add_old_names(module: ModuleType) -> None:
    own = module.__name__.removeprefix(PACKAGE).lstrip(".")
    if places := _old_names(own):
        _add_names(module, places)
    for name, names in _entries(METHODS, own).items():
        _add_methods(getattr(module, name), names)
    for name, names in _entries(ATTRIBUTES, own).items():
        for old, new in names.items():
            setattr(getattr(module, name), old, _forwarding(new))
    for path, names in _entries(PARAMETERS, own).items():
        parent, _, name = path.rpartition(".")
        owner = getattr(module, parent) if parent else module
        setattr(owner, name, _with_parameters(getattr(owner, name), names))


class _Importer(MetaPathFinder, Loader):
    """Gives today's module for an old one, and adds the old names to a module once it has run."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, own = name.partition(".")
        if package != PACKAGE or not own:
            return None
        if own in MODULES:
            return ModuleSpec(name, self)
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_add(module: ModuleType) -> None:
                run(module)
                _add_old_names(module)

            spec.loader.exec_module = run_and_add  # type: ignore[method-assign]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _load(MODULES[module.__name__.partition(".")[2]])


def install() -> None:
    """The package's `__init__` calls this last."""
    sys.meta_path.insert(0, _Importer())
    _add_old_names(sys.modules[PACKAGE])
