"""The hours of the day in which a server may be used."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Self

_DAY = 24 * 60
_CLOCK = r"\s*([01]?\d|2[0-3]|24(?!:[1-9]|:0[1-9]))(?::([0-5]\d))?\s*"


@dataclass(frozen=True, slots=True)
class Hours:
    spans: tuple[tuple[int, int], ...] = ((0, _DAY),)  # The first minute, and how many follow.

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads spans such as `22:00-06:00,12-13`. Raises ValueError."""
        return cls(tuple(map(_parse_span, text.split(","))))

    def include(self, moment: datetime) -> bool:
        minute = 60 * moment.hour + moment.minute
        return any((minute - start) % _DAY < length for start, length in self.spans)


def _parse_span(text: str) -> tuple[int, int]:
    if found := re.fullmatch(f"{_CLOCK}-{_CLOCK}", text):
        start, end = (60 * int(found[n]) + int(found[n + 1] or 0) for n in (1, 3))
        if start != end:
            return start, (end - start) % _DAY or _DAY
    raise ValueError(f"{text!r} is not a span of hours, such as 22:00-06:00")
