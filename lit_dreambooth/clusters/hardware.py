"""The devices, precision and strategy that a config's `trainer` keys come to on this machine."""

import os
import re
from importlib.util import find_spec
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.strategies import ParallelStrategy

from lit_dreambooth.clusters import slurm
from lit_dreambooth.errors import UserError
from lit_dreambooth.parallel import strategy_names
from lit_dreambooth.parallel.precision import DTYPES
from lit_dreambooth.parallel.strategy import Parallel, SingleDevice
from lit_dreambooth.parallel.xla import XLA
from lit_dreambooth.system import gpu

_PJRT_DEVICE_AT_START = os.environ.get("PJRT_DEVICE")
"""Importing torch_xla sets it to CPU where it finds no TPU."""
PRECISION_NAMES = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
INSTALL_FOR_CUDA_12 = "pip install torch==2.9.1"
"""PyPI's build of that release is for CUDA 12.8, which runs on a V100 and on drivers from 525."""
OLDEST_CARD_OF_THAT_BUILD = (7, 0)


def torch_build() -> str:
    if torch.version.cuda:
        return f"torch {torch.__version__}, built for CUDA {torch.version.cuda}"
    if torch.version.hip:
        return f"torch {torch.__version__}, built for ROCm {torch.version.hip}"
    return f"torch {torch.__version__}, built without CUDA"


def no_gpu_reason() -> str:
    if not (torch.version.cuda or torch.version.hip):
        return f"this is {torch_build()}. Install a CUDA build of torch"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides them all. Unset it"
    said = _start_up_error()
    if "too old" not in said:
        cause = f" ({said.rstrip('.')})" if said else ""
        advice = "Check nvidia-smi, the driver, and that the job or container was given a GPU"
        return f"{torch_build()} sees none{cause}. {advice}"
    fix = "Update it to 525 or later"
    cuda_major = int(str(torch.version.cuda).partition(".")[0])
    if cuda_major >= 13:
        fix = f"Update it to 580 or later, or, with a driver from 525 on, run `{INSTALL_FOR_CUDA_12}`"
    return f"the NVIDIA driver is too old for {torch_build()}. {fix} (see docs/install.md)"


def _start_up_error() -> str:
    """Returns torch's own words on why it has no GPU. `is_available` gives them once at most, as a warning."""
    try:
        gpu.backend().init()
    except RuntimeError as error:
        return " ".join(str(error).split())
    return ""


def _runs_on(kernels: str, capability: tuple[int, int]) -> bool:
    """A binary such as sm_80 runs on later cards of its major version, and PTX such as compute_80 on any later card."""
    built_for = divmod(int(re.sub(r"\D", "", kernels)), 10)
    return built_for <= capability and (kernels.startswith("compute") or built_for[0] == capability[0])


def _check_card(device: torch.device) -> None:
    """torch only warns of a card that it has no kernels for, and fails at the first of them, after all downloads."""
    built = gpu.backend().get_arch_list()
    capability = gpu.backend().get_device_capability(device)
    if torch.version.hip or not built or any(_runs_on(kernels, capability) for kernels in built):
        return
    if capability < OLDEST_CARD_OF_THAT_BUILD:
        fix = "Install torch 2.13.0's CUDA 12.6 build"
    elif capability == OLDEST_CARD_OF_THAT_BUILD:
        fix = f"Run `{INSTALL_FOR_CUDA_12}`"
    else:
        fix = "Install a torch that is built for a later CUDA"
    raise UserError(
        f"GPU {device.index}, {describe(device)}, has compute capability {capability[0]}.{capability[1]}, but "
        f"{torch_build()} has kernels only for {', '.join(built)}. {fix} (see docs/install.md)."
    )


def _check_tpu() -> None:
    if find_spec("torch_xla") is None:
        raise UserError(
            "trainer.accelerator: tpu needs the tpu extra, in an environment of its own: pip install '.[tpu]'."
        )
    from torch_xla import runtime

    if runtime.device_type() != "TPU" and _PJRT_DEVICE_AT_START is None:
        raise UserError("No TPU was found. To train on XLA's CPU device, which is very slow, set PJRT_DEVICE=CPU.")


def tpu_strategy(asked: Any, devices: Any, nodes: int) -> Parallel:
    from torch_xla import runtime

    if asked not in ("auto", "xla", "single_xla") or nodes > 1:
        raise UserError(
            "TPUs train on the chips of one machine. Set trainer.strategy to auto, and trainer.num_nodes to 1."
        )
    if str(devices) == "1":
        return XLA(1)
    runtime.use_spmd()
    chips = runtime.global_runtime_device_count()
    if str(devices) not in ("auto", "-1", str(chips)):
        raise UserError(f"trainer.devices is {devices}, but this machine has {chips} chips. Use 1 or {chips}.")
    return XLA(chips)


def accelerator(asked: Any) -> str:
    """The CPU is never chosen silently: a paid job would run on it a hundred times slower."""
    if asked == "cpu":
        return "cpu"
    if asked in ("tpu", "xla"):
        _check_tpu()
        return "tpu"
    if asked not in ("auto", "gpu", "cuda"):
        raise UserError(f"trainer.accelerator: {asked} is not supported. Use auto or cuda for GPUs, tpu, or cpu.")
    if not gpu.backend().is_available():
        raise UserError(
            f"No GPU was found: {no_gpu_reason()}. To train on the CPU, which is very slow for real models, pass "
            "--trainer.accelerator cpu."
        )
    return gpu.TYPE


def devices(kind: str, asked: Any) -> list[torch.device]:
    """Returns the device of each of this node's ranks, as that rank sees it."""
    if kind == "cpu" and isinstance(asked, list):  # A config for GPUs, tried on the CPU.
        asked = len(asked)
    if kind != gpu.TYPE:
        return _parse_devices(kind, asked)
    found = _gpus(asked)
    for device in found:
        _check_card(device)
    return found


def _gpus(asked: Any) -> list[torch.device]:
    visible = gpu.visible()
    is_all = str(asked) in ("auto", "-1")
    tasks = slurm.tasks_with_own_gpus(len(visible))
    if tasks:
        ranks = tasks if is_all else count(asked)
        return [visible[rank % len(visible)] for rank in range(ranks)]
    if "SLURM_JOB_ID" in os.environ and str(asked).isdigit() and int(asked) > len(visible):
        raise UserError(
            f"trainer.devices is {asked}, but the job has {len(visible)} GPU(s) on this node. "
            f"Lower it, or use {slurm.gpus_per_node(int(asked))}."
        )
    return _parse_devices(gpu.TYPE, asked)


def _parse_devices(kind: str, asked: Any) -> list[torch.device]:
    backend = AcceleratorRegistry.get(kind)
    try:
        wanted = backend.auto_device_count() if asked == "auto" else asked
        found = backend.get_parallel_devices(backend.parse_devices(wanted))
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"trainer.devices: {' '.join(str(error).split())} Give a number of devices.") from error
    return list(found)


def count(asked: Any) -> int:
    """Counts the devices that `trainer.devices` asks for on each node of a machine that is not this one."""
    if isinstance(asked, list):
        return len(asked)
    if "," in str(asked):
        return len([index for index in asked.split(",") if index])
    if not str(asked).isdigit() or int(asked) < 1:
        raise UserError(f"trainer.devices is {asked}, but the other machine's cannot be counted here. Give a number.")
    return int(asked)


def describe(device: torch.device) -> str:
    if gpu.is_gpu(device):
        return f"{gpu.backend().get_device_name(device)}"
    return f"XLA {os.environ.get('PJRT_DEVICE')}" if device.type == "xla" else "CPU"


def precision(asked: Any, device: torch.device) -> str:
    if asked is None:
        if not gpu.is_gpu(device):
            return "bf16-mixed" if device.type == "xla" else "32-true"
        return "bf16-mixed" if gpu.has_bf16(device) else "16-mixed"
    name = PRECISION_NAMES.get(str(asked), str(asked))
    if name not in DTYPES:
        raise UserError(
            f"trainer.precision: {asked} is not supported: trained weights stay in fp32, since an update is smaller "
            f"than 16 bits can hold. Use {', '.join(DTYPES)}."
        )
    return name


def set_tf32(precision: str) -> None:
    """`32-true` is true fp32. In mixed precision, the fp32 convolutions of the VAE may round their inputs to TF32."""
    torch.backends.cudnn.allow_tf32 = precision != "32-true"
    torch.backends.cuda.matmul.allow_tf32 = False


def strategy(asked: Any, device: torch.device, world_size: int) -> Parallel:
    if asked == "auto":
        asked = SingleDevice(device) if world_size == 1 else "ddp"
    chosen = strategy_names.by_name(asked) if isinstance(asked, str) else asked
    if not isinstance(chosen, Parallel):
        raise UserError(
            f"trainer.strategy: {type(chosen).__name__} does not know this trainer's steps and checkpoints. Use one of "
            f"{', '.join(strategy_names.NAMES)}, or subclass lit_dreambooth.parallel.ddp.DDP."
        )
    strategy_names.check_installed(chosen)
    return chosen


def assign(chosen: Parallel, on_node: list[torch.device]) -> int | list[int]:
    """Gives the strategy its ranks' devices, and returns `devices` for the Trainer.

    Lightning's own choice would need every rank to see the GPUs of all.
    """
    if not gpu.is_gpu(on_node[0]):
        return len(on_node)
    if isinstance(chosen, ParallelStrategy):
        chosen.parallel_devices = on_node
    if slurm.tasks_with_own_gpus(len(gpu.visible())):
        slurm.avoid_peer_copies(len(on_node))
    return sorted({device.index for device in on_node})
