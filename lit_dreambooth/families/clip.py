"""Text for the families that read CLIP, alone or beside T5."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lit_dreambooth.families.text import Text, TextEncoding, TokenizerOf
from lit_dreambooth.storage.tensorfile import Lazy

CLIP_POSITIONS = 77
WINDOW_ENDS = 2
"""Each of CLIP's windows has a start token and an end token."""
CLIP_BLOCKS = ("CLIPEncoderLayer", "CLIPTextEmbeddings")
T5_TABLE_ALIAS = "encoder.embed_tokens.weight"
# Files may hold these beside an encoder's weights.
OTHER_HALVES = ("vision_model.", "visual", "decoder.", "lm_head.", "text_projection.", "logit_scale", "logit_bias")
DERIVED = ("position_ids", "attn_mask")


def _padded(rows: list[list[int]], length: int, tokenizer: Any) -> list[list[int]]:
    return [row + [tokenizer.pad_token_id] * (length - len(row)) for row in rows]


class ClipEncoding(TextEncoding):
    """Every encoder is a CLIP. A long caption is cut into windows, which are encoded apart and joined."""

    @property
    def _window(self) -> int:
        configs = (self.family.configs[name] for name in self.family.text_encoders if self.trains(name))
        return min(config.get("max_position_embeddings", CLIP_POSITIONS) for config in configs)

    @property
    def _room(self) -> int:
        return self._window - WINDOW_ENDS

    def _window_count(self, asked: int | None) -> int:
        return math.ceil((asked or 1) / self._room)

    def load_tokenizer(self, encoder: str, folder: Path) -> Any:
        from transformers import CLIPTokenizer

        return CLIPTokenizer.from_pretrained(folder)

    def length(self, asked: int | None) -> int:
        return self._window_count(asked) * self._window

    def limit(self, tokenizer_of: TokenizerOf, asked: int | None) -> int:
        return asked or self._room

    def tokenize(self, tokenizer_of: TokenizerOf, captions: Sequence[str], asked: int | None) -> Text:
        """Gives ids of the shape (captions, windows, tokens) for each encoder."""
        tokens = {}
        for encoder in self.family.text_encoders:
            tokenizer = tokenizer_of(encoder)
            all_ids = tokenizer(list(captions), add_special_tokens=False, verbose=False).input_ids
            tokens[encoder] = torch.tensor([self._rows(encoder, tokenizer, ids, asked) for ids in all_ids])
        return tokens

    def _rows(self, encoder: str, tokenizer: Any, ids: list[int], asked: int | None) -> list[list[int]]:
        room = self._room
        kept = ids[: asked or room]
        starts = range(0, self._window_count(asked) * room, room)
        rows = [[tokenizer.bos_token_id, *kept[start : start + room], tokenizer.eos_token_id] for start in starts]
        return _padded(rows, self._window, tokenizer)

    @property
    def cache_key(self) -> object:
        return self.family.t5_length

    def trains(self, encoder: str) -> bool:
        return True

    def is_never_read(self, encoder: str, name: str) -> bool:
        layer = re.match(r"text_model\.encoder\.layers\.(\d+)\.", name)
        if layer:  # A config may end CLIP early on purpose, as SD 2's does.
            return int(layer[1]) >= self.family.configs[encoder]["num_hidden_layers"]
        return name.startswith(OTHER_HALVES) or name.endswith(DERIVED)


class ClipAndT5Encoding(ClipEncoding):
    """The encoder that the family's `t5` names reads the long caption, and each CLIP reads one window of it."""

    @property
    def _has_t5(self) -> bool:
        return self.family.t5 in self.family.text_encoders

    def load_tokenizer(self, encoder: str, folder: Path) -> Any:
        if encoder != self.family.t5:
            return super().load_tokenizer(encoder, folder)
        from transformers import T5Tokenizer

        return T5Tokenizer.from_pretrained(folder)

    def length(self, asked: int | None) -> int:
        """Gives CLIP's length. T5's is the family's `t5_length`."""
        return self._window

    @property
    def _t5_room(self) -> int:
        """T5 has an end token, and no start token."""
        return self.family.t5_length - 1

    def limit(self, tokenizer_of: TokenizerOf, asked: int | None) -> int:
        return self._t5_room if self._has_t5 else self._room

    def _rows(self, encoder: str, tokenizer: Any, ids: list[int], asked: int | None) -> list[list[int]]:
        if encoder != self.family.t5:
            return super()._rows(encoder, tokenizer, ids, asked=None)
        return _padded([[*ids[: self._t5_room], tokenizer.eos_token_id]], self.family.t5_length, tokenizer)

    @property
    def longest_reader(self) -> str:
        return self.family.t5 if self._has_t5 else super().longest_reader

    def is_optional(self, encoder: str) -> bool:
        return encoder == self.family.t5

    def trains(self, encoder: str) -> bool:
        return encoder != self.family.t5

    @property
    def fp16_unsafe(self) -> dict[str, str]:
        return {self.family.t5: "T5"} if self._has_t5 else {}

    def adapt(self, encoder: str, model: nn.Module) -> None:
        if encoder == self.family.t5:  # It has one table under two names, which the meta device unties.
            model.set_submodule("encoder.embed_tokens", model.get_submodule("shared"))

    def renamed(self, encoder: str, stored: dict[str, Lazy]) -> dict[str, Lazy]:
        if encoder == self.family.t5 and T5_TABLE_ALIAS in stored:
            stored.setdefault("shared.weight", stored.pop(T5_TABLE_ALIAS))
        return stored
