"""A diffusers pipeline: the base, with the trained weights in place of its own."""

import json
import logging
import shutil
from collections.abc import Collection, Mapping
from typing import Any

import torch

from lit_dreambooth.families.contract import Family
from lit_dreambooth.run import Run
from lit_dreambooth.storage import tensorfile
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.components import exported_weights, stored_name
from lit_dreambooth.weights.hub import Unreachable
from lit_dreambooth.weights.single_file import SingleFile
from lit_dreambooth.weights.source import INDEX, MODULAR_INDEX, Lacking, is_modular

log = logging.getLogger(__name__)

CHECKER = {"safety_checker": "config.json", "feature_extractor": "preprocessor_config.json"}


def component_weights(family: Family, component: str, trained: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """By their names in files. A component that was trained is fp32 throughout."""
    weights = exported_weights(family, component)
    changed = {name: lazy for name in weights if (lazy := trained.get(f"{component}.{name}"))}
    if changed:
        weights = {name: changed.get(name, lazy).to(torch.float32) for name, lazy in weights.items()}
    return {stored_name(component, name): lazy for name, lazy in weights.items()}


def _write_json(run: Run, relative: str, config: Mapping[str, Any]) -> None:
    public = {key: value for key, value in config.items() if key != "_name_or_path"}
    run.write(relative, json.dumps(public, indent=2).encode())


def copied_files(family: Family) -> dict[str, list[Any]]:
    """The tokenizers, and the base's safety checker where it has one."""
    source = family.source
    spare = filter(source.has, family.spare_tokenizers)
    files = {name: source.tokenizer_files(name) for name in (*family.text_encoders.values(), *spare)}
    if isinstance(source, SingleFile) or not all(map(source.has, CHECKER)):
        return files
    try:
        checker = {name: [source.need(f"{name}/{file}")] for name, file in CHECKER.items()}
        checker["safety_checker"] += source.weight_files("safety_checker")
    except (Lacking, Unreachable):
        log.warning(f"The files of the safety checker of {source.name} are not here, so the pipeline has none.")
        return files
    return files | checker


def _index(family: Family, present: Collection[str]) -> tuple[str, dict[str, Any]]:
    """Gives the name and the content of the index of a pipeline that holds those components."""
    own = {"_class_name": family.exported_pipeline, "scheduler": ["diffusers", type(family.scheduler()).__name__]}
    index = family.source.index | own
    if is_modular(index):  # It says where each component lies. The others, such as a prompt upsampler, stay there.
        classes = {name: index[name][:2] for name in (*present, "scheduler")}
        here = {name: [*kind, {"type_hint": kind, "subfolder": name}] for name, kind in classes.items()}
        return MODULAR_INDEX, index | here
    absent = [name for name, value in index.items() if _names_a_class(value) and name not in (*present, "scheduler")]
    index |= {name: [None, None] for name in absent}
    if "requires_safety_checker" in index:
        index["requires_safety_checker"] = "safety_checker" in present
    return INDEX, index


def _names_a_class(value: Any) -> bool:
    """Other lists in an index are settings, such as Krea 2's text layers."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


def write(
    run: Run, folder: str, family: Family, trained: Mapping[str, Lazy], dtype: torch.dtype = torch.float32
) -> None:
    for component in family.models:
        config = dict(family.configs[component])
        from_transformers = family.source.index[component][0] == "transformers"
        if from_transformers:  # transformers loads in the config's type, and diffusers in fp32.
            config = {key: value for key, value in config.items() if key != "torch_dtype"} | {"dtype": "float32"}
            if "text_config" in config:
                config["text_config"] = config["text_config"] | {"dtype": "float32"}
        _write_json(run, f"{folder}/{component}/config.json", config)
        name = "model" if from_transformers else "diffusion_pytorch_model"
        with run.create(f"{folder}/{component}/{name}.safetensors") as file:
            weights = component_weights(family, component, trained)
            tensorfile.write(file, weights if dtype == torch.float32 else {k: v.to(dtype) for k, v in weights.items()})
    _write_json(run, f"{folder}/scheduler/scheduler_config.json", family.scheduler_config)

    copied = copied_files(family)
    for component, paths in copied.items():
        for path in paths:
            with (
                path.open("rb") as original,
                run.create(f"{folder}/{component}/{path.name.replace('.fp16', '')}") as copy,
            ):
                shutil.copyfileobj(original, copy)

    name, index = _index(family, present=[*family.models, *copied])
    _write_json(run, f"{folder}/{name}", index)
