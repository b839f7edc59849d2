"""Parses and formats durations such as 90s, 37m, 1h30m and 7d."""

import re
from datetime import timedelta

from billing.errors import DomainError

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"([0-9]{1,7}(?:\.[0-9]{1,6})?) ?([dhms])"


def parse_duration(text: str, *, param: str | None = None) -> timedelta:
    plain = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART} ?){{1,4}}", plain):
        raise DomainError(
            f"{text[:40]!r} is not a duration: write it like 90s, 37m, 1h30m or 7d.", param=param
        )
    parts = re.findall(_PART, plain)
    return timedelta(seconds=round(sum(float(n) * _UNIT_SECONDS[unit] for n, unit in parts)))


def format_duration(duration: timedelta) -> str:
    """The duration as text, such as 1h30m. One day is written 24h, as OpenAI does."""
    left = round(duration.total_seconds())
    units = [(unit, size) for unit, size in _UNIT_SECONDS.items() if unit != "d" or left > size]
    text = ""
    for unit, size in units:
        count, left = divmod(left, size)
        text += f"{count}{unit}" if count else ""
    return text or "0s"
