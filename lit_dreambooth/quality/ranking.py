"""Orders runs by one of their metrics, as a sweep does."""

import csv
import difflib
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from lit_dreambooth.errors import UserError
from lit_dreambooth.quality.history import History
from lit_dreambooth.quality.page import MEANINGS
from lit_dreambooth.quality.scoring import BEST_SCORE, SCORE
from lit_dreambooth.run import REPORT, Run
from lit_dreambooth.run.names import METRICS

log = logging.getLogger(__name__)

TRAINING_METRICS = ("train/loss", "train/instance_loss", "train/prior_loss", "train/grad_norm")


class Ranked(NamedTuple):
    run: Run
    value: float
    checkpoint: str


def check_name(metric: str) -> None:
    known = [BEST_SCORE, *(f"val/{name}" for name in MEANINGS), *TRAINING_METRICS]
    if metric not in known:
        close = difflib.get_close_matches(metric, known, n=1) or known
        raise UserError(f"No run has the metric {metric}. Did you mean {' or '.join(close)}?")


def _judged(run: Run, metric: str) -> Ranked:
    """A run's last value counts, as in W&B. It is NaN where there is none."""
    if metric == BEST_SCORE:
        history = History.read(run)
        return Ranked(run, history.steps[history.best][SCORE] if history.best else math.nan, "best")
    rows = csv.DictReader((run.read_own(METRICS) or b"").decode(errors="replace").splitlines())
    values = [row[metric] for row in rows if row.get(metric)]
    return Ranked(run, float(values[-1]) if values else math.nan, "last")


def rank(runs: Sequence[Run], metric: str, goal: str) -> list[Ranked]:
    """Gives the finished runs that have the metric, the best first."""
    ranked = []
    for run in runs:
        if not run.exists(REPORT):
            log.warning(f"{run.name} is not ranked, since it is not finished.")
        elif math.isnan((judged := _judged(run, metric)).value):
            log.warning(f"{run.name} is not ranked, since it has no {metric}.")
        else:
            ranked.append(judged)
    if not ranked:
        check_name(metric)
        raise UserError(f"No finished run has {metric}. For scores, train with validation.every.")
    return sorted(ranked, key=lambda one: one.value, reverse=goal == "maximize")
