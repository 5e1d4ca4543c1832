"""Tensor parallelism for diffusers' transformer blocks: each device takes some heads, and part of each MLP."""

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from lit_dreambooth.families.tensor_plan import JOINT_ATTENTION, TensorPlan

CHANNEL_AXIS = 2


def _style(path: str, plan: TensorPlan) -> ParallelStyle | None:
    if path.endswith(plan.split_output):
        return ColwiseParallel()
    if path.endswith(plan.split_input):
        return RowwiseParallel()
    return ColwiseParallel(output_layouts=Replicate()) if path.endswith(plan.gathered) else None


def _split_layer(layer: nn.Module, mesh: DeviceMesh, style: ParallelStyle) -> None:
    trains = {name: weight.requires_grad for name, weight in layer.named_parameters()}
    parallelize_module(layer, mesh, style, src_data_rank=None)
    for name, weight in layer.named_parameters():  # torch 2.9 makes every split weight trainable.
        weight.requires_grad_(trains[name])


def _linear_parts(layer: nn.Module, style: ParallelStyle) -> list[nn.Module]:
    """Of a LoRA, only the matrix on the split side is split."""
    if not hasattr(layer, "base_layer"):
        return [layer]
    matrix = "lora_A" if isinstance(style, RowwiseParallel) else "lora_B"
    return [layer.get_submodule("base_layer"), layer.get_submodule(f"{matrix}.default")]


def _share_heads(attention: nn.Module, mesh: DeviceMesh, plan: TensorPlan) -> None:
    def gather(_layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        return DTensor.from_local(output, mesh, [Shard(CHANNEL_AXIS)]).full_tensor()

    for count in plan.head_counts:
        vars(attention)[count] //= mesh.size()
    if getattr(attention, "pre_only", False):  # It has no projection of its own that would join the heads.
        attention.register_forward_hook(gather)


def split(block: nn.Module, mesh: DeviceMesh, plan: TensorPlan = JOINT_ATTENTION) -> list[str]:
    """Splits the block, and names the weights whose gradients are each device's own heads' part of a sum."""
    for path, layer in list(block.named_modules()):
        style = _style(path, plan)
        if style:
            for part in _linear_parts(layer, style):
                _split_layer(part, mesh, style)
        elif path in plan.attentions:
            _share_heads(layer, mesh, plan)
    return [name for name, _ in block.named_parameters() if name.removesuffix(".weight").endswith(plan.head_norms)]
