"""Stable Diffusion XL: two text encoders, and conditioning on each image's size and crop."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.original_format import STABILITY, ModelSpec
from lit_dreambooth.families.text import Text
from lit_dreambooth.families.tokens import join_windows
from lit_dreambooth.weights import original_names


class StableDiffusionXL(Family):
    title = "SDXL"
    pipelines = ("StableDiffusionXLPipeline",)
    tokenizer_of: ClassVar = {"text_encoder": "tokenizer", "text_encoder_2": "tokenizer_2"}
    kohya_prefixes: ClassVar = {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}
    full_learning_rate = 5e-6
    guidance_scale = 5.0
    class_image_steps = 30
    fixed_clip_skip = 2
    model_spec = ModelSpec("stable-diffusion-xl-v1-base", "sdxl_base_v1-0", STABILITY)

    @property
    def blank_is_zeros(self) -> bool:
        return bool(self.source.index.get("force_zeros_for_empty_prompt", True))

    @property
    def original_prefixes(self) -> dict[str, str]:
        texts = {"text_encoder": original_names.SDXL_TEXT, "text_encoder_2": original_names.SDXL_TEXT_2}
        return {"unet": original_names.UNET, "vae": original_names.VAE, **texts}

    def text_widths(self) -> list[tuple[int | None, int | None]]:
        given = sum(self.configs[name]["hidden_size"] for name in self.text_encoders)
        return [(given, self.configs["unet"].get("cross_attention_dim"))]

    def embed(self, encoders: Mapping[str, nn.Module], tokens: Text) -> Text:
        captions, windows, _ = tokens["text_encoder"].shape
        first, second = (
            encoders[name](tokens[name].flatten(0, 1), output_hidden_states=True) for name in self.text_encoders
        )
        states = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], dim=-1)
        return {"states": join_windows(states, captions), "pooled": second.text_embeds[::windows]}

    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        width = sum(self.configs[name]["hidden_size"] for name in self.text_encoders)
        return {"states": (tokens, width), "pooled": (self.configs["text_encoder_2"]["projection_dim"],)}

    def predict(self, denoiser: nn.Module, noisy: Tensor, timesteps: Tensor, text: Text, conditions: Tensor) -> Tensor:
        added = {"text_embeds": text["pooled"], "time_ids": conditions}
        return denoiser(noisy, timesteps, text["states"], added_cond_kwargs=added, return_dict=False)[0]

    def unused(self, component: str) -> tuple[str, ...]:
        if component != "text_encoder":
            return ()
        return f"encoder.layers.{self.configs[component]['num_hidden_layers'] - 1}.", "final_layer_norm."
