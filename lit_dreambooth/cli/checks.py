"""Checks of a config's values alone."""

from jsonargparse import Namespace

from lit_dreambooth.preflight import options
from lit_dreambooth.settings import limits, ranges
from lit_dreambooth.settings.model import check_together


def check_values(config: Namespace) -> None:
    options.check(dict(config.items()))
    for number, subject in enumerate(config.data.subjects or []):
        for name, value in subject.items():
            if allowed := limits.LIMITS.get(f"data.{name}"):
                ranges.check(f"data.subjects[{number}].{name}", value, allowed)
    check_together(config.model)
