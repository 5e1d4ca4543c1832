"""The keys that a config leaves open, and that follow from the run that it starts from or resumes."""

import logging
from collections.abc import Sequence
from pathlib import PurePath

from jsonargparse import Namespace

from lit_dreambooth import trained
from lit_dreambooth.cli.arguments.sources import Setting
from lit_dreambooth.fitting import fork
from lit_dreambooth.run import Run, checkpoint, saved_config

log = logging.getLogger(__name__)

BASE_KEYS = ("base", "base_config", "vae", "text_encoders", "prediction_type", "clip_skip")
ADAPTER_KEYS = (*fork.SHAPING_KEYS, "lora_targets")
RETUNED = (("*-lora.yaml", "data.num_class_images", 200), ("sd15-lora.yaml", "trainer.max_steps", 800))
"""These recipes had these values in release 0.1."""


def from_source_run(config: Namespace, settings: Sequence[Setting]) -> None:
    """With `start_from`, the base and the adapter are that run's unless they are given."""
    if not config.start_from:
        return
    own = next(checkpoint.readable(Run(config.output_dir)), None)
    if own and not own.manifest.get("start_from"):
        return  # The run refuses this.
    theirs = trained.config_of(own or fork.open_source(config.start_from)[0])["model"]
    given = {setting.key.removeprefix("model.").rstrip("+") for setting in settings}
    names = ["train_text_encoder"]
    if "base" not in given:
        names += BASE_KEYS
    if "lora_rank" not in given or config.model.lora_rank:
        names += ADAPTER_KEYS
    for name in set(names) & theirs.keys() - given:
        config.model[name] = theirs[name]


def from_own_run(config: Namespace, settings: Sequence[Setting]) -> None:
    """A run that began under an earlier release's recipe keeps that recipe's values, so the same command resumes it."""
    last = {setting.key: setting.source for setting in settings}
    earlier = {
        key: value
        for pattern, key, value in RETUNED
        if key in last and last[key].kind == "recipe" and PurePath(last[key].name).match(pattern)
    }
    run = Run(config.output_dir)
    if not earlier or not checkpoint.steps(run):
        return
    saved = saved_config.read(run) or {}
    for key, value in earlier.items():
        if saved_config.get(saved, key) == value:
            log.info(f"{key} stays {value}, as this run began. The recipe now has {config[key]}.")
            config[key] = value
