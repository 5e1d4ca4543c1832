"""A base's models, built empty and filled one tensor at a time, so that a strategy can shard them in between."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import nn

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.contract import Family
from lit_dreambooth.storage.tensorfile import Lazy

# The VAEs published with SD 1.x and 2.x use the names on the right.
OLD_ATTENTION_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
T5_TABLE_ALIAS = "encoder.embed_tokens.weight"
# Files may hold these beside a model's weights.
TRAINING_STATE = ("loss.", "model_ema.")
OTHER_HALVES = ("vision_model.", "visual", "decoder.", "lm_head.", "text_projection.", "logit_scale", "logit_bias")
DERIVED = ("position_ids", "attn_mask")


def build_empty(family: Family, component: str) -> nn.Module:
    """The model with its parameters on the meta device, and real buffers."""
    from accelerate import init_empty_weights

    library, class_name = family.source.index[component]
    with init_empty_weights(include_buffers=False):
        if library == "transformers":
            import transformers

            kind = getattr(transformers, class_name)
            model = kind(kind.config_class.from_dict(family.configs[component]))
            if component == family.t5:  # One table under two names, which the meta device would untie.
                model.encoder.embed_tokens = model.shared
        else:
            import diffusers

            model = getattr(diffusers, class_name).from_config(family.configs[component])
    return model.requires_grad_(False).eval()


def stored_name(component: str, name: str) -> str:
    """A parameter's or module's name in files. They keep the `text_model.` level that transformers 5 dropped."""
    if component.startswith("text_encoder") and name.startswith(("embeddings.", "encoder.layers.", "final_layer_norm")):
        return f"text_model.{name}"
    return name


def _stored(family: Family, component: str) -> dict[str, Lazy]:
    """The base's tensors, by the names that today's files have."""
    stored = {}
    for name, lazy in family.weights(component).items():
        if component == "vae":
            for new, old in OLD_ATTENTION_NAMES.items():
                name = name.replace(f".{old}.", f".{new}.")
        stored[stored_name(component, name)] = lazy
    if component == family.t5 and T5_TABLE_ALIAS in stored:
        stored.setdefault("shared.weight", stored.pop(T5_TABLE_ALIAS))
    return stored


def _misfit(family: Family, component: str, problem: str) -> UserError:
    return UserError(
        f"{family.source.origin(component)}: the weights of its {component} do not fit their config: {problem}. Use "
        f"files that were made for {family.name}; for a model with other blocks, set model.base_config to its pipeline."
    )


def _without_unit_axes(shape: Sequence[int]) -> list[int]:
    """A linear layer may be stored as a 1 x 1 kernel."""
    return [size for size in shape if size != 1]


def base_weights(family: Family, component: str, shapes: Mapping[str, torch.Size]) -> dict[str, Lazy]:
    """The base's value for each of the named parameters."""
    stored = _stored(family, component)
    weights = {}
    for name, shape in shapes.items():
        lazy = stored.get(stored_name(component, name))
        if lazy is None:
            raise _misfit(family, component, f"{name} is missing")
        if _without_unit_axes(lazy.shape) != _without_unit_axes(shape):
            raise _misfit(family, component, f"{name} has the shape {lazy.shape}, not {tuple(shape)}")
        reshaped = partial(lambda whole, to: whole.load().reshape(to).contiguous(), lazy, shape)
        weights[name] = Lazy(tuple(shape), lazy.dtype, reshaped)
    return weights


def _is_never_read(family: Family, component: str, name: str) -> bool:
    if component not in family.text_encoders:
        return name.startswith(TRAINING_STATE)
    layer = re.match(r"text_model\.encoder\.layers\.(\d+)\.", name)
    if layer:  # A config may end CLIP early on purpose, as SD 2's does.
        return int(layer[1]) >= family.configs[component]["num_hidden_layers"]
    return name.startswith(OTHER_HALVES) or name.endswith(DERIVED)


def whole_weights(family: Family, component: str, shapes: Mapping[str, torch.Size]) -> dict[str, Lazy]:
    """As `base_weights`, for all of a model's tensors. A stored one that the model has no place for is an error."""
    weights = base_weights(family, component, shapes)
    unread = set(_stored(family, component)) - {stored_name(component, name) for name in shapes}
    left_over = sorted(name for name in unread if not _is_never_read(family, component, name))
    if left_over:
        raise _misfit(family, component, f"it has no place for {len(left_over)} tensors, such as {left_over[0]}")
    return weights


def checked_weights(family: Family, component: str) -> dict[str, Lazy]:
    """All of a component's stored tensors, by its model's names. Only the files' headers are read."""
    with torch.device("meta"):
        model = build_empty(family, component)
    return whole_weights(family, component, shapes_of(model) | stored_buffers(model))


def shapes_of(model: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def stored_buffers(model: nn.Module) -> dict[str, torch.Size]:
    """Such as SD 3's table of positions."""
    stored = model.state_dict().keys()
    return {name: buffer.shape for name, buffer in model.named_buffers() if name in stored}


def fill(model: nn.Module, weights: Mapping[str, Lazy], device: torch.device) -> None:
    """Gives the named empty parameters their values on the device, keeping their types and whether they train."""
    for name, lazy in weights.items():
        owner, _, attribute = name.rpartition(".")
        empty = model.get_parameter(name)
        value = lazy.load().to(device, empty.dtype)
        setattr(model.get_submodule(owner), attribute, nn.Parameter(value, empty.requires_grad))


def fill_buffers(model: nn.Module, weights: Mapping[str, Lazy]) -> None:
    for name in stored_buffers(model):
        model.get_buffer(name).copy_(weights[name].load())


def load_frozen(family: Family, component: str, dtype: torch.dtype, device: torch.device) -> nn.Module:
    model = nn.Module.to(build_empty(family, component), dtype)
    weights = whole_weights(family, component, shapes_of(model) | stored_buffers(model))
    fill(model, {name: weights[name] for name in shapes_of(model)}, device)
    fill_buffers(model, weights)
    return model.to(device)
