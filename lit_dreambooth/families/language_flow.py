"""What the transformers that read one language model have in common."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from lit_dreambooth.families.flow import FlowFamily
from lit_dreambooth.families.language_model import LanguageModelEncoding
from lit_dreambooth.families.prompts import Prompt
from lit_dreambooth.families.text import MASK, Text

RESOLUTION = 1024


class LanguageFlowFamily(FlowFamily):
    """`predict` gets the captions' `states`, and a `mask` if some were padded to the length of the others."""

    prompt: ClassVar[Prompt]
    text_layers: ClassVar[tuple[int, ...]]
    """These hidden states of the language model are joined along their width."""
    packing = 4
    text: LanguageModelEncoding

    @property
    def resolution(self) -> int:
        return RESOLUTION

    # ---- Text ----

    def make_text(self) -> LanguageModelEncoding:
        return LanguageModelEncoding(self, self.prompt, self.text_layers)

    def embed(self, encoders: Mapping[str, nn.Module], tokens: Text) -> Text:
        text = {"states": torch.cat(self.text.hidden_states(encoders, tokens), dim=-1)}
        return text | {MASK: tokens[MASK]} if MASK in tokens else text

    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        return {"states": (tokens, self.text_width)}

    def text_widths(self) -> list[tuple[int | None, int | None]]:
        return [(len(self.text.layers) * self.text.config["hidden_size"], self.text_width)]

    # ---- Sampling ----

    @property
    def is_distilled(self) -> bool:
        return bool(self.source.index.get("is_distilled"))

    def needs_negative(self, guidance_scale: float) -> bool:
        return guidance_scale > self.no_guidance and not self.guides_itself

    def start_sampling(self, steps: int, cells: int, device: torch.device) -> Any:
        return self.evenly_spaced_sampler(steps, math.log(self.shift(cells)), device)
