"""Where a run writes, and the models that it reads."""

import itertools
import os
import shlex

from lit_dreambooth.export import pipeline
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.run import Run, names


def model_folders(trainer: RunTrainer) -> list[str]:
    return [names.MODEL, names.EMA_MODEL] if trainer.module.ema_decay else [names.MODEL]


def model_patterns(trainer: RunTrainer) -> list[str]:
    """Gives the patterns of all the models' files that the run may write."""
    module = trainer.module
    is_lora = bool(module.lora_rank or module.lora_init or module.spec.lora)
    folders = model_folders(trainer)
    if is_lora and (trainer.settings.validation.every or trainer.settings.samples.prompts != []):
        folders.append(f"{names.LORAS}/{names.STEP}")
    return [pattern for folder in folders for pattern in names.model_files(folder, is_lora)]


def another_output_dir(run: Run) -> str:
    """Suggests an unused folder for a new run, as a shell takes it."""
    name = run.location if os.path.basename(run.name) in ("", ".", "..") else run.name
    number = next(n for n in itertools.count(2) if not Run(f"{run.location}-{n}").names())
    return shlex.quote(f"{name}-{number}")


def fork_flags(run: Run) -> str:
    return f"--start_from {shlex.quote(run.name)} --output_dir {another_output_dir(run)}"


def fetch(trainer: RunTrainer) -> list[str]:
    """Downloads every model that the run needs, and gives their names."""
    module = trainer.module
    family = module.family
    family.source.digest(*family.models, *family.text_encoders.values(), "scheduler")
    if not module.spec.lora:
        pipeline.copied_files(family)
    fetched = [module.base]
    if module.spec.frozen_loras:
        fetched += module.frozen_lora or []
    if trainer.settings.samples.base:
        fetch_sample_base(trainer)
        fetched.append(trainer.settings.samples.base)
    if not trainer.settings.validation.every:
        return fetched
    scorer = trainer.evaluation().scorer
    scorer.load()
    return [*fetched, *scorer.encoders]


def fetch_sample_base(trainer: RunTrainer) -> None:
    """Downloads the parts of `samples.base` that are used."""
    module = trainer.module
    family = module.spec.sampled_family(trainer.settings.samples)
    for component in (family.denoiser, *(family.text_encoders if module.train_text_encoder else ())):
        family.source.weights(component)
