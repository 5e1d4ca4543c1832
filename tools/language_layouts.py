"""The published pipelines that read a language model, as empty models at their true widths or at small ones.

Every depth, class and folder is the published one. diffusers' defaults are the published transformers' and VAEs'.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

import random_language_flows
import random_models

Config = dict[str, Any]

QWEN3 = {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
QWEN3_4B = QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "vocab_size": 151936, "tie_word_embeddings": True}
QWEN3_8B = QWEN3_4B | {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False}
QWEN25_7B = {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4, "hidden_size": 3584}
QWEN25_7B |= {"intermediate_size": 18944, "vocab_size": 152064, "tie_word_embeddings": False}
MISTRAL = QWEN3_8B | {"num_hidden_layers": 40, "hidden_size": 5120, "intermediate_size": 32768, "vocab_size": 131072}
MISTRAL |= {"model_type": "mistral"}
QWEN3_06B = QWEN3_4B | {"num_hidden_layers": 28, "num_attention_heads": 16, "hidden_size": 1024}
QWEN3_06B |= {"intermediate_size": 3072}
T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
QWEN25_VISION = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
QWEN3_VISION = {"out_hidden_size": 4096}
"""transformers' defaults are the rest of these two towers."""
SMALL_WIDTH = 128
SMALL_T5 = {"d_model": SMALL_WIDTH, "d_ff": 32, "num_heads": 1, "vocab_size": 512}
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
    vision: Config | None = None
    """An edit model's text encoder has this vision tower."""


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
        vision=QWEN3_VISION,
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
    "chroma": Layout(
        "lodestones/Chroma1-HD",
        "ChromaPipeline",
        "ChromaTransformer2DModel",
        "T5EncoderModel",
        T5_XXL,
        "AutoencoderKL",
        {"shift": 3.0},
        _narrow("joint_attention_dim", 1) | {"approximator_hidden_dim": SMALL_WIDTH},
        tokenizer=("tokenizer", "T5Tokenizer"),
    ),
    "anima": Layout(
        "circlestone-labs/Anima-Base-v1.0-Diffusers",
        "AnimaModularPipeline",
        "CosmosTransformer3DModel",
        "Qwen3Model",
        QWEN3_06B,
        "AutoencoderKLQwenImage",
        {"shift": 3.0},
        _narrow("text_embed_dim", 1),
        {"num_attention_heads": 16, "rope_scale": (1.0, 4.0, 4.0), "extra_pos_embed_type": None},
    ),
}
LAYOUTS["qwen-image-edit"] = replace(
    LAYOUTS["qwen-image"],
    repository="Qwen/Qwen-Image-Edit-2511",
    pipeline="QwenImageEditPlusPipeline",
    sizes={"zero_cond_t": True},
    tokenizer=("processor", "Qwen2VLProcessor"),
    vision=QWEN25_VISION,
)


def _encoder(layout: Layout, small: bool) -> nn.Module:
    """A vision tower that is never loaded is small in either case."""
    kind = getattr(transformers, layout.encoder)
    text = layout.text | ((SMALL_T5 if layout.text is T5_XXL else SMALL_TEXT) if small else {})
    if "vision_config" not in kind.config_class.sub_configs:
        return kind(kind.config_class(**text, dtype="bfloat16"))
    if "VL" in layout.encoder:
        text = text | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20]}}
    whole = {
        "text_config": text,
        "vision_config": dict(SMALL_VISION),
        "tie_word_embeddings": text["tie_word_embeddings"],
    }
    if layout.vision:
        narrow = {"hidden_size": 64, "intermediate_size": 32, "out_hidden_size": SMALL_WIDTH} if small else {}
        whole |= {"vision_config": layout.vision | narrow, **random_language_flows.picture_ids()}
    return kind(kind.config_class(**whole, dtype="bfloat16"))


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
        found = {"transformer": transformer, "text_encoder": _encoder(layout, small), "vae": _vae(layout, small)}
        if name == "anima":
            found["text_conditioner"] = diffusers.AnimaTextConditioner(*([SMALL_WIDTH] * 3 if small else []))
        return found


def write_all_but_weights(name: str, folder: Path, all_models: dict[str, Any]) -> None:
    """FLUX.3's pipeline has no scheduler, and its tokenizer lies in the text encoder's folder."""
    layout = LAYOUTS[name]
    tokenizers = dict([layout.tokenizer]) | ({"t5_tokenizer": "T5Tokenizer"} if name == "anima" else {})
    index: Config = {tokenizer: ["transformers", kind] for tokenizer, kind in tokenizers.items()}
    for component, model in all_models.items():
        is_encoder = component == "text_encoder"
        index[component] = ["transformers" if is_encoder else "diffusers", type(model).__name__]
        (model.config.save_pretrained if is_encoder else model.save_config)(folder / component)
    if layout.scheduler:
        diffusers.FlowMatchEulerDiscreteScheduler(**layout.scheduler).save_config(folder / "scheduler")
        index["scheduler"] = ["diffusers", "FlowMatchEulerDiscreteScheduler"]
    places = {one: "text_encoder" if one in tokenizers and not layout.scheduler else one for one in index}
    for tokenizer, kind in tokenizers.items():
        if layout.vision:
            words = random_language_flows.seeing_processor(all_models["text_encoder"].config.vision_config.patch_size)
        else:
            words = random_models.t5_tokenizer() if kind == "T5Tokenizer" else random_language_flows.chat_tokenizer()
        words.save_pretrained(folder / places[tokenizer])
    file = "model_index.json"
    if layout.pipeline.endswith("ModularPipeline"):
        file = f"modular_{file}"
        index = {one: [*kind, {"subfolder": places[one]}] for one, kind in index.items()}
        index["_blocks_class_name"] = layout.pipeline.replace("ModularPipeline", "AutoBlocks")
    (folder / file).write_text(json.dumps(index | {"_class_name": layout.pipeline}))
