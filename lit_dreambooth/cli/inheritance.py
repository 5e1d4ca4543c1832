"""The keys that a config leaves open, and that follow from the run that it starts from or resumes."""

import logging
from collections.abc import Sequence

from jsonargparse import Namespace

from lit_dreambooth.cli.arguments.overrides import Outdated
from lit_dreambooth.cli.arguments.sources import Setting
from lit_dreambooth.run import Run, checkpoint, config_paths, migrations, saved_config

log = logging.getLogger(__name__)

BASE_KEYS = (
    *("base", "base_config", "vae", "text_encoders", "prediction_type", "clip_skip", "max_caption_tokens"),
    *("frozen_lora", "guidance", "train_distilled"),
)


def _is_same_place(base: str, saved: str) -> bool:
    return saved in (base, config_paths.absolute("model.base", base))


def from_source_run(config: Namespace, settings: Sequence[Setting]) -> None:
    """With `start_from`, what defines the model is that run's unless the user gives it. A recipe is not the user."""
    if not config.start_from:
        return
    from lit_dreambooth import trained  # It imports all that a model needs, which `inspect` does without.
    from lit_dreambooth.job import fork

    own = next(checkpoint.readable(Run(config.output_dir)), None)
    if own and not own.manifest.get("start_from"):
        return  # The run refuses this.
    theirs = trained.config_of(own or fork.open_source(config.start_from)[0])["model"]
    last = {setting.key.removeprefix("model.").rstrip("+"): setting.source.kind for setting in settings}
    given = {name for name, kind in last.items() if kind != "recipe"}
    names = ["train_text_encoder"] if theirs["train_text_encoder"] or "train_text_encoder" not in last else []
    if "base" not in given or _is_same_place(config.model.base, theirs["base"]):
        names += BASE_KEYS
    is_lora = bool(config.model.lora_rank)
    if theirs.get("lora_rank") and (is_lora or "lora_rank" not in given):
        names += [*fork.SHAPING_KEYS, "lora_targets"]
    if not (is_lora or theirs.get("lora_rank")):
        names.append("weights_dtype")
    for name in sorted(set(names) & theirs.keys() - given):
        if name in last and name == "base" and config.model.base != theirs["base"]:
            log.info(f"model.base is that of start_from, {theirs['base']}, and not the recipe's.")
        config.model[name] = theirs[name]


def from_own_run(config: Namespace, settings: Sequence[Setting]) -> None:
    """A run that began under an earlier release's recipe keeps that recipe's values, so the same command resumes it."""
    last = {setting.key: setting.source for setting in settings}
    earlier = migrations.before_retuning({key: source.name for key, source in last.items() if source.kind == "recipe"})
    run = Run(config.output_dir)
    if not earlier or not checkpoint.steps(run):
        return
    saved = saved_config.read(run) or {}
    for key, value in earlier.items():
        if saved_config.get(saved, key) == value:
            log.info(f"{key} stays {value}, as this run began. The recipe now has {config[key]}.")
            config[key] = value


def give_way(config: Namespace, outdated: Sequence[Outdated], sees_own_run: bool) -> None:
    """Drops those values, but for the ones that the run in output_dir has begun with."""
    run = Run(config.output_dir) if outdated and sees_own_run else None
    saved = saved_config.read(run) if run and checkpoint.steps(run) else None
    for one in outdated:
        if saved and all(saved_config.get(saved, key) == config[key] for key in (one.key, *one.because_of)):
            log.info(f"{one.key} stays {config[one.key]}, as this run began.")
        else:
            log.info(one.notice)
            config[one.key] = one.value
