"""Stable Diffusion 3 and 3.5: two CLIPs and an optional T5, and a transformer trained by flow matching."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lit_dreambooth.families.blocks import run_block
from lit_dreambooth.families.clip import CLIP_BLOCKS
from lit_dreambooth.families.flow import FlowFamily
from lit_dreambooth.families.original_format import STABILITY, ModelSpec, WeightsOf
from lit_dreambooth.families.renamed_format import RenamedFormat
from lit_dreambooth.families.splitting import IMAGE, TEXT, share, whole
from lit_dreambooth.families.tensor_plan import JOINT_ATTENTION
from lit_dreambooth.families.text import Text
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights import original_names

USUAL_PROJECTION = 512
"""transformers takes this where a CLIP's config has no `projection_dim`."""
ORIGINAL_NAMES = {
    r"^pos_embed\.pos_embed": "pos_embed",
    r"^pos_embed\.proj": "x_embedder.proj",
    r"^time_text_embed\.timestep_embedder": "t_embedder",
    r"^time_text_embed\.text_embedder": "y_embedder",
    r"\.linear_1\.": ".mlp.0.",
    r"\.linear_2\.": ".mlp.2.",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"^proj_out": "final_layer.linear",
    r"^transformer_blocks(\.\d+)(?=.*(add|context))": r"joint_blocks\1.context_block",
    r"^transformer_blocks(\.\d+)": r"joint_blocks\1.x_block",
    r"to_q|add_q_proj": "qkv",
    r"to_k|add_k_proj": "qkv",
    r"to_v|add_v_proj": "qkv",
    r"to_out\.0|to_add_out": "proj",
    r"norm_(added_)?([qk])": r"ln_\2",
    r"norm1(_context)?\.linear": "adaLN_modulation.1",
    r"ff(_context)?\.net\.0\.proj": "mlp.fc1",
    r"ff(_context)?\.net\.2": "mlp.fc2",
}


class _FormatWithVae(RenamedFormat):
    def single_file(self, weights_of: WeightsOf, trained: Collection[str]) -> dict[str, Lazy]:
        tensors = {original_names.UNET + name: lazy for name, lazy in super().single_file(weights_of, trained).items()}
        return tensors | original_names.to_original(original_names.VAE, self.family.configs["vae"], weights_of("vae"))


class StableDiffusion3(FlowFamily):
    title = "SD 3 and 3.5"
    pipelines = ("StableDiffusion3Pipeline",)
    tokenizer_of: ClassVar = {
        "text_encoder": "tokenizer",
        "text_encoder_2": "tokenizer_2",
        "text_encoder_3": "tokenizer_3",
    }
    t5 = "text_encoder_3"
    t5_tokens = 256
    kohya_prefixes: ClassVar = {"transformer": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}
    guidance_scale = 4.5
    sampling_steps = 28
    fixed_clip_skip = 2
    repeated_blocks = ("JointTransformerBlock",)
    sharded_blocks = (*repeated_blocks, *CLIP_BLOCKS, "T5Block")
    tensor_plan = JOINT_ATTENTION
    split_attentions: ClassVar = {"*.attn": (IMAGE, TEXT), "*.attn2": (IMAGE,)}
    modulations: ClassVar = {f"{norm}.linear": f"{norm}.silu" for norm in ("norm1", "norm1_context")}
    closing_layers = ("ff.net.2", "ff_context.net.2")

    @property
    def name(self) -> str:
        return "SD 3.5" if self.configs["transformer"].get("qk_norm") else "SD 3"

    def text_widths(self) -> list[tuple[int | None, int | None]]:
        pooled = sum(self.configs[name].get("projection_dim", USUAL_PROJECTION) for name in self.trainable_encoders)
        return [*super().text_widths(), (pooled, self.configs["transformer"].get("pooled_projection_dim"))]

    def embed(self, encoders: Mapping[str, nn.Module], tokens: Text) -> Text:
        clips = [encoders[name](tokens[name][:, 0], output_hidden_states=True) for name in self.trainable_encoders]
        states = torch.cat([clip.hidden_states[-2] for clip in clips], dim=-1)
        states = pad(states, (0, self.text_width - states.shape[-1]))
        if self.t5 in encoders:
            long = self.embed_t5(encoders, tokens)
        else:
            long = states.new_zeros(len(states), self.t5_length, self.text_width)
        pooled = torch.cat([clip.text_embeds for clip in clips], dim=-1)
        return {"states": torch.cat([states, long], dim=1), "pooled": pooled}

    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        pooled = self.configs["transformer"]["pooled_projection_dim"]
        return {"states": (tokens + self.t5_length, self.text_width), "pooled": (pooled,)}

    def embed_time(self, denoiser: Any, timesteps: Tensor, pooled: Tensor, conditions: Tensor) -> Tensor:
        return denoiser.time_text_embed(timesteps, pooled)

    def predict(self, denoiser: Any, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor) -> Tensor:
        image = share(denoiser.pos_embed(noisy).contiguous(), IMAGE)
        time = self.embed_time(denoiser, timesteps, text["pooled"], conditions)
        words = denoiser.context_embedder(share(text["states"], TEXT))
        for block in denoiser.transformer_blocks:
            words, image = run_block(denoiser, block, image, words, time)
        patches = whole(denoiser.proj_out(denoiser.norm_out(image, time)), IMAGE)
        side = denoiser.config.patch_size
        by_cell = patches.reshape(len(noisy), noisy.shape[2] // side, noisy.shape[3] // side, side, side, -1)
        return torch.einsum("nhwpqc->nchpwq", by_cell).reshape(len(noisy), -1, *noisy.shape[2:])

    @property
    def model_spec(self) -> ModelSpec:
        if self.name == "SD 3":
            return ModelSpec("stable-diffusion-v3-medium", "medium", STABILITY)
        size = "medium" if self.configs["transformer"].get("dual_attention_layers") else "large"
        return ModelSpec(f"stable-diffusion-v3.5-{size}", f"5-{size}", STABILITY)

    def make_original_format(self) -> RenamedFormat:
        last = self.configs["transformer"]["num_layers"] - 1
        swapped = ("norm_out.linear", f"transformer_blocks.{last}.norm1_context.linear")
        return _FormatWithVae(self, ORIGINAL_NAMES, swapped)
