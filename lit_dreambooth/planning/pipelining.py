"""Whether a job can run as a pipeline, and what that would cost."""

import math
from dataclasses import dataclass
from functools import cached_property

from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.model.model import Model
from lit_dreambooth.parallel.stages import WHY_NO_UNET, Unit, slowest_share, units_of
from lit_dreambooth.parallel.sync.cost import Link, pipeline_bytes
from lit_dreambooth.planning.memory import Footprint, Placement


@dataclass
class Pipelining:
    model: Model
    data: DreamBoothDataModule

    def why_not(self) -> str | None:
        """Says what keeps this job from `trainer.strategy: pipeline`, with the fix."""
        model = self.model
        if model.family.denoiser == "unet":
            return f"trainer.strategy: pipeline cannot cut {model.family.name}. {WHY_NO_UNET} Use fsdp."
        if model.keys.train_text_encoder:
            return "trainer.strategy: pipeline cuts only the denoiser. Turn model.train_text_encoder off, or use fsdp."
        if model.spec.memory_plan.quantize:
            return "trainer.strategy: pipeline splits the base in place of quantizing it. Set model.quantize to null."
        return None

    @cached_property
    def _units(self) -> list[Unit]:
        return units_of(self.model.family)

    def _layout(self, placement: Placement) -> tuple[int, int, int]:
        """Gives the stages, the copies of each, and the images that a copy takes in a step."""
        stages = placement.stages or placement.devices
        copies = max(placement.devices // stages, 1)
        return stages, copies, math.ceil(self.data.images_per_step / copies)

    def bytes_per_step(self, placement: Placement, footprint: Footprint) -> float:
        return pipeline_bytes(*self._layout(placement), footprint.crossing_bytes, footprint.trained)

    def step_seconds(self, image_seconds: float, link: Link, placement: Placement, footprint: Footprint) -> float:
        """Stages idle while the pipeline fills and drains, and while they send."""
        stages, _, images = self._layout(placement)
        turn = image_seconds * slowest_share(self._units, stages) + 2 * link.latency
        return (images + stages - 1) * turn + self.bytes_per_step(placement, footprint) / link.bytes_per_second
