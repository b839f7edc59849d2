"""Monthly allowances. A refill adds back only what was used, and never removes credit."""

from datetime import UTC, date, datetime

from django.db import transaction
from django.db.models import F, Sum

from billing import ledger
from billing.models import Allowance, Hold, Tenant


def refill_all(now: datetime) -> None:
    """Refill every allowance that is due. Months missed in downtime need no refill of their own."""
    due = Tenant.objects.filter(monthly_allowance_micro_usd__gt=0)
    for tenant in due.exclude(allowances__month__gte=_month_of(now)):
        refill(tenant, now)


@transaction.atomic
def refill(tenant: Tenant, now: datetime) -> None:
    """Top up the tenant's allowance to its full amount, at most once a month."""
    month = _month_of(now)
    ledger.lock_wallet(tenant.pk)
    last = tenant.allowances.order_by("month").last()
    if last and last.month >= month:
        return
    spent = _total_spent(tenant)
    carried = _remaining(last, spent) if last else 0
    allowance = Allowance.objects.create(
        tenant=tenant,
        month=month,
        amount_micro_usd=max(0, tenant.monthly_allowance_micro_usd - carried),
        carried_micro_usd=carried,
        spent_before_micro_usd=spent,
    )
    if allowance.amount_micro_usd:
        source = f"allowance:{tenant.pk}:{month:%Y-%m}"
        ledger.credit(tenant.pk, allowance.amount_micro_usd, source=source, memo=str(allowance))


def _remaining(allowance: Allowance, total_spent: int) -> int:
    """Micro-USD left of the allowance, which is spent before any other credit."""
    spent_since = max(0, total_spent - allowance.spent_before_micro_usd)  # Refunds may exceed it.
    return max(0, allowance.carried_micro_usd + allowance.amount_micro_usd - spent_since)


def _total_spent(tenant: Tenant) -> int:
    cost = Sum(F("captured_micro_usd") - F("refunded_micro_usd"), default=0)
    return int(Hold.objects.filter(wallet=tenant.pk).aggregate(cost=cost)["cost"])


def _month_of(now: datetime) -> date:
    return now.astimezone(UTC).date().replace(day=1)
