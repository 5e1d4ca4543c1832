"""Refuses a typed key that a command which opens a trained model would not obey."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from lit_dreambooth.cli.arguments import layers
from lit_dreambooth.cli.arguments.sources import Setting
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.run import saved_config

_FILES = "model.base model.base_config model.vae model.text_encoders model.lora_init model.frozen_lora"
_EXPORTING = f"{_FILES} trainer.accelerator data.cache*"
_SAMPLING = f"""
    {_EXPORTING} trainer.precision model.prediction_type model.max_caption_tokens model.clip_skip model.quantize
    model.offload_blocks model.modulations_ahead model.channels_last samples.steps samples.guidance_scale
    samples.sampler samples.base* data.instance_prompt data.trigger data.resolution*
"""
OBEYED = {
    "export": _EXPORTING.split(),
    "generate": _SAMPLING.split(),
    "compare": f"{_SAMPLING} samples.prompts".split(),
    "evaluate": f"{_SAMPLING} data.* validation.*".split(),
}
"""These are the patterns of the keys that each command obeys."""
ALONE = {"trainer.devices": 1, "trainer.num_nodes": 1, "trainer.strategy": "auto"}


def _changes(setting: Setting, parsed: DreamBoothCLI, stored: saved_config.Values) -> bool:
    """A config file may be the one that the run was trained with, so only what it says of the model counts."""
    key = setting.key
    if setting.source.is_file:
        is_trained = (
            "config_version" in stored
            and key.startswith("model.")
            and key.removeprefix("model.") not in DreamBooth.free_keys
        )
        if (
            not is_trained
            or key.startswith(("model.optimizer", "model.lr_schedule"))
            or setting.value in (None, "auto")
        ):
            return False
    held = ALONE[key] if key in ALONE else saved_config.get(stored, key, parsed.reader.defaults.get(key))
    return setting.value != held and str(setting.value) != str(held)


def check(parsed: DreamBoothCLI, arguments: Sequence[str], stored: saved_config.Values) -> None:
    """`arguments` are the user's, and `stored` is the run's config, or empty for a model from elsewhere."""
    typed = {(key, node.source.name) for key, node in layers.entries(arguments) if node.source.kind in ("flag", "file")}
    for setting in parsed.reader.settings:
        key = setting.key.removesuffix("+")
        is_obeyed = any(fnmatchcase(key, pattern) for pattern in OBEYED[parsed.command])
        if (setting.key, setting.source.name) in typed and not is_obeyed and _changes(setting, parsed, stored):
            fix = (
                "To train with it, fork the run with `fit --start_from`"
                if key.startswith("model.")
                else (f"`lit-dreambooth {parsed.command} --help` lists its own flags")
            )
            setting.node.refuse(f"`{parsed.command}` does not use {key}. Leave it out. {fix}.")
