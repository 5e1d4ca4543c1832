"""`torch.twin`, which answers what `torch.cuda` does, and the device's registration with torch."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from twin import graphs, ledger, streams
from twin.streams import Event, Stream

NAME = "twin"
CARD_BYTES = 24 << 30


class Backend:
    """The part of `torch.cuda` that the package and its libraries call."""

    Event = Event
    Stream = Stream
    CUDAGraph = graphs.CUDAGraph
    graph_pool_handle = graphs.Pool
    _initialized = True
    """Gradient checkpointing reads this, to decide whether to keep the device's random state."""

    def __init__(self, cards: int, capability: tuple[int, int]) -> None:
        self._cards = cards
        self._capability = capability
        self._thread = threading.local()
        self._in_use = False
        self._fraction = 1.0

    # ---- Cards ----

    def is_available(self) -> bool:
        return self._cards > 0

    def init(self) -> None:
        if not self._cards:
            raise RuntimeError("No twin cards are available")

    def is_initialized(self) -> bool:
        return self._in_use

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return self._cards

    def current_device(self) -> int:
        """Each thread starts on card 0, as with CUDA."""
        return getattr(self._thread, "card", 0)

    def index_of(self, device: torch.device | str | int | None) -> int:
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if index is None:
            return self.current_device()
        if index >= self._cards:
            raise RuntimeError(f"invalid device ordinal: {index}, with {self._cards} card(s)")
        return index

    def set_device(self, device: torch.device | int) -> None:
        self._thread.card = self.index_of(device)
        self._in_use = True

    @contextmanager
    def device(self, device: torch.device | int) -> Iterator[None]:
        before = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(before)

    def get_device_name(self, device: object = None) -> str:
        return "Twin"

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return self._capability

    def get_arch_list(self) -> list[str]:
        """The kernels of torch's builds for CUDA 13."""
        return ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]

    def get_device_properties(self, device: object = None) -> SimpleNamespace:
        return SimpleNamespace(total_memory=CARD_BYTES)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    # ---- Streams ----

    def current_stream(self, device: object = None) -> Stream:
        return streams.current()

    def stream(self, stream: Stream | None) -> AbstractContextManager[None]:
        return streams.using(stream)

    def synchronize(self, device: object = None) -> None:
        ledger.count_wait()
        streams.finish_all()

    def get_sync_debug_mode(self) -> str:
        return "error" if "debugging" in ledger.refusals else "default"

    def set_sync_debug_mode(self, mode: str) -> None:
        ledger.refusals.pop("debugging", None)
        if mode == "error":
            ledger.refusals["debugging"] = "called a synchronizing CUDA operation"

    # ---- Memory, which the twin does not measure ----

    def empty_cache(self) -> None:
        pass

    def memory_reserved(self, device: object = None) -> int:
        return 0

    max_memory_reserved = memory_reserved

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        return CARD_BYTES, CARD_BYTES

    def get_per_process_memory_fraction(self, device: object = None) -> float:
        return self._fraction

    def set_per_process_memory_fraction(self, fraction: float, device: object = None) -> None:
        self._fraction = fraction

    # ---- Random numbers, which come from the CPU's generator ----

    def manual_seed_all(self, seed: int) -> None:
        pass

    def get_rng_state(self, device: object = None) -> Tensor:
        if graphs.recording:
            raise RuntimeError("Cannot read the generator's state during graph capture")
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: object = None) -> None:
        torch.set_rng_state(state)


def _let_data_change_device() -> None:
    """torch lets `tensor.data = value` cross between the CPU and CUDA, but not to a device written in Python."""
    data = torch._C.TensorBase.data

    def set_data(tensor: Tensor, value: Tensor) -> None:
        if {tensor.device.type, value.device.type} == {"cpu", NAME}:
            torch._C._swap_tensor_impl(tensor, value.detach().requires_grad_(tensor.requires_grad))
        else:
            data.__set__(tensor, value)

    Tensor.data = property(data.__get__, set_data)


def install(cards: int, capability: tuple[int, int]) -> None:
    backend = Backend(cards, capability)
    _setup_privateuseone_for_python_backend(NAME, backend)
    # Autograd has a thread for card 0 alone, since a device written in Python cannot tell it of more.
    torch.autograd.set_multithreading_enabled(False)
    torch.accelerator.current_stream = backend.current_stream
    torch.accelerator.current_device_index = backend.current_device
    _let_data_change_device()
