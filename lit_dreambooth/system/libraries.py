"""Imports that need care."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec


@contextmanager
def uncollected() -> Iterator[None]:
    """Pauses the garbage collector for a large import, whose million lasting objects it would search many times."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_bitsandbytes() -> None:
    """Imports bitsandbytes before peft does, and keeps it from asking the hub for code that we never use."""
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    # On some CPUs it fetches that code through the `kernels` package. A None makes that import fail.
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        with uncollected(), suppress(Exception):  # A broken one is reported where it is needed.
            import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
