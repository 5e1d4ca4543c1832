"""CLIP text encoders. A long caption is cut into windows, which are encoded apart and joined."""

import math
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from lit_dreambooth.families.contract import Family, Text


def join_windows(states: Tensor, captions: int) -> Tensor:
    """(captions * windows, tokens, width) to (captions, windows * tokens, width)."""
    return states.reshape(captions, -1, states.shape[-1])


class Tokenizers:
    """Every caption gets the same number of windows, so that its embedding does not depend on its neighbours."""

    def __init__(self, family: Family, max_caption_tokens: int | None) -> None:
        self.family = family
        self.window = min(family.configs[name].get("max_position_embeddings", 77) for name in family.text_encoders)
        self.windows = math.ceil((max_caption_tokens or 1) / (self.window - 2))
        self.limit = max_caption_tokens or self.window - 2
        self.length = self.windows * self.window
        self._loaded: dict = {}
        self._lock = threading.Lock()

    def _ids(self, encoder: str, captions: Sequence[str]) -> list[list[int]]:
        with self._lock:
            if encoder not in self._loaded:
                from transformers import CLIPTokenizer

                folder = self.family.source.tokenizer_files(self.family.text_encoders[encoder])[0].parent
                self._loaded[encoder] = CLIPTokenizer.from_pretrained(folder)
            return list(self._loaded[encoder](list(captions), add_special_tokens=False, verbose=False).input_ids)

    def count(self, caption: str) -> int:
        return len(self._ids(next(iter(self.family.text_encoders)), [caption])[0])

    def __call__(self, captions: Sequence[str]) -> Text:
        """Ids of shape (captions, windows, tokens) for each text encoder."""
        tokens, room = {}, self.window - 2
        for encoder in self.family.text_encoders:
            rows = []
            for ids in self._ids(encoder, captions):
                words = self._loaded[encoder]
                for start in range(0, self.windows * room, room):
                    row = [words.bos_token_id, *ids[: self.limit][start : start + room], words.eos_token_id]
                    rows.append(row + [words.pad_token_id] * (self.window - len(row)))
            tokens[encoder] = torch.tensor(rows).view(len(captions), self.windows, self.window)
        return tokens
