"""The memory that a run took on its GPU, against `doctor`'s prediction."""

import sys
from dataclasses import dataclass

import torch

from gpu_check.results import record

TOLERANCE = 0.2
"""How far `doctor` may be above the measured peak. cuDNN's workspaces have never been measured."""


@dataclass(frozen=True)
class Peak:
    context: int
    """Bytes of the card that torch's allocator does not hold. Another program's memory would count here too."""
    allocated: int
    """The most bytes that tensors took at once. The run cannot do with less."""
    reserved: int
    """The most bytes that the allocator held. On a card with room to spare, that is more than the run needs."""

    @staticmethod
    def reset() -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    @classmethod
    def measured(cls) -> "Peak":
        free, total = torch.cuda.mem_get_info()
        context = total - free - torch.cuda.memory_reserved()
        return cls(context, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())

    def compare(self, predicted: int) -> None:
        """Records the peak, and fails the part if the prediction is below what is needed or far above what was held."""
        needed = self.context + self.allocated
        held = self.context + self.reserved
        record(context_gb=self.context / 1e9, needed_gb=needed / 1e9, held_gb=held / 1e9)
        record(doctor_against_held=f"{predicted / held - 1:+.0%}")
        if not needed <= predicted <= (1 + TOLERANCE) * held:
            sys.exit(
                f"The run trained, but doctor predicted {predicted / 1e9:.1f} GB, "
                f"where it needed {needed / 1e9:.1f} GB and held {held / 1e9:.1f} GB."
            )
