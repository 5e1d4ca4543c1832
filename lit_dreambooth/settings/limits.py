"""Every key's type and range in one mapping each, for the checks that come before any object is built."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

from lit_dreambooth.settings import Settings, ranges
from lit_dreambooth.settings.data import DataKeys
from lit_dreambooth.settings.model import ModelKeys
from lit_dreambooth.settings.ranges import NEVER, STEPS, Range

LIGHTNING_LIMITS = {
    "seed_everything": Range(0, 2**32 - 1),
    "trainer.devices": Range(1, 1024, also=-1),
    "trainer.num_nodes": Range(1, 100_000),
    "trainer.max_steps": Range(1, NEVER, also=-1),
    "trainer.max_epochs": Range(1, NEVER, also=-1),
    "trainer.log_every_n_steps": STEPS,
    "trainer.strategy.init_args.bucket_cap_mb": Range(0, 10**6),
    "trainer.strategy.init_args.tensor_parallel_size": Range(1, 1024),
    "trainer.strategy.init_args.stages": Range(1, 1024),
}
"""These keys are Lightning's, so their ranges cannot stand beside them."""

_SECTIONS: dict[str, Any] = {"": Settings, "model.": ModelKeys.__init__, "data.": DataKeys.__init__}
_SECTIONS |= {f"{field.name}.": field.type for field in fields(Settings) if is_dataclass(field.type)}

HINTS = {
    prefix + name: hint
    for prefix, owner in _SECTIONS.items()
    for name, hint in get_type_hints(owner).items()
    if name != "return" and not is_dataclass(hint)
}
"""These are the types of the package's own keys."""
HINTS |= {"seed_everything": int, "model.class_path": str | None, "data.class_path": str | None}

LIMITS = LIGHTNING_LIMITS | {
    prefix + name: allowed for prefix, owner in _SECTIONS.items() for name, allowed in ranges.stated_by(owner).items()
}
"""The `data` keys' ranges also hold in each of `data.subjects`."""


def check(values: Mapping[str, Any]) -> None:
    """Refuses the first of these dotted keys that is out of its range."""
    for key, allowed in LIMITS.items():
        value = values.get(key)
        ranges.check(key, len(value) if isinstance(value, list) else value, allowed)
    for number, subject in enumerate(values.get("data.subjects") or []):
        for name, value in subject.items():
            if f"data.{name}" in LIMITS:
                ranges.check(f"data.subjects[{number}].{name}", value, LIMITS[f"data.{name}"])
