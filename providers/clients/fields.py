"""Lenient readers for a provider's JSON. A missing or implausible value becomes None."""

from datetime import UTC, datetime
from typing import Any

_MAX_NUMBER = 10**9


def mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def mappings(value: object) -> list[dict[str, Any]]:
    return [mapping(item) for item in value] if isinstance(value, list) else []


def text(value: object) -> str | None:
    """A string or an integer as text that is safe to print and to store."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        return None
    return "".join(c if c.isprintable() else "?" for c in str(value)[:200]).strip() or None


def number(value: object, *, at_most: float = _MAX_NUMBER) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if 0 <= value <= at_most else None


def size(value: object, *, per: float = 1) -> float | None:
    """A positive number divided by `per`. Providers write 0 for "unknown"."""
    return round((number(value) or 0) / per, 1) or None


def count(value: object) -> int | None:
    return int(number(value, at_most=10**4) or 0) or None


def fee(usd: object) -> int | None:
    amount = number(usd)
    return None if amount is None else round(amount * 10**6)


def price(usd: object) -> int | None:
    """A GPU's price in micro-USD. Unlike a fee, it cannot be 0, so 0 means unknown."""
    return fee(usd) or None


def timestamp(value: object) -> datetime | None:
    try:
        if isinstance(value, str):
            found = datetime.fromisoformat(value)
            return found if found.tzinfo else found.replace(tzinfo=UTC)
        seconds = number(value, at_most=10**10)
        return datetime.fromtimestamp(seconds, UTC) if seconds else None
    except ValueError:
        return None
