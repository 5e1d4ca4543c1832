"""The configs of the recipes' bases, so that a job can be sized with no network and no download.

tools/write_outlines.py writes outlines.json. Nothing is ever trained from an outline.
"""

import json
import math
from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import torch

from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.text import Text
from lit_dreambooth.families.tokens import Tokenizers
from lit_dreambooth.weights.source import INDEX, MODULAR_INDEX, ModelSource

FILE = Path(__file__).with_suffix(".json")
BYTES_PER_TOKEN = 3
PROMPT_TOKENS = 16
"""A chat's marks around a caption take about so many."""


@cache
def _stored() -> dict[str, Any]:
    return dict(json.loads(FILE.read_bytes()))


def is_gated(name: str) -> bool:
    return name in _stored()["gated"]


def can_stand_in(name: str) -> bool:
    """An outline stands in for a known name on the hub of which this machine has no files."""
    from huggingface_hub import try_to_load_from_cache

    if name not in _stored()["bases"] or Path(name).exists():
        return False
    return not any(isinstance(try_to_load_from_cache(name, index), str) for index in (INDEX, MODULAR_INDEX))


class Outline(ModelSource):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._base = _stored()["bases"][name]
        self.index = deepcopy(self._base["index"])

    def find(self, relative: str) -> None:
        return None

    def config(self, component: str) -> dict[str, Any]:
        return deepcopy(_stored()["configs"][self._base["configs"][component]])

    def tokenizer_files(self, component: str) -> list[Path]:
        return []


class GuessedTokenizers(Tokenizers):
    """An outline has no vocabulary, so a caption's tokens are guessed from its bytes."""

    def __init__(self, family: Family, max_caption_tokens: int | None) -> None:
        super().__init__(family, max_caption_tokens)
        self.limit = self.length

    def length_of(self, caption: str) -> int:
        multiple = getattr(getattr(self.family.text, "prompt", None), "pad_multiple", None)
        if multiple is None:
            return self.length
        return min(math.ceil((self.count(caption) + PROMPT_TOKENS) / multiple) * multiple, self.length)

    def count(self, caption: str) -> int:
        return math.ceil(len(caption.encode()) / BYTES_PER_TOKEN)

    def __call__(self, captions: Sequence[str]) -> Text:
        """Only CLIP trains, so these have the shape of its windows."""
        return {
            name: torch.zeros(len(captions), 1, self.length, dtype=torch.long) for name in self.family.text_encoders
        }


def tokenizers_of(family: Family, max_caption_tokens: int | None) -> Tokenizers:
    kind = GuessedTokenizers if isinstance(family.source, Outline) else Tokenizers
    return kind(family, max_caption_tokens)
