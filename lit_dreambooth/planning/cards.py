"""The common GPUs, so that a job can be priced before a machine is rented. No figure here was measured by us.

The ratings are NVIDIA's. The sizes are what CUDA reports, which is less than the box says.
"""

import re
from dataclasses import dataclass, replace

from lit_dreambooth.parallel.sync.cost import Link

BANDWIDTH_SHARE = 0.78
"""Kernels reach about this much of the memory's rated bandwidth."""
PCIE_3, PCIE_4 = (Link(rate * 1e9, 3e-5) for rate in (6, 12))
NVLINK_2, NVLINK_3, NVLINK_4, NVLINK_5 = (Link(rate * 1e9, 2e-5) for rate in (110, 220, 350, 650))
GEFORCE_GIB = {6: 5.6, 8: 7.6, 10: 9.6, 11: 10.6, 12: 11.6, 16: 15.5, 24: 23.5, 32: 31.3}
"""CUDA reports about so much of a GeForce whose box has that size."""
TURING, AMPERE, ADA, HOPPER, BLACKWELL = (7, 5), (8, 6), (8, 9), (9, 0), (12, 0)
FP32_SLOWDOWN = {(7, 0): 8, TURING: 8, (8, 0): 16, AMPERE: 4, ADA: 4, HOPPER: 15, (10, 0): 30, BLACKWELL: 4}
"""A GPU's rating for fp32 is so many times lower. That of a GeForce from Ampere on is half."""
GEFORCE_SHARE = 0.9
UNIMPORTANT_WORDS = r"nvidia|geforce|tesla|rtx|sxm\d?|hbm\de?|generation|workstation|edition|gpu|mega"


@dataclass(frozen=True)
class Card:
    gib: float
    """CUDA reports this much memory."""
    capability: tuple[int, int]
    rated_tflops: float
    """Its maker gives this for dense 16-bit products that are summed in fp32."""
    rated_gb_per_second: float
    link: Link
    """An all-reduce between such GPUs in one node usually reaches this."""
    reached_share: float = 0.6
    """Large products reach about this much of the rated arithmetic. A GeForce's rating is easier to reach."""
    int8_gain: float = 2
    """It multiplies int8 so many times as fast. A GeForce is rated at 4, and is taken to reach 3."""

    @property
    def memory(self) -> int:
        return int(self.gib * 2**30)

    @property
    def flops(self) -> float:
        return self.reached_share * self.rated_tflops * 1e12

    @property
    def bytes_per_second(self) -> float:
        return BANDWIDTH_SHARE * self.rated_gb_per_second * 1e9

    def gain_in(self, kind: str | None) -> float:
        """It multiplies int8 or fp8 so many times as fast as 16 bits."""
        return self.int8_gain if kind == "int8" else 2

    def in_fp32(self) -> "Card":
        """Gives the same GPU, as it computes without its tensor cores."""
        slowdown = FP32_SLOWDOWN.get(self.capability, 1)
        if self.reached_share == GEFORCE_SHARE and self.capability != TURING:
            slowdown = 2
        return replace(self, rated_tflops=self.rated_tflops / slowdown)


def _geforce(size: int, capability: tuple[int, int], cores: int, boost_ghz: float, gb_per_second: float) -> Card:
    """Its tensor cores make four such operations a cycle for each CUDA core, and twice as many on Turing."""
    per_cycle = 8 if capability == TURING else 4
    link = PCIE_4 if capability == BLACKWELL else PCIE_3
    tflops = per_cycle * cores * boost_ghz / 1000
    return Card(GEFORCE_GIB[size], capability, tflops, gb_per_second, link, GEFORCE_SHARE, int8_gain=3)


CARDS = {
    "T4": Card(14.5, TURING, 65, 320, PCIE_3, 0.4),
    "V100": Card(15.7, (7, 0), 125, 900, NVLINK_2),
    "V100-32GB": Card(31.7, (7, 0), 125, 900, NVLINK_2),
    "A10": Card(22.0, AMPERE, 125, 600, PCIE_4),
    "A10G": Card(22.0, AMPERE, 70, 600, PCIE_4, GEFORCE_SHARE),
    "A40": Card(44.3, AMPERE, 150, 696, PCIE_4),
    "L4": Card(22.0, ADA, 121, 300, PCIE_4, 0.5),
    "L40S": Card(44.3, ADA, 362, 864, PCIE_4),
    "A4000": Card(15.6, AMPERE, 77, 448, PCIE_4),
    "A5000": Card(23.5, AMPERE, 111, 768, PCIE_4),
    "A6000": Card(47.4, AMPERE, 155, 768, PCIE_4),
    "RTX6000Ada": Card(47.4, ADA, 364, 960, PCIE_4),
    "A100": Card(39.4, (8, 0), 312, 1555, NVLINK_3, 0.7),
    "A100-80GB": Card(79.1, (8, 0), 312, 2039, NVLINK_3, 0.7),
    "H100": Card(79.1, HOPPER, 989, 3350, NVLINK_4),
    "H100-PCIe": Card(79.1, HOPPER, 756, 2000, PCIE_4),
    "H200": Card(139.7, HOPPER, 989, 4800, NVLINK_4),
    "B200": Card(178.3, (10, 0), 2250, 7700, NVLINK_5),
    "RTX2060": _geforce(6, TURING, 1920, 1.68, 336),
    "RTX2080Ti": _geforce(11, TURING, 4352, 1.55, 616),
    "RTX3060": _geforce(12, AMPERE, 3584, 1.78, 360),
    "RTX3060Ti": _geforce(8, AMPERE, 4864, 1.67, 448),
    "RTX3070": _geforce(8, AMPERE, 5888, 1.73, 448),
    "RTX3070Ti": _geforce(8, AMPERE, 6144, 1.77, 608),
    "RTX3080": _geforce(10, AMPERE, 8704, 1.71, 760),
    "RTX3080-12GB": _geforce(12, AMPERE, 8960, 1.71, 912),
    "RTX3080Ti": _geforce(12, AMPERE, 10240, 1.67, 912),
    "RTX3090": _geforce(24, AMPERE, 10496, 1.70, 936),
    "RTX3090Ti": _geforce(24, AMPERE, 10752, 1.86, 1008),
    "RTX4060": _geforce(8, ADA, 3072, 2.46, 272),
    "RTX4060Ti": _geforce(8, ADA, 4352, 2.54, 288),
    "RTX4060Ti-16GB": _geforce(16, ADA, 4352, 2.54, 288),
    "RTX4070": _geforce(12, ADA, 5888, 2.48, 504),
    "RTX4070Super": _geforce(12, ADA, 7168, 2.48, 504),
    "RTX4070Ti": _geforce(12, ADA, 7680, 2.61, 504),
    "RTX4070TiSuper": _geforce(16, ADA, 8448, 2.61, 672),
    "RTX4080": _geforce(16, ADA, 9728, 2.51, 717),
    "RTX4080Super": _geforce(16, ADA, 10240, 2.55, 736),
    "RTX4090": _geforce(24, ADA, 16384, 2.52, 1008),
    "RTX5060": _geforce(8, BLACKWELL, 3840, 2.50, 448),
    "RTX5060Ti": _geforce(8, BLACKWELL, 4608, 2.57, 448),
    "RTX5060Ti-16GB": _geforce(16, BLACKWELL, 4608, 2.57, 448),
    "RTX5070": _geforce(12, BLACKWELL, 6144, 2.51, 672),
    "RTX5070Ti": _geforce(16, BLACKWELL, 8960, 2.45, 896),
    "RTX5080": _geforce(16, BLACKWELL, 10752, 2.62, 960),
    "RTX5090": _geforce(32, BLACKWELL, 21760, 2.41, 1792),
}


def _model_and_size(name: str) -> tuple[str, int | None]:
    """Splits `NVIDIA A100-SXM4-80GB` into `a100` and 80."""
    name = name.lower()
    size = re.search(r"(?<![a-z\d])(\d{1,3}) ?(gb|gib|g)\b", name)
    rest = name.replace(size[0], "") if size else name
    return re.sub(rf"{UNIMPORTANT_WORDS}|[\W_]", "", rest), int(size[1]) if size else None


def _is_sold_with(card: Card, size: int) -> bool:
    return 0.9 * size <= card.gib <= size


def sizes_of(name: str) -> list[Card]:
    """Gives each GPU that the name may mean, the smallest first.

    It takes `4090`, `rtx 4060 ti 16gb` and the names that nvidia-smi and the clouds give.
    """
    model, size = _model_and_size(name)
    for wanted in (model, model.removesuffix("pcie")):
        of_model = [card for known, card in CARDS.items() if _model_and_size(known)[0] == wanted]
        if found := [card for card in of_model if size is None or _is_sold_with(card, size)]:
            return found
    return []


def find(name: str) -> Card | None:
    """A model that comes in two sizes is the smaller one, unless the name has the size."""
    return next(iter(sizes_of(name)), None)


def of_name(name: str) -> Card:
    """A GPU that is not known counts as an RTX 4090."""
    return find(name) or CARDS["RTX4090"]
