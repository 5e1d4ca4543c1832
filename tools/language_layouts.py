"""The published pipelines that read a language model, as empty models at their true widths or at small ones.

Every depth, class and folder is the published one. diffusers' defaults are the published transformers' and VAEs'.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

import random_language_flows

Config = dict[str, Any]

QWEN3 = {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
QWEN3_4B = QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "vocab_size": 151936, "tie_word_embeddings": True}
QWEN3_8B = QWEN3_4B | {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False}
QWEN25_7B = {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4, "hidden_size": 3584}
QWEN25_7B |= {"intermediate_size": 18944, "vocab_size": 152064, "tie_word_embeddings": False}
MISTRAL = QWEN3_8B | {"num_hidden_layers": 40, "hidden_size": 5120, "intermediate_size": 32768, "vocab_size": 131072}
MISTRAL |= {"model_type": "mistral"}
SMALL_WIDTH = 128
SMALL_TEXT = {"hidden_size": SMALL_WIDTH, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
SMALL_TEXT |= {"vocab_size": 512}
SMALL_VISION = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}

FLUX_VAE = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "latent_channels": 16}
FLUX_VAE |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
FLUX_VAE |= {"scaling_factor": 0.3611, "shift_factor": 0.1159, "use_quant_conv": False, "use_post_quant_conv": False}
DYNAMIC = {"use_dynamic_shifting": True}
QWEN_SCHEDULER = DYNAMIC | {"max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}


@dataclass(frozen=True)
class Layout:
    repository: str
    pipeline: str
    transformer: str
    encoder: str
    text: Config
    vae: str
    scheduler: Config | None
    small: Config
    """These keys of the transformer's config make it narrow."""
    sizes: Config = field(default_factory=dict)
    """These keys of the transformer's config differ from diffusers' defaults."""
    tokenizer: tuple[str, str] = ("tokenizer", "Qwen2Tokenizer")


def _narrow(text_key: str, layers_read: int) -> Config:
    return {"num_attention_heads": 1, text_key: layers_read * SMALL_WIDTH}


LAYOUTS = {
    "flux2-klein": Layout(
        "black-forest-labs/FLUX.2-klein-base-4B",
        "Flux2KleinPipeline",
        "Flux2Transformer2DModel",
        "Qwen3ForCausalLM",
        QWEN3_4B,
        "AutoencoderKLFlux2",
        DYNAMIC,
        _narrow("joint_attention_dim", 3),
        {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
        | {"guidance_embeds": False},
    ),
    "flux2-dev": Layout(
        "black-forest-labs/FLUX.2-dev",
        "Flux2Pipeline",
        "Flux2Transformer2DModel",
        "Mistral3ForConditionalGeneration",
        MISTRAL,
        "AutoencoderKLFlux2",
        DYNAMIC,
        _narrow("joint_attention_dim", 3),
        tokenizer=("tokenizer", "PixtralProcessor"),
    ),
    "z-image": Layout(
        "Tongyi-MAI/Z-Image",
        "ZImagePipeline",
        "ZImageTransformer2DModel",
        "Qwen3Model",
        QWEN3_4B,
        "AutoencoderKL",
        {"shift": 6.0},
        {"dim": 128, "n_heads": 1, "n_kv_heads": 1, "cap_feat_dim": SMALL_WIDTH},
    ),
    "qwen-image": Layout(
        "Qwen/Qwen-Image",
        "QwenImagePipeline",
        "QwenImageTransformer2DModel",
        "Qwen2_5_VLForConditionalGeneration",
        QWEN25_7B,
        "AutoencoderKLQwenImage",
        QWEN_SCHEDULER,
        _narrow("joint_attention_dim", 1),
    ),
    "qwen-image-21": Layout(
        "Qwen/Qwen-Image-2.1",
        "QwenImage21Pipeline",
        "QwenImage21Transformer2DModel",
        "Qwen3VLForConditionalGeneration",
        QWEN3_8B,
        "AutoencoderKLQwenImage21",
        QWEN_SCHEDULER,
        _narrow("context_in_dim", 1),
        tokenizer=("processor", "Qwen3VLProcessor"),
    ),
    "krea2": Layout(
        "krea/Krea-2-Raw",
        "Krea2Pipeline",
        "Krea2Transformer2DModel",
        "Qwen3VLModel",
        QWEN3_4B,
        "AutoencoderKLQwenImage",
        DYNAMIC | {"max_image_seq_len": 6400},
        _narrow("text_hidden_dim", 1)
        | dict.fromkeys(("num_key_value_heads", "text_num_attention_heads", "text_num_key_value_heads"), 1)
        | dict.fromkeys(("intermediate_size", "text_intermediate_size"), 128),
    ),
    "flux3-klein": Layout(
        "black-forest-labs/flux-3-image-klein-base",
        "Flux3ModularPipeline",
        "Flux3Transformer2DModel",
        "Qwen3VLForConditionalGeneration",
        QWEN3_4B,
        "AutoencoderKLFlux2",
        None,
        _narrow("joint_attention_dim", 8),
        tokenizer=("tokenizer", "Qwen3VLProcessor"),
    ),
}


def _encoder(layout: Layout, small: bool) -> nn.Module:
    """A vision tower is never loaded, so it is small in either case."""
    kind = getattr(transformers, layout.encoder)
    text = layout.text | (SMALL_TEXT if small else {})
    if "vision_config" not in kind.config_class.sub_configs:
        return kind(kind.config_class(**text, dtype="bfloat16"))
    if "VL" in layout.encoder:
        text = text | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20]}}
    tied = text["tie_word_embeddings"]
    return kind(
        kind.config_class(
            text_config=text, vision_config=dict(SMALL_VISION), tie_word_embeddings=tied, dtype="bfloat16"
        )
    )


def _vae(layout: Layout, small: bool) -> nn.Module:
    sizes = FLUX_VAE if layout.vae == "AutoencoderKL" else {}
    if small:
        sizes = sizes | ({"base_dim": 8} if "Qwen" in layout.vae else {"block_out_channels": [32] * 4})
        sizes |= {"decoder_base_dim": 8} if layout.vae.endswith("21") else {}
    return getattr(diffusers, layout.vae)(**sizes)


def models(name: str, small: bool = False, **denoiser: Any) -> dict[str, Any]:
    """Gives the pipeline's models, with no weights. The other arguments replace keys of the transformer's config."""
    layout = LAYOUTS[name]
    sizes = layout.sizes | (layout.small if small else {}) | denoiser
    with torch.device("meta"):
        transformer = getattr(diffusers, layout.transformer)(**sizes)
        return {"transformer": transformer, "text_encoder": _encoder(layout, small), "vae": _vae(layout, small)}


def write_all_but_weights(name: str, folder: Path, all_models: dict[str, Any]) -> None:
    """FLUX.3's pipeline is modular. It has no scheduler, and its tokenizer lies in the text encoder's folder."""
    layout = LAYOUTS[name]
    tokenizer, tokenizer_class = layout.tokenizer
    index: Config = {tokenizer: ["transformers", tokenizer_class]}
    for component, model in all_models.items():
        is_encoder = component == "text_encoder"
        index[component] = ["transformers" if is_encoder else "diffusers", type(model).__name__]
        (model.config.save_pretrained if is_encoder else model.save_config)(folder / component)
    if layout.scheduler is None:
        places = {name: "text_encoder" if name == tokenizer else name for name in index}
        index = {name: [*kind, {"subfolder": places[name]}] for name, kind in index.items()}
        index["_blocks_class_name"] = "Flux3AutoBlocks"
        tokenizer = places[tokenizer]
    else:
        diffusers.FlowMatchEulerDiscreteScheduler(**layout.scheduler).save_config(folder / "scheduler")
        index["scheduler"] = ["diffusers", "FlowMatchEulerDiscreteScheduler"]
    random_language_flows.chat_tokenizer().save_pretrained(folder / tokenizer)
    file = "model_index.json" if layout.scheduler else "modular_model_index.json"
    (folder / file).write_text(json.dumps(index | {"_class_name": layout.pipeline}))
