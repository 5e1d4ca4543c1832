"""A sweep file's trials as commands, each checked before any starts."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from lit_dreambooth.cli import sweep_file
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.clusters import trial
from lit_dreambooth.errors import UserError
from lit_dreambooth.quality import ranking
from lit_dreambooth.quality.scoring import BEST_SCORE
from lit_dreambooth.system import console

PAGE = "compare.html"


@dataclass(frozen=True)
class Trial:
    name: str
    own_flags: list[str]
    argv: list[str]
    """These are all of its arguments but its folder."""
    parsed: DreamBoothCLI

    @property
    def output_dir(self) -> str:
        return f"{self.parsed.config.output_dir.rstrip('/')}/{self.name}"


@dataclass(frozen=True)
class Sweep:
    trials: list[Trial]
    metric: str
    goal: str

    @property
    def comparison(self) -> list[str]:
        """These arguments of `compare` rank the trials."""
        page = f"{self.trials[0].parsed.config.output_dir.rstrip('/')}/{PAGE}"
        folders = [one.output_dir for one in self.trials]
        return [f"--rank_by={self.metric}", f"--goal={self.goal}", f"--out={page}", "--", *folders]


@contextmanager
def _as_in_a_trial() -> Iterator[None]:
    os.environ[trial.OF_A_FILE] = "1"
    try:
        yield
    finally:
        del os.environ[trial.OF_A_FILE]


def plan(path: str, count: int | None, argv: Sequence[str], command: str) -> Sweep:
    file = sweep_file.read(path, count)
    trials = []
    for number, own_flags in enumerate(file.trials):
        whole = [*trial.in_order(file.arguments, list(argv)), *own_flags]
        try:
            with _as_in_a_trial(), console.only_errors() if number else nullcontext():
                trials.append(Trial(f"trial-{number}", own_flags, whole, DreamBoothCLI(whole, command)))
        except UserError as error:
            raise UserError(f"{error}\nThat is in trial {number} of {path}: {' '.join(own_flags)}") from None

    is_scored = all(one.parsed.config.validation.every for one in trials)
    if file.metric is None:
        return Sweep(trials, BEST_SCORE, "maximize") if is_scored else Sweep(trials, "train/loss", "minimize")
    if file.metric.startswith("val/") and not is_scored:
        raise UserError(f"{path} ranks by {file.metric}, but nothing is scored. Add --validation.every 100.")
    if not trials[0].parsed.config.model.get("class_path") and not trials[0].parsed.config.trainer.callbacks:
        ranking.check_name(file.metric)
    return Sweep(trials, file.metric, file.goal)
