"""The configs of the published models, for single files, which hold only weights.

SDXL's have every key of its published files, even those that decide nothing. They enter a base's digest, by which a
run knows its base and finds its class images.
"""

from dataclasses import dataclass, replace
from typing import Any

Config = dict[str, Any]

SD15_REPOSITORY = "stable-diffusion-v1-5/stable-diffusion-v1-5"
KONTEXT_REPOSITORY = "black-forest-labs/FLUX.1-Kontext-dev"
SDXL_REPOSITORY = "stabilityai/stable-diffusion-xl-base-1.0"


@dataclass(frozen=True)
class Tokenizer:
    """Where a tokenizer is fetched from. None of these repositories is gated."""

    repository: str
    subfolder: str
    class_name: str = "CLIPTokenizer"


@dataclass(frozen=True)
class PublishedLayout:
    name: str
    pipeline: str
    configs: dict[str, Config]
    tokenizers: dict[str, Tokenizer]


CLIP_TOKENIZER = Tokenizer(SDXL_REPOSITORY, "tokenizer")
OPEN_CLIP_TOKENIZER = Tokenizer(SDXL_REPOSITORY, "tokenizer_2")
"""It has CLIP's vocabulary, and pads with the token 0."""
T5_TOKENIZER = Tokenizer("google-t5/t5-small", "", "T5Tokenizer")
"""T5 has one vocabulary in all its sizes."""

CLIP_L: Config = {
    "architectures": ["CLIPTextModel"],
    "model_type": "clip_text_model",
    "hidden_size": 768,
    "intermediate_size": 3072,
    "projection_dim": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
    "max_position_embeddings": 77,
    "vocab_size": 49408,
    # These are not the tokenizer's ids. An eos_token_id of 2 makes transformers pool at the highest id, which is.
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "dropout": 0.0,
    "attention_dropout": 0.0,
    "initializer_factor": 1.0,
    "initializer_range": 0.02,
    "torch_dtype": "float16",
    "transformers_version": "4.32.0.dev0",
}
CLIP_H = CLIP_L | {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "projection_dim": 1024,
    "num_hidden_layers": 23,  # OpenCLIP has 24, and SD 2 reads the last but one.
    "num_attention_heads": 16,
    "hidden_act": "gelu",
}
PROJECTED: Config = {"architectures": ["CLIPTextModelWithProjection"]}
CLIP_G = CLIP_L | {
    **PROJECTED,
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "projection_dim": 1280,
    "num_hidden_layers": 32,
    "num_attention_heads": 20,
    "hidden_act": "gelu",
}
T5_XXL: Config = {
    "architectures": ["T5EncoderModel"],
    "model_type": "t5",
    "d_model": 4096,
    "d_ff": 10240,
    "d_kv": 64,
    "num_heads": 64,
    "num_layers": 24,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "vocab_size": 32128,
}

VAE: Config = {
    "_class_name": "AutoencoderKL",
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
    "norm_num_groups": 32,
    "act_fn": "silu",
    "in_channels": 3,
    "out_channels": 3,
    "latent_channels": 4,
    "force_upcast": True,
    "scaling_factor": 0.18215,
    "sample_size": 512,
}
WIDE_VAE = VAE | {"latent_channels": 16, "sample_size": 1024, "use_quant_conv": False, "use_post_quant_conv": False}

SD1_UNET: Config = {
    "_class_name": "UNet2DConditionModel",
    "block_out_channels": [320, 640, 1280, 1280],
    "down_block_types": ["CrossAttnDownBlock2D"] * 3 + ["DownBlock2D"],
    "up_block_types": ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 3,
    "layers_per_block": 2,
    "attention_head_dim": 8,  # In a UNet's config this is the number of heads.
    "cross_attention_dim": 768,
    "in_channels": 4,
    "out_channels": 4,
    "sample_size": 64,
    "norm_num_groups": 32,
    "norm_eps": 1e-5,
    "act_fn": "silu",
    "center_input_sample": False,
    "downsample_padding": 1,
    "flip_sin_to_cos": True,
    "freq_shift": 0,
    "mid_block_scale_factor": 1,
}
SD2_UNET = SD1_UNET | {
    "attention_head_dim": [5, 10, 20, 20],
    "cross_attention_dim": 1024,
    "use_linear_projection": True,
    "upcast_attention": True,
    "sample_size": 96,
}
SDXL_NULL_KEYS = (
    "class_embed_type cross_attention_norm encoder_hid_dim encoder_hid_dim_type mid_block_only_cross_attention "
    "num_attention_heads num_class_embeds time_cond_proj_dim time_embedding_act_fn time_embedding_dim "
    "timestep_post_act upcast_attention"
)
SDXL_FALSE_KEYS = "class_embeddings_concat dual_cross_attention only_cross_attention resnet_skip_time_act"
SDXL_UNET = SD1_UNET | {
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D"] + ["CrossAttnDownBlock2D"] * 2,
    "up_block_types": ["CrossAttnUpBlock2D"] * 2 + ["UpBlock2D"],
    "mid_block_type": "UNetMidBlock2DCrossAttn",
    "transformer_layers_per_block": [1, 2, 10],
    "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_embed_type_num_heads": 64,
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
    "sample_size": 128,
    "conv_in_kernel": 3,
    "conv_out_kernel": 3,
    "resnet_out_scale_factor": 1.0,
    "resnet_time_scale_shift": "default",
    "time_embedding_type": "positional",
    **dict.fromkeys(SDXL_NULL_KEYS.split()),
    **dict.fromkeys(SDXL_FALSE_KEYS.split(), False),
}
SD35_MEDIUM_TRANSFORMER: Config = {
    "_class_name": "SD3Transformer2DModel",
    "num_layers": 24,
    "num_attention_heads": 24,
    "attention_head_dim": 64,
    "caption_projection_dim": 1536,
    "joint_attention_dim": 4096,
    "pooled_projection_dim": 2048,
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "sample_size": 128,
    "pos_embed_max_size": 384,
    "qk_norm": "rms_norm",
    "dual_attention_layers": list(range(13)),
}
FLUX_TRANSFORMER: Config = {
    "_class_name": "FluxTransformer2DModel",
    "num_layers": 19,
    "num_single_layers": 38,
    "num_attention_heads": 24,
    "attention_head_dim": 128,
    "joint_attention_dim": 4096,
    "pooled_projection_dim": 768,
    "in_channels": 64,
    "patch_size": 1,
    "guidance_embeds": True,
}

NOISE_SCHEDULE: Config = {
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "num_train_timesteps": 1000,
    "trained_betas": None,
    "prediction_type": "epsilon",
    "clip_sample": False,
    "set_alpha_to_one": False,
    "skip_prk_steps": True,
    "steps_offset": 1,
}
SDXL_SCHEDULER = NOISE_SCHEDULE | {
    "_class_name": "EulerDiscreteScheduler",
    "interpolation_type": "linear",
    "sample_max_value": 1.0,
    "timestep_spacing": "leading",
    "use_karras_sigmas": False,
}
FLOW_SCHEDULER: Config = {"_class_name": "FlowMatchEulerDiscreteScheduler", "num_train_timesteps": 1000, "shift": 3.0}
SHIFT_BY_SIZE: Config = {
    "use_dynamic_shifting": True,
    "base_image_seq_len": 256,
    "base_shift": 0.5,
    "max_image_seq_len": 4096,
    "max_shift": 1.15,
}

SD1 = PublishedLayout(
    "SD 1.x",
    "StableDiffusionPipeline",
    {
        "unet": SD1_UNET,
        "text_encoder": CLIP_L,
        "vae": VAE,
        "scheduler": NOISE_SCHEDULE | {"_class_name": "PNDMScheduler"},
    },
    {"tokenizer": Tokenizer(SD15_REPOSITORY, "tokenizer")},
)
SD2 = PublishedLayout(
    "SD 2.x",
    "StableDiffusionPipeline",
    {
        "unet": SD2_UNET,
        "text_encoder": CLIP_H,
        "vae": VAE | {"sample_size": 768},
        "scheduler": NOISE_SCHEDULE | {"_class_name": "DDIMScheduler", "prediction_type": "v_prediction"},
    },
    {"tokenizer": OPEN_CLIP_TOKENIZER},
)
SDXL = PublishedLayout(
    "SDXL",
    "StableDiffusionXLPipeline",
    {
        "unet": SDXL_UNET,
        "text_encoder": CLIP_L,
        "text_encoder_2": CLIP_G,
        "vae": VAE | {"scaling_factor": 0.13025, "sample_size": 1024},
        "scheduler": SDXL_SCHEDULER,
    },
    {"tokenizer": CLIP_TOKENIZER, "tokenizer_2": OPEN_CLIP_TOKENIZER},
)
SD3 = PublishedLayout(
    "SD 3",
    "StableDiffusion3Pipeline",
    {
        "transformer": SD35_MEDIUM_TRANSFORMER,
        "text_encoder": CLIP_L | PROJECTED,
        "text_encoder_2": CLIP_G,
        "text_encoder_3": T5_XXL,
        "vae": WIDE_VAE | {"scaling_factor": 1.5305, "shift_factor": 0.0609},
        "scheduler": FLOW_SCHEDULER,
    },
    {"tokenizer": CLIP_TOKENIZER, "tokenizer_2": OPEN_CLIP_TOKENIZER, "tokenizer_3": T5_TOKENIZER},
)
FLUX_DEV = PublishedLayout(
    "FLUX.1",
    "FluxPipeline",
    {
        "transformer": FLUX_TRANSFORMER,
        "text_encoder": CLIP_L,
        "text_encoder_2": T5_XXL,
        "vae": WIDE_VAE | {"scaling_factor": 0.3611, "shift_factor": 0.1159},
        "scheduler": FLOW_SCHEDULER | SHIFT_BY_SIZE,
    },
    {"tokenizer": CLIP_TOKENIZER, "tokenizer_2": T5_TOKENIZER},
)
FLUX_SCHNELL = replace(
    FLUX_DEV,
    configs={
        **FLUX_DEV.configs,
        "transformer": FLUX_TRANSFORMER | {"guidance_embeds": False},
        "scheduler": FLOW_SCHEDULER | {"shift": 1.0},
    },
)
FLUX_KONTEXT = replace(FLUX_DEV, name="FLUX.1 Kontext", pipeline="FluxKontextPipeline")
