"""The DreamBooth paper's metrics, and two for edits. Each is a sum over a count, which suits unequal ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torchmetrics import Metric

from lit_dreambooth.quality.encoders import Encoder

VISIBLE_LEVELS = 24
"""A pixel has changed if a channel differs by more than this. A VAE or a JPEG alters most by less."""


class _Mean(Metric):
    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name in ("total", "count"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def _add(self, values: Tensor) -> None:
        self.total = self.total + values.double().sum().to(self.total.device)
        self.count = self.count + values.numel()

    def compute(self) -> Tensor:
        return self.total / self.count


class _Encoded(_Mean):
    def __init__(self, encoder: Encoder, **options: Any) -> None:
        super().__init__(**options)
        self.encoder = encoder


class Likeness(_Encoded):
    """Likeness is the mean cosine over all pairs of a generated and a real image: DINO or CLIP-I, by the encoder.

    Given images of the plain class, it is PRES, and lower is better.
    """

    def update(self, generated: Sequence[Image], real: Sequence[Image]) -> None:
        self._add((self.encoder.images(generated) @ self.encoder.images(real).T).mean(dim=1))


class Copying(_Encoded):
    """Copying is the mean cosine of a generated image with the training image nearest to it."""

    higher_is_better = False

    def update(self, generated: Sequence[Image], real: Sequence[Image]) -> None:
        self._add((self.encoder.images(generated) @ self.encoder.images(real).T).amax(dim=1))


class PromptFidelity(_Encoded):
    """Prompt fidelity (CLIP-T) is the mean cosine of an image with its prompt."""

    higher_is_better = True

    def update(self, generated: Sequence[Image], prompts: Sequence[str]) -> None:
        self._add((self.encoder.images(generated) * self.encoder.texts(prompts)).sum(dim=1))


class Diversity(_Encoded):
    """Diversity (DIV) is the mean distance among the images of one prompt."""

    higher_is_better = True

    def update(self, of_one_prompt: Sequence[Image]) -> None:
        if len(of_one_prompt) > 1:
            self._add(self.encoder.distances(of_one_prompt))


def _difference(first: np.ndarray | Image, second: np.ndarray) -> Tensor:
    """Gives each pixel's largest difference in a channel, in levels of 255."""
    return torch.from_numpy(np.abs(np.asarray(first, np.float32) - second).max(axis=2))


class EditMade(_Mean):
    """Where a true result differs from its reference, this is the share of the difference that an edit removes."""

    higher_is_better = True

    def update(self, generated: Image, unedited: np.ndarray, result: np.ndarray) -> None:
        change = _difference(unedited, result)
        is_changed = change > VISIBLE_LEVELS
        if is_changed.any():
            self._add((1 - _difference(generated, result)[is_changed].sum() / change[is_changed].sum()).clamp(min=0))


class EditKept(_Mean):
    """Where a true result is as its reference, this is the share of the pixels that an edit has left so too."""

    higher_is_better = True

    def update(self, generated: Image, unedited: np.ndarray, result: np.ndarray) -> None:
        is_same = _difference(unedited, result) <= VISIBLE_LEVELS
        if is_same.any():
            self._add((_difference(generated, unedited)[is_same] <= VISIBLE_LEVELS).float().mean())


class HeldOutLoss(_Mean):
    """The held-out loss is the mean of the images' errors. Padding has the weight 0."""

    higher_is_better = False

    def update(self, errors: Tensor, weights: Tensor) -> None:
        self._add(errors[weights > 0])
