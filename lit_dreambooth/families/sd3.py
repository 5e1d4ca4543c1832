"""Stable Diffusion 3 and 3.5: two CLIPs and an optional T5, and a transformer trained by flow matching."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lit_dreambooth.families.clip import CLIP_BLOCKS
from lit_dreambooth.families.flow import FlowFamily, joint_attention
from lit_dreambooth.families.original_format import STABILITY, Fused, ModelSpec
from lit_dreambooth.families.tensor_plan import JOINT_ATTENTION
from lit_dreambooth.families.text import Text

USUAL_PROJECTION = 512
"""transformers takes this where a CLIP's config has no `projection_dim`."""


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
    transformer_prefix = "model.diffusion_model."
    single_file_has_vae = True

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

    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor) -> Tensor:
        return denoiser(noisy, text["states"], text["pooled"], timesteps, return_dict=False)[0]

    @property
    def model_spec(self) -> ModelSpec:
        if self.name == "SD 3":
            return ModelSpec("stable-diffusion-v3-medium", "medium", STABILITY)
        size = "medium" if self.configs["transformer"].get("dual_attention_layers") else "large"
        return ModelSpec(f"stable-diffusion-v3.5-{size}", f"5-{size}", STABILITY)

    def original_layers(self) -> Fused:
        layers: Fused = {
            "pos_embed": ["pos_embed.pos_embed"],
            "x_embedder.proj": ["pos_embed.proj"],
            "context_embedder": ["context_embedder"],
            "t_embedder.mlp.0": ["time_text_embed.timestep_embedder.linear_1"],
            "t_embedder.mlp.2": ["time_text_embed.timestep_embedder.linear_2"],
            "y_embedder.mlp.0": ["time_text_embed.text_embedder.linear_1"],
            "y_embedder.mlp.2": ["time_text_embed.text_embedder.linear_2"],
        }
        parts = {"qkv": "attn.qkv", "out": "attn.proj", "norm_q": "attn.ln_q", "norm_k": "attn.ln_k"}
        parts |= {"modulation": "adaLN_modulation.1", "up": "mlp.fc1", "down": "mlp.fc2"}
        for n in range(self.configs["transformer"]["num_layers"]):
            ours = f"transformer_blocks.{n}."
            theirs = f"joint_blocks.{n}."
            for side, stream in (("image", "x_block"), ("text", "context_block")):
                layers |= {
                    f"{theirs}{stream}.{parts[part]}": names for part, names in joint_attention(ours, side).items()
                }
            for part in ("qkv", "out", "norm_q", "norm_k"):  # SD 3.5 Medium's second attention.
                first = layers[f"{theirs}x_block.{parts[part]}"]
                layers[f"{theirs}x_block.{parts[part].replace('attn', 'attn2')}"] = [
                    x.replace("attn", "attn2") for x in first
                ]
        return layers

    @property
    def swapped_layers(self) -> tuple[str, ...]:
        return (
            "norm_out.linear",
            f"transformer_blocks.{self.configs['transformer']['num_layers'] - 1}.norm1_context.linear",
        )
