"""DreamBooth training on Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_dreambooth.datamodule import DreamBoothDataModule
    from lit_dreambooth.families.contract import Family
    from lit_dreambooth.families.registry import register_family
    from lit_dreambooth.module import DreamBooth
    from lit_dreambooth.trained import load_run
    from lit_dreambooth.trainer import make_trainer

__version__ = "0.2.0"
__all__ = ["DreamBooth", "DreamBoothDataModule", "Family", "load_run", "make_trainer", "register_family"]

_HOMES = {
    "DreamBooth": "module",
    "DreamBoothDataModule": "datamodule",
    "Family": "families.contract",
    "load_run": "trained",
    "make_trainer": "trainer",
    "register_family": "families.registry",
}


def __getattr__(name: str) -> Any:
    """The public names load on first use, so that `--help` need not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
