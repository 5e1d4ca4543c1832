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
    """For large imports, whose million lasting objects the collector would search again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_bitsandbytes() -> None:
    """peft imports it where it is installed, and on some CPUs it then asks the hub for code that we never use."""
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        with uncollected(), suppress(Exception):  # A broken one is reported where it is needed.
            import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
