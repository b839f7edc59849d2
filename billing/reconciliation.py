"""Proof that wallets and holds agree with the ledger. Run it on one snapshot of the database."""

from collections.abc import Iterator
from typing import Any

from django.db.models import Exists, F, OuterRef, Q, QuerySet, Subquery, Sum, Value
from django.db.models.functions import Coalesce, Concat

from billing.models import Hold, Posting, TopUp, Wallet

Kind = Posting.Kind


def mismatches() -> Iterator[str]:
    """One sentence for each figure that is not what the records behind it add up to."""
    wallets, postings = Wallet.objects.select_related("tenant"), Posting.objects.all()
    for part in ("available", "held", "debt"):
        yield from unequal(wallets, f"{part}_micro_usd", postings, "wallet", f"{part}_change")
    yield from unequal(wallets, "held_micro_usd", Hold.objects.all(), "wallet", "held_micro_usd")

    holds = Hold.objects.all()
    yield from unequal(holds, "held_micro_usd", postings, "hold", "held_change")
    for field, kind in (("captured_micro_usd", Kind.CAPTURE), ("refunded_micro_usd", Kind.REFUND)):
        yield from unequal(holds, field, postings.filter(kind=kind), "hold", "amount_micro_usd")
    yield from _unbalanced_postings()
    yield from _uncredited_top_ups()


def unequal(
    owners: QuerySet[Any], field: str, records: QuerySet[Any], link: str, summed: str
) -> Iterator[str]:
    """Compare each owner's `field` with the sum of `summed` over the records that link to it."""
    sums = records.filter(**{link: OuterRef("pk")}).values(link).annotate(total=Sum(summed))
    totalled = owners.annotate(total=Coalesce(Subquery(sums.values("total")), 0))
    for owner in totalled.exclude(**{field: F("total")}):
        yield (
            f"{owner}: {field} is {getattr(owner, field)}, but its "
            f"{records.model._meta.verbose_name_plural} add up to {owner.total}."
        )


def _uncredited_top_ups() -> Iterator[str]:
    credit = Posting.objects.filter(
        source=Concat(Value("stripe:"), OuterRef("session_id")),
        wallet=OuterRef("tenant"),
        amount_micro_usd=OuterRef("amount_micro_usd"),
    )
    for top_up in TopUp.objects.filter(~Exists(credit), status=TopUp.Status.PAID):
        yield f"{top_up}: it was paid, but its wallet has no such credit."


def _unbalanced_postings() -> Iterator[str]:
    amount = F("amount_micro_usd")
    balanced = (
        Q(kind__in=[Kind.CREDIT, Kind.REFUND], net=amount)
        | Q(kind__in=[Kind.CAPTURE, Kind.REVERSAL], net=-amount)
        | Q(kind__in=[Kind.HOLD, Kind.RELEASE], net=0)
    )
    net = F("available_change") + F("held_change") - F("debt_change")
    for posting in Posting.objects.alias(net=net).exclude(balanced):
        yield f"Posting {posting.source}: its changes do not add up to a {posting}."
