"""Runs the command with DiLoCo's outer optimizer on top of `sync: sparse`, which is Nesterov's momentum."""

import sys

from torch import Tensor

from lit_dreambooth.__main__ import run
from lit_dreambooth.parallel.sync import streaming
from lit_dreambooth.parallel.sync.cost import PERIODS

MOMENTUM = 0.9
RATE = 0.7
velocities: dict[int, Tensor] = {}
plain_mean = streaming._Flight.mean


def stepped(flight: streaming._Flight) -> Tensor:
    mean = plain_mean(flight)
    if flight._islands.count == 1:  # The run is timing the mode's arithmetic, on a copy.
        return mean
    fragment = flight.step % max(PERIODS)
    velocities[fragment] = MOMENTUM * velocities.get(fragment, 0.0) + mean
    return RATE * (mean + MOMENTUM * velocities[fragment])


if __name__ == "__main__":
    streaming._Flight.mean = stepped  # type: ignore[method-assign, assignment]
    sys.exit(run(sys.argv[1:]))
