"""Whether the twin can work with the installed torch."""

import torch
from torch.torch_version import TorchVersion

OLDEST_TORCH = "2.13"


def why_unavailable() -> str | None:
    """Returns the reason why the twin cannot start here, or None if it can."""
    if torch.version.cuda or torch.version.hip:
        return f"The twin needs torch's CPU build, since a process has one accelerator. This is {torch.__version__}."
    if TorchVersion(torch.__version__) < OLDEST_TORCH:
        return f"The twin uses private calls of torch {OLDEST_TORCH}. This is {torch.__version__}."
    return None
