"""Anima: Cosmos's transformer, which reads Qwen3 through an adapter that spells each caption in T5's tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.blocks import run_block
from lit_dreambooth.families.language_flow import LanguageFlowFamily
from lit_dreambooth.families.language_model import DROPPED, LanguageModelEncoding
from lit_dreambooth.families.objectives import FLOW_TIMESTEPS
from lit_dreambooth.families.original_format import ModelSpec
from lit_dreambooth.families.prompts import Prompt
from lit_dreambooth.families.renamed_format import RenamedFormat
from lit_dreambooth.families.splitting import IMAGE, share, whole
from lit_dreambooth.families.tensor_plan import TensorPlan
from lit_dreambooth.families.text import WORDS, Text, TokenizerOf, padded_rows
from lit_dreambooth.families.vae import VideoVae
from lit_dreambooth.storage.tensorfile import Lazy

ADAPTER = "text_conditioner"
MOST_PATCHES_ON_A_SIDE = 1024
ORIGINAL_NAMES = {
    r"^patch_embed\.proj": "x_embedder.proj.1",
    r"^time_embed\.t_embedder": "t_embedder.1",
    r"^time_embed\.norm": "t_embedding_norm",
    r"^norm_out\.linear_": "final_layer.adaln_modulation.",
    r"^proj_out": "final_layer.linear",
    r"^transformer_blocks": "blocks",
    r"norm1\.linear_": "adaln_modulation_self_attn.",
    r"norm2\.linear_": "adaln_modulation_cross_attn.",
    r"norm3\.linear_": "adaln_modulation_mlp.",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_([qkv])\.": r"\1_proj.",
    r"to_out\.0": "output_proj",
    r"norm_([qk])\.": r"\1_norm.",
    r"ff\.net\.0\.proj": "mlp.layer1",
    r"ff\.net\.2": "mlp.layer2",
}


class _AdaptedEncoding(LanguageModelEncoding):
    """The adapter is a second text encoder, which is loaded whole. It fills every caption up with zeros."""

    def length(self, asked: int | None) -> int:
        return int(self.family.configs[ADAPTER].get("min_sequence_length", self.prompt.length))

    def length_of(self, tokenizer_of: TokenizerOf, caption: str, asked: int | None) -> int:
        return self.length(asked)

    def limit(self, tokenizer_of: TokenizerOf, asked: int | None) -> int:
        length = self.length(asked)
        if asked and asked > length:
            raise UserError(f"model.max_caption_tokens: Anima reads at most {length}. Lower it, or set it to null.")
        return (asked or length) - 1  # T5's tokens have an end.

    def count(self, tokenizer_of: TokenizerOf, caption: str) -> int:
        tokenizers = map(tokenizer_of, self.family.text_encoders)
        return max(len(one(caption, add_special_tokens=False, verbose=False).input_ids) for one in tokenizers)

    def tokenize(self, tokenizer_of: TokenizerOf, captions: Sequence[str], asked: int | None) -> Text:
        """An empty caption has one token for Qwen3, which is no word."""
        longest = self.limit(tokenizer_of, asked) + 1
        tokens = {DROPPED: padded_rows([[] for _ in captions])}
        for encoder in self.family.text_encoders:
            rows = tokenizer_of(encoder)(list(captions), truncation=True, max_length=longest).input_ids
            tokens[encoder] = padded_rows([ids or [0] for ids in rows])
            tokens[f"{encoder}.{WORDS}"] = padded_rows([[1] * len(ids) or [0] for ids in rows])
        return tokens

    @property
    def fp16_unsafe(self) -> dict[str, str]:
        return super().fp16_unsafe | {ADAPTER: "its adapter"}

    def part_that_runs(self, encoder: str, model: nn.Module) -> nn.Module:
        return model if encoder == ADAPTER else super().part_that_runs(encoder, model)

    def is_never_read(self, encoder: str, name: str) -> bool:
        return encoder != ADAPTER and super().is_never_read(encoder, name)

    def exported(self, encoder: str, whole: nn.Module, stored: dict[str, Lazy]) -> dict[str, Lazy]:
        return stored if encoder == ADAPTER else super().exported(encoder, whole, stored)


class Anima(LanguageFlowFamily):
    """The adapter stays frozen, as the model's authors advise."""

    title = "Anima"
    pipelines = ("AnimaModularPipeline",)
    tokenizer_of: ClassVar = {"text_encoder": "tokenizer", ADAPTER: "t5_tokenizer"}
    in_denoisers_file: ClassVar = {ADAPTER: "llm_adapter."}
    prompt = Prompt(512)
    text_layers = (-1,)
    packing = 1
    guidance_scale = 4.0
    sampling_steps = 30
    overflows_fp16 = True
    repeated_blocks = ("CosmosTransformerBlock",)
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")
    tensor_plan = TensorPlan(
        split_output=("to_q", "to_k", "to_v", "net.0.proj"),
        split_input=("to_out.0", "net.2"),
        gathered=(),
        head_norms=("norm_q", "norm_k"),
        attentions=("attn1", "attn2"),
    )
    split_attentions: ClassVar = {"*.attn1": (IMAGE,)}
    closing_layers = ("ff.net.2",)
    gates = ("norm3",)

    def make_text(self) -> LanguageModelEncoding:
        return _AdaptedEncoding(self, self.prompt, self.text_layers)

    def make_vae(self) -> VideoVae:
        return VideoVae(self)

    @property
    def text_width(self) -> int:
        return int(self.configs["transformer"]["text_embed_dim"])

    def text_widths(self) -> list[tuple[int | None, int | None]]:
        adapter = self.configs[ADAPTER]
        return [(self.text.config["hidden_size"], adapter["source_dim"]), (adapter["target_dim"], self.text_width)]

    def embed(self, encoders: Mapping[str, nn.Module], tokens: Text) -> Text:
        adapter: Any = encoders[ADAPTER]
        words, t5_words = (tokens[f"{encoder}.{WORDS}"] for encoder in self.text_encoders)
        with torch.autocast(words.device.type, enabled=False):
            (states,) = self.text.hidden_states(encoders, tokens)
            attended = pad(words[:, 1:], (1, 0), value=1)  # Some kernels need one key at least.
            return {"states": adapter(states * words[..., None], tokens[ADAPTER], t5_words, attended)}

    def adapt_denoiser(self, denoiser: Any) -> None:
        denoiser.rope.max_size = [MOST_PATCHES_ON_A_SIDE]  # It ends at 2048 px, though its formula does not.

    def predict(self, denoiser: Any, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor) -> Tensor:
        """diffusers' own pass needs torchvision, to resize a channel of zeros that says that nothing is padding."""
        frame = pad(noisy, (0, 0, 0, 0, 0, 1))[:, :, None]
        tables = tuple(share(table, IMAGE, dim=0) for table in denoiser.rope(frame))
        image = denoiser.patch_embed.proj(share(self.to_sequence(frame[:, :, 0]), IMAGE))
        offsets, time = denoiser.time_embed(image, timesteps / FLOW_TIMESTEPS)
        for block in denoiser.transformer_blocks:
            image = run_block(denoiser, block, image, text["states"], time, offsets, tables)
        by_cell = denoiser.proj_out(denoiser.norm_out(image, time, offsets)).unflatten(2, (self.patch**2, -1))
        return self.from_sequence(whole(by_cell.transpose(2, 3).flatten(2), IMAGE), noisy)

    def needs_negative(self, guidance_scale: float) -> bool:
        return guidance_scale != self.no_guidance

    def make_original_format(self) -> RenamedFormat:
        return RenamedFormat(self, ORIGINAL_NAMES, dotted_lora=True)

    @classmethod
    def base_config_for(cls, tensors: Mapping[str, Lazy], file_name: str) -> str | None:
        return "circlestone-labs/Anima-Base-v1.0-Diffusers" if "llm_adapter.embed.weight" in tensors else None

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec("anima", "anima", "https://huggingface.co/circlestone-labs/Anima")
