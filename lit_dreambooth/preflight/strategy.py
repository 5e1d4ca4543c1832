"""Checks that the strategy and the batch suit the model and the devices."""

import math

import torch

from lit_dreambooth.errors import Fixable, UserError
from lit_dreambooth.families.blocks import find_blocks
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model import checks
from lit_dreambooth.parallel.ddp import DDP
from lit_dreambooth.parallel.deepspeed import DeepSpeed
from lit_dreambooth.parallel.pipeline import Pipeline
from lit_dreambooth.parallel.sync.cost import Sync
from lit_dreambooth.planning import splitting
from lit_dreambooth.preflight.base_model import check_intent
from lit_dreambooth.run import checkpoint
from lit_dreambooth.weights.components import build_empty


def check_tensor_parallel(trainer: RunTrainer, on_node: int) -> None:
    model = trainer.module
    size = trainer.parallel.tp_size(on_node)
    heads = model.family.attention_heads
    if heads is None:
        why = "is a UNet" if model.family.denoiser == "unet" else "has no tensor_plan for them"
        raise UserError(f"Tensor parallelism splits a transformer's heads, and {model.family.name} {why}. Use fsdp.")
    width = model.family.mlp_width
    largest = math.gcd(heads, width, on_node)
    if size < 1 or largest % size:
        sizes = ", ".join(str(n) for n in range(1, largest + 1) if not largest % n)
        parts = f"{heads} heads, an MLP's {width} channels" if width else f"{heads} heads"
        raise UserError(f"tensor_parallel_size {size} must divide {parts} and {on_node} devices. Use {sizes}.")
    if model.frozen_lora:
        raise UserError("Tensor parallelism cannot split model.frozen_lora. Use fsdp.")
    if model.spec.memory_plan.quantize or (model.spec.lora and (model.spec.lora.dora or model.spec.lora.dropout)):
        raise UserError("Tensor parallelism cannot split a DoRA, a LoRA's dropout or a quantized base. Use fsdp.")
    if model.adapter == "lokr":
        raise UserError("Tensor parallelism cannot split a LoKr. Use fsdp.")


def _check_precision(trainer: RunTrainer) -> None:
    family = trainer.module.family
    if not trainer.module.model.precision_doubts() or trainer.asked_for("precision"):
        return
    saved = next(checkpoint.readable(trainer.run), None) if trainer.module.spec.trained_with else None
    if saved and saved.manifest.get("adjustable", {}).get("trainer.precision") == trainer.precision:
        return  # It goes on as it began, with a warning.
    fix = "--trainer.precision 32-true"
    raise Fixable(
        f"{family.name} overflows fp16, and this GPU has no bf16. Add {fix}, which is several times slower. Or "
        "use an RTX 30 series, an A10, an L4 or any later GPU.",
        fix,
    )


def check_strategy(trainer: RunTrainer, on_node: int) -> None:
    _check_precision(trainer)
    strategy = trainer.parallel
    model = trainer.module
    if isinstance(strategy, Pipeline):
        if reason := trainer.sizing.pipelining.why_not():
            raise UserError(reason)
    elif strategy.tp_size(on_node) != 1:
        check_tensor_parallel(trainer, on_node)
    if trainer.settings.sync not in ("exact", "auto") and strategy.shards_optimizer:
        raise UserError(
            f"sync: {trainer.settings.sync} needs whole gradients on each device, which {strategy.label} never has. "
            "Set trainer.strategy to ddp, or sync to exact."
        )
    choice = model.spec.optimizer_choice
    elementwise = choice.kind.elementwise
    if strategy.shards_optimizer and not elementwise:
        raise UserError(
            f"model.optimizer: {choice.name} may depend on whole tensors, so on the shards of {strategy.label} it "
            "could train another model. Use adamw or sgd, or trainer.strategy: ddp."
        )
    mode = trainer.settings.sync
    if isinstance(strategy, DDP) and Sync(mode).trains_apart and choice.needs_ranks_alike:
        raise UserError(
            f"sync: {mode} would give each rank's {choice.name} another rate or average. Use adamw, or sync: powersgd."
        )
    if isinstance(strategy, DeepSpeed) and strategy.offload_parameters and strategy.stage != 3:
        raise UserError("DeepSpeed offloads parameters only in stage 3. Use deepspeed_stage_3_offload.")
    if isinstance(strategy, DeepSpeed) and strategy.stage == 3 and model.adapter == "lokr":
        raise UserError("DeepSpeed's stage 3 does not gather a LoKr's weights. Use fsdp, or deepspeed_stage_2.")
    unsafe = " and ".join(model.family.fp16_unsafe_encoders.values()) if model.train_text_encoder else ""
    if isinstance(strategy, DeepSpeed) and strategy.mixed.dtype == torch.float16 and unsafe:
        raise UserError(
            f"With model.train_text_encoder under 16-mixed, {strategy.label} would cast {unsafe} to fp16, in which it "
            "overflows. Set trainer.precision to bf16-mixed, or trainer.strategy to fsdp, which keeps it in bf16."
        )
    checks.check_layout(model.model)
    check_intent(trainer)  # What cannot run at all is named first.


def _check_stages(trainer: RunTrainer, stages: int, devices: int) -> None:
    family = trainer.module.family
    most = len(find_blocks(build_empty(family, family.denoiser), family.repeated_blocks))
    if not 1 <= stages <= most or devices % stages:
        counts = ", ".join(str(count) for count in range(1, min(devices, most) + 1) if not devices % count)
        raise UserError(
            f"A pipeline cannot have {stages} stages on {devices} devices and {most} blocks. Give trainer.strategy as "
            f"lit_dreambooth.parallel.pipeline.Pipeline, and set its `stages` to one of {counts}."
        )


def check_split(trainer: RunTrainer, devices: int, nodes: int) -> None:
    asked = trainer.settings.context_parallel_size or 1
    if asked > 1 and (reason := splitting.why_not(trainer.module.model, devices, nodes)):
        raise Fixable(f"{splitting.KEY} is {asked}, but {reason}. Set it to null.", f"--{splitting.KEY} null")
    if devices % asked:
        sizes = ", ".join(str(size) for size in range(1, devices + 1) if not devices % size)
        raise Fixable(
            f"{splitting.KEY} is {asked}, but must divide the job's {devices} device(s). Use {sizes} or null.",
            f"--{splitting.KEY} null",
        )
    size = splitting.size_for(trainer.sizing, devices, nodes)
    mode = trainer.settings.sync
    if size > 1 and Sync(mode).trains_apart and (nodes == 1 or devices // nodes % size):
        raise Fixable(
            f"sync: {mode} lets devices train apart, but {size} of them share each image, and each has only a part of "
            "its gradient. Set sync to auto.",
            "--sync auto",
        )


def check_batch(trainer: RunTrainer, devices: int, nodes: int) -> None:
    sharing = trainer.parallel.ranks_per_image(devices, nodes)
    takers = devices // max(sharing, 1) // splitting.size_for(trainer.sizing, devices, nodes)
    if isinstance(trainer.parallel, Pipeline):  # Each stage needs an image to work on.
        _check_stages(trainer, sharing, devices)
        takers = devices
    images = trainer.data.images_per_step
    if images >= takers:
        return
    few = f"A step has {images} image{'s' if images > 1 else ''}, too few for {devices} devices"
    if reason := splitting.why_not(trainer.module.model, devices, nodes):
        flags = trainer.sizing.larger_batch_flags(takers)
        raise Fixable(f"{few}, and {reason}. To see as many images in all, add {flags}.", flags)
    asked = trainer.settings.context_parallel_size
    raise Fixable(f"{few} with {splitting.KEY} {asked}. Set that to null.", f"--{splitting.KEY} null")
