"""Rates for each served model and deadline tier."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from django.db import transaction

from billing.errors import DomainError
from billing.models import Rate
from billing.money import format_usd
from billing.pricing import Price

DEFAULT_TIERS = {
    timedelta(hours=1): Price(input=100_000, output=400_000),
    timedelta(hours=6): Price(input=75_000, output=300_000),
    timedelta(hours=24): Price(input=50_000, output=200_000),
}


@transaction.atomic
def set_rates(model_name: str, tiers: Mapping[timedelta, Price]) -> None:
    """Replace all of a model's tiers. Jobs keep the rates that they were admitted with."""
    if any(max(price.input, price.output) > Rate.MAX for price in tiers.values()):
        raise DomainError(f"A rate is at most {format_usd(Rate.MAX)} for a million tokens.")
    Rate.objects.filter(model_name=model_name).exclude(window__in=tiers).delete()
    for window, price in tiers.items():  # A tier that stays keeps its row, and so its history.
        prices = {"input_rate": price.input, "output_rate": price.output}
        Rate.objects.update_or_create(model_name=model_name, window=window, defaults=prices)


def tiers_of(model_name: str) -> list[Rate]:
    """The model's tiers, from the shortest completion window to the longest."""
    tiers = list(Rate.objects.filter(model_name=model_name))
    if not tiers:
        raise DomainError(
            f"The model {model_name!r} has no rates: ask the operator to set them.",
            code="model_not_priced",
        )
    return tiers


def tier_for(window: timedelta, tiers: Sequence[Rate]) -> Rate:
    """The longest tier that does not exceed the completion window, else the shortest."""
    return next((tier for tier in reversed(tiers) if tier.window <= window), tiers[0])
