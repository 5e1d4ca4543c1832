"""Takes a recipe through a whole run on the null GPU, and writes what it took as JSON. Other flags are those of `fit`.

The run is planned for its full length, and ends after a few steps. `tools/peak_memory.py` starts this.
"""

import argparse
import json
import logging
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

from lit_dreambooth.system import console, libraries

console.start()
libraries.import_bitsandbytes()  # Before diffusers would, since the plain import may ask the hub for code.

with libraries.uncollected():
    import torch
    from lightning.pytorch import Callback, LightningModule, Trainer

    import null_gpu
    import true_size
    from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
    from lit_dreambooth.errors import UserError
    from lit_dreambooth.model.frozen import FrozenBase
    from lit_dreambooth.model.transforms import offloading
    from lit_dreambooth.planning import graphs, memory
    from lit_dreambooth.quality.sampling import Sampler
    from lit_dreambooth.system import gpu, pinning
    from null_gpu import libraries as stand_ins


class Watch(Callback):
    """Notes the peak of each stage, and ends the run once each bucket has had so many steps."""

    def __init__(self, steps_per_bucket: int, buckets: int) -> None:
        self.reserved: Counter[str] = Counter()
        self.allocated: Counter[str] = Counter()
        self.replayed_passes = 0
        self.compiled_blocks = 0
        self.graph_bytes = 0
        self._steps_per_bucket = steps_per_bucket
        self._buckets = buckets
        self._steps: Counter[tuple[int, ...]] = Counter()

    def note(self, stage: str) -> None:
        self.reserved[stage] = max(self.reserved[stage], torch.cuda.max_memory_reserved())
        self.allocated[stage] = max(self.allocated[stage], torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    def note_apart(self, owner: type, method: str, stage: str) -> None:
        """Notes the peak of that method's calls as a stage of their own."""
        original = getattr(owner, method)

        def noted(*args: Any, **kwargs: Any) -> Any:
            self.note("other")
            result = original(*args, **kwargs)
            self.note(stage)
            return result

        setattr(owner, method, noted)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        sizing = trainer.sizing
        if graphs.would_record(sizing.model, sizing.footprint(), sizing.placement(), sizing.device_memory):
            self.graph_bytes = sizing.footprint().graph_bytes(sizing.placement())

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, step: Any, *_: Any) -> None:
        self.note("other")
        self._steps.update({tuple(images.noise.shape[2:]) for images in step.micro_batches})

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self.note("training")
        self.replayed_passes = pl_module.shortcuts.graphs.replayed_passes if pl_module.shortcuts.graphs else 0
        self.compiled_blocks = sum(
            "forward" in vars(block) for block in pl_module.network.blocks(pl_module.family.repeated_blocks)
        )
        if sum(count >= self._steps_per_bucket for count in self._steps.values()) >= self._buckets:
            trainer.should_stop = True


class Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _leave_pageable_copies_unbacked() -> None:
    """Where pinning is refused, all of the offloaded blocks' pieces are one."""
    empty = pinning.empty
    piece = torch.zeros(offloading.PIECE_BYTES, dtype=torch.uint8)

    def shared_if_pageable(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        tensor = empty(shape, dtype)
        return piece if tensor.shape == piece.shape and not tensor.is_pinned() else tensor

    pinning.empty = shared_if_pageable


def _leave_pictures_unseen() -> None:
    """A vision tower reads its pictures' sizes back from the device, which has no values here. Its weights load."""
    import transformers

    def read_text_alone(model: Any, input_ids: torch.Tensor, **_: Any) -> Any:
        return model.language_model(input_ids, use_cache=False)

    for name in ("Qwen2_5_VLModel", "Qwen3VLModel"):
        getattr(transformers, name).forward = read_text_alone


def _fit(flags: list[str], watch: Watch) -> dict[str, Any]:
    trainer = DreamBoothCLI(flags).build()
    trainer.callbacks.append(watch)
    watch.note_apart(Sampler, "sample", "sampling")
    watch.note_apart(FrozenBase, "decode", "decoding")
    watch.note_apart(FrozenBase, "encode_images", "encoding")
    try:
        trainer.fit(trainer.module, trainer.data)
    except UserError as error:
        return {"refusal": str(error), "loaded_bytes": torch.cuda.max_memory_reserved()}
    watch.note("other")
    sizing = trainer.sizing
    footprint = sizing.footprint()
    placement = sizing.placement()
    return {
        "plan": trainer.module.spec.memory_plan.in_use(),
        "precision": trainer.precision,
        "steps": trainer.global_step,
        "images_in_pass": min(placement.micro_batch_size, placement.images),
        "predicted_bytes": footprint.peak_on(placement, sizing.device_memory) + watch.graph_bytes,
        "reserved_bytes": max(watch.reserved.values()) + gpu.CONTEXT_BYTES,
        "reserved_by_stage": watch.reserved,
        "allocated_by_stage": watch.allocated,
        "layers_in_8_bits": sum(getattr(layer, "in_8_bits", False) for layer in trainer.module.network.modules()),
        "graph_bytes": watch.graph_bytes,
        "host_bytes": footprint.host_bytes(placement),
        "replayed_passes": watch.replayed_passes,
        "compiled_blocks": watch.compiled_blocks,
        "files": sorted(str(path.relative_to(trainer.run.root)) for path in Path(trainer.run.root).rglob("*.*")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("out", type=Path)
    parser.add_argument("--host", type=float, required=True, help="plan for a host of so many GiB")
    parser.add_argument("--buckets", type=int, required=True, help="the photos have so many shapes")
    parser.add_argument("--steps_per_bucket", type=int, required=True)
    own, flags = parser.parse_known_args()
    stand_ins.install()
    true_size.leave_holes_unread()
    _leave_pictures_unseen()
    host = memory.psutil.virtual_memory()._replace(total=int(own.host * 2**30))
    memory.psutil.virtual_memory = lambda: host
    memory._job_limit = lambda: host.total
    if os.environ["NULL_GPU_UNBACKED"] == "1":
        _leave_pageable_copies_unbacked()
    warnings = Warnings()
    logging.getLogger("lit_dreambooth").addHandler(warnings)
    started = time.monotonic()
    found = _fit(flags, Watch(own.steps_per_bucket, own.buckets))
    found |= {name: null_gpu.counter(name) for name in ("illegal_calls", "stray_launches", "refused_pins")}
    found |= {"math_attention": sorted(set(stand_ins.math_attention)), "warnings": warnings.messages}
    own.out.write_text(json.dumps(found | {"seconds": round(time.monotonic() - started)}))


if __name__ == "__main__":
    main()
