"""The limits of a completion window, which is written as a rate's tier is."""

from datetime import timedelta

from billing.durations import format_duration, parse_duration

__all__ = ["LONGEST_WINDOW", "SHORTEST_WINDOW", "format_duration", "parse_duration"]

SHORTEST_WINDOW = timedelta(seconds=10)
LONGEST_WINDOW = timedelta(days=7)
