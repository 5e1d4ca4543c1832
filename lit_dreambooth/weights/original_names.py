"""The names that weights have in single files (LDM, OpenCLIP), beside diffusers' names.

diffusers converts only one way, and only with the whole file in memory.
"""

import itertools
import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from lit_dreambooth.errors import UserError
from lit_dreambooth.storage.tensorfile import Lazy

UNET = "model.diffusion_model."
VAE = "first_stage_model."
SD1_TEXT = "cond_stage_model.transformer."
SD2_TEXT = "cond_stage_model.model."
SDXL_TEXT = "conditioner.embedders.0.transformer."
SDXL_TEXT_2 = "conditioner.embedders.1.model."

Pairs = list[tuple[str, str]]
"""(diffusers' prefix, the original prefix). The first that matches holds."""

UNET_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
VAE_ATTENTION = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"}
OPEN_CLIP_LAYER = {
    "layer_norm1": "ln_1",
    "layer_norm2": "ln_2",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc2": "mlp.c_proj",
    "self_attn.out_proj": "attn.out_proj",
}


def _inside(ours: str, theirs: str, parts: Mapping[str, str]) -> Pairs:
    return [(f"{ours}.{our_part}", f"{theirs}.{their_part}") for our_part, their_part in parts.items()]


def unet_pairs(config: Mapping[str, Any]) -> Pairs:
    pairs = [
        ("conv_in", "input_blocks.0.0"),
        ("conv_norm_out", "out.0"),
        ("conv_out", "out.2"),
        *_inside("time_embedding", "time_embed", {"linear_1": "0", "linear_2": "2"}),
        *_inside("add_embedding", "label_emb.0", {"linear_1": "0", "linear_2": "2"}),
        *_inside("mid_block.resnets.0", "middle_block.0", UNET_RESNET),
        ("mid_block.attentions.0", "middle_block.1"),
        *_inside("mid_block.resnets.1", "middle_block.2", UNET_RESNET),
    ]
    stride = config["layers_per_block"] + 1
    for level, up_type in enumerate(config["up_block_types"]):
        down = f"down_blocks.{level}"
        up = f"up_blocks.{level}"
        for layer in range(stride):
            place = stride * level + layer
            if layer < stride - 1:
                pairs += _inside(f"{down}.resnets.{layer}", f"input_blocks.{place + 1}.0", UNET_RESNET)
                pairs.append((f"{down}.attentions.{layer}", f"input_blocks.{place + 1}.1"))
            pairs += _inside(f"{up}.resnets.{layer}", f"output_blocks.{place}.0", UNET_RESNET)
            pairs.append((f"{up}.attentions.{layer}", f"output_blocks.{place}.1"))
        last = stride * level + stride - 1
        pairs.append((f"{down}.downsamplers.0.conv", f"input_blocks.{last + 1}.0.op"))
        # It goes first: in a block with no attention, it has the place that an attention would have.
        pairs.insert(0, (f"{up}.upsamplers.0.conv", f"output_blocks.{last}.{2 if 'Attn' in up_type else 1}.conv"))
    return pairs


def vae_pairs(config: Mapping[str, Any]) -> Pairs:
    blocks = []
    pairs = [(name, name) for name in ("quant_conv", "post_quant_conv")]
    for half in ("encoder", "decoder"):
        pairs += _inside(half, half, {"conv_in": "conv_in", "conv_out": "conv_out", "conv_norm_out": "norm_out"})
        pairs += _inside(f"{half}.mid_block.attentions.0", f"{half}.mid.attn_1", VAE_ATTENTION)
        blocks += [(f"{half}.mid_block.resnets.{n}", f"{half}.mid.block_{n + 1}") for n in (0, 1)]
    levels = len(config["block_out_channels"])
    for level in range(levels):
        down = f"encoder.down_blocks.{level}", f"encoder.down.{level}"
        up = f"decoder.up_blocks.{level}", f"decoder.up.{levels - 1 - level}"
        pairs += _inside(*down, {"downsamplers.0": "downsample"}) + _inside(*up, {"upsamplers.0": "upsample"})
        layers = {f"resnets.{n}": f"block.{n}" for n in range(config.get("layers_per_block", 1) + 1)}
        blocks += _inside(*down, layers) + _inside(*up, layers)
    return pairs + [(f"{ours}.conv_shortcut", f"{theirs}.nin_shortcut") for ours, theirs in blocks] + blocks


def open_clip_pairs(config: Mapping[str, Any]) -> Pairs:
    pairs = [
        ("text_model.embeddings.token_embedding", "token_embedding"),
        ("text_model.embeddings.position_embedding.weight", "positional_embedding"),
        ("text_model.final_layer_norm", "ln_final"),
    ]
    for layer in range(config["num_hidden_layers"]):
        pairs += _inside(f"text_model.encoder.layers.{layer}", f"transformer.resblocks.{layer}", OPEN_CLIP_LAYER)
    return pairs


def rename(name: str, pairs: Pairs) -> str | None:
    for old, new in pairs:
        if name == old or name.startswith(old + "."):
            return new + name.removeprefix(old)
    return None


def under(prefix: str, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    return {name.removeprefix(prefix): lazy for name, lazy in tensors.items() if name.startswith(prefix)}


def count_blocks(prefix: str, tensors: Mapping[str, Lazy]) -> int:
    """How many numbered blocks lie under the prefix."""
    return len({name.partition(".")[0] for name in under(prefix, tensors)})


def _renamed_back(tensors: Mapping[str, Lazy], pairs: Pairs) -> dict[str, Lazy]:
    """A tensor that has no other name keeps its own, so that it is noticed as left over."""
    back = [(theirs, ours) for ours, theirs in pairs]
    return {rename(name, back) or name: lazy for name, lazy in tensors.items()}


def unet_from_original(config: Mapping[str, Any], tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    return _renamed_back(tensors, unet_pairs(config))


def vae_from_original(tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Its attention keeps the axes of its 1 x 1 kernels."""
    if "decoder.head.0.gamma" in tensors:  # Qwen-Image's VAE is Wan's, and this converter only renames.
        from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

        return dict(convert_wan_vae_to_diffusers(dict(tensors)))
    if "decoder.norm_out.gamma" in tensors:  # It is that VAE in diffusers' names.
        return dict(tensors)
    layout = {
        "block_out_channels": range(count_blocks("encoder.down.", tensors)),
        "layers_per_block": count_blocks("encoder.down.0.block.", tensors),
    }
    inside_halves = [("quant_conv", "encoder.quant_conv"), ("post_quant_conv", "decoder.post_quant_conv")]  # FLUX.2
    return _renamed_back(tensors, vae_pairs(layout) + inside_halves)


def _third(whole: Lazy, number: int) -> Lazy:
    return Lazy((whole.shape[0] // 3, *whole.shape[1:]), whole.dtype, lambda: whole.load().chunk(3)[number].clone())


def clip_from_original(tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """From OpenCLIP's names, or from transformers' with or without their `text_model.` level."""
    pairs = open_clip_pairs({"num_hidden_layers": count_blocks("transformer.resblocks.", tensors)})
    pairs += [(f"text_model.{name}", name) for name in ("embeddings", "encoder", "final_layer_norm")]
    weights = {}
    for name, lazy in _renamed_back(tensors, pairs).items():
        if joined := re.fullmatch(r"transformer\.resblocks\.(\d+)\.attn\.in_proj_(weight|bias)", name):
            for number, part in enumerate("qkv"):
                ours = f"text_model.encoder.layers.{joined[1]}.self_attn.{part}_proj.{joined[2]}"
                weights[ours] = _third(lazy, number)
        elif name == "text_projection":  # OpenCLIP multiplies by it from the right. `.weight` is a linear layer's.
            transposed = Lazy(lazy.shape[::-1], lazy.dtype, partial(lambda matrix: matrix.load().T, lazy))
            weights["text_projection.weight"] = transposed
        else:
            weights.setdefault(name, lazy)
    return weights


def _to_open_clip(weights: Mapping[str, Lazy], config: Mapping[str, Any], skips_last: bool) -> dict[str, Lazy]:
    pairs = open_clip_pairs(config)
    layers = config["num_hidden_layers"]
    tensors = {theirs: lazy for name, lazy in weights.items() if (theirs := rename(name, pairs))}
    for layer, kind in itertools.product(range(layers), ("weight", "bias")):
        thirds = [weights[f"text_model.encoder.layers.{layer}.self_attn.{part}_proj.{kind}"] for part in "qkv"]
        joined = partial(lambda parts: torch.cat([part.load() for part in parts]), thirds)
        shape = (3 * thirds[0].shape[0], *thirds[0].shape[1:])
        tensors[f"transformer.resblocks.{layer}.attn.in_proj_{kind}"] = Lazy(shape, thirds[0].dtype, joined)
    if skips_last and layers == 23:  # Loaders build SD 2's 24th layer, and never run it.
        last = under("transformer.resblocks.22.", tensors)
        tensors |= {f"transformer.resblocks.23.{name}": lazy for name, lazy in last.items()}
    dtype = tensors["ln_final.weight"].dtype
    projection = weights.get("text_projection.weight") or Lazy.of(torch.eye(config["hidden_size"], dtype=dtype))
    tensors["text_projection"] = Lazy(projection.shape[::-1], dtype, lambda: projection.load().T)
    return tensors | {"logit_scale": Lazy.of(torch.tensor(math.log(100), dtype=dtype))}


def to_original(prefix: str, config: Mapping[str, Any], weights: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """A component's weights as a single file holds them under that prefix."""
    tensors = dict(weights)
    if prefix in (SD2_TEXT, SDXL_TEXT_2):
        tensors = _to_open_clip(weights, config, skips_last=prefix == SD2_TEXT)
    elif prefix in (UNET, VAE):
        pairs = unet_pairs(config) if prefix == UNET else vae_pairs(config)
        if nameless := [name for name in weights if not rename(name, pairs)]:
            raise UserError(f"A single file has no place for this model's {nameless[0]}. Use --format diffusers.")
        tensors = {str(rename(name, pairs)): lazy for name, lazy in weights.items()}
    for name, lazy in tensors.items():
        if prefix == VAE and ".attn_1." in name and len(lazy.shape) == 2:
            tensors[name] = Lazy(
                (*lazy.shape, 1, 1), lazy.dtype, partial(lambda flat: flat.load()[..., None, None], lazy)
            )
    return {prefix + name: lazy for name, lazy in tensors.items()}
