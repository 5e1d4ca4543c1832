"""A base's models, built empty and filled one tensor at a time, so that a strategy can shard them in between."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.blocks import find_blocks
from lit_dreambooth.families.contract import Family
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.classes import library_class, without_code

TRAINING_STATE = ("loss.", "model_ema.")
"""Files may hold these beside a model's weights."""


def _check_blocks(family: Family, denoiser: nn.Module) -> None:
    """A wrong name would turn off compiling, quantizing and sharding in silence."""
    if not find_blocks(denoiser, family.repeated_blocks):
        classes = {type(module).__name__ for module in denoiser.modules()}
        raise UserError(
            f"{type(family).__name__}.repeated_blocks is {family.repeated_blocks}, but the {family.denoiser} of "
            f"model.base has no such module. Name its blocks, out of: {', '.join(sorted(classes))}."
        )


def _is_transformers(family: Family, component: str) -> bool:
    return bool(family.source.index[component][0] == "transformers")


def _construct(family: Family, component: str) -> nn.Module:
    kind = library_class(family.source, component, nn.Module)
    config = without_code(family.configs[component])
    if _is_transformers(family, component):
        return kind(kind.config_class.from_dict(config))
    return kind.from_config(config)


def with_computed_buffers(family: Family, component: str) -> nn.Module:
    """Gives the whole model as its library builds it, with its parameters on the meta device."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        return _construct(family, component)


def _computes_tensors(model: nn.Module) -> bool:
    """Says whether its constructor makes a tensor that no file holds, such as rotary frequencies."""
    stored = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    # Walking each module's dozen empty tables of hooks would take longer than building it.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    held = [
        value for value in attributes if isinstance(value, Tensor) or (isinstance(value, dict | list | tuple) and value)
    ]
    return any(isinstance(value, Tensor) and id(value) not in stored for value in tree_leaves(held))


def _untouched_zeros(like: Tensor) -> Tensor:
    """numpy's zeros take no memory until they are written, which torch's do at once."""
    return torch.from_numpy(np.zeros(like.nbytes, np.uint8)).view(like.dtype).view(like.shape)


def _with_blank_buffers(family: Family, component: str) -> nn.Module | None:
    """Builds the model without computing anything. Gives None for one that needs what its constructor computes."""
    from diffusers.models.modeling_utils import no_init_weights

    with torch.device("meta"), no_init_weights():
        model = _construct(family, component)
    if _computes_tensors(model):
        return None
    for name, buffer in list(model.named_buffers()):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, _untouched_zeros(buffer))
    return model


def build_empty(family: Family, component: str) -> nn.Module:
    """Gives the model with its parameters on the meta device. `fill_buffers` gives its stored buffers their values.

    A run builds its network several times, and computing SD 3.5's table of positions would take gigabytes each time.
    """
    # transformers' models all compute a small buffer or two.
    model = None if _is_transformers(family, component) else _with_blank_buffers(family, component)
    if model is None:
        model = with_computed_buffers(family, component)
    if component in family.text_encoders:
        family.text.adapt(component, model)
        model = family.text.part_that_runs(component, model)
    if component == family.denoiser:
        _check_blocks(family, model)
        family.adapt_denoiser(model)
    return model.requires_grad_(False).eval()


def stored_name(component: str, name: str) -> str:
    """Gives a parameter's or module's name in files, which keep CLIP's `text_model.` level of transformers 4."""
    if component.startswith("text_encoder") and name.startswith(("embeddings.", "encoder.layers.", "final_layer_norm")):
        return f"text_model.{name}"
    return name


def _stored(family: Family, component: str) -> dict[str, Lazy]:
    """Gives the base's tensors, by the names that today's files have."""
    stored = {stored_name(component, name): lazy for name, lazy in family.weights(component).items()}
    if component == "vae":
        return family.vae.renamed(stored)
    return family.text.renamed(component, stored) if component in family.text_encoders else stored


def _misfit(family: Family, component: str, problem: str) -> UserError:
    return UserError(
        f"{family.source.origin(component)}: the weights of its {component} do not fit their config: {problem}. Use "
        f"files that were made for {family.name}; for a model with other blocks, set model.base_config to its pipeline."
    )


def _without_unit_axes(shape: Sequence[int]) -> list[int]:
    """A linear layer may be stored as a 1 x 1 kernel."""
    return [size for size in shape if size != 1]


def base_weights(family: Family, component: str, shapes: Mapping[str, torch.Size]) -> dict[str, Lazy]:
    """Gives the base's value for each of the named parameters."""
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
    if component in family.text_encoders:
        return family.text.is_never_read(component, name)
    return name.startswith(TRAINING_STATE)


def whole_weights(family: Family, component: str, shapes: Mapping[str, torch.Size]) -> dict[str, Lazy]:
    """Gives `base_weights` for all of a model's tensors. A stored one that has no place in it is an error."""
    weights = base_weights(family, component, shapes)
    unread = set(_stored(family, component)) - {stored_name(component, name) for name in shapes}
    left_over = sorted(name for name in unread if not _is_never_read(family, component, name))
    if left_over:
        raise _misfit(family, component, f"it has no place for {len(left_over)} tensors, such as {left_over[0]}")
    return weights


def checked_weights(family: Family, component: str) -> dict[str, Lazy]:
    """Gives all of a component's stored tensors, by its model's names. Only the files' headers are read."""
    with torch.device("meta"):
        model = build_empty(family, component)
    return whole_weights(family, component, shapes_of(model) | stored_buffers(model))


def exported_weights(family: Family, component: str) -> dict[str, Lazy]:
    """Gives the same for an exported pipeline, which also keeps what never runs of a text encoder."""
    weights = checked_weights(family, component)
    if component not in family.text_encoders:
        return weights
    with torch.device("meta"):
        whole = _construct(family, component)
    return family.text.exported(component, whole, family.weights(component)) or weights


def shapes_of(model: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def stored_buffers(model: nn.Module) -> dict[str, torch.Size]:
    """Gives the shapes of the buffers that files hold, such as a table of positions or a VAE's statistics."""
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


def cast(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Casts all that files hold. Computed buffers keep their type, since rotary frequencies need fp32."""
    stored = stored_buffers(model)
    computed = {name: buffer for name, buffer in model.named_buffers() if name not in stored}
    nn.Module.to(model, dtype)
    for name, buffer in computed.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer)
    return model


def empty_frozen(family: Family, component: str, dtype: torch.dtype) -> tuple[nn.Module, dict[str, Lazy]]:
    """Gives the model with its buffers filled, and the weights of its parameters."""
    model = cast(build_empty(family, component), dtype)
    weights = whole_weights(family, component, shapes_of(model) | stored_buffers(model))
    fill_buffers(model, weights)
    return model, {name: weights[name] for name in shapes_of(model)}


def load_frozen(family: Family, component: str, dtype: torch.dtype, device: torch.device) -> nn.Module:
    model, weights = empty_frozen(family, component, dtype)
    fill(model, weights, device)
    return model.to(device)
