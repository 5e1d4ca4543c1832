"""validation.json: the scores of each validated step."""

import json
import logging
import shlex
from dataclasses import dataclass, field
from typing import Any

from lit_dreambooth.errors import UserError
from lit_dreambooth.quality.scoring import SCORE, score
from lit_dreambooth.run import VALIDATION, Run, checkpoint

log = logging.getLogger(__name__)

VERSION = 1


@dataclass
class History:
    protocol: dict = field(default_factory=dict)
    """The protocol is the prompts, encoders and sampling that the scores were made with."""
    steps: dict[int, dict[str, float]] = field(default_factory=dict)
    skipped: dict[int, bool] = field(default_factory=dict)
    """These steps were due and have no scores. Each says whether its checkpoint is kept."""
    subjects: dict[int, dict[str, dict[str, float]]] = field(default_factory=dict)
    """Where there are several subjects, each step has each one's own scores, by its name."""

    @classmethod
    def _of(cls, stored: dict[str, Any]) -> "History":
        steps = {int(step): {**values, SCORE: float(values[SCORE])} for step, values in stored["steps"].items()}
        skipped = {int(step): bool(is_kept) for step, is_kept in stored.get("skipped", {}).items()}
        subjects = {int(step): dict(each) for step, each in stored.get("subjects", {}).items()}
        return cls(dict(stored["protocol"]), steps, skipped, subjects)

    @classmethod
    def _from_file(cls, run: Run) -> "History | None":
        """Gives None for a file that is damaged."""
        content = run.read_own(VALIDATION)
        if content is None:
            return cls()
        try:
            stored = json.loads(content)
            if stored["version"] > VERSION:
                raise UserError(f"{run.name}/{VALIDATION} is from a later release. Upgrade lit-dreambooth.")
            return cls._of(stored)
        except (ValueError, KeyError, TypeError, AttributeError):
            return None

    @classmethod
    def is_damaged(cls, run: Run) -> bool:
        return cls._from_file(run) is None

    @classmethod
    def read(cls, run: Run) -> "History":
        """Where the file is damaged, the newest checkpoint has the scores up to its step."""
        history = cls._from_file(run)
        if history is not None:
            return history
        for saved in checkpoint.readable(run):
            if "validation" in saved.manifest:
                log.warning(f"{run.name}/{VALIDATION} is damaged. Taking the scores that step {saved.step:,} saved.")
                return cls._of(saved.manifest["validation"])
        log.warning(f"{run.name}/{VALIDATION} is damaged, and its scores are lost. The checkpoints are kept.")
        return cls(skipped=dict.fromkeys(checkpoint.steps(run), True))

    def stored(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "best_step": self.best,
            "protocol": self.protocol,
            "steps": self.steps,
            "skipped": self.skipped,
            "subjects": self.subjects,
        }

    def write(self, run: Run) -> None:
        run.write(VALIDATION, json.dumps(self.stored(), indent=1).encode())

    def add(self, step: int, values: dict[str, float]) -> None:
        self.steps = dict(sorted({**self.steps, step: values}.items()))
        self.skipped.pop(step, None)

    def add_scored(self, step: int, values: dict[str, float], each: dict[str, dict[str, float]]) -> None:
        """Gives the run's metrics and each subject's their `val/score`, against step 0's, and adds them."""
        values[SCORE] = score(values, self.steps.get(0, values))
        for name, own in each.items():
            own[SCORE] = score(own, self.subjects.get(0, {}).get(name, own))
        self.add(step, values)
        if each:
            self.subjects = dict(sorted({**self.subjects, step: each}.items()))

    def forget(self, step: int) -> None:
        self.steps.pop(step, None)
        self.subjects.pop(step, None)

    def drop_after(self, last: int) -> None:
        self.subjects = {step: each for step, each in self.subjects.items() if step <= last}
        self.steps = {step: values for step, values in self.steps.items() if step <= last}
        self.skipped = {step: is_kept for step, is_kept in self.skipped.items() if step <= last}

    @property
    def trained_steps(self) -> list[int]:
        """Returns the scored steps but step 0, which is the base that the others are compared with."""
        return sorted(step for step in self.steps if step > 0)

    @property
    def waiting_steps(self) -> list[int]:
        """Returns the skipped steps that can still be scored."""
        return sorted(step for step, is_kept in self.skipped.items() if is_kept)

    @property
    def best(self) -> int | None:
        return max(self.trained_steps, key=lambda step: self.steps[step][SCORE], default=None)

    @property
    def is_below_base(self) -> bool:
        return self.best is not None and 0 in self.steps and self.steps[self.best][SCORE] < self.steps[0][SCORE]

    @property
    def since_best(self) -> int:
        best = self.best or 0
        return sum(1 for step in self.trained_steps if step > best)

    def summary(self) -> dict[str, Any]:
        """Gives what report.json says of the scores."""
        if self.best is None:
            return {}
        return {
            "best_step": self.best,
            "best_scores": self.steps[self.best],
            "best_is_below_base": self.is_below_base,
            "skipped_validations": sorted(self.skipped),
        }

    def warnings(self, place: str) -> list[str]:
        """Gives the reasons to doubt that the best step is a good one. `place` names the run."""
        found = []
        if self.best is not None and self.is_below_base:
            found.append(
                f"No scored step beats the model before training: val/score is {self.steps[0][SCORE]:.3f} at step "
                f"0, and at best {self.steps[self.best][SCORE]:.3f}. Look at the images before you use a checkpoint."
            )
        if self.waiting_steps:
            found.append(
                f"Validation was skipped at {_listed(self.waiting_steps)} (validation.max_share, or a failure), "
                f"where the model may be better. To score them, run: "
                f"lit-dreambooth evaluate {shlex.quote(place)} --skipped"
            )
        lost = sorted(self.skipped.keys() - set(self.waiting_steps))
        if lost:
            found.append(
                f"Validation was skipped at {_listed(lost)}, and those checkpoints were too large to keep. To score "
                "every step of a run, set validation.max_share to 1."
            )
        return found


def _listed(steps: list[int], most: int = 6) -> str:
    more = f" and {len(steps) - most} more" if len(steps) > most else ""
    return f"{'steps' if len(steps) > 1 else 'step'} {', '.join(map(str, steps[:most]))}{more}"
