"""Creating Stripe Checkout sessions. No money moves until a signed event says that one was paid."""

import logging

import stripe
from django.conf import settings
from django.db.models import QuerySet

from billing.errors import DomainError, NotFoundError, UpstreamError
from billing.models import Tenant, TopUp, new_top_up_id
from billing.money import MICRO_PER_CENT, format_usd

logger = logging.getLogger(__name__)

# Stripe's own bounds on a charge in USD.
MIN_MICRO_USD, MAX_MICRO_USD = 50 * MICRO_PER_CENT, 99_999_999 * MICRO_PER_CENT
_TIMEOUT_SECONDS = 10


def top_ups_of(tenant: Tenant) -> QuerySet[TopUp]:
    return TopUp.objects.filter(tenant=tenant)


def get_top_up(tenant: Tenant, public_id: str) -> TopUp:
    found = public_id.isprintable() and top_ups_of(tenant).filter(public_id=public_id).first()
    if not found:
        raise NotFoundError(f"There is no top-up {public_id[:80]!r}.", code="top_up_not_found")
    return found


def open_top_up(
    tenant: Tenant, micro_usd: int, *, success_url: str, cancel_url: str, public_id: str = ""
) -> TopUp:
    """Open a payment page. Calls with the same `public_id` get the same page."""
    if not settings.STRIPE_ENABLED:
        message = "This service takes no card payments: ask the operator for credit."
        raise NotFoundError(message, code="card_payments_disabled")
    if not MIN_MICRO_USD <= micro_usd <= MAX_MICRO_USD or micro_usd % MICRO_PER_CENT:
        bounds = f"{format_usd(MIN_MICRO_USD)} to {format_usd(MAX_MICRO_USD)}"
        raise DomainError(f"A top-up is from {bounds}, in whole cents.", param="amount_usd")
    public_id = public_id or new_top_up_id()
    if earlier := top_ups_of(tenant).filter(public_id=public_id).first():
        return earlier
    # Saved only afterwards: if saving fails, nobody gets the session's URL, so nobody can pay it.
    top_up = TopUp(public_id=public_id, tenant=tenant, amount_micro_usd=micro_usd)
    session = _create_session(top_up, success_url, cancel_url)
    top_up.session_id, top_up.url = session.id, session.url or ""
    top_up.livemode = getattr(session, "livemode", False)
    TopUp.objects.bulk_create([top_up], ignore_conflicts=True)  # Another call may have saved it.
    return get_top_up(tenant, public_id)


def _create_session(top_up: TopUp, success_url: str, cancel_url: str) -> stripe.checkout.Session:
    client = stripe.StripeClient(
        settings.STRIPE_SECRET_KEY,
        base_addresses={"api": settings.STRIPE_API_URL},
        max_network_retries=1,
        http_client=stripe.RequestsClient(timeout=_TIMEOUT_SECONDS),
    )
    try:
        return client.v1.checkout.sessions.create(
            {
                "mode": "payment",
                "line_items": [
                    {
                        "quantity": 1,
                        "price_data": {
                            "currency": "usd",
                            "unit_amount": top_up.amount_micro_usd // MICRO_PER_CENT,
                            "product_data": {"name": "InferenceFlow credit"},
                        },
                    }
                ],
                "success_url": success_url,
                "cancel_url": cancel_url,
                "client_reference_id": top_up.public_id,
                "metadata": {"inferenceflow_top_up": top_up.public_id},
            },
            {"idempotency_key": top_up.public_id},
        )
    except stripe.StripeError as error:
        # Not its message, which may quote the key.
        details = (type(error).__name__, error.http_status, error.code, error.request_id)
        logger.error("Stripe opened no Checkout: %s, status %s, code %s, request %s", *details)
        message = "The card processor did not open a payment page, and nothing was charged."
        raise UpstreamError(f"{message} Try again, or tell the operator.") from None
