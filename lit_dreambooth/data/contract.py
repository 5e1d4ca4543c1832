"""What the data layer is handed, and what it hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

import torch
from PIL.Image import Image
from torch import Tensor

T = TypeVar("T")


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
    def caption_bytes(self) -> int:
        """The largest size of one `encode_caption` result, known without weights."""

    @property
    def trains_text(self) -> bool:
        """Whether the text encoders train, so that their output cannot be kept."""

    def image_key(self) -> str:
        """A digest of all that changes the result of `encode_image`, apart from its argument."""

    def text_key(self) -> str:
        """The same for `encode_caption`."""

    def generation_key(self) -> str:
        """The same for `generate`."""

    def encode_image(self, pixels: Tensor) -> Tensor:
        """uint8 (height, width, 3) to the VAE's mean and log-variance: fp32 (2 * channels, h, w) on the CPU."""

    def encode_caption(self, caption: str) -> dict[str, Tensor]:
        """A caption's embeddings on the CPU, with no batch axis. Only their first axis may depend on the caption."""

    def tokenize(self, captions: Sequence[str]) -> dict[str, Tensor]:
        """Token ids, batch first. Safe to call from any thread."""

    def count_tokens(self, caption: str) -> int: ...

    def generate(self, prompt: str, seeds: Sequence[int], size: tuple[int, int]) -> list[Image]:
        """One image of (width, height) for each seed, from the untrained model."""


@runtime_checkable
class BatchingBase(Protocol):
    """A base that can also encode several images of one size together."""

    def vae_batch_size(self, size: tuple[int, int]) -> int:
        """How many images of that width and height it takes at once."""

    def encode_images(self, pixels: Tensor) -> Tensor:
        """As `Base.encode_image`, with a batch axis in front."""


@runtime_checkable
class MeasuringBase(Protocol):
    """A base that knows more of its text encoders than the largest embedding's size."""

    @property
    def has_large_encoder(self) -> bool:
        """Whether its text encoder should be gone before the denoiser loads, however many captions there are."""

    def embedding_bytes(self, caption: str) -> int:
        """The size of that caption's `encode_caption` result, known without weights."""


def embedding_bytes(base: Base, caption: str) -> int:
    return base.embedding_bytes(caption) if isinstance(base, MeasuringBase) else base.caption_bytes


def has_large_encoder(base: Base) -> bool:
    return isinstance(base, MeasuringBase) and base.has_large_encoder


class RankGroup(Protocol):
    """The processes that share the work before training. They may not share a file system."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: T) -> list[T]:
        """Every rank's value. Raises `Stopped` on all ranks once one has been signalled.

        Long work calls this between short rounds, so that no rank waits out the time-out and a stop is prompt.
        """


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

    def _with_rows(self, pick: Callable[[Any], Any]) -> "MicroBatch":
        """Gives what `pick` takes of each tensor and list."""

        def rows(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: rows(tensor) for name, tensor in value.items()}
            return None if value is None else pick(value)

        return MicroBatch(**rows(vars(self)))

    def repeated(self, count: int) -> "MicroBatch":
        """Gives that many images, which are these over and over."""

        def pick(value: Any) -> Any:
            chosen = [value[number % len(self.keys)] for number in range(count)]
            return torch.stack(chosen) if isinstance(value, Tensor) else chosen

        return self._with_rows(pick)

    def split(self, size: int) -> list["MicroBatch"]:
        """Gives the same images, at most so many at a time."""
        return [self._with_rows(itemgetter(slice(start, start + size))) for start in range(0, len(self.keys), size)]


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

    def to(self, device: torch.device | str, non_blocking: bool = True) -> Self:
        def move(value: object) -> object:
            if isinstance(value, dict):
                return {name: move(tensor) for name, tensor in value.items()}
            return value.to(device, non_blocking=non_blocking) if isinstance(value, Tensor) else value

        for one in self.micro_batches:
            vars(one).update({name: move(value) for name, value in vars(one).items()})
        return self
