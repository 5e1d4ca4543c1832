"""Runs tests on the twin, the second device of tools/rigs/twin."""

import pytest

import twin
from tests import hooks
from twin import counting

needs_twin = pytest.mark.skipif(twin.why_unavailable() is not None, reason=str(twin.why_unavailable()))
ON_GPU = {"trainer.accelerator": "auto"}
STEADY_STEP = 3
"""Of a run of 4 steps. The first two warm up, and the last one's counts include the end of the run."""


def counted(folder, *others):
    """Returns settings that write each step's counts into the folder, and add the callbacks of `hooks.callback`."""
    all_settings = [hooks.callback(counting.CountSteps, folder=str(folder)), *others]
    return {"trainer.callbacks": [one for settings in all_settings for one in settings["trainer.callbacks"]]}


def waits_by_file(counts):
    by_file = {}
    for place, count in counts.waits.items():
        file = place.partition(":")[0]
        by_file[file] = by_file.get(file, 0) + count
    return by_file
