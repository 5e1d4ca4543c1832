"""The config that a run saves, and what must be put right in it before it is used again."""

import copy
import json
import logging
import os
import re
from typing import Any

import yaml

from lit_dreambooth.run import Run, checkpoint, config_paths, migrations
from lit_dreambooth.run.names import CONFIG, OTHER_CONFIG, REPORT_PAGE
from lit_dreambooth.storage.secrecy import without_secrets

log = logging.getLogger(__name__)

Values = dict[str, Any]

TITLE_BYTES = 4096
HARMLESS_SETUP = re.compile(
    r"(module|ml|source|\.|(conda|mamba|micromamba) activate|spack load|cd|ulimit|unset) [\w ./~@+-]+"
    r"|export ((NCCL|GLOO|OMP|MKL|CUDA|TORCH|PYTORCH)_\w+|\w*(PATH|HOME|DIR|OFFLINE))=[\w.,:/~$^+-]*"
)
"""A shell line can hold a secret in any form, so only those that are known to set up an environment are saved."""


class _Dumper(yaml.SafeDumper):
    """Quotes text that some reader might take for a number or for null, such as 1e5 or None."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_plain = re.match("[A-Za-z/]", data) and data.isprintable() and data.lower() != "none"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(values: Values) -> bytes:
    return yaml.dump(values, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=2**31).encode()


def _without_slurm_secrets(slurm: Values) -> Values:
    setup = [line for line in slurm["setup"] if line and HARMLESS_SETUP.fullmatch(line)]
    options = {  # sbatch's --export sets variables too.
        name: value for name, value in slurm["options"].items() if name.lstrip("-") != "export" or "=" not in str(value)
    }
    kept = {"setup": setup, "options": options}
    for name, value in kept.items():
        if value != slurm[name]:
            log.info(f"The saved config leaves out what could be a secret in slurm.{name}.")
    return slurm | kept


def for_saving(values: Values) -> Values:
    """Gives a config with absolute paths and no secrets."""
    paths = {key: config_paths.absolute(key, get(values, key)) for key in config_paths.KEYS}
    values = without_secrets(json.loads(json.dumps(updated(values, paths))))
    return {**values, "slurm": _without_slurm_secrets(values["slurm"])}


def read(run: Run) -> Values | None:
    """Gives the run's saved config as it is, or None if that is missing or damaged."""
    try:
        values = yaml.safe_load(run.read_own(run.config_name) or b"")
    except yaml.YAMLError:
        return None
    if not isinstance(values, dict) or "config_version" not in values:
        return None
    return values if all(isinstance(values.get(name), dict) for name in ("model", "data", "trainer")) else None


def get(values: Values, key: str, absent: Any = None) -> Any:
    section, _, name = key.rpartition(".")
    return (values.get(section) or {}).get(name, absent) if section else values.get(name, absent)


def dotted(values: Values) -> Values:
    """Gives the config's values by keys such as model.base."""
    found = dict(values)
    for section, keys in values.items():
        if isinstance(keys, dict):
            found |= {f"{section}.{name}": value for name, value in keys.items()}
    return found


def updated(values: Values, changes: Values) -> Values:
    """Gives a copy of the config in which those dotted keys are set."""
    values = copy.deepcopy(values)
    for key, value in changes.items():
        section, _, name = key.rpartition(".")
        owner = values.setdefault(section, {}) if section else values
        owner[name] = value
    return values


def began_from_lora(saved: checkpoint.Checkpoint) -> bool:
    """If this holds, only the checkpoint can say which layers are adapted."""
    is_inherited = (saved.manifest.get("start_from") or {}).get("has_own_layers")
    return bool(is_inherited or saved.manifest.get("lora_init") or get(read(saved.run) or {}, "model.lora_init"))


def _was_saved_in(folder: str, run: Run) -> bool:
    """Says whether the run was in that folder, or whether the user has since written that name into its config."""
    if run.record.location:
        return run.record.location == folder
    return migrations.may_have_run_in(folder, run.head(REPORT_PAGE, TITLE_BYTES) or b"")


def _moved(values: Values, run: Run) -> Values:
    """Gives the paths that have moved with the run: those in its folder, and those that now lie beside it."""
    before = str(values.get("output_dir")).rstrip("/")
    if run.is_remote or os.path.realpath(before) == os.path.realpath(run.root) or not _was_saved_in(before, run):
        return {}

    def follow(value: Any) -> Any:
        if isinstance(value, list):
            return [follow(one) for one in value]
        if isinstance(value, dict):
            return {name: follow(one) if name.endswith("_data") else one for name, one in value.items()}
        if not isinstance(value, str):
            return value
        if f"{value}/".startswith(f"{before}/"):
            now = run.root + value.removeprefix(before)
        elif os.path.isabs(value) and os.path.isabs(before) and not os.path.exists(value):
            now = os.path.normpath(os.path.join(run.root, os.path.relpath(value, before)))
        else:
            return value
        return now if os.path.exists(now) else value

    followed = {key: follow(get(values, key)) for key in config_paths.KEYS}
    return {key: value for key, value in followed.items() if value != get(values, key)}


def corrections(values: Values, run: Run) -> Values:
    """Gives the keys of a run's saved config that no longer say what they meant, with the values that do."""
    saved = next(checkpoint.readable(run), None)
    left_out = migrations.left_out_of(dotted(values), saved.manifest) if saved else {}
    return left_out | _moved(values, run)


def corrections_for(path: str) -> Values:
    """Gives the corrections of the config in that file. Only one that lies in its run has any."""
    folder, name = os.path.split(os.path.abspath(path))
    if name not in (CONFIG, OTHER_CONFIG):
        return {}
    run = Run(folder)
    values = read(run) if name == run.config_name else None
    if values is None:
        return {}
    found = corrections(values, run)
    if "output_dir" in found:
        log.info(f"The run was moved from {values['output_dir']}, so its config now stands for {run.root}.")
    return found
