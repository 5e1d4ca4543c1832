"""Chroma: FLUX.1's blocks with T5 alone, no padding, and one small network in place of their modulations."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lit_dreambooth.families import flux
from lit_dreambooth.families.attention import kept_fused
from lit_dreambooth.families.blocks import MaskingProcessor, key_mask, run_block, text_share
from lit_dreambooth.families.clip import OTHER_HALVES, T5_TABLE_ALIAS
from lit_dreambooth.families.constants import computed_once
from lit_dreambooth.families.flow import FlowFamily
from lit_dreambooth.families.original_format import ModelSpec
from lit_dreambooth.families.renamed_format import RenamedFormat
from lit_dreambooth.families.splitting import IMAGE, TEXT, place, share, whole
from lit_dreambooth.families.tensor_plan import JOINT_ATTENTION
from lit_dreambooth.families.text import MASK, WORDS, Text, TextEncoding, TokenizerOf, padded_rows
from lit_dreambooth.storage.tensorfile import Lazy

APPROXIMATOR = "distilled_guidance_layer"
SINGLE_VECTORS, DOUBLE_VECTORS, FINAL_VECTORS = 3, 6, 2
"""A single block, a stream of a double block and the last norm take so many of the approximator's outputs."""


class _T5Encoding(TextEncoding):
    """The transformer reads a caption, its end token and one token of padding, which T5 itself does not attend to."""

    is_large = True

    def load_tokenizer(self, encoder: str, folder: Path) -> Any:
        from transformers import T5Tokenizer

        return T5Tokenizer.from_pretrained(folder)

    def length(self, asked: int | None) -> int:
        return self.family.t5_length

    def _ids(self, tokenizer_of: TokenizerOf, caption: str) -> tuple[list[int], int]:
        """Gives them with the number of those that are no padding."""
        tokenizer, length = tokenizer_of(self.family.t5), self.family.t5_length
        ids = tokenizer(caption, truncation=True, max_length=length).input_ids
        return [*ids, tokenizer.pad_token_id][:length], len(ids)

    def length_of(self, tokenizer_of: TokenizerOf, caption: str, asked: int | None) -> int:
        return len(self._ids(tokenizer_of, caption)[0])

    def limit(self, tokenizer_of: TokenizerOf, asked: int | None) -> int:
        return self.family.t5_length - 1

    def tokenize(self, tokenizer_of: TokenizerOf, captions: Sequence[str], asked: int | None) -> Text:
        rows = [self._ids(tokenizer_of, caption) for caption in captions]
        words = padded_rows([[1] * count + [0] * (len(ids) - count) for ids, count in rows])
        tokens = {self.family.t5: padded_rows([ids for ids, _ in rows]), WORDS: words}
        read = padded_rows([[1] * len(ids) for ids, _ in rows]).bool()
        return tokens if read.all() else tokens | {MASK: read}

    @property
    def cache_key(self) -> object:
        return self.family.t5_length

    @property
    def fp16_unsafe(self) -> dict[str, str]:
        return {self.family.t5: "T5"}

    def adapt(self, encoder: str, model: nn.Module) -> None:
        model.set_submodule("encoder.embed_tokens", model.get_submodule("shared"))

    def renamed(self, encoder: str, stored: dict[str, Lazy]) -> dict[str, Lazy]:
        return {"shared.weight" if name == T5_TABLE_ALIAS else name: lazy for name, lazy in stored.items()}

    def is_never_read(self, encoder: str, name: str) -> bool:
        return name.startswith(OTHER_HALVES)


class Chroma(FlowFamily):
    """Padding is masked, as the model was trained. diffusers' pipeline attends to it (diffusers#13619)."""

    title = "Chroma"
    pipelines = ("ChromaPipeline",)
    t5 = "text_encoder"
    t5_tokens = 512
    guidance_scale = 5.0
    sampling_steps = 35
    timestep_sampling = "uniform"
    lora_targets = flux.Flux.lora_targets
    packing = 4
    repeated_blocks = ("ChromaTransformerBlock", "ChromaSingleTransformerBlock")
    tensor_plan = JOINT_ATTENTION
    split_attentions: ClassVar = {"*.attn": (TEXT, IMAGE)}
    closing_layers = flux.Flux.closing_layers

    @property
    def resolution(self) -> int:
        return flux.RESOLUTION

    def make_text(self) -> TextEncoding:
        return _T5Encoding(self)

    def embed(self, encoders: Mapping[str, nn.Module], tokens: Text) -> Text:
        ids = tokens[self.t5]
        with torch.autocast(ids.device.type, enabled=False), kept_fused(ids.device):
            text = {"states": encoders[self.t5](ids, attention_mask=tokens[WORDS]).last_hidden_state}
        return text | {MASK: tokens[MASK]} if MASK in tokens else text

    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        return {"states": (tokens, self.text_width)}

    def adapt_denoiser(self, denoiser: Any) -> None:
        for block in (*denoiser.transformer_blocks, *denoiser.single_transformer_blocks):
            block.attn.processor = MaskingProcessor(block.attn.processor)

    def unused(self, component: str) -> tuple[str, ...]:
        """The approximator stays frozen, as in its author's trainer."""
        return (f"{APPROXIMATOR}.",)

    def _modulations(self, denoiser: Any, timesteps: Tensor, dtype: torch.dtype) -> Tensor:
        """Gives all blocks' vectors. diffusers' own embedding copies from the host."""
        embedding = denoiser.time_text_embed
        times = torch.cat([embedding.time_proj(timesteps), embedding.guidance_proj(torch.zeros_like(timesteps))], dim=1)
        numbers = embedding.mod_proj.expand(len(times), -1, -1)
        cues = torch.cat([times[:, None].expand(-1, numbers.shape[1], -1), numbers], dim=2)
        return denoiser.get_submodule(APPROXIMATOR)(cues.to(dtype))

    def predict(self, denoiser: Any, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor) -> Tensor:
        doubles, singles = denoiser.transformer_blocks, denoiser.single_transformer_blocks
        text = text_share(text)
        image = denoiser.x_embedder(share(self.to_sequence(noisy), IMAGE))
        words = denoiser.context_embedder(text["states"])
        counts = [SINGLE_VECTORS] * len(singles) + [DOUBLE_VECTORS] * (2 * len(doubles)) + [FINAL_VECTORS]
        *vectors, final = self._modulations(denoiser, timesteps, image.dtype).split(counts, dim=1)

        with computed_once(denoiser.pos_embed, key=(self.grid(noisy), place(), noisy.device)):
            cosines, sines = denoiser.pos_embed(share(pad(self.places(noisy), (1, 0)), IMAGE, dim=0))
        in_front = (0, 0, words.shape[1], 0)  # All text has the position 0.
        tables = (pad(cosines, in_front, value=1), pad(sines, in_front), key_mask(text, after=image.shape[1]))

        for number, block in enumerate(doubles, start=len(singles)):
            of_both = torch.cat([vectors[number], vectors[number + len(doubles)]], dim=1)
            words, image = run_block(denoiser, block, image, words, of_both, tables)
        tokens = torch.cat([words, image], dim=1)
        for block, own in zip(singles, vectors, strict=False):
            tokens = run_block(denoiser, block, tokens, own.contiguous(), tables)
        output = denoiser.proj_out(denoiser.norm_out(tokens[:, words.shape[1] :], final))
        return self.from_sequence(whole(output, IMAGE), noisy)

    def needs_negative(self, guidance_scale: float) -> bool:
        return guidance_scale > self.no_guidance

    def start_sampling(self, steps: int, cells: int, device: torch.device) -> Any:
        return self.evenly_spaced_sampler(steps, math.log(self.shift(cells)), device)

    def make_original_format(self) -> RenamedFormat:
        return RenamedFormat(self, flux.ORIGINAL_NAMES | {r"(\.norms\.\d+)\.weight": r"\1.scale"})

    @classmethod
    def base_config_for(cls, tensors: Mapping[str, Lazy], file_name: str) -> str | None:
        is_own = f"{APPROXIMATOR}.in_proj.weight" in tensors and "img_in.weight" in tensors
        return "lodestones/Chroma1-HD" if is_own else None

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec("chroma", "chroma", "https://huggingface.co/lodestones/Chroma")
