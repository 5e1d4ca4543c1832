"""What rules out each value of the memory keys, with the fix."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch

from lit_dreambooth.errors import UserError
from lit_dreambooth.model.memory_plan import AUTO, LOSSY_KEYS, MemoryPlan
from lit_dreambooth.model.model import Model
from lit_dreambooth.model.transforms import eight_bit
from lit_dreambooth.optim.optimizers import INSTALL
from lit_dreambooth.system import gpu


def _why_not_whole(model: Model, key: str) -> str | None:
    parallel = model.parallel
    if parallel.shards_optimizer or parallel.root_device.type == "xla":
        return f"model.{key} does not work under {parallel.label}. Leave it out, or use one GPU or ddp."
    return None


def _why_not_piecewise(model: Model, key: str) -> str | None:
    choice = model.spec.optimizer_choice
    if model.spec.lora:
        return f"model.{key} is for training all weights. A LoRA's are too few for it to save memory, so leave it out."
    if not choice.is_tensorwise:
        return (
            f"model.{key} updates a few tensors at a time, and {choice.name} may need them all. Set model.optimizer "
            "to adamw, adamw8bit, adafactor or sgd."
        )
    return _why_not_whole(model, key)


def _why_not_ahead(model: Model) -> str | None:
    if not model.family.modulations:
        cause = f"has no use for {model.family.name}, whose blocks have no large modulations"
    elif not model.spec.lora or model.keys.train_text_encoder or model.spec.adapts_modulations:
        cause = "needs a LoRA that adapts neither the modulations, the time's embedding nor the text encoders"
    elif model.keys.cuda_graphs:
        cause = "cannot be recorded by model.cuda_graphs"
    else:
        return _why_not_whole(model, "modulations_ahead")
    return f"model.modulations_ahead {cause}. Set it to auto."


def _why_not_in_8_bits(model: Model) -> str | None:
    if model.keys.quantize not in (*eight_bit.FIRST_WITH, AUTO):
        return "model.quantized_matmul needs model.quantize int8 or fp8. Set that, or set it to false."
    device = model.parallel.root_device
    kind = "int8" if model.keys.quantize == AUTO else model.keys.quantize
    if model.spec.trained_with:  # Its layers have been tried, and a run must be able to go on with other hardware.
        return None
    if gpu.is_gpu(device) and not eight_bit.can_multiply(kind, device):
        fix = "Set model.quantize to int8" if eight_bit.can_multiply("int8", device) else "Set it to false"
        return f"model.quantized_matmul: this GPU cannot multiply in {kind}. {fix}."
    return why_not(model, "quantize", kind, 1) or _why_not_whole(model, "quantized_matmul")


def why_not(model: Model, key: str, value: object, devices: int) -> str | None:
    """Says what keeps a key from taking a value that is not its default, with the fix."""
    dtype = model.parallel.mixed.dtype
    if key == "modulations_ahead":
        return _why_not_ahead(model)
    if key == "quantized_matmul":
        return _why_not_in_8_bits(model)
    if key == "quantize":
        if not model.spec.lora:
            return "model.quantize is for the frozen base of a LoRA. Set model.lora_rank, such as 16."
        if value == "nf4" and find_spec("bitsandbytes") is None:
            return f"model.quantize: nf4 needs bitsandbytes. {INSTALL['bitsandbytes']}"
    if key == "offload_blocks":
        if not model.spec.lora:
            return (
                "model.offload_blocks is for the frozen base of a LoRA. Set model.lora_rank, such as 16. To train all "
                "weights from RAM, use trainer.strategy: fsdp_offload."
            )
        if model.keys.cuda_graphs:
            return "model.cuda_graphs cannot record the copies of model.offload_blocks. Set it to null."
        return _why_not_whole(model, key)
    if key == "weights_dtype":
        if dtype != torch.bfloat16:
            return "model.weights_dtype: bf16 needs trainer.precision: bf16-mixed. Set that, or keep fp32 weights."
        if devices > 1 and model.parallel.sync.mode != "exact":
            return "model.weights_dtype: bf16 needs sync: exact. Its gradients are sent in 16 bits already."
        return _why_not_piecewise(model, key)
    if key == "step_in_backward":
        if model.keys.max_grad_norm is not None:
            return "model.step_in_backward never has the whole gradient to clip. Set model.max_grad_norm to null."
        if devices > 1:
            return "model.step_in_backward updates before the devices exchange. Use one device, or fsdp in its place."
        if dtype == torch.float16:
            return "model.step_in_backward cannot skip a step that overflows fp16. Use trainer.precision: bf16-mixed."
        if model.keys.cuda_graphs:
            return "model.cuda_graphs cannot record model.step_in_backward. Set it to null."
        return _why_not_piecewise(model, key)
    return None


def check(model: Model, devices: int) -> None:
    for key, value in model.spec.memory_plan.in_use().items():
        if reason := why_not(model, key, value, devices):
            raise UserError(reason)


def check_resume(model: Model, trained_with: Mapping[str, Any]) -> None:
    """A stock Trainer reads its checkpoint only after `auto` has chosen, so it may have chosen otherwise."""
    for key in (key for key in LOSSY_KEYS if getattr(model.keys, key) == AUTO):
        then = trained_with.get(f"model.{key}", getattr(MemoryPlan(), key))
        if then != getattr(model.spec.memory_plan, key):
            raise UserError(f"This checkpoint was trained with model.{key} {then}. Give the module that for `auto`.")
