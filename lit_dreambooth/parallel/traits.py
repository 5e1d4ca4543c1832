"""What a strategy shards and where it keeps it, which is all that the memory and cost models ask of one."""

from dataclasses import dataclass
from itertools import product
from typing import Literal


@dataclass(frozen=True)
class Traits:
    engine: Literal["one device", "ddp", "xla", "fsdp", "deepspeed", "pipeline"]
    stage: int = 0
    """ZeRO's stage: 1 shards the optimizer's state, 2 also the gradients, and 3 also the weights, as FSDP does."""
    hybrid: bool = False
    """The shards are spread over a node's devices, and each node has a whole copy."""
    offloads: bool = False
    """The shards wait on the host."""
    splits_tensors: bool = False

    @property
    def shards_gradients(self) -> bool:
        return self.stage >= 2

    @property
    def shards_weights(self) -> bool:
        return self.stage == 3

    @property
    def label(self) -> str:
        """The name by which messages and report.json call the strategy."""
        name = f"deepspeed_stage_{self.stage}" if self.engine == "deepspeed" else self.engine
        variants = {"hybrid": self.hybrid, "offload": self.offloads, "tensor_parallel": self.splits_tensors}
        return "_".join([name, *(variant for variant, is_on in variants.items() if is_on)])


_SWITCH = (False, True)
_ALL = [
    Traits("one device"),
    Traits("ddp"),
    Traits("xla"),
    Traits("pipeline", 3),
    *(Traits("fsdp", 3, *variants) for variants in product(_SWITCH, repeat=3)),
    *(Traits("deepspeed", stage, offloads=offloads) for stage, offloads in product((1, 2, 3), _SWITCH)),
]
_BY_LABEL = {traits.label: traits for traits in _ALL}


def traits_of(label: str) -> Traits:
    """A user's own strategy, with a label of its own, is taken to hold the whole model."""
    return _BY_LABEL.get(label, Traits("one device"))
