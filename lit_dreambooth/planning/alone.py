"""What one device would take for a whole step, from passes of two sizes.

The ranks' times cannot be summed for it: a device that waits for its host takes two images as fast as one.
"""

from dataclasses import dataclass

HOST_BOUND_SHARE = 0.6
"""A pass waits for its host if at least this much of its time does not depend on its images."""


@dataclass(frozen=True)
class PassTimes:
    seconds: dict[int, float]
    """A pass takes so long, by its number of images. There are one or two."""

    def of(self, images: int) -> float:
        """Gives the time that was measured, or else that on the line through both."""
        if images in self.seconds:
            return self.seconds[images]
        few, many = min(self.seconds), max(self.seconds)
        if few == many:
            return self.seconds[few] * images / few
        slope = (self.seconds[many] - self.seconds[few]) / (many - few)
        slope = min(max(slope, 0.0), self.seconds[many] / many)  # Noise can give any line.
        return self.seconds[many] + slope * (images - many)

    def step(self, images: int, at_once: int) -> float:
        whole, rest = divmod(images, at_once)
        return whole * self.of(at_once) + (self.of(rest) if rest else 0.0)

    def fixed_share(self, images: int) -> float:
        """So much of a pass would be left with no images."""
        return min(1.0, self.of(0) / self.of(images))


def sizes_to_time(own: int, alone: int, fitting: int) -> list[int]:
    """A rank has `own` images in a pass, and one device would have `alone`. `fitting` fit on the rank."""
    other = min(max(alone, own + 1), 2 * own, fitting)
    return sorted({own, other if other > own else max(own // 2, 1)})


@dataclass(frozen=True)
class Alone:
    passes_seconds: float
    """One device's passes take this long, for all of a step's images."""
    own_passes_seconds: float
    """A rank's own take this long where it exchanges nothing."""
    update_seconds: float | None
    """The whole update takes this long. It is None where each rank makes it in every step."""
    fixed_share: float
    fits: bool

    @property
    def waits_for_host(self) -> bool:
        return self.fixed_share >= HOST_BOUND_SHARE
