"""`start_from`: a new run whose first weights are those of another run's checkpoint."""

import json
import logging
import shlex
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from lit_dreambooth.errors import UserError
from lit_dreambooth.job import places
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.optim.rounding import rounded
from lit_dreambooth.quality.choosing import open_checkpoint, split_choice
from lit_dreambooth.run import Run, checkpoint, saved_config
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.storage.tensorfile import Lazy

log = logging.getLogger(__name__)

SHAPING_KEYS = ("adapter", "lora_rank", "lora_alpha", "lora_dora", "lora_conv_rank", "lora_conv_alpha", "lokr_factor")
"""With another value of one of these `model` keys, an adapter's weights would mean another model."""
DEFINING_KEYS = ("prediction_type", "clip_skip", "max_caption_tokens", "guidance", "weights_dtype")
"""With the base and the frozen LoRAs, these say what model the weights belong to."""


def open_source(start_from: str) -> tuple[Checkpoint, dict[str, Lazy]]:
    location, which = split_choice(start_from)
    try:
        return open_checkpoint(Run(location, "start_from"), which, ema=False)
    except UserError as error:
        message = str(error).replace("--checkpoint last", "RUN:last").replace("--checkpoint", "RUN:STEP")
        raise UserError(message if message.startswith("start_from") else f"start_from: {message}") from None


def _check_method(trainer: RunTrainer, source: Checkpoint) -> None:
    module = trainer.module
    then = source.manifest["config"]
    run = shlex.quote(source.run.name)
    if bool(then["model.lora_rank"]) != bool(module.spec.lora):
        was, now = ("an adapter", "all weights") if then["model.lora_rank"] else ("all weights", "an adapter")
        raise UserError(
            f"start_from: {source.run.name} trained {was}, and this run would train {now}. Set model.lora_rank to "
            f"{then['model.lora_rank'] or 'null'}. Or write that model with `lit-dreambooth export {run} --checkpoint "
            f"{source.step} --format diffusers --out DIR`, and give it as model.base."
        )
    keys = module.training_keys()
    for key in (f"model.{name}" for name in SHAPING_KEYS):
        trained_with = then.get(key, module.parameters_of_keys()[key.removeprefix("model.")].default)
        if keys[key] != trained_with:
            raise UserError(
                f"start_from: {key} is {keys[key]}, but {source.run.name} was trained with {trained_with}. Put it "
                "back. For a LoRA of a higher rank or another alpha, give its file as model.lora_init instead."
            )


def _check_places(trainer: RunTrainer, source: Checkpoint, weights: Mapping[str, Lazy]) -> None:
    """The new run may train more than the old one did, but all that was learned must have a place in it."""
    shapes = trainer.sizing.trained_shapes
    for name, weight in weights.items():
        if shapes.get(name) != tuple(weight.shape):
            raise UserError(
                f"start_from: {source.run.name} trained {name}, which has no place in this run. Give model.base, "
                "model.lora_targets, model.clip_skip and model.train_text_encoder as that run had them."
            )


def _first_value(trainer: RunTrainer, weight: Lazy, number: int) -> Tensor:
    """Rounded to the nearest bf16, about half of what an fp32 run has learned would fall back to the base."""
    module = trainer.module
    return (
        rounded(weight.load(), module.model.seed, number) if module.spec.memory_plan.has_bf16_weights else weight.load()
    )


def say_changes(trainer: RunTrainer, base_digest: str) -> None:
    """Says where a new fork is another model than its source. Call on all ranks, once the memory is planned."""
    source = trainer.source
    if source is None:
        return
    module = trainer.module
    frozen = module.spec.frozen_loras and trainer.parallel.ranks.first(module.spec.frozen_loras.digest)
    changes = []
    if source.manifest["base"] != base_digest:
        changes.append(f"model.base is {module.base}, which has other weights")
    if source.manifest.get("frozen_lora") != frozen:
        changes.append("model.frozen_lora has other LoRAs" if frozen else "it has no model.frozen_lora")
    now = module.training_keys()
    for name in DEFINING_KEYS:
        key = f"model.{name}"
        then = source.manifest["config"].get(key, module.parameters_of_keys()[name].default)
        if now[key] != then:
            changes.append(f"{key} is {json.dumps(now[key])}, not {json.dumps(then)}")
    if changes:
        log.warning(f"This fork takes the weights of {source.run.name} into another model: {'; '.join(changes)}.")


def take_up(trainer: RunTrainer) -> None:
    """Gives the module its first weights. A run that has a checkpoint of its own no longer needs its source."""
    start_from = trainer.settings.start_from
    module = trainer.module
    if not start_from:
        return
    if Run(split_choice(start_from)[0], "start_from").location == trainer.run.location:
        raise UserError(
            f"start_from is the run in output_dir itself. Add --output_dir {places.another_output_dir(trainer.run)}."
        )
    if checkpoint.steps(trainer.run):
        return
    source, weights = open_source(start_from)
    has_own_layers = saved_config.began_from_lora(source)
    if module.lora_init and not has_own_layers:
        raise UserError("start_from and model.lora_init both give the first weights. Set one of them to null.")
    if has_own_layers:
        module.spec.take_up_lora(source)
    _check_method(trainer, source)
    _check_places(trainer, source, weights)
    module.model.first_weights = {
        name: replace(weights[name], load=partial(_first_value, trainer, weights[name], number))
        for number, name in enumerate(sorted(weights))
    }
    trainer.source = source
    trainer.origin = {"run": source.run.location, "step": source.step, "has_own_layers": has_own_layers}
