"""Parsing and formatting USD. Everywhere else, amounts are integers of micro-USD."""

from decimal import Decimal, InvalidOperation

from billing.errors import DomainError

MICRO_PER_USD = 1_000_000
MICRO_PER_CENT = 10_000
MAX_USD = 10**9  # Far inside a bigint, even when added up.


def parse_usd(text: str, *, param: str | None = None) -> int:
    try:
        usd = Decimal(text.strip().removeprefix("$"))
        valid = 0 <= usd <= MAX_USD and usd == round(usd, 6)
    except InvalidOperation:
        valid = False
    if not valid:
        raise DomainError(
            f"{text[:40]!r} is not an amount of USD: give a number from 0 to {MAX_USD:,} with at "
            "most six decimals, such as 2.50.",
            param=param,
        )
    return int(usd * MICRO_PER_USD)


def format_usd(micro_usd: int) -> str:
    """Format an amount exactly, with at least two decimals: $12.50, $0.000314."""
    whole, fraction = divmod(abs(micro_usd), MICRO_PER_USD)
    decimals = f"{fraction:06d}".rstrip("0").ljust(2, "0")
    return f"{'-' if micro_usd < 0 else ''}${whole:,}.{decimals}"


def as_usd(micro_usd: int) -> Decimal:
    """The amount in USD with all six decimals, for files that programs read."""
    return Decimal(micro_usd).scaleb(-6)
