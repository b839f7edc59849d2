"""Card payments, against a stand-in for Stripe."""

import itertools
import json
import time
import uuid
from urllib.parse import parse_qsl

import httpx2
import pytest
import stripe
from django.db import transaction

from billing import ledger
from billing.cards.events import receive_event
from billing.errors import InsufficientCreditError
from billing.models import Posting, TopUp
from scheduling.jobs.reconciliation import reconcile
from tests.api.calls import error_of
from tests.api.loopback import serving
from tests.races import overtaken_by

SECRET = "whsec_stand_in"
OPENING = 5_000_000


def create_session(call, wire):
    name = f"cs_test_{uuid.uuid4().hex}"
    session = {"id": name, "object": "checkout.session", "url": f"https://pay.test/{name}"}
    return 200, {}, json.dumps(session | {"livemode": False}).encode()


@pytest.fixture(autouse=True)
def stand_in(settings):
    with serving(create_session) as server:
        settings.STRIPE_ENABLED, settings.STRIPE_API_URL = True, server.url
        settings.STRIPE_SECRET_KEY, settings.STRIPE_WEBHOOK_SECRET = "sk_test_marker", SECRET
        yield server


class Payment:
    """The events that Stripe may send about one top-up of $20."""

    def __init__(self, customer):
        self.intent = f"pi_{uuid.uuid4().hex}"
        self.top_up = TopUp.objects.create(
            tenant=customer.tenant,
            amount_micro_usd=20_000_000,
            session_id=f"cs_{self.intent}",
            livemode=False,
        )

    def session(self, kind="completed", **changes):
        paid = {"id": self.top_up.session_id, "payment_status": "paid", "amount_total": 2000}
        return self._event(f"checkout.session.{kind}", paid | changes)

    def refund(self, kind="created", cents=500, status="succeeded", name="re"):
        refund = {"id": f"{name}_{self.intent}", "amount": cents, "status": status}
        return self._event(f"refund.{kind}", refund)

    def dispute(self, kind):
        dispute = {"id": f"du_{self.intent}", "amount": 2000, "status": "needs_response"}
        return self._event(f"charge.dispute.funds_{kind}", dispute)

    def _event(self, kind, fields):
        fields = {"currency": "usd", "payment_intent": self.intent} | fields
        event = {"id": f"evt_{uuid.uuid4().hex}", "object": "event", "livemode": False}
        return json.dumps(event | {"type": kind, "data": {"object": fields}})


def signed(event, secret=SECRET, **options):
    return stripe.WebhookSignature.generate_signature_header(event, secret, **options)


def receive(*events):
    for event in events:
        receive_event(event.encode(), signed(event))


@pytest.fixture
def post_event(live_server):
    def post(event, signature=None):
        headers = {"Stripe-Signature": signed(event) if signature is None else signature}
        headers["Content-Type"] = "application/json; charset=utf-8"
        return client.post(f"{live_server.url}/stripe/events", content=event, headers=headers)

    with httpx2.Client() as client:
        yield post


def test_a_top_up_is_credited_by_its_event_and_not_by_the_redirect(
    http, customer, stand_in, post_event
):
    top_up = http.post("/wallet/top_ups", json={"amount_usd": "20"}).json()
    (call,) = stand_in.calls
    form = dict(parse_qsl(call.body.decode()))

    assert (call.path, form["mode"]) == ("/v1/checkout/sessions", "payment")
    assert form["line_items[0][price_data][unit_amount]"] == "2000"
    assert call.headers["Authorization"] == "Bearer sk_test_marker"
    assert httpx2.get(form["success_url"]).is_success
    assert (top_up["status"], customer.wallet.available_micro_usd) == ("open", OPENING)

    session_id = top_up["url"].removeprefix("https://pay.test/")
    assert post_event(Payment(customer).session(id=session_id)).is_success

    assert http.get(f"/wallet/top_ups/{top_up['id']}").json()["status"] == "paid"
    assert customer.wallet.available_micro_usd == OPENING + 20_000_000


@pytest.mark.parametrize(
    ("story", "gain"),
    [
        (lambda p: [p.session(payment_status="unpaid"), p.session("async_payment_succeeded")], 20),
        (lambda p: [p.session(), p.session("async_payment_succeeded"), p.session("expired")], 20),
        (lambda p: [p.session(payment_status="unpaid"), p.session("async_payment_failed")], 0),
        (lambda p: [p.session(), p.refund(status="pending"), p.refund("updated")], 15),
        (lambda p: [p.session(), p.refund(), p.refund(cents=300, name="re2")], 12),
        (lambda p: [p.session(), p.refund(), p.refund("failed", status="failed")], 20),
        (lambda p: [p.session(), p.refund(), p.refund("updated", status="canceled")], 20),
        (lambda p: [p.session(), p.dispute("withdrawn")], 0),
        (lambda p: [p.session(), p.dispute("withdrawn"), p.dispute("reinstated")], 20),
        (lambda p: [p.refund(), p.dispute("withdrawn")], 0),
    ],
)
def test_every_order_and_repeat_of_events_gives_the_same_balance(customer, story, gain):
    for order in itertools.permutations(range(len(story(Payment(customer))))):
        payment, before = Payment(customer), customer.wallet.available_micro_usd
        for _ in range(2):
            receive(*(story(payment)[index] for index in order))
            assert customer.wallet.available_micro_usd - before == gain * 10**6, order
    assert reconcile() == []


@pytest.mark.parametrize(
    ("first", "second", "gain"),
    [("session", "refund", 15), ("refund", "session", 15), ("session", "session", 20)],
)
def test_events_that_arrive_together_miss_and_double_nothing(customer, first, second, gain):
    payment = Payment(customer)

    with overtaken_by(lambda: receive(getattr(payment, second)())):
        receive(getattr(payment, first)())

    assert customer.wallet.available_micro_usd == OPENING + gain * 10**6


@transaction.atomic
def hold(customer, micro_usd):
    ledger.open_hold(customer.tenant.pk, micro_usd, reference=uuid.uuid4().hex)


def test_a_dispute_of_spent_credit_is_a_debt_which_the_next_payment_repays(customer):
    payment = Payment(customer)
    receive(payment.session())
    hold(customer, 24_000_000)

    receive(payment.dispute("withdrawn"))

    assert (customer.wallet.available_micro_usd, customer.wallet.debt_micro_usd) == (0, 19_000_000)
    with pytest.raises(InsufficientCreditError):
        hold(customer, 1)
    receive(Payment(customer).session())
    assert (customer.wallet.available_micro_usd, customer.wallet.debt_micro_usd) == (1_000_000, 0)


@pytest.mark.parametrize(
    "change", [{"amount_total": 1999}, {"currency": "jpy"}, {"livemode": True}]
)
def test_a_payment_that_is_not_the_one_asked_for_is_left_to_the_operator(customer, change, caplog):
    receive(Payment(customer).session(**change))

    assert (TopUp.objects.get().status, Posting.objects.count()) == ("mismatched", 1)
    assert "not credited" in caplog.text


def test_only_a_fresh_signature_over_these_very_bytes_counts(customer, post_event):
    event = Payment(customer).session()
    stale = signed(event, timestamp=int(time.time()) - 400)
    forged = ["", "v1", "t=x,v1=0", signed(event, "whsec_other"), signed(event + " "), stale]

    for signature in (*forged, f"t={int(time.time())},v1=é".encode()):
        assert error_of(post_event(event, signature), 400)["code"] == "invalid_signature"
    error_of(post_event(b"\xff", signed(event)), 400)
    for odd in ("{", "[]", '{"type": "refund.created", "data": {"object": {}}}'):
        error_of(post_event(odd), 400)
    assert post_event('{"type": "charge.refunded", "data": {"object": {}}}').is_success
    assert post_event(Payment(customer).session(id="cs_of_another_shop")).is_success
    assert customer.wallet.available_micro_usd == OPENING


def test_bad_amounts_and_stripes_failures_are_explained(http, stand_in, caplog):
    for amount in (0.49, "1.005", -1, 10**6, "ten", None):
        reply = http.post("/wallet/top_ups", json={"amount_usd": amount})
        assert error_of(reply, 400)["param"] == "amount_usd"
    stand_in.answer = lambda *_: (401, {}, b'{"error": {"message": "Bad key sk_test_marker"}}')

    reply = http.post("/wallet/top_ups", json={"amount_usd": 5})

    error_of(reply, 502)
    assert "status 401" in caplog.text
    assert "marker" not in caplog.text + reply.text
    assert not TopUp.objects.exists()


def test_the_switch_stops_new_payments_but_not_those_under_way(
    http, customer, settings, stand_in, post_event
):
    settings.STRIPE_ENABLED = False

    error_of(http.post("/wallet/top_ups", json={"amount_usd": 5}), 404)
    error_of(post_event("{}"), 404)
    assert post_event(Payment(customer).session()).is_success
    assert (stand_in.calls, customer.wallet.available_micro_usd) == ([], OPENING + 20_000_000)
    settings.STRIPE_WEBHOOK_SECRET = ""
    error_of(post_event("{}", signed("{}", "")), 404)


def test_reconciliation_notices_a_paid_top_up_with_no_credit(customer):
    top_up = Payment(customer).top_up
    TopUp.objects.update(status="paid")

    assert [str(top_up) in mismatch for mismatch in reconcile()] == [True]
