"""Reconciliation: checking that wallets and holds agree with the ledger."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from django.db import connection, transaction
from django.db.models import Exists, F, Max, Model, OuterRef, Q, QuerySet, Subquery, Sum, Value
from django.db.models.functions import Coalesce, Concat

from billing.models import Hold, Posting, TopUp, Wallet

Kind = Posting.Kind
Row = TypeVar("Row", bound=Model)

_BALANCES = ("available", "held", "debt")
_PAGE_ROWS = 20_000
_PAGE_HOLDS = 100  # Each has a posting for every settlement of its job.


@contextmanager
def snapshot() -> Iterator[None]:
    """A read-only transaction in which every query sees the database as the first one did."""
    owns_transaction = not connection.in_atomic_block
    with transaction.atomic(), connection.cursor() as cursor:
        if owns_transaction:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
        yield


def mismatches() -> Iterator[str]:
    """Yield a sentence for each total that differs from its records. Call it in a `snapshot`."""
    yield from _wallets_against_postings(Wallet.objects.all())
    yield from _wallets_against_holds()
    yield from _holds_against_postings(Hold.objects.all())
    yield from _unbalanced_postings(Posting.objects.all())
    yield from _uncredited_top_ups(TopUp.objects.all())


def mismatches_in_pages() -> list[str]:
    """Find the same mismatches with no long snapshot. Each comparison is one statement."""
    found = [*_wallets_against_postings(_wallets_to_recheck()), *_wallets_against_holds()]
    for holds in _pages(Hold.objects.all(), _PAGE_HOLDS):
        found += _holds_against_postings(holds)
    for postings in _pages(Posting.objects.all(), _PAGE_ROWS):
        found += _unbalanced_postings(postings)
    for top_ups in _pages(TopUp.objects.all(), _PAGE_ROWS):
        found += _uncredited_top_ups(top_ups)
    return found


def bad_totals(
    owners: QuerySet[Any], field: str, records: QuerySet[Any], fk: str, summed: str
) -> Iterator[str]:
    """Yield a sentence for each owner whose `field` is not the sum of its records' `summed`."""
    sums = records.filter(**{fk: OuterRef("pk")}).values(fk).annotate(total=Sum(summed))
    totalled = owners.annotate(total=Coalesce(Subquery(sums.values("total")), 0))
    for owner in totalled.exclude(**{field: F("total")}):
        yield (
            f"{owner}: {field} is {getattr(owner, field)}, but its "
            f"{records.model._meta.verbose_name_plural} add up to {owner.total}."
        )


def _pages(rows: QuerySet[Row], size: int) -> Iterator[QuerySet[Row]]:
    for start in range(0, _last_id(rows), size):
        yield rows.filter(pk__gt=start, pk__lte=start + size)


def _last_id(rows: QuerySet[Any]) -> int:
    return int(rows.aggregate(last=Max("pk", default=0))["last"])


def _wallets_to_recheck() -> QuerySet[Wallet]:
    """The wallets whose balances differ from their postings, summed a page at a time.

    Postings never change, so only the newest must be read on one snapshot with the balances. One
    that commits just after its page was read is missed, so these wallets need a second check.
    """
    last = _last_id(Posting.objects.all())
    sums: Counter[tuple[int, str]] = Counter()
    for postings in _pages(Posting.objects.filter(pk__lte=last), _PAGE_ROWS):
        sums.update(_changes(postings))
    with snapshot():
        sums.update(_changes(Posting.objects.filter(pk__gt=last)))
        differing = [
            wallet.pk
            for wallet in Wallet.objects.all()
            if any(getattr(wallet, f"{p}_micro_usd") != sums[wallet.pk, p] for p in _BALANCES)
        ]
    return Wallet.objects.filter(pk__in=differing)


def _changes(postings: QuerySet[Posting]) -> dict[tuple[int, str], int]:
    """The postings' net change in micro-USD, by wallet id and balance name."""
    rows = postings.values("wallet").annotate(**{p: Sum(f"{p}_change") for p in _BALANCES})
    return {(row["wallet"], part): row[part] for row in rows for part in _BALANCES}


def _wallets_against_postings(wallets: QuerySet[Wallet]) -> Iterator[str]:
    wallets, postings = wallets.select_related("tenant"), Posting.objects.all()
    for part in _BALANCES:
        yield from bad_totals(wallets, f"{part}_micro_usd", postings, "wallet", f"{part}_change")


def _wallets_against_holds() -> Iterator[str]:
    wallets = Wallet.objects.select_related("tenant")
    holds = Hold.objects.filter(closed_at=None)  # A constraint keeps the closed ones empty.
    return bad_totals(wallets, "held_micro_usd", holds, "wallet", "held_micro_usd")


def _holds_against_postings(holds: QuerySet[Hold]) -> Iterator[str]:
    postings = Posting.objects.all()
    yield from bad_totals(holds, "held_micro_usd", postings, "hold", "held_change")
    for field, kind in (("captured_micro_usd", Kind.CAPTURE), ("refunded_micro_usd", Kind.REFUND)):
        yield from bad_totals(holds, field, postings.filter(kind=kind), "hold", "amount_micro_usd")


def _uncredited_top_ups(top_ups: QuerySet[TopUp]) -> Iterator[str]:
    credit = Posting.objects.filter(
        source=Concat(Value("stripe:"), OuterRef("session_id")),
        wallet=OuterRef("tenant"),
        amount_micro_usd=OuterRef("amount_micro_usd"),
    )
    for top_up in top_ups.filter(~Exists(credit), status=TopUp.Status.PAID):
        yield f"{top_up}: it was paid, but its wallet has no such credit."


def _unbalanced_postings(postings: QuerySet[Posting]) -> Iterator[str]:
    amount = F("amount_micro_usd")
    balanced = (
        Q(kind__in=[Kind.CREDIT, Kind.REFUND], net=amount)
        | Q(kind__in=[Kind.CAPTURE, Kind.REVERSAL], net=-amount)
        | Q(kind__in=[Kind.HOLD, Kind.RELEASE], net=0)
    )
    net = F("available_change") + F("held_change") - F("debt_change")
    for posting in postings.alias(net=net).exclude(balanced):
        yield f"Posting {posting.source}: its changes do not add up to a {posting}."
