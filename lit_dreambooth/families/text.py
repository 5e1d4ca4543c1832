"""The part of a family that turns captions into token ids, and knows its text encoders."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lit_dreambooth.families.pretrained import Pretrained
from lit_dreambooth.storage.tensorfile import Lazy

Text = dict[str, Tensor]
"""It holds token ids by text encoder, or embeddings by the family's own names. Each tensor is batch first."""
TokenizerOf = Callable[[str], Any]
"""It gives a text encoder's tokenizer, which it loads on first use."""

MASK = "mask"
"""Only a batch of captions with unequal lengths has this tensor. It is false where a caption was padded to fit."""
WORDS = "words"
"""Beside token ids, this tensor is 0 for padding that the encoder does not attend to."""
KEPT_STATES_PER_LAYER = 20
"""A text encoder's layer keeps about so many tensors of its input's size for the backward pass."""


def padded_rows(rows: Sequence[Sequence[int]]) -> Tensor:
    """Fills each row up with zeros to the longest."""
    return pad_sequence([torch.tensor(row, dtype=torch.long, device="cpu") for row in rows], batch_first=True)


class TextEncoding(ABC):
    """A caption's embedding, and its length, never depend on the captions beside it.

    An `encoder` is the name of a text encoder's folder. `asked` is the value of `model.max_caption_tokens`.
    """

    is_large: ClassVar[bool] = False
    """If this holds, all captions are encoded before the denoiser loads, however many they are."""
    sees_references: ClassVar[bool] = False
    """If this holds, it is a `VisionLanguageEncoding`, and an edit's embedding depends on its references too."""

    def __init__(self, family: Pretrained) -> None:
        self.family = family

    # ---- Tokens ----

    @abstractmethod
    def load_tokenizer(self, encoder: str, folder: Path) -> Any: ...

    @abstractmethod
    def length(self, asked: int | None) -> int:
        """Gives the most tokens that an embedding has."""

    def length_of(self, tokenizer_of: TokenizerOf, caption: str, asked: int | None) -> int:
        """Gives the number of tokens in that caption's embedding."""
        return self.length(asked)

    @abstractmethod
    def limit(self, tokenizer_of: TokenizerOf, asked: int | None) -> int:
        """Gives the most tokens of a caption that are read whole."""

    @abstractmethod
    def tokenize(self, tokenizer_of: TokenizerOf, captions: Sequence[str], asked: int | None) -> Text:
        """Gives what the family's `embed` takes."""

    @property
    def longest_reader(self) -> str:
        """This encoder reads most of a caption, so its tokens are the ones that are counted."""
        return next(iter(self.family.text_encoders))

    def count(self, tokenizer_of: TokenizerOf, caption: str) -> int:
        """Counts the tokens that `limit` applies to."""
        return len(tokenizer_of(self.longest_reader)(caption, add_special_tokens=False, verbose=False).input_ids)

    @property
    @abstractmethod
    def cache_key(self) -> object:
        """Its `repr` holds each setting that changes an embedding, apart from the limit and the base's files."""

    # ---- The encoders ----

    def is_optional(self, encoder: str) -> bool:
        """Says whether the family also runs where the base lacks this encoder."""
        return False

    def trains(self, encoder: str) -> bool:
        """Says whether `model.train_text_encoder` trains this encoder."""
        return False

    @property
    def fp16_unsafe(self) -> dict[str, str]:
        """These encoders overflow in fp16. Each has the name that users know it by."""
        return {}

    def dtype(self, encoder: str, computed_in: torch.dtype) -> torch.dtype:
        """Gives the type of a frozen encoder's weights. transformers would clamp an overflow in silence."""
        overflows = computed_in == torch.float16 and encoder in self.fp16_unsafe
        return torch.bfloat16 if overflows else computed_in

    def embedding_dtype(self, computed_in: torch.dtype) -> torch.dtype:
        """Gives the type in which embeddings are kept."""
        return computed_in

    def activation_count(self, encoder: str, tokens: int) -> int:
        """Estimates how many values an encoder that trains keeps for one caption's backward pass."""
        config = self.family.configs[encoder]
        return KEPT_STATES_PER_LAYER * config["num_hidden_layers"] * tokens * config["hidden_size"]

    # ---- Their weights ----

    def adapt(self, encoder: str, model: nn.Module) -> None:  # noqa: B027
        """Changes the empty model before it is filled. Each weight must then have one owner."""

    def part_that_runs(self, encoder: str, model: nn.Module) -> nn.Module:
        """Gives what is loaded of the empty model, and handed to `embed`."""
        return model

    def renamed(self, encoder: str, stored: dict[str, Lazy]) -> dict[str, Lazy]:
        """Gives the stored tensors by the names that the model has for them."""
        return stored

    def is_never_read(self, encoder: str, name: str) -> bool:
        """Says whether a stored tensor that the model has no place for may be passed over."""
        return False

    def exported(self, encoder: str, whole: nn.Module, stored: dict[str, Lazy]) -> dict[str, Lazy] | None:
        """Gives an exported pipeline's tensors for the `whole` model, if they are more than those that are loaded."""
        return None
