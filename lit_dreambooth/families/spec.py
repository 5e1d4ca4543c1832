"""What a family supplies. docs/new-family.md shows a whole one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor, nn

from lit_dreambooth.families.original_format import OriginalFormat
from lit_dreambooth.families.pretrained import Pretrained
from lit_dreambooth.families.text import Text, TextEncoding
from lit_dreambooth.families.vae import Vae


class FamilySpec(Pretrained, ABC):
    """A family subclasses `Family` or `FlowFamily`, which hold defaults for the `make_` methods and for the rest."""

    title: ClassVar[str]
    """Messages call the family by this name."""
    pipelines: ClassVar[tuple[str, ...]]
    """These pipeline classes of diffusers hold the family. The first is the one that is exported."""
    repeated_blocks: ClassVar[tuple[str, ...]]
    """These classes of the denoiser are compiled, checkpointed, quantized and sharded one by one."""
    guidance_scale: ClassVar[float]
    full_learning_rate: ClassVar[float]

    @abstractmethod
    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor) -> Tensor:
        """Runs the denoiser on latents of the shape (images, channels, height, width), and gives that shape."""

    # ---- Text ----

    @abstractmethod
    def make_text(self) -> TextEncoding:
        """Gives the part that tokenizes captions, and says which encoders train and in which types they run."""

    @abstractmethod
    def embed(self, encoders: Mapping[str, nn.Module], tokens: Text) -> Text:
        """Gives all that `predict` reads of the captions. If the tokens have a `mask`, so must the result."""

    @abstractmethod
    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        """Gives the shapes of one caption's embeddings, if it has so many tokens."""

    # ---- The VAE ----

    @abstractmethod
    def make_vae(self) -> Vae:
        """Gives the part that encodes images, and normalises and decodes latents."""

    # ---- The original file format ----

    @abstractmethod
    def make_original_format(self) -> OriginalFormat | None:
        """Gives the part that names weights as single files and kohya's LoRAs do, or None if there are none."""
