"""The prompt that a language model reads for a caption, cut and padded as the family's pipeline does it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lit_dreambooth.errors import UserError


class PromptIds(NamedTuple):
    dropped: list[int]
    """The language model reads these first, and the denoiser never sees their states."""
    ids: list[int]
    words: list[int]
    """For each of `ids`, this is 1, or 0 for padding that the denoiser attends to."""


@dataclass(frozen=True)
class Prompt:
    """Says how a caption becomes token ids.

    Args:
        length: The denoiser reads at most so many tokens, unless `model.max_caption_tokens` gives another number.
        template: The caption takes the place of `{}` in this text.
        chat: If it is given, that text becomes the user's message in the tokenizer's chat template, which is
            applied with these arguments.
        system: This system message comes before the user's.
        dropped: The states of so many first tokens are dropped. A text stands for the number of its tokens.
        suffix: This text follows the prompt, even one that was cut.
        pad_multiple: The denoiser attends to padding up to a multiple of this. None pads to the whole length.
        blank: This stands in for an empty caption.
        removed: This text is taken out of a caption.
    """

    length: int
    template: str = "{}"
    chat: Mapping[str, Any] | None = None
    system: str | None = None
    dropped: int | str = 0
    suffix: str = ""
    pad_multiple: int | None = 1
    blank: str = ""
    removed: str = ""

    def text(self, tokenizer: Any, caption: str) -> str:
        content = self.template.replace("{}", caption.replace(self.removed, "") or self.blank)
        if self.chat is None:
            return content
        if not tokenizer.chat_template:
            raise UserError(
                f"model.base: the tokenizer in {tokenizer.name_or_path} has no chat template, and the model reads "
                "captions through one. Download or copy its chat_template.jinja again."
            )
        messages: list[dict[str, Any]] = [{"role": "user", "content": content}]
        if self.system is not None:
            said = {"system": self.system, "user": content}
            messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in said.items()]
        return tokenizer.apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True, **self.chat})

    def _dropped_count(self, tokenizer: Any) -> int:
        return self.dropped if isinstance(self.dropped, int) else len(_encode(tokenizer, self.dropped))

    def overhead(self, tokenizer: Any) -> int:
        """Counts the tokens that the denoiser reads beside a caption's own."""
        around = len(_encode(tokenizer, self.text(tokenizer, "x"))) - 1
        return around + len(_encode(tokenizer, self.suffix)) - self._dropped_count(tokenizer)

    def encode(self, tokenizer: Any, caption: str, length: int) -> PromptIds:
        start = self._dropped_count(tokenizer)
        suffix = _encode(tokenizer, self.suffix)
        whole = _encode(tokenizer, self.text(tokenizer, caption))[: start + length - len(suffix)] + suffix
        ids = whole[start:]
        multiple = self.pad_multiple or length
        lacking = min(math.ceil(len(ids) / multiple) * multiple, length) - len(ids)
        padding = [tokenizer.pad_token_id] * lacking
        if self.pad_multiple is None and tokenizer.padding_side == "left":
            return PromptIds(whole[:start], padding + ids, [0] * lacking + [1] * len(ids))
        return PromptIds(whole[:start], ids + padding, [1] * len(ids) + [0] * lacking)


def _encode(tokenizer: Any, text: str) -> list[int]:
    """A chat template writes the special tokens itself."""
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
