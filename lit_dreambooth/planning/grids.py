"""When a run draws its grids, and how much each may sample."""

import math
from typing import NamedTuple

from lit_dreambooth.planning.choosing import FORWARD_SHARE
from lit_dreambooth.settings import SampleSettings

SHARE_OF_TIME = 0.1
FEWEST_SAMPLING_STEPS = 10
SHORTEST_INTERVAL = 5


class Pace(NamedTuple):
    every: int | None
    images: int
    steps: int
    """These two are for each prompt of the grids before the last, the first one included."""
    last_images: int
    last_steps: int

    def early_grids(self, run_steps: int) -> int:
        return 1 + ((run_steps - 1) // self.every if self.every else 0)


def pace(
    asked: SampleSettings, resolved: SampleSettings, passes: int, run_steps: int, trained_images: int, is_lora: bool
) -> Pace:
    """One sampling step of one image for each prompt takes so many forward `passes`. A run's step has `trained_images`.

    With `samples.grids`, what fits goes first to a second image in the last grid, then to the earlier grids' steps, and
    then to more images. It is counted and not timed, so that a run draws the same grids on any machine.
    """
    most, steps = resolved.images_per_prompt, resolved.steps
    assert most and steps
    if asked.every or not asked.grids or run_steps < 1:
        return Pace(asked.every, most, steps, most, steps)
    every = max(math.ceil(run_steps / asked.grids), SHORTEST_INTERVAL)
    training = run_steps * trained_images / FORWARD_SHARE["lora" if is_lora else "full"]
    allowed = SHARE_OF_TIME / (1 - SHARE_OF_TIME) * training / max(passes, 1)

    def fits(one: Pace) -> bool:
        return one.early_grids(run_steps) * one.images * one.steps + one.last_images * steps <= allowed

    chosen = Pace(every, 1, min(steps, FEWEST_SAMPLING_STEPS), asked.images_per_prompt or 1, steps)
    for name, limit in (("last_images", min(most, 2)), ("steps", steps), ("last_images", most), ("images", most)):
        while getattr(chosen, name) < limit and fits(more := chosen._replace(**{name: getattr(chosen, name) + 1})):
            chosen = more
    return chosen
