"""How the commands show offers and instances."""

from collections.abc import Iterable, Sequence
from datetime import datetime

import msgspec

from billing.money import format_usd
from providers.models import Instance
from providers.offers import Machine, Offer

UNKNOWN = "unknown"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Never wraps or cuts a cell, so that ids can be copied."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def usd(micro_usd: int | None) -> str:
    """To a hundredth of a cent."""
    return UNKNOWN if micro_usd is None else format_usd(round(micro_usd, -2) or micro_usd)


def hardware(of: Offer | Machine | Instance) -> str:
    return f"{of.gpu_count or '?'} x {of.gpu_name or UNKNOWN}"


def moment(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S} UTC"
