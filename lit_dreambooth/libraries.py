"""Imports that need care."""

import logging
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec


def import_bitsandbytes() -> None:
    """peft imports it where it is installed, and on some CPUs it then asks the hub for code that we never use."""
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        with suppress(Exception):  # A broken one is reported where it is needed.
            import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
