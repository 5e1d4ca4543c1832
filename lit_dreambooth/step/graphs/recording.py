"""Recording a device's work as a CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lit_dreambooth.system import gpu


class Recorder:
    """Its graphs share one pool of memory.

    A replay may overwrite all that another graph has allocated. So whatever outlives a replay, such as its inputs, its
    results and the gradients, must be allocated before the recording.
    """

    def __init__(self) -> None:
        self.pool_bytes = 0
        self._stream = gpu.backend().Stream()
        self._pool = gpu.backend().graph_pool_handle()

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        backend = gpu.backend()
        backend.synchronize()
        gpu.empty_cache()  # Memory that another stream has freed is of no use to this one.
        try:
            with backend.stream(self._stream):
                yield
        finally:
            backend.synchronize()
            gpu.empty_cache()

    def rehearse(self, work: Callable[[], object]) -> None:
        """Runs the work once, so that libraries set themselves up, and raises if it waits for the device.

        Such a wait would break a recording in a way that torch does not recover from.
        """
        backend = gpu.backend()
        mode = backend.get_sync_debug_mode()
        with self._on_own_stream():
            backend.set_sync_debug_mode("error")
            try:
                work()
            finally:
                backend.set_sync_debug_mode(mode)

    def record(self, work: Callable[[], object]) -> Any:
        """Gives the work's graph. None of its kernels runs until the graph is replayed."""
        graph = gpu.backend().CUDAGraph()
        with self._on_own_stream():
            before = gpu.backend().memory_reserved()
            # Other threads go on meanwhile: the loader's pin memory, and NCCL's polls its events.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        self.pool_bytes += gpu.backend().memory_reserved() - before
        return graph
