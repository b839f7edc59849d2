"""Text formats for offers and instances."""

from datetime import datetime

from billing.money import format_usd
from providers.models import Instance
from providers.offers import Machine, Offer

UNKNOWN = "unknown"


def usd(micro_usd: int | None) -> str:
    """Format micro-USD as dollars, rounded to a hundredth of a cent."""
    return UNKNOWN if micro_usd is None else format_usd(round(micro_usd, -2) or micro_usd)


def hardware(of: Offer | Machine | Instance) -> str:
    return f"{of.gpu_count or '?'} x {of.gpu_name or UNKNOWN}"


def moment(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S} UTC"
