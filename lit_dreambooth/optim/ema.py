"""The weights' moving average. It lives in the optimizer's state, so every strategy shards and offloads it."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_dreambooth.optim.eval_weights import eval_weights

KEY = "ema"


class MovingAverage:
    def __init__(self, optimizer: Optimizer, decay: float) -> None:
        self.decay = decay
        self.step = 0
        optimizer.register_step_post_hook(self._after_step)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        with eval_weights(optimizer, park_on_host=False):
            self._update(optimizer)

    @torch.no_grad()
    def _update(self, optimizer: Optimizer) -> None:
        weights: list[Tensor] = [weight for group in optimizer.param_groups for weight in group["params"]]
        for weight in weights:
            if KEY not in optimizer.state[weight]:
                # Only now, since optimizers fill a weight's state when they find it empty.
                optimizer.state[weight][KEY] = weight.detach().to(torch.float32, copy=True)
        # The decay grows with the steps, or a short run's average would be mostly its first weights.
        decay = min(self.decay, (1 + self.step) / (10 + self.step))
        averages = [optimizer.state[weight][KEY] for weight in weights]
        if weights[0].dtype == torch.float32:
            torch._foreach_lerp_(averages, weights, 1 - decay)
        else:  # In bf16 the average would not move.
            torch._foreach_mul_(averages, decay)
            torch._foreach_add_(averages, weights, alpha=1 - decay)
