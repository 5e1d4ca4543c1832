"""A base's models, built empty and filled one tensor at a time, so that a strategy can shard them in between."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import nn

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.contract import Family
from lit_dreambooth.tensorfile import Lazy

# The VAEs published with SD 1.x and 2.x use the names on the right.
OLD_ATTENTION_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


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


def base_weights(family: Family, component: str, shapes: Mapping[str, torch.Size]) -> dict[str, Lazy]:
    """The base's value for each of the named parameters."""
    stored = {stored_name(component, name): lazy for name, lazy in family.source.weights(component).items()}
    weights = {}
    for name, shape in shapes.items():
        key = stored_name(component, name)
        for new, old in OLD_ATTENTION_NAMES.items():
            if key not in stored:
                key = key.replace(f".{new}.", f".{old}.")
        lazy = stored.get(key)
        if lazy is None or math.prod(lazy.shape) != shape.numel():
            found = "is missing" if lazy is None else f"has the shape {lazy.shape}, not {tuple(shape)}"
            raise UserError(
                f"model.base: the weights of its {component} do not fit its config: {name} {found}. "
                "Download the model again; for a single file, set model.base_config to a pipeline of the same kind."
            )
        reshaped = partial(lambda whole, to: whole.load().reshape(to).contiguous(), lazy, shape)
        weights[name] = Lazy(tuple(shape), lazy.dtype, reshaped)
    return weights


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


def load_frozen(family: Family, component: str, dtype: torch.dtype, device: torch.device) -> nn.Module:
    model = nn.Module.to(build_empty(family, component), dtype)
    fill(model, base_weights(family, component, shapes_of(model)), device)
    return model.to(device)
