"""The common cards, so that a job can be priced before a machine is rented. No figure here was measured by us."""

import re
from dataclasses import dataclass

from lit_dreambooth.parallel.cost import Link

BANDWIDTH_SHARE = 0.78
"""Kernels reach about this much of the memory's rated bandwidth."""
PCIE_3, PCIE_4 = (Link(rate * 1e9, 3e-5) for rate in (6, 12))
NVLINK_2, NVLINK_3, NVLINK_4, NVLINK_5 = (Link(rate * 1e9, 2e-5) for rate in (110, 220, 350, 650))


@dataclass(frozen=True)
class Card:
    gib: float
    """This much of its memory is usable."""
    rated_tflops: float
    """Its maker gives this for dense 16-bit products that are summed in fp32."""
    rated_gb_per_second: float
    link: Link
    """An all-reduce between such cards in one node usually reaches this."""
    reached_share: float = 0.6
    """Large products reach about this much of the rated arithmetic. A consumer card's rating is easier to reach."""

    @property
    def memory(self) -> int:
        return int(self.gib * 2**30)

    @property
    def flops(self) -> float:
        return self.reached_share * self.rated_tflops * 1e12

    @property
    def bytes_per_second(self) -> float:
        return BANDWIDTH_SHARE * self.rated_gb_per_second * 1e9


CARDS = {
    "T4": Card(15, 65, 320, PCIE_3, 0.4),
    "V100": Card(16, 125, 900, NVLINK_2),
    "A10": Card(22.5, 125, 600, PCIE_4),
    "L4": Card(22.5, 121, 300, PCIE_4, 0.5),
    "L40S": Card(45, 362, 864, PCIE_4),
    "A4000": Card(16, 77, 448, PCIE_4),
    "A6000": Card(48, 155, 768, PCIE_4),
    "A100": Card(40, 312, 1555, NVLINK_3, 0.7),
    "A100-80GB": Card(80, 312, 2039, NVLINK_3, 0.7),
    "H100": Card(79.5, 989, 3350, NVLINK_4),
    "H200": Card(140, 989, 4800, NVLINK_4),
    "B200": Card(179, 2250, 7700, NVLINK_5),
    "RTX3060": Card(12, 25.5, 360, PCIE_3, 0.9),
    "RTX3090": Card(24, 71, 936, PCIE_3, 0.9),
    "RTX4090": Card(24, 165, 1008, PCIE_3, 0.9),
    "RTX5090": Card(32, 210, 1792, PCIE_4, 0.9),
}


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|[\W_]", "", name.lower())


def find(name: str) -> Card | None:
    """Takes `4090` and `NVIDIA GeForce RTX 4090` alike."""
    return next((card for known, card in CARDS.items() if _key(known) == _key(name)), None)
