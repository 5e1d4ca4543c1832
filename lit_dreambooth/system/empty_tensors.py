"""Running a model on tensors that have shapes and no values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch


@contextmanager
def on_empty_tensors() -> Iterator[torch.device]:
    """Many of diffusers' layers switch off the autocast of their input's device, and torch has none for this one."""
    start = torch.autocast.__init__

    def start_on_cpu(autocast: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        start(autocast, "cpu" if device_type == "meta" else device_type, *args, **kwargs)

    with torch.device("meta") as device, patch.object(torch.autocast, "__init__", start_on_cpu):
        yield device
