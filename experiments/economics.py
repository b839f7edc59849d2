"""What a million tokens cost on a machine, and what is left at our rates. No I/O.

Amounts are micro-USD. None is unknown, which is never counted as 0.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from billing.pricing import MILLION, Price, Tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Work:
    """The tokens and working time measured on a machine during its paid time."""

    tokens: Tokens
    working_seconds: float
    paid_seconds: float

    @property
    def utilisation(self) -> float:
        return self.working_seconds / self.paid_seconds


@dataclass(frozen=True, slots=True, kw_only=True)
class Fees:
    """The parts of an estimate, over the whole paid time."""

    compute: int | None
    storage: int | None
    ancillary: int | None

    @property
    def unknown(self) -> list[str]:
        return [part for part in ("compute", "storage", "ancillary") if getattr(self, part) is None]

    @property
    def known_total(self) -> int | None:
        """The sum of the known fees in micro-USD: a lower bound, unless every fee is known."""
        if self.compute is None:
            return None
        return self.compute + (self.storage or 0) + (self.ancillary or 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Margin:
    revenue_micro_usd: int
    margin_micro_usd: int
    margin_share: float | None
    # The share of the paid time that must run at the measured speed. Over 1, it cannot pay.
    break_even_utilisation: float | None

    @classmethod
    def of(cls, work: Work, cost: int, price: Price) -> Self:
        revenue = price.cost(work.tokens)
        return cls(
            revenue_micro_usd=revenue,
            margin_micro_usd=revenue - cost,
            margin_share=(revenue - cost) / revenue if revenue else None,
            break_even_utilisation=work.utilisation * cost / revenue if revenue else None,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Saving:
    reference_micro_usd: int
    saving_micro_usd: int
    saving_share: float | None

    @classmethod
    def of(cls, work: Work, cost: int, reference: Price) -> Self:
        other = reference.cost(work.tokens)
        return cls(
            reference_micro_usd=other,
            saving_micro_usd=other - cost,
            saving_share=(other - cost) / other if other else None,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Economics:
    """Unit costs and margins from one cost: an estimate or an invoice, never a mix."""

    cost_micro_usd: int
    micro_usd_per_million_tokens: int
    micro_usd_per_million_output_tokens: int
    micro_usd_per_million_tokens_if_never_idle: int
    tiers: dict[str, Margin]
    saving: Saving | None

    @classmethod
    def of(cls, work: Work, cost: int, tiers: Mapping[str, Price], reference: Price | None) -> Self:
        tokens = work.tokens.input + work.tokens.output
        return cls(
            cost_micro_usd=cost,
            micro_usd_per_million_tokens=per_million(cost, tokens),
            micro_usd_per_million_output_tokens=per_million(cost, work.tokens.output),
            micro_usd_per_million_tokens_if_never_idle=per_million(cost * work.utilisation, tokens),
            tiers={name: Margin.of(work, cost, price) for name, price in tiers.items()},
            saving=Saving.of(work, cost, reference) if reference else None,
        )


def per_million(micro_usd: float, tokens: int) -> int:
    return round(micro_usd * MILLION / tokens)


def cost_of_time(hourly_micro_usd: int | None, seconds: float) -> int | None:
    return None if hourly_micro_usd is None else math.ceil(hourly_micro_usd * seconds / 3600)
