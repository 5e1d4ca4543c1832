"""`trainer.strategy`, as one of our strategies."""

import difflib
import inspect
from importlib.util import find_spec
from typing import Any

from lit_dreambooth.errors import UserError
from lit_dreambooth.parallel.ddp import DDP
from lit_dreambooth.parallel.deepspeed import DeepSpeed
from lit_dreambooth.parallel.fsdp import FSDP
from lit_dreambooth.parallel.pipeline import Pipeline
from lit_dreambooth.parallel.strategy import Parallel

NAMES: dict[str, tuple[type[Parallel], dict[str, Any]]] = {
    "ddp": (DDP, {}),
    "fsdp": (FSDP, {}),
    "fsdp_hybrid": (FSDP, {"hybrid": True}),
    "fsdp_offload": (FSDP, {"cpu_offload": True}),
    "tensor_parallel": (FSDP, {"tensor_parallel_size": "auto"}),
    "pipeline": (Pipeline, {}),
    "deepspeed_stage_1": (DeepSpeed, {"stage": 1}),
    "deepspeed_stage_1_offload": (DeepSpeed, {"stage": 1, "offload_optimizer": True}),
    "deepspeed_stage_2": (DeepSpeed, {"stage": 2}),
    "deepspeed_stage_2_offload": (DeepSpeed, {"stage": 2, "offload_optimizer": True}),
    "deepspeed_stage_3": (DeepSpeed, {"stage": 3}),
    "deepspeed_stage_3_offload": (DeepSpeed, {"stage": 3, "offload_optimizer": True, "offload_parameters": True}),
}
LIGHTNING_NAMES = {
    "deepspeed": "deepspeed_stage_2",
    "fsdp_cpu_offload": "fsdp_offload",
    "ddp_find_unused_parameters_false": "ddp",
}
LIGHTNING_CLASSES: dict[str, type[Parallel]] = {
    "DDPStrategy": DDP,
    "FSDPStrategy": FSDP,
    "ModelParallelStrategy": FSDP,
    "DeepSpeedStrategy": DeepSpeed,
}


def by_name(name: str) -> Parallel:
    name = LIGHTNING_NAMES.get(name, name)
    if name not in NAMES:
        close = difflib.get_close_matches(name, NAMES, n=1)
        guess = f" Did you mean {close[0]}?" if close else ""
        raise UserError(f"trainer.strategy: {name} is not supported.{guess} Choose from auto, {', '.join(NAMES)}.")
    kind, arguments = NAMES[name]
    return kind(**arguments)


def check_installed(strategy: Parallel) -> None:
    if isinstance(strategy, DeepSpeed) and find_spec("deepspeed") is None:
        raise UserError(
            f"trainer.strategy: {strategy.label} needs the deepspeed extra (pip install '.[deepspeed]' in the "
            "checkout). Without it, trainer.strategy: fsdp shards the model too."
        )


def for_lightning_class(class_path: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the class path and arguments of our subclass of one of Lightning's strategies."""
    kind = LIGHTNING_CLASSES.get(class_path.rpartition(".")[2])
    if kind is None:
        raise UserError(f"trainer.strategy: {class_path} is not supported. Choose from auto, {', '.join(NAMES)}.")
    arguments = dict(arguments)
    arguments.pop("data_parallel_size", None)  # It follows from the number of devices.
    if ("gradient_as_bucket_view", True) in arguments.items():  # Ours always sets it.
        del arguments["gradient_as_bucket_view"]
    known = list(inspect.signature(kind).parameters)
    others = sorted(set(arguments) - set(known))
    if others:
        raise UserError(
            f"trainer.strategy: {', '.join(others)} cannot be set. {kind.__name__} takes {', '.join(known)}; "
            "the keys `timeout` and `sync` set the time-out and the compression."
        )
    return {"class_path": f"{kind.__module__}.{kind.__name__}", "init_args": arguments}
