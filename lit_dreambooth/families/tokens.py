"""Captions as token ids, by the family's `TextEncoding`."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.text import Text

UNMERGED_TOKENS = 2 * 256 + 8
"""No merge makes a byte, inside a word or at its end, or the few special tokens."""


def join_windows(states: Tensor, captions: int) -> Tensor:
    """Turns (captions * windows, tokens, width) into (captions, windows * tokens, width)."""
    return states.reshape(captions, -1, states.shape[-1])


def check_vocabulary(tokenizer: Any, rows: int, origin: str) -> None:
    """Refuses a tokenizer whose files were cut or emptied, or whose ids the model has no `rows` for."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = json.loads(backend.to_str())["model"] if backend else {}
    # In a byte-pair vocabulary, each token but the single bytes and the special ones is made by one merge.
    special = len(tokenizer.added_tokens_decoder)  # Mistral's vocabulary has a thousand.
    lacks_merges = model.get("type") == "BPE" and len(model["vocab"]) > len(model["merges"]) + UNMERGED_TOKENS + special
    if lacks_merges or set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):
        raise UserError(f"{origin} is cut off or empty. Download or copy it again.")
    if tokenizer.vocab_size > rows:
        raise UserError(
            f"{origin} has {tokenizer.vocab_size:,} tokens, but its text encoder knows {rows:,}. Use the encoder's "
            "own tokenizer; for a single file, set model.base_config to a pipeline that has it."
        )


def load_tokenizer(family: Family, encoder: str) -> Any:
    folder = family.source.tokenizer_files(family.text_encoders[encoder])[0].parent
    origin = f"model.base: the tokenizer in {folder}"
    try:
        tokenizer = family.text.load_tokenizer(encoder, folder)
    except UserError:
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise UserError(f"{origin} is damaged ({str(error).strip()}). Download or copy it again.") from error
    config = family.configs[encoder].get("text_config") or family.configs[encoder]
    check_vocabulary(tokenizer, config.get("vocab_size", tokenizer.vocab_size), origin)
    return tokenizer


class Tokenizers:
    """Each tokenizer loads on first use. Any thread may call."""

    def __init__(self, family: Family, max_caption_tokens: int | None) -> None:
        self.family = family
        self.length = family.text.length(max_caption_tokens)
        """An embedding has at most so many tokens."""
        self._asked = max_caption_tokens
        self._loaded: dict[str, Any] = {}
        self._lock = threading.Lock()

    def _tokenizer_of(self, encoder: str) -> Any:
        if encoder not in self._loaded:
            self._loaded[encoder] = load_tokenizer(self.family, encoder)
        return self._loaded[encoder]

    @cached_property
    def limit(self) -> int:
        """A caption of up to so many tokens is read whole."""
        with self._lock:
            return self.family.text.limit(self._tokenizer_of, self._asked)

    def length_of(self, caption: str) -> int:
        """Gives the number of tokens in the caption's embedding."""
        with self._lock:
            return self.family.text.length_of(self._tokenizer_of, caption, self._asked)

    def count(self, caption: str) -> int:
        with self._lock:
            return self.family.text.count(self._tokenizer_of, caption)

    @contextmanager
    def borrowed(self, encoder: str) -> Iterator[Any]:
        """Gives that encoder's tokenizer, which no other thread uses meanwhile."""
        with self._lock:
            yield self._tokenizer_of(encoder)

    def __call__(self, captions: Sequence[str]) -> Text:
        """Gives what the family's `embed` takes."""
        with self._lock:
            return self.family.text.tokenize(self._tokenizer_of, captions, self._asked)
