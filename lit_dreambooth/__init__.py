"""DreamBooth training on Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lit_dreambooth import _moved

if TYPE_CHECKING:
    from lit_dreambooth.families import register_family
    from lit_dreambooth.families.contract import Family

__version__ = "0.2.0"
__all__ = ["Family", "register_family"]

_HOMES = {"Family": "families.contract", "register_family": "families"}


def __getattr__(name: str) -> Any:
    """The public names load on first use, so that `--help` need not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


_moved.install()
