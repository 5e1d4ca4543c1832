"""Checks of a config's values alone."""

from collections.abc import Callable

from jsonargparse import Namespace

from lit_dreambooth.fitting import options
from lit_dreambooth.settings import limits, ranges
from lit_dreambooth.settings.model import check_together

RANGES: list[tuple[str, str, Callable[[float], bool]]] = [
    (key, str(allowed), allowed.__contains__) for key, allowed in limits.LIMITS.items()
]


def check_values(config: Namespace, defaults: Namespace | None = None) -> None:
    options.check(dict(config.items()))
    for number, subject in enumerate(config.data.subjects or []):
        for name, value in subject.items():
            if allowed := limits.LIMITS.get(f"data.{name}"):
                ranges.check(f"data.subjects[{number}].{name}", value, allowed)
    check_together(config.model)
