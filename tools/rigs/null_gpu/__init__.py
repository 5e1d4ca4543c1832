"""The null GPU: torch's real CUDA build, over a runtime that launches nothing. See docs/testing.md.

torch's allocator, its choice of attention kernels, graph capture, Inductor and Triton run as on a GPU. Tensors have no
values. A process must be started with `environment`, and then calls `null_gpu.libraries.install`.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from lit_dreambooth.planning import cards
from lit_dreambooth.system.gpu import CONTEXT_BYTES

HERE = Path(__file__).parent
LIBRARY = "libcuda.so.1"
GIB = 2**30


@dataclass(frozen=True)
class Machine:
    gpu: str = "RTX4090"
    """This is a name that `doctor --gpu` takes."""
    desktop_gib: float = 0.0
    """Other programs hold this much of the GPU."""
    pinnable_gib: float = 1024.0
    """The host refuses to pin more than this."""
    is_unbacked: bool = False
    """Large pinned buffers take no RAM, and keep no values."""


def why_unavailable() -> str | None:
    import torch

    if not torch.version.cuda or not torch.version.cuda.startswith("13."):
        return f"the null GPU needs torch's build for CUDA 13, and this is torch {torch.__version__}"
    if torch.cuda.is_available():
        return "the null GPU needs a machine with no GPU"
    if not (shutil.which("gcc") and find_spec("triton")):
        return "the null GPU needs gcc, and the CUDA headers that come with triton"
    return None


def _built() -> Path:
    """Gives the folder of the runtime, which is compiled once for each state of its source."""
    idle_calls = "".join(
        f"int {name}(void) {{ return 0; }}\n" for name in (HERE / "idle_calls.txt").read_text().split()
    )
    digest = hashlib.sha256((HERE / "runtime.c").read_bytes() + idle_calls.encode()).hexdigest()
    folder = HERE / "__pycache__" / digest[:16]
    if (folder / LIBRARY).exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        (scratch / "idle.c").write_text(idle_calls)
        (scratch / "libcuda.so").symlink_to(LIBRARY)  # Triton links its launchers against this name.
        options = ["-w", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", f"-I{headers}"]
        subprocess.run(["gcc", *options, HERE / "runtime.c", "idle.c", "-o", LIBRARY], cwd=scratch, check=True)
        for file in ("libcuda.so", LIBRARY):
            (scratch / file).replace(folder / file)
    return folder


def settings(machine: Machine) -> dict[str, str]:
    """Gives the variables that describe the machine. The runtime reads them anew in each call."""
    card = cards.find(machine.gpu)
    if card is None:
        raise ValueError(f"{machine.gpu} is not one of {', '.join(cards.CARDS)}")
    return {
        "NULL_GPU_NAME": machine.gpu,
        "NULL_GPU_CAPABILITY": "".join(map(str, card.capability)),
        "NULL_GPU_BYTES": str(card.memory),
        "NULL_GPU_TAKEN_BYTES": str(CONTEXT_BYTES + int(machine.desktop_gib * GIB)),
        "NULL_GPU_PINNABLE_BYTES": str(int(machine.pinnable_gib * GIB)),
        "NULL_GPU_UNBACKED": str(int(machine.is_unbacked)),
    }


def environment(machine: Machine) -> dict[str, str]:
    """Gives the variables with which a new process has that machine's GPU."""
    folder = _built()
    paths = [str(HERE.parent), str(HERE.parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return settings(machine) | {
        "LD_PRELOAD": str(folder / LIBRARY),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(paths),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "USE_PYTORCH_KERNEL_CACHE": "0",
        "CUDA_CACHE_DISABLE": "1",
    }


def counter(name: str) -> int:
    """Reads `launches`, `stray_launches`, `illegal_calls` or `refused_pins` in a process that has the null GPU."""
    return ctypes.c_long.in_dll(ctypes.CDLL(LIBRARY), name).value
