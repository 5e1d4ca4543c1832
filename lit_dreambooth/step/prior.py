"""`model.prior: prediction`: under the class prompt, the target is what the frozen base predicts."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lit_dreambooth.adapters.strength import switched_off
from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.model.network import Network
from lit_dreambooth.model.transforms.compiling import eager


class BasePredictor(NamedTuple):
    predict: Callable[[Inputs], Tensor]
    adapted: Network | None = None
    """`predict` runs this network, whose adapter must be off meanwhile. With None, it runs a copy of the base."""
    in_lockstep: bool = False
    """If this holds, `predict` gathers weights, so each rank must call it in each pass."""

    @torch.no_grad()
    def targets(self, inputs: Inputs, follows_base: Sequence[bool], usual: Tensor) -> Tensor:
        """Gives the usual targets, with the base's predictions in the rows that follow it."""
        rows = [row for row, follows in enumerate(follows_base) if follows]
        if not rows and not self.in_lockstep:
            return usual
        # An index tensor would have to be copied from the host, which a CUDA graph cannot record.
        chosen = tree_map_only(Tensor, lambda whole: torch.stack([whole[row] for row in rows or [0]]), inputs)
        with switched_off(self.adapted.adapted_layers) if self.adapted else nullcontext(), eager():
            predicted = iter(self.predict(chosen))
        return torch.stack([next(predicted) if follows else usual[row] for row, follows in enumerate(follows_base)])
