"""The known families: those of `register_family`, those that installed packages declare, and the package's own."""

import inspect
import logging
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TypeVar

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.anima import Anima
from lit_dreambooth.families.chroma import Chroma
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.flux import Flux, FluxKontext
from lit_dreambooth.families.flux2 import Flux2Dev, Flux2Klein
from lit_dreambooth.families.flux3 import Flux3Klein
from lit_dreambooth.families.krea2 import Krea2
from lit_dreambooth.families.qwen_image import QwenImage
from lit_dreambooth.families.qwen_image_21 import QwenImage21
from lit_dreambooth.families.qwen_image_edit import QwenImageEdit, QwenImageEditPlus
from lit_dreambooth.families.sd import StableDiffusion
from lit_dreambooth.families.sd3 import StableDiffusion3
from lit_dreambooth.families.sdxl import StableDiffusionXL
from lit_dreambooth.families.spec import FamilySpec
from lit_dreambooth.families.z_image import ZImage
from lit_dreambooth.weights.source import ModelSource

log = logging.getLogger(__name__)

FAMILIES: tuple[type[Family], ...] = (
    *(StableDiffusion, StableDiffusionXL, StableDiffusion3, Flux, FluxKontext),
    *(Flux2Klein, Flux2Dev, Flux3Klein, ZImage, QwenImageEdit, QwenImageEditPlus, QwenImage, QwenImage21, Krea2),
    *(Chroma, Anima),
)
"""These are the package's own families. A single file goes to the first that knows it."""
ENTRY_POINTS = "lit_dreambooth.families"
MANUAL = "docs/new-family.md"
TUPLES_OF_NAMES = ("pipelines", "repeated_blocks")

FamilyClass = TypeVar("FamilyClass", bound=type[Family])

_registered: dict[str, type[Family]] = {}
"""They are held by their full names, so that a class that is defined again, as in a notebook, replaces itself."""


@dataclass
class _Installed:
    origins: dict[type[Family], str] = field(default_factory=dict)
    """It holds each family that an entry point declares, with that entry point in words."""
    problems: list[str] = field(default_factory=list)
    """Each says why an entry point gave no family."""


def _full_name(family: type[Family]) -> str:
    return f"{family.__module__}.{family.__qualname__}"


def _check(family: object, origin: str) -> None:
    if not (inspect.isclass(family) and issubclass(family, Family)):
        raise UserError(
            f"{origin}: {family!r} is no subclass of lit_dreambooth.Family. Give such a class, as {MANUAL} shows."
        )
    unset = [name for name in inspect.get_annotations(FamilySpec) if not hasattr(family, name)]
    lacking = [*unset, *(f"{name}()" for name in sorted(family.__abstractmethods__))]
    if lacking:
        raise UserError(f"{origin}: {family.__name__} lacks {', '.join(lacking)}. Define each, as {MANUAL} shows.")
    for name in TUPLES_OF_NAMES:
        value = getattr(family, name)
        if not (isinstance(value, tuple | list) and value and all(isinstance(entry, str) for entry in value)):
            raise UserError(
                f'{origin}: {family.__name__}.{name} is {value!r}. Give a tuple of class names, such as ("Name",).'
            )


def register_family(family: FamilyClass) -> FamilyClass:
    """Makes `model.base` open the family's pipelines in this process. It also works as a class decorator.

    A pipeline has one family, so that a run is always opened by the family that trained it.
    """
    _check(family, "register_family")
    name = _full_name(family)
    others = [other for other_name, other in _registered.items() if other_name != name]
    for other in (*FAMILIES, *others):
        shared = [pipeline for pipeline in family.pipelines if pipeline in other.pipelines]
        if shared and other is not family:
            raise UserError(
                f"register_family: {name} is for {shared[0]}, which already has the family {_full_name(other)}. "
                f"A pipeline has one family. Take it out of {family.__name__}.pipelines."
            )
    _registered[name] = family
    return family


def _load(entry: EntryPoint, origin: str) -> type[Family]:
    try:
        family = entry.load()
    except Exception as error:  # Another package's code may raise anything.
        raise UserError(
            f"{origin} cannot be loaded ({type(error).__name__}: {error}). Repair or uninstall the package."
        ) from error
    _check(family, origin)
    return family


@cache
def _installed() -> _Installed:
    """Loads every entry point, whatever the base is, so that no file of a run chooses what is imported."""
    installed = _Installed()
    for entry in entry_points(group=ENTRY_POINTS):
        package = f" of the package {entry.dist.name}" if entry.dist else ""
        origin = f"The entry point `{entry.name} = {entry.value}`{package}"
        try:
            installed.origins[_load(entry, origin)] = origin
        except UserError as error:
            installed.problems.append(str(error))
    return installed


@cache
def _warn_once(problem: str) -> None:
    log.warning(problem)


def known_families() -> list[type[Family]]:
    """Gives all families, the package's own first."""
    installed = _installed().origins  # This comes first, since loading an entry point may register a family.
    return list(dict.fromkeys([*FAMILIES, *_registered.values(), *installed]))


def family_of(source: ModelSource) -> type[Family]:
    """Gives the family of a pipeline, or refuses the pipeline. A broken entry point stops no other family."""
    pipeline = source.index.get("_class_name")
    known = known_families()
    installed = _installed()
    fitting = [family for family in known if pipeline in family.pipelines]
    if not fitting:
        listed = ", ".join(f"{family.title} ({family.pipelines[0]})" for family in known)
        refusal = (
            f"{source.key}: {source.name} is a {pipeline}, which cannot be trained here, since no installed family is "
            f"for it. Install the package that has its family, write one as {MANUAL} shows, or use a "
            f"model of one of these: {listed}."
        )
        raise UserError("\n".join([refusal, *installed.problems]))
    if len(fitting) > 1:
        rivals = [installed.origins.get(family, _full_name(family)) for family in fitting]
        claims = " ".join(f"{rival} is for it." for rival in rivals)
        raise UserError(f"{source.key}: {pipeline} may have only one family. {claims} Uninstall the one too many.")
    for problem in installed.problems:
        _warn_once(problem)
    return fitting[0]
