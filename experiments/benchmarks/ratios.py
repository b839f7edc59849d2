"""Paired ratios with their spread. Repeats vary on shared cores, so one alone says little."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, slots=True)
class Spread:
    median: float
    lowest: float
    highest: float
    ratios: list[float]

    @classmethod
    def of(cls, ratios: Iterable[float]) -> Self:
        values = list(ratios)
        return cls(statistics.median(values), min(values), max(values), values)

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.lowest:.2f} to {self.highest:.2f})"


@dataclass(frozen=True, slots=True)
class Growth:
    """One figure in a small case and in a large one."""

    small: float
    large: float
    ratio: float

    @classmethod
    def of(cls, small: float, large: float) -> Self:
        return cls(small, large, large / small)
