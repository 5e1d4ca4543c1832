"""The models that lie in a file, a folder or a hub repository, found by the names of their tensors."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import shipped
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights import gguf_file, original_names, scaled
from lit_dreambooth.weights.source import KINDS, ModelSource, file_digest, read_weights

Kind = Literal["denoiser", "vae", "clip", "t5", "language model"]
Tensors = dict[str, Lazy]

PICKLES = (".ckpt", ".pt", ".pth", ".bin")
DENOISER_PREFIXES = (original_names.UNET, "diffusion_model.", "net.", "")
DENOISER_BLOCKS = (
    *("output_blocks.", "joint_blocks.", "double_blocks.", "up_blocks.", "transformer_blocks."),
    *("noise_refiner.", "txtfusion.", "txt_mode_blocks.", "llm_adapter."),
)
VAE_PREFIXES = (original_names.VAE, "vae.", "")
# A text encoder lies under many prefixes, so it is found by the end of one tensor's name.
CLIP_ENDING = "embeddings.token_embedding.weight"
OPEN_CLIP_ENDING = "token_embedding.weight"
T5_ENDING = "encoder.block.0.layer.0.SelfAttention.q.weight"
LANGUAGE_MODEL_ENDING = "layers.0.self_attn.o_proj.weight"
TEXT_KINDS = ("clip", "t5", "language model")
MODEL_TYPES: dict[str, Kind] = {"clip": "clip", "clip_text_model": "clip", "t5": "t5"}


@dataclass(frozen=True)
class ModelPart:
    """One model. Its weights have diffusers' or transformers' names, but a denoiser's are as they were stored."""

    kind: Kind
    origin: str
    """The key and the place that it comes from, to begin a message with."""
    weights: Callable[[], Tensors]
    digests: Callable[[], list[str]]
    config: dict[str, Any] | None = None
    """A file has none."""
    is_local: bool = True


def is_file(location: str) -> bool:
    return location.lower().endswith((".safetensors", ".sft", ".gguf", *PICKLES))


def read_file(location: str, key: str) -> tuple[Tensors, dict[str, str]]:
    """A file's weights and metadata."""
    path = Path(shipped.resolve(location))
    if path.suffix.lower() in PICKLES:
        raise UserError(f"{key}: {location} is a pickle, which can run code. Use the model's .safetensors file.")
    if not path.is_file():
        raise UserError(f"{key}: the file {location} does not exist. Give {KINDS}.")
    if path.suffix.lower() == ".gguf":
        return gguf_file.read(path, f"{key}: {location}"), {}
    tensors, metadata = read_weights(path)
    return scaled.widened(tensors, metadata, f"{key}: {location}"), metadata


def _is_denoiser(tensors: Tensors) -> bool:
    is_lora = any("lora" in name or "lokr" in name for name in tensors)
    return not is_lora and any(name.startswith(DENOISER_BLOCKS) for name in tensors)


def _prefixes(tensors: Tensors) -> dict[str, Kind]:
    """The prefix of each model in the file, with CLIP-L before CLIP-G."""
    found: dict[str, Kind] = {}
    for prefix in DENOISER_PREFIXES:
        if _is_denoiser(original_names.under(prefix, tensors)):
            found[prefix] = "denoiser"
            break
    for prefix in VAE_PREFIXES:
        if f"{prefix}decoder.conv_in.weight" in tensors or f"{prefix}decoder.head.0.gamma" in tensors:
            found[prefix] = "vae"
            break
    for name in sorted(tensors, key=lambda name: ("clip_g" in name, name)):
        if name.endswith(CLIP_ENDING):
            found[name.removesuffix(CLIP_ENDING).removesuffix("text_model.")] = "clip"
        elif name.endswith(OPEN_CLIP_ENDING):
            found[name.removesuffix(OPEN_CLIP_ENDING)] = "clip"
        elif name.endswith(T5_ENDING):
            found[name.removesuffix(T5_ENDING)] = "t5"
        elif name.endswith(LANGUAGE_MODEL_ENDING):
            found[re.sub(r"((language_)?model\.)*$", "", name.removesuffix(LANGUAGE_MODEL_ENDING))] = "language model"
    return found


def split(tensors: Mapping[str, Lazy]) -> list[tuple[Kind, Tensors]]:
    """The models in a file. What lies under none of their prefixes, such as a stored EMA, belongs to no model."""
    tensors = dict(tensors)
    prefixes = _prefixes(tensors)
    models = []
    for prefix, kind in prefixes.items():
        inner = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
        own = original_names.under(prefix, {name: lazy for name, lazy in tensors.items() if not name.startswith(inner)})
        if kind == "vae":
            own = original_names.vae_from_original(own)
        elif kind == "clip":
            own = original_names.clip_from_original(own)
        models.append((kind, own))
    return models


def _file_part(kind: Kind, location: str, key: str, weights: Tensors) -> ModelPart:
    def digests() -> list[str]:
        return [file_digest(Path(shipped.resolve(location)))]

    return ModelPart(kind, f"{key}: {location}", weights.copy, digests)


def in_file(location: str, key: str, tensors: Tensors) -> list[ModelPart]:
    return [_file_part(kind, location, key, weights) for kind, weights in split(tensors)]


def denoiser_in(location: str, key: str, tensors: Tensors) -> ModelPart:
    """Gives a file's denoiser without knowing its blocks: all that lies under a denoiser's prefix, or else all."""
    inside = (original_names.under(prefix, tensors) for prefix in DENOISER_PREFIXES)
    return _file_part("denoiser", location, key, next(filter(None, inside), {}))


def kind_of(config: Mapping[str, Any]) -> Kind | None:
    """Says which kind of VAE or text encoder a config is for."""
    if config.get("_class_name", "").startswith("AutoencoderKL"):
        return "vae"
    if config.get("model_type") in MODEL_TYPES:
        return MODEL_TYPES[config["model_type"]]
    return "language model" if "num_key_value_heads" in config.get("text_config", config) else None


def _in_subfolder(source: ModelSource, component: str) -> ModelPart | None:
    config = source.config(component)
    kind = kind_of(config)
    if kind is None:
        return None
    if config.get("model_type") == "clip":  # A whole CLIP, of which only the text half is read.
        shared = {key: config[key] for key in ("projection_dim",) if key in config}
        config = config.get("text_config", {}) | (config.get("text_config_dict") or {}) | shared
        config["model_type"] = "clip_text_model"

    def digests() -> list[str]:
        return [file_digest(path) for path in source.weight_files(component)]

    weights = partial(source.weights, component)
    return ModelPart(kind, source.origin(component), weights, digests, config, source.is_local(component))


def at(location: str, key: str) -> list[ModelPart]:
    """The VAEs and text encoders of a file, of one model's folder or of a pipeline. Downloads no weights."""
    if is_file(location):
        return in_file(location, key, read_file(location, key)[0])
    source = ModelSource(location, key)
    components = [""]
    if source.is_pipeline:
        components = [name for name in source.index if name.startswith(("vae", "text_encoder")) and source.has(name)]
    return [part for component in sorted(components) if (part := _in_subfolder(source, component))]
