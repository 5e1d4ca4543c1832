"""The classes that a base's model_index.json names. A base may be a stranger's, so its files never choose code."""

from importlib import import_module
from inspect import isclass
from typing import Any

from lit_dreambooth.errors import UserError
from lit_dreambooth.weights.source import ModelSource

KERNEL_KEYS = ("attn_implementation", "experts_implementation")
"""With such a key in a config, transformers would download the kernel that it names, and run it."""


def library_class(source: ModelSource, component: str, base_class: type) -> Any:
    """Gives a component's class, from transformers or diffusers alone. Their `Auto` classes can load other code."""
    if not source.has(component):
        raise source.lacks(f"an entry for {component} in its model_index.json")
    library_name, class_name = source.index[component][:2]
    library = import_module("transformers" if library_name == "transformers" else "diffusers")
    found = getattr(library, class_name, None)
    if not (isclass(found) and issubclass(found, base_class)):
        raise UserError(
            f"{source.key}: the {component} of {source.name} is a {class_name}, but {library.__name__} "
            f"{library.__version__} has no such {base_class.__name__}. Code that comes with a model is never run. "
            f"For a newer model, run: pip install --upgrade {library.__name__}"
        )
    return found


def without_code(config: dict[str, Any]) -> dict[str, Any]:
    """Gives a config without the keys that name a kernel, at any depth."""
    return {
        key: without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not any(mark in key for mark in KERNEL_KEYS)
    }
