"""What the data layer is handed, and what it hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from lit_dreambooth.data.plan.reference_views import Editing
from lit_dreambooth.data.ranks import RankGroup


class Base(Protocol):
    """The base model, as the data layer sees it. Its parts load on first use, so a warm cache loads none."""

    @property
    def latent_channels(self) -> int: ...

    @property
    def downscale(self) -> int:
        """Pixels along one side of a latent cell."""

    @property
    def token_limit(self) -> int:
        """Most tokens of a caption that reach the model."""

    @property
    def has_large_encoder(self) -> bool:
        """Whether its text encoder should be gone before the denoiser loads, however many captions there are."""

    @property
    def trains_text(self) -> bool:
        """Whether the text encoders train, so that their output cannot be kept."""

    @property
    def sees_references(self) -> bool:
        """Whether the text encoder looks at an edit's references, so that an embedding belongs to the pair."""

    def image_key(self) -> str:
        """A digest of all that changes the result of `encode_images`, apart from its argument."""

    def text_key(self) -> str:
        """The same for `encode_caption`."""

    def generation_key(self) -> str:
        """The same for `generate`."""

    def vae_batch_size(self, size: tuple[int, int]) -> int:
        """How many images of that width and height it takes at once."""

    def encode_images(self, pixels: Tensor) -> Tensor:
        """uint8 (n, height, width, 3) to the VAE's mean and log-variance: fp32 (n, 2 * channels, h, w) on the CPU."""

    def embedding_bytes(self, caption: str) -> int:
        """The size of that caption's `encode_caption` result, known without weights."""

    def encode_caption(self, caption: str) -> dict[str, Tensor]:
        """A caption's embeddings on the CPU, with no batch axis. Only their first axis may depend on the caption."""

    def instruction_bytes(self, caption: str, sizes: Sequence[tuple[int, int]]) -> int:
        """The size of `encode_instruction`'s result, for references of those sizes."""

    def encode_instruction(self, caption: str, references: Sequence[np.ndarray]) -> dict[str, Tensor]:
        """What `encode_caption` gives, for a caption that is read with uint8 pictures of (height, width, 3)."""

    def tokenize(self, captions: Sequence[str]) -> dict[str, Tensor]:
        """Token ids, batch first. Safe to call from any thread."""

    def count_tokens(self, caption: str) -> int: ...

    def generate(self, prompt: str, seeds: Sequence[int], size: tuple[int, int]) -> list[Image]:
        """One image of (width, height) for each seed, from the untrained model."""


@dataclass(frozen=True)
class Needs:
    """What the images are indexed for."""

    resolution: int
    """The base's own resolution."""
    size_multiple: int
    seed: int
    ranks: RankGroup
    prior: str = "images"
    """This is `model.prior`."""
    editing: Editing = Editing()  # noqa: RUF009


@runtime_checkable
class Consumer(Protocol):
    """A module that has the data prepared for its base. Any other module is given pixels and captions."""

    def data_needs(self) -> Needs: ...


@dataclass(frozen=True)
class Layout:
    """How a step's slots are spread over devices. It changes memory and speed, never the result."""

    rank: int = 0
    world_size: int = 1
    micro_batch_size: int | None = None
    """A micro-batch has at most this many images. None puts all of one shape into one."""
    equal_passes: bool = False
    """Every rank gets equally many micro-batches, padded with ones of a single real image at weight 0."""


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Gives a micro-batch's fields with each tensor and list changed."""
    if isinstance(value, dict):
        return {name: _mapped(inner, change) for name, inner in value.items()}
    return None if value is None else change(value)


@dataclass(eq=False)
class MicroBatch:
    """Images of one shape that go through the model together. Every tensor is batch first."""

    keys: list[str]
    captions: list[str]
    is_prior: Tensor
    """bool (n,): a class image, or an instance image under the class prompt."""
    weights: Tensor
    """fp32 (n,): 1 / global_batch_size, or 0 for padding. The module applies `prior_loss_weight`."""
    moments: Tensor | None
    """fp32 (n, 2 * channels, h, w), when cached."""
    pixels: Tensor | None
    """uint8 (n, height, width, 3), when not."""
    text: dict[str, Tensor] | None
    """Stacked `encode_caption` results, when cached. Those of unequal lengths are padded, and have a `mask`."""
    tokens: dict[str, Tensor] | None
    """`tokenize` of the captions, when not."""
    geometry: Tensor
    """fp32 (n, 6): upright original height and width, crop top and left after scaling, bucket height and width."""
    mask: Tensor | None
    """fp32 (n, 1, h, w) in [0, 1]; None when no image of the micro-batch has one."""
    latent_draw: Tensor
    """Standard normal (n, channels, h, w), to draw a latent from the moments."""
    noise: Tensor
    """Standard normal (n, channels, h, w)."""
    offset_draw: Tensor
    """Standard normal (n, channels, 1, 1), for the noise offset."""
    time_draw: Tensor
    """fp32 (n,), uniform in [0, 1)."""
    follows_base: list[bool] | None = None
    """These images' target is the frozen base's prediction. It is None unless `model.prior` is prediction."""
    reference_moments: dict[str, Tensor] | None = None
    """For edits, this has `moments` of the first reference under "1", of the second under "2", and so on."""
    reference_pixels: dict[str, Tensor] | None = None
    """It has their `pixels`, when they are not cached."""

    def _with_rows(self, pick: Callable[[Any], Any]) -> "MicroBatch":
        return MicroBatch(**_mapped(vars(self), pick))

    def repeated(self, count: int) -> "MicroBatch":
        """Gives that many images, which are these over and over."""

        def pick(value: Any) -> Any:
            chosen = [value[number % len(self.keys)] for number in range(count)]
            return torch.stack(chosen) if isinstance(value, Tensor) else chosen

        return self._with_rows(pick)

    def split(self, size: int) -> list["MicroBatch"]:
        """Gives the same images, at most so many at a time."""
        return [self._with_rows(itemgetter(slice(start, start + size))) for start in range(0, len(self.keys), size)]


@dataclass(frozen=True)
class Foreseen:
    """What is known of a later micro-batch before any image is read. The fields are those of `MicroBatch`."""

    captions: list[str]
    geometry: Tensor
    time_draw: Tensor
    cells: int
    """A latent's height times its width."""


class Step:
    """One rank's whole optimizer step.

    It is no dataclass or dict, because Lightning's precision plugins cast the floats that they find in those.
    """

    def __init__(self, number: int, micro_batches: list[MicroBatch], images: int) -> None:
        self.number = number
        """Counted from 0."""
        self.micro_batches = micro_batches
        self.images = images
        """Images that train in this step over all ranks, class images included."""

    def change_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        for fields in map(vars, self.micro_batches):
            fields.update(_mapped(fields, lambda value: change(value) if isinstance(value, Tensor) else value))
        return self

    def to(self, device: torch.device | str, non_blocking: bool = True) -> Self:
        return self.change_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))
