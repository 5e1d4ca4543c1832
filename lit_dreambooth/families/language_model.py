"""Text for the families whose one text encoder is a language model, such as Qwen3."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.attention import kept_fused
from lit_dreambooth.families.pretrained import Pretrained
from lit_dreambooth.families.prompts import Prompt
from lit_dreambooth.families.text import MASK, WORDS, Text, TextEncoding, TokenizerOf, padded_rows
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.classes import library_class

DROPPED = "dropped"
"""Beside the token ids, this tensor holds `PromptIds.dropped`."""
EMBEDDINGS = "embed_tokens.weight"


def _decoder_path(model: nn.Module) -> str:
    """Finds the text decoder, which may lie under a head or beside a vision tower."""
    return next(path for path, part in model.named_modules() if hasattr(part, "embed_tokens"))


class LanguageModelEncoding(TextEncoding):
    """Only the text decoder is loaded, and only as deep as it is read. It stays frozen.

    Args:
        family: The family that this is a part of.
        prompt: This says how a caption becomes token ids.
        layers: These of transformers' `hidden_states` are read: 0 is the first layer's input, and -1 the last output.
        normed: The last layer's output has passed the final norm, as it has in transformers.
        padding_position: Padding has this position. With None, it is numbered like any token.
    """

    is_large = True

    def __init__(
        self,
        family: Pretrained,
        prompt: Prompt,
        layers: Sequence[int],
        normed: bool = True,
        padding_position: int | None = None,
    ) -> None:
        super().__init__(family)
        self.prompt = prompt
        self.normed = normed
        self.padding_position = padding_position
        self._layers = tuple(layers)

    @property
    def encoder(self) -> str:
        return self.longest_reader

    @property
    def config(self) -> dict[str, Any]:
        """This is the config of the text decoder alone."""
        whole = self.family.configs[self.encoder]
        return whole.get("text_config") or whole

    @property
    def layers(self) -> list[int]:
        """These are the hidden states that are read, counted from the first."""
        depth = self.config["num_hidden_layers"]
        if max(self._layers) > depth:
            raise UserError(
                f"{self.family.source.origin(self.encoder)}: its language model has {depth} layers, but "
                f"{self.family.name} reads layer {max(self._layers)}. Set model.text_encoders to the family's own."
            )
        return [layer % (depth + 1) for layer in self._layers]

    # ---- Tokens ----

    def load_tokenizer(self, encoder: str, folder: Path) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerBase

        source = self.family.source
        component = self.family.text_encoders[encoder]
        if not source.is_processor(component):
            kind = library_class(source, component, PreTrainedTokenizerBase)
            return kind.from_pretrained(folder, trust_remote_code=False)
        # A processor's image and video parts need torchvision, so only its tokenizer is loaded.
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        processors_template = folder / "chat_template.json"
        if processors_template.is_file():
            tokenizer.chat_template = json.loads(processors_template.read_bytes())["chat_template"]
        return tokenizer

    def length(self, asked: int | None) -> int:
        return asked or self.prompt.length

    def length_of(self, tokenizer_of: TokenizerOf, caption: str, asked: int | None) -> int:
        return len(self.prompt.encode(tokenizer_of(self.encoder), caption, self.length(asked)).ids)

    def limit(self, tokenizer_of: TokenizerOf, asked: int | None) -> int:
        taken = self.prompt.overhead(tokenizer_of(self.encoder))
        length = self.length(asked)
        if length <= taken:
            raise UserError(
                f"model.max_caption_tokens: {length} leaves no room for a caption, since the prompt around it takes "
                f"{taken} tokens in {self.family.name}. Raise it, or set it to null for {self.prompt.length}."
            )
        return length - taken

    def tokenize(self, tokenizer_of: TokenizerOf, captions: Sequence[str], asked: int | None) -> Text:
        """Gives tensors of the shape (captions, tokens). Only captions of unequal lengths get a `mask`."""
        tokenizer = tokenizer_of(self.encoder)
        rows = [self.prompt.encode(tokenizer, caption, self.length(asked)) for caption in captions]
        dropped, ids, words = zip(*rows, strict=True)
        tokens = {self.encoder: padded_rows(ids), DROPPED: padded_rows(dropped), WORDS: padded_rows(words)}
        if len(set(map(len, ids))) > 1:
            tokens[MASK] = padded_rows([[1] * len(one) for one in ids]).bool()
        return tokens

    @property
    def cache_key(self) -> object:
        return self.prompt, self.layers, self.normed, self.padding_position

    # ---- The model ----

    def hidden_states(self, encoders: Mapping[str, nn.Module], tokens: Text) -> list[Tensor]:
        """Gives each layer that is read, as (captions, tokens, width), without the dropped tokens."""
        ids = torch.cat([tokens[DROPPED], tokens[self.encoder]], dim=1)
        start = tokens[DROPPED].shape[1]
        arguments = {}
        if self.prompt.pad_multiple != 1:  # Padding on the right changes no word's state, but here its own are read.
            words = nn.functional.pad(tokens[WORDS], (start, 0), value=1)
            arguments["attention_mask"] = words
            if self.padding_position is not None:
                positions = torch.arange(ids.shape[1], device=ids.device)
                arguments["position_ids"] = torch.where(words.bool(), positions, self.padding_position)
        device_type = ids.device.type
        # It may overflow fp16, so its weights' type decides.
        with torch.autocast(device_type, enabled=False), kept_fused(ids.device):
            output = encoders[self.encoder](ids, output_hidden_states=True, use_cache=False, **arguments)
        every = (*output.hidden_states[:-1], output.last_hidden_state)
        read = [every[layer][:, start:] for layer in self.layers]
        if not torch.is_autocast_enabled(device_type):
            return read
        # Under fp16's autocast, the family could not join tensors of bf16.
        return [states.to(torch.get_autocast_dtype(device_type)) for states in read]

    @property
    def fp16_unsafe(self) -> dict[str, str]:
        return {self.encoder: "the language model"}

    def embedding_dtype(self, computed_in: torch.dtype) -> torch.dtype:
        """A model that was published in bf16 has its embeddings kept so even under fp32, since they are large."""
        config = self.family.configs[self.encoder]
        is_bf16 = (config.get("dtype") or config.get("torch_dtype")) == "bfloat16"
        return torch.bfloat16 if is_bf16 and computed_in == torch.float32 else computed_in

    # ---- Its weights ----

    def part_that_runs(self, encoder: str, model: nn.Module) -> nn.Module:
        decoder: Any = model.get_submodule(_decoder_path(model))
        depth = max(self.layers)
        if depth < len(decoder.layers) or not self.normed:
            decoder.norm = nn.Identity()
        del decoder.layers[depth:]
        return decoder

    def _prefix(self, stored: Mapping[str, Lazy]) -> str:
        """Files put the decoder under many prefixes, which need not be those of the class that the pipeline names."""
        return next((name.removesuffix(EMBEDDINGS) for name in stored if name.endswith(EMBEDDINGS)), "")

    def renamed(self, encoder: str, stored: dict[str, Lazy]) -> dict[str, Lazy]:
        prefix = self._prefix(stored)
        return {name.removeprefix(prefix): lazy for name, lazy in stored.items() if name.startswith(prefix)}

    def is_never_read(self, encoder: str, name: str) -> bool:
        """That is a head, a vision tower or a deeper layer. Another tensor in a layer that runs tells another model."""
        kind, _, rest = name.partition(".")
        return kind != "layers" or int(rest.partition(".")[0]) >= max(self.layers) or name.endswith(".inv_freq")

    def exported(self, encoder: str, whole: nn.Module, stored: dict[str, Lazy]) -> dict[str, Lazy]:
        if not self.family.source.is_replaced(encoder):
            return stored
        prefix = self._prefix(stored)
        path = _decoder_path(whole)
        own = tuple(f"{prefix}{part}." for part in ("embed_tokens", "layers", "norm"))
        return {
            f"{path}.{name.removeprefix(prefix)}".lstrip(".") if name.startswith(own) else name: lazy
            for name, lazy in stored.items()
        }
