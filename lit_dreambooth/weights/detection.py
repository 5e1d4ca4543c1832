"""Which published model a file's tensors are, and the sizes in its config that their shapes decide."""

import math
from collections.abc import Callable

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.registry import family_of
from lit_dreambooth.weights import published
from lit_dreambooth.weights.original_names import count_blocks
from lit_dreambooth.weights.parts import Tensors
from lit_dreambooth.weights.published import Config, PublishedLayout
from lit_dreambooth.weights.source import ModelSource

HEAD_WIDTH = 64
"""The heads of CLIP, SD 2, SDXL and SD 3 have this width, which their weights do not tell."""
OTHER_MODELS = {
    "nerf_blocks.": "Chroma Radiance",
    "double_blocks.0.img_attn_qkv.": "HunyuanVideo",
    "input_blocks.1.0.time_stack.": "a video model",
}
LIKE_FLUX = {"single_stream_modulation.lin.weight": "FLUX.2", "distilled_guidance_layer.in_proj.weight": "Chroma"}
"""These have blocks of FLUX.1's names."""
SUPPORTED = "Use a model of a family that docs/models.md lists."
REFINER_INPUT_BLOCKS = 12
FIRST_CONTEXT = "input_blocks.4.1.transformer_blocks.0.attn2.to_k.weight"


def layout_of(denoiser: Tensors, origin: str) -> PublishedLayout | None:
    """Gives None for a denoiser that has not the original names of a published model."""
    for prefix, model in OTHER_MODELS.items():
        if any(name.startswith(prefix) for name in denoiser):
            raise UserError(f"{origin} is {model}, which cannot be trained here. {SUPPORTED}")
    for name, model in LIKE_FLUX.items():
        if name in denoiser:
            raise UserError(f"{origin} is {model}. Set model.base_config to a pipeline of {model}, or to null.")
    if count_blocks("double_blocks.", denoiser):
        return published.FLUX_DEV if "guidance_in.in_layer.weight" in denoiser else published.FLUX_SCHNELL
    if count_blocks("joint_blocks.", denoiser):
        return published.SD3
    if FIRST_CONTEXT not in denoiser:
        return None
    if "label_emb.0.0.weight" in denoiser:
        if count_blocks("input_blocks.", denoiser) == REFINER_INPUT_BLOCKS:
            raise UserError(f"{origin} is SDXL's refiner or an unCLIP model, which cannot be trained here. {SUPPORTED}")
        return published.SDXL
    # Some converters store SD 2's linear projections as 1 x 1 kernels, as SD 1 has them.
    reads_clip_h = denoiser[FIRST_CONTEXT].shape[1] == published.CLIP_H["hidden_size"]
    is_linear = any(name.endswith("proj_in.weight") and len(lazy.shape) == 2 for name, lazy in denoiser.items())
    return published.SD2 if reads_clip_h or is_linear else published.SD1


def layout_of_pipeline(source: ModelSource) -> PublishedLayout:
    """Gives the published layout. A family that has none here takes the pipeline's own configs, and no tokenizers."""
    kind = source.index.get("_class_name")
    if kind in ("StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline"):
        return published.SD2 if source.config("unet").get("use_linear_projection") else published.SD1
    for layout in (published.SDXL, published.SD3, published.FLUX_DEV, published.FLUX_KONTEXT):
        if kind == layout.pipeline:
            return layout
    family = family_of(source)
    models = filter(source.has, (family.denoiser, *family.tokenizer_of, "vae"))
    configs = {component: source.config(component) for component in (*models, "scheduler")}
    return PublishedLayout(family.title, family.pipelines[0], configs, tokenizers={})


def _heads(width: int) -> int:
    return max(1, width // HEAD_WIDTH)


def _unet(usual: Config, tensors: Tensors) -> Config:
    levels = range(len(usual["block_out_channels"]))
    widths = [tensors[f"input_blocks.{3 * level + 1}.0.out_layers.3.weight"].shape[0] for level in levels]
    sizes = {
        "block_out_channels": widths,
        "in_channels": tensors["input_blocks.0.0.weight"].shape[1],
        "cross_attention_dim": tensors[FIRST_CONTEXT].shape[1],
    }
    if isinstance(usual["attention_head_dim"], list):
        sizes["attention_head_dim"] = [_heads(width) for width in widths]
    if "projection_class_embeddings_input_dim" in usual:
        sizes["projection_class_embeddings_input_dim"] = tensors["label_emb.0.0.weight"].shape[1]
    return sizes


def _sd3(usual: Config, tensors: Tensors) -> Config:
    width, text_width = tensors["context_embedder.weight"].shape
    layers = count_blocks("joint_blocks.", tensors)
    norm = tensors.get("joint_blocks.0.x_block.attn.ln_q.weight")
    heads = width // norm.shape[0] if norm else _heads(width)
    return {
        "num_layers": layers,
        "num_attention_heads": heads,
        "attention_head_dim": width // heads,
        "caption_projection_dim": width,
        "joint_attention_dim": text_width,
        "pooled_projection_dim": tensors["y_embedder.mlp.0.weight"].shape[1],
        "in_channels": tensors["x_embedder.proj.weight"].shape[1],
        "pos_embed_max_size": math.isqrt(tensors["pos_embed"].shape[1]),
        "qk_norm": "rms_norm" if norm else None,
        "dual_attention_layers": [n for n in range(layers) if f"joint_blocks.{n}.x_block.attn2.qkv.weight" in tensors],
    }


def _flux(usual: Config, tensors: Tensors) -> Config:
    width, text_width = tensors["txt_in.weight"].shape
    return {
        "num_layers": count_blocks("double_blocks.", tensors),
        "num_single_layers": count_blocks("single_blocks.", tensors),
        "num_attention_heads": max(1, width // usual["attention_head_dim"]),
        "joint_attention_dim": text_width,
        "pooled_projection_dim": tensors["vector_in.in_layer.weight"].shape[1],
        "in_channels": tensors["img_in.weight"].shape[1],
    }


def _vae(usual: Config, tensors: Tensors) -> Config:
    levels = range(len(usual["block_out_channels"]))
    return {"block_out_channels": [tensors[f"encoder.down_blocks.{n}.resnets.0.conv2.weight"].shape[0] for n in levels]}


def _clip(usual: Config, tensors: Tensors) -> Config:
    words, width = tensors["text_model.embeddings.token_embedding.weight"].shape
    is_projected = usual["architectures"] == published.PROJECTED["architectures"]
    projection = tensors.get("text_projection.weight") if is_projected else None
    return {
        "vocab_size": words,
        "hidden_size": width,
        "num_attention_heads": _heads(width),
        "intermediate_size": tensors["text_model.encoder.layers.0.mlp.fc1.weight"].shape[0],
        "projection_dim": projection.shape[0] if projection else width,
        "max_position_embeddings": tensors["text_model.embeddings.position_embedding.weight"].shape[0],
    }


def _t5(usual: Config, tensors: Tensors) -> Config:
    words, width = (tensors.get("shared.weight") or tensors["encoder.embed_tokens.weight"]).shape
    heads = tensors["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"].shape[1]
    return {
        "vocab_size": words,
        "d_model": width,
        "num_heads": heads,
        "d_kv": tensors["encoder.block.0.layer.0.SelfAttention.q.weight"].shape[0] // heads,
        "d_ff": tensors["encoder.block.0.layer.1.DenseReluDense.wo.weight"].shape[1],
    }


SIZES: dict[str, Callable[[Config, Tensors], Config]] = {
    "UNet2DConditionModel": _unet,
    "SD3Transformer2DModel": _sd3,
    "FluxTransformer2DModel": _flux,
    "AutoencoderKL": _vae,
    "clip_text_model": _clip,
    "t5": _t5,
}


def fitted(usual: Config, tensors: Tensors, origin: str) -> Config:
    """Gives a published config, with the sizes that the tensors have."""
    try:
        return usual | SIZES[usual.get("_class_name") or usual["model_type"]](usual, tensors)
    except KeyError as error:
        raise UserError(
            f"{origin} has not the layout of the published model: it lacks {error.args[0]}. "
            "Set model.base_config to a pipeline of its layout."
        ) from error
