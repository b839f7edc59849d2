"""The ledger. Each movement of money is one posting, saved with the balances that it changes.

Functions that take a hold need its wallet's lock: get the hold from `open_hold` or `lock_holds`, in
the same transaction.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from django.db import transaction
from django.utils import timezone

from billing.errors import ConflictError, DomainError, InsufficientCreditError
from billing.models import Hold, Posting, Wallet
from billing.money import format_usd
from billing.rows import update_rows

Kind = Posting.Kind

# For each kind, the sign of its effect on free credit (available less debt) and on held credit.
_EFFECTS = {
    Kind.CREDIT: (1, 0),
    Kind.HOLD: (-1, 1),
    Kind.CAPTURE: (0, -1),
    Kind.RELEASE: (1, -1),
    Kind.REFUND: (1, 0),
    Kind.REVERSAL: (-1, 0),
}


class LedgerError(Exception):
    """A caller broke the ledger's rules. That is a bug, never a customer's mistake."""


def credit(tenant_id: int, micro_usd: int, *, source: str, memo: str = "") -> Posting:
    """Add credit, which repays debt first. Idempotent for each `source`."""
    return _post_once(tenant_id, Kind.CREDIT, micro_usd, source, memo)


def reverse(tenant_id: int, micro_usd: int, *, source: str, memo: str = "") -> Posting:
    """Reverse a card payment; any shortfall becomes debt. Idempotent for each `source`."""
    return _post_once(tenant_id, Kind.REVERSAL, micro_usd, source, memo)


def open_hold(tenant_id: int, micro_usd: int, *, reference: str) -> Hold:
    hold = open_holds(tenant_id, {reference: micro_usd})[reference]
    if isinstance(hold, InsufficientCreditError):
        raise hold
    return hold


def open_holds(
    tenant_id: int, micro_usd: Mapping[str, int]
) -> dict[str, Hold | InsufficientCreditError]:
    """Open a hold for each reference, in order. One that the wallet cannot cover gets the error."""
    wallet = lock_wallet(tenant_id)
    holds: dict[str, Hold | InsufficientCreditError] = {}
    with batch() as postings:
        for reference, amount in micro_usd.items():
            holds[reference] = hold = Hold(wallet=wallet, reference=reference)
            try:
                postings.grow(hold, amount)
            except InsufficientCreditError as error:
                holds[reference] = error
        Hold.objects.bulk_create(hold for hold in holds.values() if isinstance(hold, Hold))
    return holds


def lock_wallet(tenant_id: int) -> Wallet:
    return _lock_wallets([tenant_id])[tenant_id]


def lock_holds(hold_ids: Collection[int]) -> dict[int, Hold]:
    """Lock the holds' wallets, and return the holds by id. Holds of one wallet share its object."""
    holds = Hold.objects.filter(pk__in=hold_ids)
    wallets = _lock_wallets(set(holds.values_list("wallet_id", flat=True)))
    for hold in holds:
        hold.wallet = wallets[hold.wallet_id]
    return {hold.pk: hold for hold in holds}


class Batch:
    """Postings saved together, in three statements. Balances change in memory at each posting."""

    def __init__(self) -> None:
        self._postings: list[Posting] = []

    def grow(self, hold: Hold, micro_usd: int) -> None:
        _require_credit(hold.wallet, micro_usd)
        self.post_for_hold(hold, Kind.HOLD, micro_usd)

    def capture_up_to(self, hold: Hold, total_micro_usd: int) -> None:
        """Charge the hold until its captures reach a total, so a repeated call charges nothing."""
        micro_usd = total_micro_usd - hold.captured_micro_usd
        if micro_usd > hold.held_micro_usd:
            raise LedgerError(f"{hold} cannot pay {micro_usd} from {hold.held_micro_usd}")
        self.post_for_hold(hold, Kind.CAPTURE, micro_usd)

    def release(self, hold: Hold) -> None:
        """Return the held credit to the wallet. The hold stays open, and may grow again."""
        self.post_for_hold(hold, Kind.RELEASE, hold.held_micro_usd)

    def post_for_hold(self, hold: Hold, kind: Kind, micro_usd: int, memo: str = "") -> None:
        if hold.closed_at or micro_usd < 0:
            raise LedgerError(f"{hold} cannot take a {kind} of {micro_usd}")
        if micro_usd == 0:
            return
        hold.postings += 1
        posting = self.post(hold.wallet, kind, micro_usd, f"{hold.reference}:{hold.postings}", memo)
        posting.hold = hold
        hold.held_micro_usd += posting.held_change
        hold.captured_micro_usd += micro_usd if kind == Kind.CAPTURE else 0
        hold.refunded_micro_usd += micro_usd if kind == Kind.REFUND else 0

    def post(self, wallet: Wallet, kind: Kind, micro_usd: int, source: str, memo: str) -> Posting:
        free_sign, held_sign = _EFFECTS[kind]
        free = wallet.available_micro_usd - wallet.debt_micro_usd + free_sign * micro_usd
        posting = Posting(
            wallet=wallet,
            kind=kind,
            source=source,
            memo=memo,
            amount_micro_usd=micro_usd,
            available_change=max(free, 0) - wallet.available_micro_usd,
            held_change=held_sign * micro_usd,
            debt_change=max(-free, 0) - wallet.debt_micro_usd,
        )
        wallet.available_micro_usd += posting.available_change
        wallet.held_micro_usd += posting.held_change
        wallet.debt_micro_usd += posting.debt_change
        self._postings.append(posting)
        return posting

    def save(self) -> None:
        Posting.objects.bulk_create(self._postings)
        wallets = {posting.wallet for posting in self._postings}
        update_rows(wallets, ["available_micro_usd", "held_micro_usd", "debt_micro_usd"])
        update_rows(
            {posting.hold for posting in self._postings if posting.hold},
            ["postings", "held_micro_usd", "captured_micro_usd", "refunded_micro_usd"],
        )


@contextmanager
def batch() -> Iterator[Batch]:
    yield (postings := Batch())
    postings.save()


def close(hold: Hold, *, refund_micro_usd: int = 0, memo: str = "") -> None:
    """Close a hold, once: release what it still holds, and refund some of what it captured."""
    close_all({hold: refund_micro_usd}, memo=memo)


def close_all(refunds_micro_usd: Mapping[Hold, int], *, memo: str = "") -> None:
    with batch() as postings:
        for hold, refund in refunds_micro_usd.items():
            if not 0 <= refund <= hold.captured_micro_usd:
                raise LedgerError(f"{hold} cannot refund {refund} of {hold.captured_micro_usd}")
            postings.release(hold)
            postings.post_for_hold(hold, Kind.REFUND, refund, memo)
            hold.closed_at = timezone.now()
    update_rows(refunds_micro_usd.keys(), ["closed_at"])


def _lock_wallets(tenant_ids: Collection[int]) -> dict[int, Wallet]:
    wallets = Wallet.objects.select_for_update(no_key=True).filter(pk__in=tenant_ids)
    return {wallet.pk: wallet for wallet in wallets.order_by("pk")}


def _require_credit(wallet: Wallet, micro_usd: int) -> None:
    if wallet.debt_micro_usd:
        debt = format_usd(wallet.debt_micro_usd)
        raise InsufficientCreditError(f"The wallet owes {debt}: add credit to repay that first.")
    if micro_usd > wallet.available_micro_usd:
        raise InsufficientCreditError(
            f"This needs {format_usd(micro_usd)} of credit, but the wallet has "
            f"{format_usd(wallet.available_micro_usd)} available: add credit and try again."
        )


@transaction.atomic
def _post_once(tenant_id: int, kind: Kind, micro_usd: int, source: str, memo: str) -> Posting:
    if micro_usd <= 0:
        raise DomainError("The amount must be more than zero.")
    wallet = lock_wallet(tenant_id)
    earlier = Posting.objects.filter(source=source).first()
    if earlier is None:
        with batch() as postings:
            return postings.post(wallet, kind, micro_usd, source, memo)
    if (earlier.wallet_id, earlier.kind, earlier.amount_micro_usd) != (tenant_id, kind, micro_usd):
        raise ConflictError(f"The source {source!r} was already used for another posting.")
    return earlier
