"""Sizes a job's credit hold, and decides how many of its requests the hold can pay for."""

from collections.abc import Sequence
from dataclasses import dataclass

from billing.pricing import Price, Tokens
from scheduling.policy.lengths import Lengths

# Used until some outputs are known. Holding every output limit would lock tens of times the cost.
GUESSED_OUTPUT_TOKENS = 256


def likely_usage(worst: Tokens, requests: int, lengths: Lengths) -> Tokens:
    mean = lengths.mean if lengths.evidence else GUESSED_OUTPUT_TOKENS
    return Tokens(worst.input, min(worst.output, round(requests * mean)))


def opening_hold(price: Price, *, likely: Tokens, worst: Tokens, cap: int | None) -> int:
    """The first hold in micro-USD: 125% of the likely cost, within the worst case and the cap."""
    amount = min(price.cost(likely) * 5 // 4, price.cost(worst))
    return amount if cap is None else min(amount, cap)


@dataclass(frozen=True, slots=True, kw_only=True)
class JobFunds:
    """A job's money, in micro-USD."""

    price: Price
    committed: Tokens  # What it has used, and the worst case of what is in flight.
    funded: int  # Captured or held.
    available: int  # In the wallet.
    worst_cost: int  # If every unfinished request ran to its limit.
    cap: int | None

    @property
    def ceiling(self) -> int:
        """The most that the job may come to cost."""
        credit = self.funded + self.available
        return credit if self.cap is None else min(credit, self.cap)


@dataclass(frozen=True, slots=True, kw_only=True)
class Funding:
    count: int  # How many of the requests may be leased.
    growth: int  # What the hold must take from the wallet first.
    next_cost: int | None  # The job's worst total with one more request; None if all fit.


def affordable(funds: JobFunds, *, queued: int, leased: int) -> int:
    """How many of the queued requests the funds cover, at their mean worst case.

    A job with nothing in flight may always try one: `fund` then says how much credit it needs.
    """
    committed = funds.price.cost(funds.committed)
    if funds.worst_cost <= max(funds.ceiling, committed):
        return queued
    count = queued * (funds.ceiling - committed) // (funds.worst_cost - committed)
    return max(count, 0 if leased else 1)


def fund(funds: JobFunds, worst_cases: Sequence[Tokens]) -> Funding:
    """How many of these requests, in order, can be paid at worst, and the hold that this needs."""
    ceiling = funds.ceiling
    count, committed, needed, next_cost = 0, funds.committed, 0, None
    for worst in worst_cases:
        committed += worst
        cost = funds.price.cost(committed)
        if cost > ceiling:
            next_cost = cost
            break
        count, needed = count + 1, cost
    if needed <= funds.funded:
        return Funding(count=count, growth=0, next_cost=next_cost)
    # Grow by 10% extra, or every lease would write to the ledger.
    target = min(needed + needed // 10, ceiling, max(needed, funds.worst_cost))
    return Funding(count=count, growth=target - funds.funded, next_cost=next_cost)
