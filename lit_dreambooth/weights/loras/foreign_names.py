"""What a key in another program's LoRA file means: which of the base's layers, and which part of its LoRA.

A key is a stem and a suffix. kohya writes a stem's dots as underscores, which cannot be undone, so stems are
compared in that form.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from lit_dreambooth.families.contract import Family
from lit_dreambooth.weights.components import stored_name
from lit_dreambooth.weights.loras.layers import DOWN, MAGNITUDE, UP, Layer

ALPHA = "alpha"

# peft may leave the adapter's name after lora_A. A bare `down` or `_lora.down` is XLabs' or diffusers' of 2023.
SUFFIXES = {
    DOWN: r"\.lora_A(\.\w+)?\.weight|(\.lora_|[._]lora\.|\.lora_linear_layer\.|\.)down\.weight",
    UP: r"\.lora_B(\.\w+)?\.weight|(\.lora_|[._]lora\.|\.lora_linear_layer\.|\.)up\.weight",
    MAGNITUDE: r"\.(lora_magnitude_vector(\.\w+)?|dora_scale|magnitude)(\.weight)?",
    ALPHA: r"\.alpha",
}
RESPELLINGS = (
    # peft's wrapper around a model.
    (r"(^|\.)base_model\.model\.", r"\1"),
    # XLabs. The keys of its single blocks have lost their `_lora` to the suffix.
    (r"processor\.(qkv|proj)_lora1$", r"img_attn.\1"),
    (r"processor\.(qkv|proj)_lora2$", r"txt_attn.\1"),
    (r"processor\.qkv$", "linear1_qkv"),
    (r"processor\.proj$", "linear2"),
    # diffusers of 2023 kept a LoRA in an attention's processor, and called CLIP's projections as a UNet's.
    (r"self_attn\.to_(q|k|v|out)$", r"self_attn.\1_proj"),
    (r"\.processor\.", "."),
    (r"\.to_out$", ".to_out.0"),
)
DENOISER_PREFIXES: tuple[str, ...] = (
    *("", "unet.", "transformer.", "diffusion_model."),
    *("lora_unet.", "lora_transformer.", "lycoris."),
)
ORIGINAL_PREFIXES = ("", "diffusion_model.", "model.diffusion_model.", "transformer.", "lora_unet.")
TEXT_PREFIXES = {
    "text_encoder": (
        "",
        "lora_te.",
        "lora_te1.",
        "text_encoders.clip_l.transformer.",
        "text_encoders.clip_h.transformer.",
    ),
    "text_encoder_2": ("lora_te2.", "text_encoders.clip_g.transformer."),
}


@dataclass(frozen=True)
class Target:
    """The layers whose outputs one layer of a file joins, in order."""

    layers: tuple[Layer, ...]
    swapped: bool = False
    """Whether the file has the two halves of the outputs the other way round."""


def split_key(key: str) -> tuple[str, str] | None:
    """A key's stem and part, or None if it is no part of a LoRA."""
    for part, suffix in SUFFIXES.items():
        found = re.fullmatch(rf"(.+?)(?:{suffix})", key)
        if found:
            stem = found[1]
            for old, new in RESPELLINGS:
                stem = re.sub(old, new, stem)
            return stem.replace(".", "_"), part
    return None


def _original_layers(family: Family, layers: set[Layer]) -> Iterator[tuple[str, Target]]:
    """Gives the denoiser's layers as the original model has them."""
    original = family.original_format
    if original is None:
        return
    for name, paths in original.original_layers({layer.path for layer in layers}).items():
        joined = tuple(Layer(family.denoiser, path) for path in paths)
        yield name, Target(joined, swapped=original.is_swapped(paths[0]))


def targets_by_stem(family: Family, layers: Iterable[Layer]) -> dict[str, Target]:
    """Every stem that one of the programs gives to one of these layers."""
    targets = {}
    in_denoiser = set()
    for layer in layers:
        if layer.component == family.denoiser:
            in_denoiser.add(layer)
            prefixes = DENOISER_PREFIXES
        else:
            prefixes = TEXT_PREFIXES.get(layer.component, ())
        for prefix in (f"{layer.component}.", *prefixes):
            for path in (layer.path, stored_name(layer.component, layer.path)):
                targets[prefix + path] = Target((layer,))
                if path.endswith(".to_out"):  # FLUX.2 has a layer of this name, which `split_key` respells.
                    targets[f"{prefix}{path}.0"] = Target((layer,))
    for name, target in _original_layers(family, in_denoiser):
        for prefix in ORIGINAL_PREFIXES:
            targets[prefix + name] = target
    return {stem.replace(".", "_"): target for stem, target in targets.items()}
