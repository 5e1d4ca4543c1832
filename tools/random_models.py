"""Pipelines with random weights, for tests and benchmarks."""

from collections.abc import Iterable
from typing import Any

import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
    SD3Transformer2DModel,
    StableDiffusion3Pipeline,
    StableDiffusionPipeline,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
)
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
    T5Config,
    T5EncoderModel,
    T5Tokenizer,
)


def tokenizer(words: Iterable[str] = (), length: int = 77) -> CLIPTokenizer:
    """Spells any text byte by byte, and has merges that shorten the given words."""
    alphabet = sorted(ByteLevel.alphabet())
    tokens = [*alphabet, *(letter + "</w>" for letter in alphabet)]
    merges: list[tuple[str, str]] = []
    for word in words:
        # Built from the word's end, so that no merge can split another word differently.
        tail = word[-1] + "</w>"
        for letter in reversed(word[:-1]):
            if (letter, tail) not in merges:
                merges.append((letter, tail))
                tokens.append(letter + tail)
            tail = letter + tail
    vocab = {token: number for number, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    return CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=length)


def text_config(words: CLIPTokenizer, width: int, layers: int, heads: int, **more: Any) -> CLIPTextConfig:
    return CLIPTextConfig(
        **{
            "vocab_size": len(words),
            "hidden_size": width,
            "intermediate_size": 4 * width,
            "projection_dim": width,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "max_position_embeddings": words.model_max_length,
            "bos_token_id": words.bos_token_id,
            "eos_token_id": words.eos_token_id,
            "pad_token_id": words.pad_token_id,
            **more,
        }
    )


def vae(channels: tuple[int, ...], sample_size: int, **more: Any) -> AutoencoderKL:
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(channels),
        up_block_types=("UpDecoderBlock2D",) * len(channels),
        block_out_channels=channels,
        sample_size=sample_size,
        **{"norm_num_groups": 4, **more},
    )


def two_level_unet(channels: tuple[int, int], text_width: int, **more: Any) -> UNet2DConditionModel:
    return UNet2DConditionModel(
        **{
            "sample_size": 8,
            "block_out_channels": channels,
            "layers_per_block": 1,
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
            "cross_attention_dim": text_width,
            "attention_head_dim": 2,
            "norm_num_groups": 4,
            **more,
        }
    )


def scheduler(prediction_type: str = "epsilon", **more: Any) -> DDIMScheduler:
    return DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
        prediction_type=prediction_type,
        **more,
    )


def sd_pipeline(
    autoencoder: AutoencoderKL,
    words: CLIPTokenizer,
    text: CLIPTextConfig,
    unet: UNet2DConditionModel,
    noise: DDIMScheduler | None = None,
) -> StableDiffusionPipeline:
    return StableDiffusionPipeline(
        vae=autoencoder,
        text_encoder=CLIPTextModel(text),
        tokenizer=words,
        unet=unet,
        scheduler=noise or scheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def tiny(family: str) -> Any:
    """A 32 px model with the structure of `sd1`, `sd2`, `sdxl`, `sd3` or `flux`."""
    torch.manual_seed(0)
    if family in ("sd3", "flux"):
        return tiny_transformer(family)
    words = tokenizer()
    autoencoder = vae((8, 8, 8), 32)
    if family == "sd1":
        return sd_pipeline(autoencoder, words, text_config(words, 16, 2, 2), two_level_unet((8, 16), 16))
    if family == "sd2":
        unet = two_level_unet((8, 16), 16, use_linear_projection=True)
        text = text_config(words, 16, 2, 2, hidden_act="gelu")
        return sd_pipeline(autoencoder, words, text, unet, scheduler("v_prediction"))
    unet = two_level_unet(
        (8, 16),
        16 + 24,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + 24,
    )
    return StableDiffusionXLPipeline(
        vae=autoencoder,
        text_encoder=CLIPTextModel(text_config(words, 16, 2, 2)),
        text_encoder_2=CLIPTextModelWithProjection(text_config(words, 24, 3, 2)),
        tokenizer=words,
        tokenizer_2=tokenizer(),
        unet=unet,
        scheduler=scheduler(),
    )


def t5_tokenizer() -> T5Tokenizer:
    letters = [(letter, -1.0) for letter in "\u2581abcdefghijklmnopqrstuvwxyz0123456789"]
    return T5Tokenizer(vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *letters], extra_ids=0)


def tiny_transformer(family: str) -> StableDiffusion3Pipeline | FluxPipeline:
    words = tokenizer()
    letters = t5_tokenizer()
    autoencoder = vae(
        (8, 8, 8), 32, shift_factor=0.06, scaling_factor=1.5, use_quant_conv=False, use_post_quant_conv=False
    )
    t5 = T5EncoderModel(T5Config(vocab_size=len(letters), d_model=32, d_kv=8, d_ff=16, num_layers=1, num_heads=2))
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 16}
    if family == "flux":
        noise = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
        model = FluxTransformer2DModel(
            in_channels=16, num_layers=1, num_single_layers=2, guidance_embeds=True, axes_dims_rope=(2, 2, 4), **sizes
        )
        return FluxPipeline(noise, autoencoder, CLIPTextModel(text_config(words, 16, 2, 2)), words, t5, letters, model)
    sizes |= {"in_channels": 4, "out_channels": 4, "num_layers": 2, "caption_projection_dim": 16}
    model = SD3Transformer2DModel(8, pos_embed_max_size=24, qk_norm="rms_norm", dual_attention_layers=(0,), **sizes)
    model.pos_embed.pos_embed.normal_()  # So that a table that is not read from the file is noticed.
    first, second = (CLIPTextModelWithProjection(text_config(words, 8, 2, 2)) for _ in range(2))
    noise = FlowMatchEulerDiscreteScheduler(shift=3.0)
    return StableDiffusion3Pipeline(model, noise, autoencoder, first, words, second, tokenizer(), t5, letters)


def sd15() -> StableDiffusionPipeline:
    """SD 1.5's true size."""
    torch.manual_seed(0)
    words = tokenizer()
    text = text_config(words, 768, 12, 12, vocab_size=49408)
    unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    return sd_pipeline(vae((128, 256, 512, 512), 512, layers_per_block=2, norm_num_groups=32), words, text, unet)


def small() -> StableDiffusionPipeline:
    """SD 1.5's structure with a 34 M-weight UNet and a tiny VAE."""
    torch.manual_seed(0)
    words = tokenizer()
    unet = UNet2DConditionModel(sample_size=32, block_out_channels=(64, 128, 256, 256), cross_attention_dim=128)
    return sd_pipeline(vae((8, 8, 8, 8), 256), words, text_config(words, 128, 4, 4), unet)


def narrow() -> StableDiffusionPipeline:
    """SD 1.5's UNet with all its layers at a tiny width, so that a step's time is all overhead."""
    torch.manual_seed(0)
    words = tokenizer()
    unet = UNet2DConditionModel(
        sample_size=8, block_out_channels=(8, 8, 16, 16), cross_attention_dim=8, attention_head_dim=1, norm_num_groups=4
    )
    return sd_pipeline(vae((8, 8, 8, 8), 64), words, text_config(words, 8, 12, 1), unet)
