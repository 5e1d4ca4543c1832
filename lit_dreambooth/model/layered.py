"""Loads a frozen text encoder so that it runs a layer at a time, with the same result as a whole one."""

import torch
from torch import nn

from lit_dreambooth.families.contract import Family
from lit_dreambooth.model.transforms.offloading import Offloader, waiting_bytes, waiting_tensors
from lit_dreambooth.weights import components


def layers_of(encoder: nn.Module) -> dict[str, nn.Module]:
    """Gives the members of its largest list of modules, by their paths."""
    lists = [(path, found) for path, found in encoder.named_modules() if isinstance(found, nn.ModuleList)]
    if not lists:
        return {}
    path, layers = max(lists, key=lambda entry: waiting_bytes(entry[1]))
    return {f"{path}.{number}": layer for number, layer in enumerate(layers)}


def load_layered(family: Family, component: str, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """The model must stay on that device."""
    model, weights = components.empty_frozen(family, component, dtype)
    offloader = Offloader()
    for position, (path, layer) in enumerate(layers_of(model).items()):
        matrices = {name: weights.pop(f"{path}.{name}") for name in waiting_tensors(layer)}
        components.fill(layer, matrices, torch.device("cpu"))
        offloader.take(layer, position, device)
    components.fill(model, weights, device)
    model.to(device)
    offloader.place(device)
    return model
