"""Handling Stripe's webhook events, which may arrive in any order, repeatedly and under new ids.

Each records a fact that stays true: a session was paid, money was clawed back, a clawback was
undone. Postings follow from those facts, and are idempotent by Stripe's object ids.
"""

import logging
from typing import Annotated, Any

import msgspec
import stripe
from django.conf import settings
from django.db import connection, transaction

from billing import ledger
from billing.errors import DomainError, NotFoundError
from billing.models import Clawback, Posting, TopUp
from billing.money import MICRO_PER_CENT

logger = logging.getLogger(__name__)

PAYMENT_EVENTS = ("checkout.session.completed", "checkout.session.async_payment_succeeded")
CLOSING_EVENTS = {
    "checkout.session.async_payment_failed": TopUp.Status.FAILED,
    "checkout.session.expired": TopUp.Status.EXPIRED,
}
REFUND_EVENTS = ("refund.created", "refund.updated", "refund.failed")
DISPUTE_EVENTS = ("charge.dispute.funds_withdrawn", "charge.dispute.funds_reinstated")

StripeId = Annotated[str, msgspec.Meta(pattern=r"^[!-~]{1,150}\Z")]


class _Data(msgspec.Struct):
    object: dict[str, Any]


class _Event(msgspec.Struct):
    type: str
    data: _Data
    livemode: bool = False


class _Session(msgspec.Struct):
    id: StripeId
    payment_status: str = ""
    amount_total: int | None = None
    currency: str | None = None
    payment_intent: StripeId | None = None
    livemode: bool | None = None
    metadata: dict[str, str] | None = None


class _RefundOrDispute(msgspec.Struct):
    id: StripeId
    amount: Annotated[int, msgspec.Meta(ge=0, le=10**12)]
    currency: str = "usd"
    payment_intent: StripeId | None = None
    status: str | None = None


def receive_event(body: bytes, signature: str) -> None:
    # Payments that began while STRIPE_ENABLED was on may be paid or refunded after it is off.
    if not (settings.STRIPE_WEBHOOK_SECRET and (settings.STRIPE_ENABLED or TopUp.objects.exists())):
        raise NotFoundError("This service takes no card payments.", code="card_payments_disabled")
    try:
        stripe.WebhookSignature.verify_header(
            body.decode(),
            signature,
            settings.STRIPE_WEBHOOK_SECRET,
            stripe.Webhook.DEFAULT_TOLERANCE,
        )
    except (stripe.SignatureVerificationError, TypeError, ValueError):
        message = "The Stripe-Signature is missing, wrong or too old: check STRIPE_WEBHOOK_SECRET."
        raise DomainError(message, code="invalid_signature") from None
    try:
        _apply(msgspec.json.decode(body, type=_Event))
    except msgspec.DecodeError as error:
        raise DomainError(f"This is not a snapshot event of Stripe's: {error}.") from None


@transaction.atomic
def _apply(event: _Event) -> None:
    if event.type in PAYMENT_EVENTS:
        _record_payment(msgspec.convert(event.data.object, _Session), event.livemode)
    elif status := CLOSING_EVENTS.get(event.type):
        session = msgspec.convert(event.data.object, _Session)
        TopUp.objects.filter(session_id=session.id, status=TopUp.Status.OPEN).update(status=status)
    elif event.type in (*REFUND_EVENTS, *DISPUTE_EVENTS):
        taken = msgspec.convert(event.data.object, _RefundOrDispute)
        undone = event.type in ("refund.failed", "charge.dispute.funds_reinstated")
        _record_clawback(taken, undone=undone or taken.status in ("failed", "canceled"))


def _record_payment(session: _Session, livemode: bool) -> None:
    top_up = TopUp.objects.filter(session_id=session.id).first()
    is_ours = "inferenceflow_top_up" in (session.metadata or {})
    if top_up is None and is_ours and session.payment_status == "paid":
        logger.error("%s was paid, but its top-up is unknown here: credit it by hand", session.id)
    if top_up is None or session.payment_status != "paid":
        return  # Another product's sale on the same account, or a method that settles later.
    paid = (session.amount_total, session.currency, livemode or bool(session.livemode))
    if paid != (top_up.amount_micro_usd // MICRO_PER_CENT, "usd", top_up.livemode):
        logger.error("%s was paid with another amount, currency or mode, and not credited", top_up)
        unpaid = TopUp.objects.filter(pk=top_up.pk).exclude(status=TopUp.Status.PAID)
        unpaid.update(status=TopUp.Status.MISMATCHED)
        return
    _lock_payment(session.payment_intent or session.id)
    top_up.status = TopUp.Status.PAID
    top_up.payment_intent = session.payment_intent or top_up.payment_intent
    top_up.save(update_fields=["status", "payment_intent"])
    source = f"stripe:{top_up.session_id}"
    ledger.credit(top_up.tenant_id, top_up.amount_micro_usd, source=source, memo="Card payment")
    _settle_clawbacks(top_up)


def _record_clawback(taken: _RefundOrDispute, *, undone: bool) -> None:
    if not (taken.payment_intent and taken.amount):
        return
    _lock_payment(taken.payment_intent)
    top_up = TopUp.objects.filter(payment_intent=taken.payment_intent).first()
    if taken.currency != "usd":
        if top_up:
            logger.error("%s of %s is not in USD, and was not debited", taken.id, top_up)
        return
    facts = {
        "payment_intent": taken.payment_intent,
        "amount_micro_usd": taken.amount * MICRO_PER_CENT,
    }
    Clawback.objects.get_or_create(stripe_id=taken.id, defaults=facts)
    if undone:
        Clawback.objects.filter(stripe_id=taken.id).update(undone=True)
    if top_up:  # Otherwise it waits for its payment's event.
        _settle_clawbacks(top_up)


def _settle_clawbacks(top_up: TopUp) -> None:
    for clawback in Clawback.objects.filter(payment_intent=top_up.payment_intent).order_by("pk"):
        source, amount = f"stripe:{clawback.stripe_id}", clawback.amount_micro_usd
        if not clawback.undone:
            memo = f"Refund or dispute of {top_up}"
            ledger.reverse(top_up.tenant_id, amount, source=source, memo=memo)
        elif Posting.objects.filter(source=source).exists():
            memo = f"Failed refund or won dispute of {top_up}"
            ledger.credit(top_up.tenant_id, amount, source=f"{source}:undone", memo=memo)


def _lock_payment(payment_intent: str) -> None:
    """Lock a payment, so that it and a refund that arrives with it cannot miss each other."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [payment_intent])
