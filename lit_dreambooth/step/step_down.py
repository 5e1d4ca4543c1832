"""After a pass has run out of memory, takes the next leaner setting that gives the same model."""

import gc
import math
from dataclasses import replace

from lit_dreambooth.data.contract import MicroBatch, Step
from lit_dreambooth.model.memory_rules import why_not
from lit_dreambooth.model.model import Model
from lit_dreambooth.model.transforms import offloading
from lit_dreambooth.planning import memory
from lit_dreambooth.system import gpu

SHARE_STEP = 0.5


class StepDown:
    """It changes only what the config left to be chosen."""

    def __init__(self, model: Model, may_split: bool) -> None:
        self._model = model
        self._may_split = may_split
        self._images_at_once: int | None = None

    def passes_of(self, step: Step) -> list[MicroBatch]:
        size = self._images_at_once
        return [part for images in step.micro_batches for part in images.split(size)] if size else step.micro_batches

    def take_next(self, step: Step) -> str | None:
        """Applies a setting and gives it as a flag, or gives None if there is none left."""
        gc.collect()
        setting = self._smaller_passes(step) or self._more_checkpointing()
        setting = setting or self._no_attention_kept() or self._more_offloading()
        gpu.empty_cache()
        return setting

    def _smaller_passes(self, step: Step) -> str | None:
        model = self._model
        largest = max(len(images.keys) for images in self.passes_of(step))
        # Dropout's masks follow the passes, and several passes keep the gradients that step_in_backward frees.
        if not self._may_split or largest == 1 or model.network.has_dropout or model.spec.memory_plan.step_in_backward:
            return None
        self._images_at_once = math.ceil(largest / 2)
        return f"--data.micro_batch_size {self._images_at_once}"

    def _more_checkpointing(self) -> str | None:
        model = self._model
        share = model.spec.memory_plan.gradient_checkpointing
        if "gradient_checkpointing" not in model.spec.keys_to_plan or share >= 1:
            return None
        share = round(min(share + SHARE_STEP, 1.0), 2)
        model.network.recompute_activations(share, model.spec.memory_plan.keep_attention)
        model.spec.follow(replace(model.spec.memory_plan, gradient_checkpointing=share))
        return f"--model.gradient_checkpointing {share:g}"

    def _no_attention_kept(self) -> str | None:
        spec = self._model.spec
        if "keep_attention" not in spec.keys_to_plan or not spec.memory_plan.keep_attention:
            return None
        self._model.network.recompute_activations(spec.memory_plan.gradient_checkpointing)
        spec.follow(replace(spec.memory_plan, keep_attention=False))
        return "--model.keep_attention false"

    def _more_offloading(self) -> str | None:
        model = self._model
        device = model.parallel.root_device
        if (
            "offload_blocks" not in model.spec.keys_to_plan
            or not gpu.is_gpu(device)
            or why_not(model, "offload_blocks", 1, 1)
        ):
            return None
        resident = model.network.resident_blocks()
        more = offloading.spread(resident, math.ceil(len(resident) / 2))
        if not more or sum(map(offloading.waiting_bytes, more)) > memory.host_room():
            return None
        model.network.offload(more)
        count = model.spec.memory_plan.offload_blocks + len(more)
        model.spec.follow(replace(model.spec.memory_plan, offload_blocks=count))
        return f"--model.offload_blocks {count}"
