"""Values from a provider's JSON. One that is missing or makes no sense is None."""

from datetime import UTC, datetime
from typing import Any

_MAX_NUMBER = 10**9


def mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def mappings(value: object) -> list[dict[str, Any]]:
    return [mapping(item) for item in value] if isinstance(value, list) else []


def text(value: object) -> str | None:
    """Safe to print and to store."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        return None
    return "".join(c if c.isprintable() else "?" for c in str(value)[:200]).strip() or None


def number(value: object, *, at_most: float = _MAX_NUMBER) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if 0 <= value <= at_most else None


def size(value: object, *, per: float = 1) -> float | None:
    """For what cannot be 0, which providers write for "not known"."""
    return round((number(value) or 0) / per, 1) or None


def count(value: object) -> int | None:
    return int(number(value, at_most=10**4) or 0) or None


def fee(usd: object) -> int | None:
    amount = number(usd)
    return None if amount is None else round(amount * 10**6)


def price(usd: object) -> int | None:
    """Traffic can be free. A GPU never is."""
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
