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
    "arguments": "cli.arguments",
    "checkpoint": "run.checkpoint",
    "console": "process.console",
    "doctor": "cli.doctor",
    "hardware": "clusters.hardware",
    "job": "cli.job",
    "lease": "run.lease",
    "libraries": "process.libraries",
    "parallel.advice": "sizing.advice",
    "parallel.memory": "sizing.memory",
    "parallel.trial": "sizing.trial",
    "portable": "cli.portable",
    "preflight": "fitting.preflight",
    "shipped": "storage.shipped",
    "signals": "process.signals",
    "tensorfile": "storage.tensorfile",
    "training.painter": "training.generation",
}
"""Each old module, and the one that it is now."""

NAMES = {
    "callbacks:for_job": "callbacks:for_run",
    "callbacks.metrics_file:LOG_EVERY": "trainer:LOG_EVERY",
    "cli:DreamBoothCLI": "cli.lightning_cli:DreamBoothCLI",
    "cli:build_data": "cli.job:build_data",
    "cli:fit": "cli.job:fit",
    "cli:log": "cli.lightning_cli:log",
    "cli:out_of_memory_advice": "trainer:out_of_memory_advice",
    "cli:parse_config": "cli.job:parse_config",
    "cli:train": "cli.job:train",
    "cli.portable:MODELS": "run.config_paths:MODELS",
    "cli.portable:PLACES": "run.config_paths:PLACES",
    "clusters.slurm:Step": "clusters.slurm:JobStep",
    "convert.draft:Options": "convert.draft:ForeignOptions",
    "convert.shell:Script": "convert.shell:ShellScript",
    "data.contract:Pass": "data.contract:MicroBatch",
    "data.contract:Ranks": "data.contract:RankGroup",
    "data.folders:Folder": "data.folders:ImageFolder",
    "data.keys:DataKeys": "data.keys:CheckedKeys",
    "data.ranks:each": "data.ranks:run_on_all",
    "families.components:OLD_ATTENTION_NAMES": "families.vae:OLD_ATTENTION_NAMES",
    "families.objectives:Exercise": "families.objectives:NoisyLatents",
    "families.objectives:Timing": "families.objectives:TimestepSettings",
    "families.source:Source": "families.source:ModelSource",
    "fitting.preflight:EVERY_STEP": "fitting.options:EVERY_STEP",
    "fitting.preflight:HARMLESS": "fitting.options:HARMLESS",
    "fitting.preflight:NO_VALIDATION": "fitting.options:NO_VALIDATION",
    "fitting.preflight:RANGES": "cli.checks:RANGES",
    "fitting.preflight:REFUSED_TRAINER_KEYS": "fitting.options:REFUSED_TRAINER_KEYS",
    "fitting.preflight:check_values": "cli.checks:check_values",
    "parallel.sharded:covered": "cli.job:covered",
    "parallel.tensor:GATHERED": "families.tensor_plan:JOINT_ATTENTION.gathered",
    "parallel.tensor:HEAD_NORMS": "families.tensor_plan:JOINT_ATTENTION.head_norms",
    "parallel.tensor:SPLIT_INPUT": "families.tensor_plan:JOINT_ATTENTION.split_input",
    "parallel.tensor:SPLIT_OUTPUT": "families.tensor_plan:JOINT_ATTENTION.split_output",
    "parallel.xla:Chips": "parallel.xla:SpmdAccelerator",
    "quality.subjects:Subject": "quality.subjects:ScoredSubject",
    "run.lease:Folder": "run.lease:LockableFolder",
    "settings:Samples": "settings:SampleSettings",
    "settings:Validation": "settings:ValidationSettings",
    "sizing:ADVISED_LORA": "sizing.planner:ADVISED_LORA",
    "sizing:Sizing": "sizing.planner:Sizing",
    "trained:ALONE": "cli.opening:ALONE",
    "trained:Trained": "cli.job:Trained",
    "trained:add_flags": "cli.arguments.own_flags:add_run_flags",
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
    "training.model:Model": {"timing": "timestep_settings"},
}
"""The old names of an instance's attributes."""

ADDED_METHODS = {
    "cli.lightning_cli:DreamBoothCLI.job": "cli.job:job",
    "cli.lightning_cli:DreamBoothCLI.job_elsewhere": "cli.job:job_elsewhere",
}
"""The methods that have left their class, and the functions that stand in for them."""

HELD_A_JOB = [
    "callbacks.base:RunCallback",
    "callbacks.nan_watch:NanWatch",
    "callbacks.throughput:Throughput",
    "cli.doctor:Doctor",
]
"""These classes had a `job` where they now have a `trainer`."""

_CALLBACKS = (
    "checkpoints:Checkpoints finish:Finish metrics_file:MetricsFile nan_watch:NanWatch progress:ProgressBar "
    "rank_watch:RankWatch samples:SampleGrids setup:Setup step_log:StepLog throughput:Throughput "
    "validation:Validation wandb_run:WandbRun"
)
_CHECKS = "check check_batch check_model check_output check_strategy check_tensor_parallel check_validation"
TOOK_A_JOB = [
    *(f"callbacks.{place}.__init__" for place in _CALLBACKS.split()),
    *(f"fitting.preflight:{name}" for name in _CHECKS.split()),
    "callbacks:for_run",
    "cli.doctor:Doctor.__init__",
    "trainer:out_of_memory_advice",
]
"""These functions took a `job` where they now take a `trainer`. They still take either."""

PARAMETERS = {
    "data.contract:Step.__init__": {"passes": "micro_batches"},
    "families.contract:Family.objective": {"timing": "settings"},
    "families.flow:FlowFamily.objective": {"timing": "settings"},
    "families.objectives:FlowMatching.__init__": {"timing": "settings"},
    "training.network:Network.forward": {"heard": "text_mask"},
}
"""The old names of a function's parameters."""
PARAMETERS |= {place: {"job": "trainer"} for place in TOOK_A_JOB}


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


class _Later:
    """A method or a property whose function loads on first use, since its module imports the class."""

    def __init__(self, place: str, wrap: Callable[[Any], Any] = lambda function: function) -> None:
        self._place = place
        self._wrap = wrap

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self._wrap(_load(self._place)).__get__(instance, owner)


def _as_it_is_today(value: Any) -> Any:
    return value.stands_for if hasattr(type(value), "stands_for") else value


def _with_parameters(function: Callable[..., Any], names: dict[str, str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*positional: Any, **named: Any) -> Any:
        named = {names.get(name, name): _as_it_is_today(value) for name, value in named.items()}
        return function(*map(_as_it_is_today, positional), **named)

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
    for path, place in _entries(ADDED_METHODS, own).items():
        name, _, method = path.partition(".")
        setattr(getattr(module, name), method, _Later(place))
    for name in _entries(dict.fromkeys(HELD_A_JOB), own):
        getattr(module, name).job = _Later("cli.job:job_of_callback", property)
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
