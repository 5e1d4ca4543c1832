"""evaluations/: the scores that `evaluate` gave a run's checkpoints, which `compare` shows."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from lit_dreambooth.errors import UserError
from lit_dreambooth.run.checkpoint import Checkpoint

FOLDER = "evaluations"
VERSION = 1


class Evaluated(NamedTuple):
    protocol: dict[str, Any]
    """Scores compare only where these prompts, encoders and sampling settings are the same."""
    scores: dict[str, float]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _stem(saved: Checkpoint) -> str:
    """The step may be trained again, and then has other weights."""
    weights = {name: facts for name, facts in saved.manifest["files"].items() if name.startswith("weights")}
    return f"step-{saved.step:08d}-{_digest(weights)}"


def save(saved: Checkpoint, protocol: Mapping[str, Any], scores: Mapping[str, float]) -> None:
    """Each has a file of its own, so it needs no lock on a run that is training."""
    stored = {"version": VERSION, "step": saved.step, "protocol": protocol, "scores": scores}
    saved.run.write(f"{FOLDER}/{_stem(saved)}-{_digest(protocol)}.json", json.dumps(stored, indent=1).encode())


def read(saved: Checkpoint) -> list[Evaluated]:
    """A damaged file is passed over, since `evaluate` makes it again."""
    run, stem = saved.run, _stem(saved)
    found = []
    for name in sorted(name for name in run.names(FOLDER) if name.startswith(stem)):
        try:
            stored = json.loads(run.read(f"{FOLDER}/{name}") or b"")
            if stored["version"] > VERSION:
                raise UserError(f"{run.name}/{FOLDER}/{name} is from a later release. Upgrade lit-dreambooth.")
            found.append(
                Evaluated(dict(stored["protocol"]), {key: float(one) for key, one in stored["scores"].items()})
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            continue
    return found
