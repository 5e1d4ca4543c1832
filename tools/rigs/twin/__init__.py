"""The twin: a second device on torch's CPU build, on which the package's GPU code runs. See docs/testing.md.

Its tensors hold real values in host memory, and follow CUDA's rules. `start` installs it for the rest of the process.
"""

from twin.support import why_unavailable

__all__ = ["start", "why_unavailable"]


def start(cards: int = 4, capability: tuple[int, int] = (9, 0)) -> None:
    """Makes this process's GPUs so many twins of that compute capability. Call it once, before any backward pass."""
    if reason := why_unavailable():
        raise RuntimeError(reason)
    # These need parts of torch that not every release has, so they are imported only after the check.
    from lit_dreambooth.system import gpu
    from twin import (
        attention,
        autocast,
        backend,
        collectives,
        for_bitsandbytes,
        for_deepspeed,
        for_lightning,
        kernels,
        pinning,
        profiling,
        streams,
    )

    backend.install(cards, capability)
    kernels.install()
    pinning.install()
    streams.install()
    attention.install()
    autocast.install()
    collectives.install()
    profiling.install()
    for_lightning.install()
    for_bitsandbytes.install()
    for_deepspeed.install()
    gpu.TYPE = backend.NAME
