"""validation.json: the scores of each validated step."""

import json
from dataclasses import dataclass, field

from lit_dreambooth.errors import UserError
from lit_dreambooth.quality.scoring import SCORE
from lit_dreambooth.run import VALIDATION, Run

VERSION = 1


@dataclass
class History:
    protocol: dict = field(default_factory=dict)
    """The prompts, encoders and sampling that the scores were made with."""
    steps: dict[int, dict[str, float]] = field(default_factory=dict)

    @classmethod
    def read(cls, run: Run) -> "History":
        try:
            stored = json.loads(run.read(VALIDATION) or '{"version": 1, "protocol": {}, "steps": {}}')
            if stored["version"] > VERSION:
                raise UserError(f"{run.name}/{VALIDATION} is from a later release. Upgrade lit-dreambooth.")
            return cls(stored["protocol"], {int(step): values for step, values in stored["steps"].items()})
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{run.name}/{VALIDATION} is damaged. Remove it; only its scores are lost.") from error

    def write(self, run: Run) -> None:
        stored = {"version": VERSION, "best_step": self.best, "protocol": self.protocol, "steps": self.steps}
        run.write(VALIDATION, json.dumps(stored, indent=1).encode())

    @property
    def trained_steps(self) -> list[int]:
        """Step 0 is the base, which the others are compared with."""
        return sorted(step for step in self.steps if step > 0)

    @property
    def best(self) -> int | None:
        return max(self.trained_steps, key=lambda step: self.steps[step][SCORE], default=None)

    @property
    def since_best(self) -> int:
        return sum(step > (self.best or 0) for step in self.trained_steps)
