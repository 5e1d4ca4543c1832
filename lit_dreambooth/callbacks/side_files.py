"""The files that tell of a run: which of them are damaged, and clearing those that a dead run left."""

import json
import re
from typing import Any

from lit_dreambooth.errors import UserError
from lit_dreambooth.quality import grid
from lit_dreambooth.quality.history import History
from lit_dreambooth.run import Run, checkpoint, names, recognition, saved_config


def read_report(run: Run) -> dict[str, Any]:
    """Gives report.json, which marks a run as finished. A damaged one reads as empty, so the run makes it again."""
    try:
        report = json.loads(run.read_own(names.REPORT) or b"")
        return report if isinstance(report["steps"], int) else {}
    except (ValueError, KeyError, TypeError):
        return {}


def keep_what_is_not_ours(run: Run) -> None:
    """A file of ours that now begins otherwise may be damaged, or may be the user's. Its content is kept either way."""
    for name in run.own(names.SIDE_FILES):
        if name != names.WANDB_ID and not recognition.looks_like_ours(run, name):
            run.keep_copy(name)


def damaged_grids(run: Run) -> list[str]:
    found = run.own([names.GRIDS, re.escape(names.COMPARISON)])
    return [name for name in found if not grid.is_whole(run.read(name) or b"")]


def are_whole(run: Run) -> bool:
    """Says whether a finished run has nothing to make again."""
    metrics = run.read(names.METRICS) or b""
    return (
        saved_config.read(run) is not None
        and metrics.endswith(b"\n")
        and run.read(names.METRICS_COPY) in (None, metrics)
        and (run.read(names.REPORT_PAGE) or b"").endswith(b"</html>")
        and not History.is_damaged(run)
        and not damaged_grids(run)
        and all(
            run.exists(name) for folder in (names.MODEL, names.EMA_MODEL) for name in run.listed_model_files(folder)
        )
    )


def drop_grids_after(run: Run, step: int) -> None:
    """They show steps that were lost, which this job may never reach."""
    run.discard([name for name in run.own([names.GRIDS]) if names.grid_of(name)[1] > step])
    run.discard([name for name in run.own([names.FULL_IMAGES]) if names.step_of_full_image(name) > step])


def clear_dead_run(run: Run, is_same_job: bool) -> None:
    """Clears a folder that has no checkpoint. A job that is started again keeps its W&B run."""
    models = run.own(pattern for folder in names.MODEL_FOLDERS for pattern in names.any_model_files(folder))
    if models:
        raise UserError(
            f"{run.name} holds a trained model, but its checkpoints folder is gone. To go on with that run, put it "
            f"back. For a new run, choose another --output_dir, or move {models[0].partition('/')[0]}/ away."
        )
    for step in checkpoint.folders(run):
        checkpoint.remove(run, step)
    kept = [names.WANDB_ID] if is_same_job else []
    run.discard([name for name in run.own(names.SIDE_FILES) if name not in kept])
