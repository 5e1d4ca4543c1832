"""Text for the families whose one text encoder is a language model, such as Qwen3."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.classes import library_class
from lit_dreambooth.families.text import Text, TextEncoding, TokenizerOf
from lit_dreambooth.storage.tensorfile import Lazy

if TYPE_CHECKING:
    from lit_dreambooth.families.contract import Family

MASK = "mask"
"""Beside the token ids, this tensor is 1 for a token and 0 for padding."""
HEAD = "lm_head.weight"
VISION_LANGUAGE_NAMES = {
    r"^model\.(?=embed_tokens\.|layers\.|norm\.)": "model.language_model.",
    r"^visual\.": "model.visual.",
}
"""Files of a model that also reads images, such as Qwen2.5-VL, keep the names that it had in transformers 4."""


class LanguageModelEncoding(TextEncoding):
    """Puts each caption into a prompt, which it cuts and pads as diffusers' pipelines do. The model stays frozen.

    Args:
        family: The family that this is a part of.
        default_length: Prompts are padded to so many tokens, unless `model.max_caption_tokens` gives another number.
        template: The caption takes the place of `{}` in this text.
        chat: If it is given, that text becomes the user's message in the tokenizer's chat template, which is
            applied with these arguments.
    """

    def __init__(
        self, family: "Family", default_length: int, template: str = "{}", chat: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(family)
        self.default_length = default_length
        self.template = template
        self.chat = chat

    @property
    def encoder(self) -> str:
        return self.longest_reader

    def prompt(self, tokenizer: Any, caption: str) -> str:
        """Gives the text that the model reads for a caption."""
        content = self.template.replace("{}", caption)
        if self.chat is None:
            return content
        if not tokenizer.chat_template:
            raise UserError(
                f"model.base: the tokenizer in {tokenizer.name_or_path} has no chat template, and {self.family.name} "
                "reads captions through one. Download or copy its chat_template.jinja again."
            )
        arguments = {"add_generation_prompt": True, **self.chat}
        return tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False, **arguments)

    def hidden_states(self, encoders: Mapping[str, nn.Module], tokens: Text) -> tuple[Tensor, ...]:
        """Gives the first layer's input and then each layer's output. The last one has passed the final norm."""
        ids = tokens[self.encoder]
        without_head: Any = encoders[self.encoder].base_model
        device_type = ids.device.type
        with torch.autocast(device_type, enabled=False):  # It may overflow fp16, so its weights' type decides.
            output = without_head(ids, attention_mask=tokens[MASK], output_hidden_states=True, use_cache=False)
        if not torch.is_autocast_enabled(device_type):
            return output.hidden_states
        # Under fp16's autocast, the family could not join tensors of bf16.
        return tuple(states.to(torch.get_autocast_dtype(device_type)) for states in output.hidden_states)

    def load_tokenizer(self, encoder: str, folder: Path) -> Any:
        from transformers import PreTrainedTokenizerBase

        kind = library_class(self.family.source, self.family.text_encoders[encoder], PreTrainedTokenizerBase)
        return kind.from_pretrained(folder, trust_remote_code=False)

    def length(self, asked: int | None) -> int:
        return asked or self.default_length

    def limit(self, tokenizer_of: TokenizerOf, asked: int | None) -> int:
        tokenizer = tokenizer_of(self.encoder)
        taken = len(tokenizer(self.prompt(tokenizer, "")).input_ids)
        length = self.length(asked)
        if length <= taken:
            raise UserError(
                f"model.max_caption_tokens: {length} leaves no room for a caption, since the prompt around it takes "
                f"{taken} tokens in {self.family.name}. Raise it, or set it to null for {self.default_length}."
            )
        return length - taken

    def tokenize(self, tokenizer_of: TokenizerOf, captions: Sequence[str], asked: int | None) -> Text:
        """Gives the ids and their mask, each of the shape (captions, tokens)."""
        tokenizer = tokenizer_of(self.encoder)
        prompts = [self.prompt(tokenizer, caption) for caption in captions]
        length = self.length(asked)
        padded = tokenizer(prompts, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
        return {self.encoder: padded.input_ids, MASK: padded.attention_mask}

    @property
    def cache_key(self) -> object:
        return self.template, None if self.chat is None else sorted(self.chat.items())

    @property
    def fp16_unsafe(self) -> dict[str, str]:
        return {self.encoder: "the language model"}

    def adapt(self, encoder: str, model: Any) -> None:
        """The head never runs. A tied one is in no file, and transformers ties it again when it loads an export."""
        if hasattr(model, "lm_head") and getattr(model.config, "tie_word_embeddings", False):
            del model.lm_head

    def renamed(self, encoder: str, stored: dict[str, Lazy]) -> dict[str, Lazy]:
        if "vision_config" not in self.family.configs[encoder]:
            return stored
        weights = {}
        for name, lazy in stored.items():
            for old, new in VISION_LANGUAGE_NAMES.items():
                name = re.sub(old, new, name)
            weights[name] = lazy
        return weights

    def is_never_read(self, encoder: str, name: str) -> bool:
        return name == HEAD or name.endswith(".inv_freq")
