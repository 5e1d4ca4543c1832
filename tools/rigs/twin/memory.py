"""The twin's memory is the host's: one buffer can be seen as a CPU tensor and as a twin tensor, with no copy.

A tensor is exported through DLPack, the device in the exported header is overwritten, and it is imported again.
"""

import ctypes

import torch
from torch import Tensor

DLPACK_CPU = 1
DLPACK_PRIVATE_USE = 12


class _Header(ctypes.Structure):
    """The first fields of DLPack's DLTensor."""

    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_index", ctypes.c_int32))


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabel(tensor: Tensor, device_type: int, device_index: int) -> Tensor:
    capsule = torch._C._to_dlpack(tensor)
    header = _Header.from_address(_capsule_pointer(capsule, b"dltensor"))
    header.device_type = device_type
    header.device_index = device_index
    relabelled = torch._C._from_dlpack(capsule)
    torch._C._set_conj(relabelled, tensor.is_conj())  # DLPack has no place for it.
    return relabelled


def on_host(tensor: Tensor) -> Tensor:
    """Returns a twin tensor's memory as a CPU tensor."""
    if tensor.numel() == 0:  # It may be an `out=` argument that has to grow, which borrowed memory cannot.
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return _relabel(tensor, DLPACK_CPU, 0)


def on_card(tensor: Tensor, card: int) -> Tensor:
    """Returns a CPU tensor's memory as a tensor on that card."""
    return _relabel(tensor, DLPACK_PRIVATE_USE, card)
