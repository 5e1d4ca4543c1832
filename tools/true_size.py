"""Pipelines of the published models' sizes that take no room: their weight files are holes, and read as zeros."""

import json
from pathlib import Path
from typing import Any

from accelerate import init_empty_weights
from diffusers import (
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
)
from torch import nn
from transformers import CLIPTextModel, CLIPTextModelWithProjection, T5Config, T5EncoderModel

import random_models


def _pipeline(name: str) -> Any:
    words = random_models.tokenizer()
    vae = random_models.vae((128, 256, 512, 512), 512, layers_per_block=2, norm_num_groups=32)
    clip = random_models.text_config(words, 768, 12, 12, vocab_size=49408)
    if name == "sd15":
        return random_models.sd_pipeline(vae, words, clip, UNet2DConditionModel(64, cross_attention_dim=768))
    if name == "flux":
        vae = random_models.vae((128, 256, 512, 512), 1024, layers_per_block=2, norm_num_groups=32, latent_channels=16)
        t5 = T5Config(d_model=4096, d_ff=10240, num_layers=24, num_heads=64, feed_forward_proj="gated-gelu")
        noise, model = (
            FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
            FluxTransformer2DModel(guidance_embeds=True),
        )
        return FluxPipeline(
            noise, vae, CLIPTextModel(clip), words, T5EncoderModel(t5), random_models.t5_tokenizer(), model
        )
    unet = UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    second = CLIPTextModelWithProjection(random_models.text_config(words, 1280, 32, 20, vocab_size=49408))
    return StableDiffusionXLPipeline(vae, CLIPTextModel(clip), second, words, words, unet, random_models.scheduler())


def _write_holes(model: nn.Module, path: Path) -> None:
    header, size = {}, 0
    for name, weight in model.named_parameters():
        header[name] = {"dtype": "F16", "shape": list(weight.shape), "data_offsets": [size, size + 2 * weight.numel()]}
        size += 2 * weight.numel()
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)


def write(name: str, folder: Path) -> Path:
    """`sd15`, `sdxl` or `flux`."""
    with init_empty_weights():
        pipeline = _pipeline(name)
    pipeline.save_config(folder)
    for component, part in pipeline.components.items():
        if not isinstance(part, nn.Module):
            part and part.save_pretrained(folder / component)
        elif hasattr(part, "save_config"):
            part.save_config(folder / component)
            _write_holes(part, folder / component / "diffusion_pytorch_model.safetensors")
        else:
            part.config.save_pretrained(folder / component)
            _write_holes(part, folder / component / "model.safetensors")
    return folder
