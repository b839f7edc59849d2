"""Funding and durations."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from billing.errors import DomainError
from billing.pricing import Price, Tokens
from scheduling.policy.durations import format_duration, parse_duration
from scheduling.policy.funding import JobFunds, fund


@pytest.mark.parametrize(
    ("funded", "available", "cap", "count", "growth"),
    [(30, 0, None, 3, 0), (10, 15, None, 2, 12), (10, 99, None, 3, 20), (10, 99, 19, 1, 0)],
)
def test_requests_are_funded_while_their_worst_cases_fit(funded, available, cap, count, growth):
    budget = JobFunds(
        price=Price(10**6, 10**6),
        committed=Tokens(),
        funded=funded,
        available=available,
        worst_cost=30,
        cap=cap,
    )
    funding = fund(budget, [Tokens(5, 5)] * 3)

    assert (funding.count, funding.growth) == (count, growth)


@given(st.integers(0, 10**7))
def test_a_duration_reads_back_as_written(seconds):
    duration = timedelta(seconds=seconds)

    assert parse_duration(format_duration(duration)) == duration


@pytest.mark.parametrize("text", ["", "24", "h", "-1h", "1w", "1e9s", "9" * 30 + "d"])
def test_what_is_not_a_duration_is_refused(text):
    with pytest.raises(DomainError, match="is not a duration"):
        parse_duration(text)
