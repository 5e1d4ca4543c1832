"""Cuts the ledger into training steps, and reports each step's counts."""

import json
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from twin import ledger
from twin.ledger import Counts

SHOWN_OPERATORS = 5


class CountSteps(Callback):
    """Keeps each step's counts. The last step's include the saving and sampling that end the run.

    Args:
        folder: Append each rank's counts to `rank-N.jsonl` in this folder. null prints the first rank's instead.
    """

    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._report(ledger.begin(trainer.global_step + 1), trainer.global_rank)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(ledger.begin(0), trainer.global_rank)

    def _report(self, counts: Counts, rank: int) -> None:
        if self.folder is not None:
            Path(self.folder).mkdir(parents=True, exist_ok=True)
            with Path(self.folder, f"rank-{rank}.jsonl").open("a") as file:
                print(json.dumps(vars(counts)), file=file)
        elif rank == 0:
            print(describe(counts), file=sys.stderr)


def describe(counts: Counts) -> str:
    title = f"step {counts.step}" if counts.step else "start-up"
    commonest = ", ".join(f"{count} {name}" for name, count in counts.operators.most_common(SHOWN_OPERATORS))
    lines = [f"{title}: {counts.operators.total()} operators ({commonest}), {counts.waits.total()} host waits"]
    lines += [f"  {count} at {place}" for place, count in counts.waits.most_common()]
    return "\n".join(lines)


def read(folder: Path, rank: int = 0) -> dict[int, Counts]:
    """Returns what `CountSteps` wrote for that rank, by step."""
    steps = {}
    for line in (folder / f"rank-{rank}.jsonl").read_text().splitlines():
        written = json.loads(line)
        counts = Counts(written["step"])
        counts.operators.update(written["operators"])
        counts.waits.update(written["waits"])
        counts.cards.update({int(card): count for card, count in written["cards"].items()})
        steps[counts.step] = counts
    return steps
