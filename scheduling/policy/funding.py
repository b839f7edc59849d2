"""How much credit a job sets aside, and which of its requests that lets run."""

from collections.abc import Sequence
from dataclasses import dataclass

from billing.pricing import Price, Tokens
from scheduling.policy.lengths import Lengths

# Until some answers are known. Holding every output limit would lock tens of times the real cost.
GUESSED_OUTPUT_TOKENS = 256


def likely_usage(worst: Tokens, requests: int, lengths: Lengths) -> Tokens:
    mean = lengths.mean if lengths.evidence else GUESSED_OUTPUT_TOKENS
    return Tokens(worst.input, min(worst.output, round(requests * mean)))


def opening_hold(price: Price, *, likely: Tokens, worst: Tokens, cap: int | None) -> int:
    """The likely cost and a quarter more, within the worst case and the customer's cap."""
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


def affordable(budget: JobFunds, *, queued: int, leased: int) -> int:
    """How many of the queued requests the budget covers, at their mean worst case.

    A job with nothing in flight may always try one: `fund` then says what it must wait for.
    """
    committed = budget.price.cost(budget.committed)
    if budget.worst_cost <= max(budget.ceiling, committed):
        return queued
    count = queued * (budget.ceiling - committed) // (budget.worst_cost - committed)
    return max(count, 0 if leased else 1)


def fund(budget: JobFunds, worst_cases: Sequence[Tokens]) -> Funding:
    """Lease requests in order for as long as their worst cases could be paid."""
    ceiling = budget.ceiling
    count, committed, needed, next_cost = 0, budget.committed, 0, None
    for worst in worst_cases:
        committed += worst
        cost = budget.price.cost(committed)
        if cost > ceiling:
            next_cost = cost
            break
        count, needed = count + 1, cost
    if needed <= budget.funded:
        return Funding(count=count, growth=0, next_cost=next_cost)
    # A tenth to spare, or every lease would write to the ledger.
    target = min(needed + needed // 10, ceiling, max(needed, budget.worst_cost))
    return Funding(count=count, growth=target - budget.funded, next_cost=next_cost)
