"""GPU models by name: their datasheet speeds, and whether the worker supports them."""

import re
from typing import NamedTuple

from providers.offers import Offer

MIN_COMPUTE_CAPABILITY = 7.5


class Datasheet(NamedTuple):
    memory_gb_per_second: int
    teraflops: int  # Dense, at 16 bits.


# Manufacturers' figures, rounded. The first row whose words are all in a GPU's name applies.
_DATASHEETS = {
    "B200": Datasheet(7700, 2250),
    "H200": Datasheet(4800, 835),
    "GH200": Datasheet(4000, 990),
    "H100 PCIE": Datasheet(2000, 755),
    "H100 NVL": Datasheet(3900, 835),
    "H100": Datasheet(3350, 990),
    "A100 80GB": Datasheet(1935, 310),
    "A100": Datasheet(1555, 310),
    "L40S": Datasheet(865, 360),
    "L40": Datasheet(865, 180),
    "L4": Datasheet(300, 120),
    "A40": Datasheet(695, 150),
    "A30": Datasheet(935, 165),
    "A10": Datasheet(600, 125),
    "T4": Datasheet(320, 65),
    "PRO 6000": Datasheet(1600, 440),
    "6000 ADA": Datasheet(960, 365),
    "A6000": Datasheet(770, 155),
    "A5000": Datasheet(770, 110),
    "A4000": Datasheet(450, 75),
    "5090": Datasheet(1790, 210),
    "5080": Datasheet(960, 110),
    "4090": Datasheet(1010, 165),
    "4080": Datasheet(715, 95),
    "3090": Datasheet(935, 70),
    "3080": Datasheet(760, 60),
}
SLOW_GPU = Datasheet(300, 30)

_BRANDS = {"NVIDIA", "GEFORCE", "TESLA", "GENERATION"}
_UNSUPPORTED = {"AMD", "RADEON", "INSTINCT", "MI300X", "V100", "P100", "P40", "P4", "K80"}


def words(gpu_name: str) -> frozenset[str]:
    """The normalised words of a GPU's name, which are the same for every provider's spelling."""
    name = re.sub(r"(\d) GB", r"\1GB", gpu_name.upper()).replace("ADA", " ADA")
    return frozenset(re.findall(r"[A-Z0-9]+", name)) - _BRANDS


def datasheet(gpu_name: str) -> Datasheet | None:
    found = words(gpu_name)
    return next((sheet for name, sheet in _DATASHEETS.items() if words(name) <= found), None)


def is_supported(offer: Offer) -> bool:
    """Whether vLLM's CUDA build, which the worker uses, runs on the offer's GPU."""
    capability = offer.compute_capability or MIN_COMPUTE_CAPABILITY
    return capability >= MIN_COMPUTE_CAPABILITY and not words(offer.gpu_name) & _UNSUPPORTED
