import itertools
from datetime import timedelta

import pytest
from django.db import DatabaseError, connection, transaction
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    invariant,
    multiple,
    rule,
    run_state_machine_as_test,
)

from billing import ledger, rates, reconciliation, tenants
from billing.errors import ConflictError, DomainError, InsufficientCreditError
from billing.models import ApiKey, Hold, Posting, Wallet
from billing.money import format_usd, parse_usd
from billing.pricing import Price, Tokens
from tests.factories import make_customer

pytestmark = pytest.mark.django_db

amounts = st.integers(1, 1000)


class LedgerMachine(RuleBasedStateMachine):
    """Whatever is done, the money paid in is in the wallet or was paid for usage."""

    holds = Bundle("holds")

    def __init__(self):
        super().__init__()
        self.savepoint = transaction.savepoint()
        self.tenant_id = tenants.create_tenant("acme", credit_micro_usd=1500).pk
        self.names = map(str, itertools.count())
        self.paid_in, self.spent, self.held = 1500, {}, {}

    def teardown(self):
        transaction.savepoint_rollback(self.savepoint)

    @property
    def free(self):
        return self.paid_in - sum(self.spent.values()) - sum(self.held.values())

    def locked(self, hold_id):
        return ledger.lock_holds([hold_id])[hold_id]

    @rule(amount=amounts, times=st.integers(1, 2), sign=st.sampled_from([1, -1]))
    def pay_in_or_reverse(self, amount, times, sign):
        source = next(self.names)
        for _ in range(times):
            (ledger.credit if sign > 0 else ledger.reverse)(self.tenant_id, amount, source=source)
        self.paid_in += sign * amount

    @rule(target=holds, amount=amounts)
    def open(self, amount):
        if amount > self.free:
            with pytest.raises(InsufficientCreditError):
                ledger.open_hold(self.tenant_id, amount, reference=next(self.names))
            return multiple()
        hold = ledger.open_hold(self.tenant_id, amount, reference=next(self.names))
        self.held[hold.pk], self.spent[hold.pk] = amount, 0
        return hold.pk

    @rule(hold=holds, amount=amounts)
    def grow(self, hold, amount):
        if amount > self.free:
            with pytest.raises(InsufficientCreditError), ledger.batch() as postings:
                postings.grow(self.locked(hold), amount)
        else:
            with ledger.batch() as postings:
                postings.grow(self.locked(hold), amount)
            self.held[hold] += amount

    @rule(hold=holds, amount=st.integers(1, 400))
    def capture(self, hold, amount):
        total = self.spent[hold] + amount
        if amount > self.held[hold]:
            with pytest.raises(ledger.LedgerError), ledger.batch() as postings:
                postings.capture_up_to(self.locked(hold), total)
        else:
            with ledger.batch() as postings:
                postings.capture_up_to(self.locked(hold), total)
            with ledger.batch() as postings:
                postings.capture_up_to(self.locked(hold), total)
            self.held[hold] -= amount
            self.spent[hold] = total

    @rule(hold=holds)
    def release(self, hold):
        with ledger.batch() as postings:
            postings.release(self.locked(hold))
        self.held[hold] = 0

    @rule(hold=consumes(holds), percent=st.integers(0, 100))
    def close_with_a_refund(self, hold, percent):
        refund = self.spent[hold] * percent // 100
        ledger.close(self.locked(hold), refund_micro_usd=refund)
        self.held[hold] = 0
        self.spent[hold] -= refund
        with pytest.raises(ledger.LedgerError):
            ledger.close(self.locked(hold))

    @invariant()
    def money_is_conserved(self):
        wallet = Wallet.objects.get()
        assert wallet.held_micro_usd == sum(self.held.values())
        assert wallet.available_micro_usd == max(self.free, 0)
        assert wallet.debt_micro_usd == max(-self.free, 0)
        assert {hold.pk: hold.cost_micro_usd for hold in Hold.objects.all()} == self.spent

    @rule()
    def reconcile(self):
        assert list(reconciliation.mismatches()) == []


def test_holds_captures_releases_and_refunds_conserve_money():
    run_state_machine_as_test(LedgerMachine)


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE billing_posting SET memo = 'x'",
        "DELETE FROM billing_posting",
        "SET CONSTRAINTS ALL IMMEDIATE; TRUNCATE billing_posting",
    ],
)
def test_the_database_keeps_the_ledger_append_only(statement):
    make_customer()
    with pytest.raises(DatabaseError, match="append-only"), transaction.atomic():
        connection.cursor().execute(statement)
    assert Posting.objects.count() == 1


def test_a_source_cannot_be_used_for_another_amount():
    tenant = make_customer().tenant
    ledger.credit(tenant.pk, 5, source="payment")
    with pytest.raises(ConflictError):
        ledger.credit(tenant.pk, 6, source="payment")


@pytest.mark.parametrize(
    ("table", "field"),
    [
        (Wallet, "available_micro_usd"),
        (Wallet, "held_micro_usd"),
        (Hold, "held_micro_usd"),
        (Hold, "captured_micro_usd"),
    ],
)
def test_reconciliation_notices_a_changed_figure(table, field):
    ledger.open_hold(make_customer().tenant.pk, 100, reference="job")
    table.objects.update(**{field: 7})

    assert any(f"{field} is 7" in mismatch for mismatch in reconciliation.mismatches())


def test_a_key_is_stored_hashed_and_stops_working_when_revoked():
    customer = make_customer()
    assert customer.secret[:-4] not in str(list(ApiKey.objects.values()))
    assert tenants.authenticate(customer.secret + "x") is None

    tenants.revoke_key(customer.key)
    assert tenants.authenticate(customer.secret) is None


@pytest.mark.parametrize(("window", "tier"), [(0.1, 1), (1, 1), (5.9, 1), (6, 6), (168, 24)])
def test_a_window_takes_the_longest_tier_within_it(window, tier):
    rates.set_rates("m", rates.DEFAULT_TIERS)

    chosen = rates.tier_for(timedelta(hours=window), rates.tiers_of("m"))
    assert chosen.window == timedelta(hours=tier)


@pytest.mark.parametrize(
    ("reported", "billed"),
    [((10, 5), (10, 5)), ((12, 5), (12, 5)), ((99, 5), (15, 5)), ((99, 99), (10, 10))],
)
def test_usage_is_billed_as_reported_within_the_worst_case(reported, billed):
    assert Price(1, 4).bound(Tokens(*reported), worst=Tokens(10, 10)) == Tokens(*billed)


@pytest.mark.parametrize("text", ["$0.000001", "$0.10", "$12.50", "$999.123456"])
def test_dollars_are_read_and_written_exactly(text):
    assert format_usd(parse_usd(text)) == text


@pytest.mark.parametrize("text", ["", "-1", "NaN", "inf", "1e99", "0.0000001", "1,50"])
def test_what_is_not_an_amount_is_refused(text):
    with pytest.raises(DomainError, match="is not an amount"):
        parse_usd(text)
