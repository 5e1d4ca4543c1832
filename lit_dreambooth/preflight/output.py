"""Checks that the run's folder can be written, and that nothing of the user's is in the way."""

import re
from contextlib import suppress
from pathlib import Path

from lit_dreambooth import storage
from lit_dreambooth.errors import UserError
from lit_dreambooth.job import fork, places
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.quality.choosing import split_choice
from lit_dreambooth.run import Run, checkpoint, names, saved_config
from lit_dreambooth.run.lease import LOCK
from lit_dreambooth.run.record import RECORD
from lit_dreambooth.storage import shipped


def _lies_in(path: str, folder: str) -> bool:
    if storage.is_url(path) or storage.is_url(folder):
        return f"{path.rstrip('/')}/".startswith(f"{folder.rstrip('/')}/")
    return Path(shipped.resolve(path)).resolve().is_relative_to(Path(shipped.resolve(folder)).resolve())


def _check_inputs(trainer: RunTrainer) -> None:
    run = trainer.run
    sources = [trainer.data.instance_data, trainer.data.class_data]
    sources += [place for one in trainer.data.subjects or [] for place in (one.instance_data, one.class_data)]
    for source in filter(None, sources):
        if _lies_in(run.location, source):
            raise UserError(f"output_dir lies in {source}, so sample grids would be trained on. Choose another.")
        if _lies_in(f"{run.location}/{names.SAMPLES}", source):
            raise UserError(f"Sample grids would be written to {source}, and trained on. Choose another output_dir.")
    for key, location in trainer.module.spec.locations():
        if any(_lies_in(location, f"{run.location}/{name}") for name in (names.MODEL, names.EMA_MODEL)):
            raise UserError(f"{key} is the model that {run.name} would replace. Choose a new --output_dir.")


def _check_names(trainer: RunTrainer) -> None:
    """Whether a model's files were changed is left to the run, which reads them only if it will replace them."""
    run = trainer.run
    files = [LOCK, RECORD, run.config_name, names.METRICS, names.METRICS_COPY, names.REPORT, names.REPORT_PAGE]
    files.append(names.COMPARISON)
    if trainer.settings.validation.every:
        files.append(names.VALIDATION)
    if trainer.settings.uses_wandb:
        files.append(names.WANDB_ID)
    run.refuse(
        run.foreign([*map(re.escape, files), names.GRIDS, names.CHECKPOINT_FILES, *places.model_patterns(trainer)])
    )
    for folder in places.model_folders(trainer):
        others = [name for name in run.names(folder) if not storage.is_temporary(name)]
        if others and not run.listed_model_files(folder) and not run.own(names.any_model_files(folder)):
            raise UserError(
                f"output_dir: {run.name}/{folder} holds files of yours, such as {others[0]}, and the trained model "
                "would go there. Rename that folder, or choose another output_dir."
            )


def _take_up_stored_run(trainer: RunTrainer) -> None:
    """Comes before any check of the model, which would take today's defaults, and a lora_init that may be gone."""
    model = trainer.module
    model.spec.trained_with = {}
    model.sampling.scored_with = ()
    for saved in checkpoint.readable(trainer.run):
        model.spec.trained_with = saved.manifest["config"]
        model.sampling.scored_with = saved.manifest.get("validation", {}).get("protocol", {}).get("sampling", ())
        try:
            if model.lora_init or saved_config.began_from_lora(saved):
                model.spec.take_up_lora(saved)
            else:
                _keep_layers(trainer, saved)
            return
        except (ValueError, FileNotFoundError):
            continue  # The run names a damaged checkpoint, and falls back to the one before.
    if trainer.settings.start_from and not model.spec.trained_with and not model.lora_init:
        source = Run(split_choice(trainer.settings.start_from)[0], "start_from")
        for saved in checkpoint.readable(source):  # All of them have the same layers.
            with suppress(ValueError, FileNotFoundError):
                return _keep_layers(trainer, saved)


def _keep_layers(trainer: RunTrainer, saved: checkpoint.Checkpoint) -> None:
    if saved.manifest["config"]["model.lora_rank"]:  # Else its weights are large, and in a bucket a download.
        saved.verify("weights")
        trainer.module.spec.keep_layers(saved.manifest["config"], saved.section("weights"))


def check_output(trainer: RunTrainer) -> None:
    trainer.run.check_writable()
    _check_inputs(trainer)
    if saved := next(checkpoint.readable(trainer.run), None):
        trainer.module.model.keep_model_of(saved.manifest)
        trainer.data.keep_reading_of(saved.manifest)  # The checks of the data come next.
    _take_up_stored_run(trainer)
    fork.take_up(trainer)
    _check_names(trainer)
