"""The keys that a config leaves open, and that follow from the run that it starts from or from what else was typed."""

import logging
from collections.abc import Sequence

from jsonargparse import Namespace

from lit_dreambooth import trained
from lit_dreambooth.cli.arguments.sources import Setting
from lit_dreambooth.fitting import fork
from lit_dreambooth.run import Run, checkpoint

log = logging.getLogger(__name__)

BASE_KEYS = ("base", "base_config", "vae", "text_encoders", "prediction_type", "clip_skip")
ADAPTER_KEYS = (*fork.SHAPING_KEYS, "lora_targets")


def recipe_keys(settings: Sequence[Setting]) -> set[str]:
    """Gives the keys whose last value is a shipped config's."""
    return {key for key, setting in {one.key: one for one in settings}.items() if setting.source.kind == "recipe"}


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


def let_recipe_yield(config: Namespace, settings: Sequence[Setting]) -> None:
    """A recipe's choice gives way where the user's own keys ask for the other."""
    from_recipe = recipe_keys(settings)
    typed = {setting.key for setting in settings if setting.source.is_typed and setting.value is not None}
    subjects = config.data.subjects or []
    has_class_images = typed & {"data.class_data", "data.num_class_images"} or any(
        one.class_data or one.num_class_images for one in subjects
    )
    if "model.prior" in from_recipe and config.model.prior != "images" and has_class_images:
        config.model.prior = "images"
        log.info("Class images are asked for, so model.prior is images, and not the recipe's prediction.")
