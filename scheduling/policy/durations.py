"""The limits of a completion window, which is written as a rate's tier is."""

from datetime import timedelta

from billing.durations import format_duration, parse_duration

__all__ = [
    "LONGEST_WINDOW",
    "SHORTEST_WINDOW",
    "format_duration",
    "format_roughly",
    "parse_duration",
]

SHORTEST_WINDOW = timedelta(seconds=10)
LONGEST_WINDOW = timedelta(days=7)


def format_roughly(seconds: float) -> str:
    """At least a second, and from ten minutes on in whole minutes."""
    rounded = max(1, seconds) if seconds < 600 else round(seconds / 60) * 60
    return format_duration(timedelta(seconds=rounded))
