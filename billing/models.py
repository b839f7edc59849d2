"""The billing app's Django models. Amounts are integers of micro-USD."""

import secrets
from datetime import timedelta

import pgtrigger
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.db.models import F, Q
from django.utils import timezone

from billing.durations import format_duration
from billing.money import format_usd
from billing.pricing import Price


def new_cache_salt() -> str:
    return secrets.token_urlsafe(24)


class Tenant(models.Model):
    class InternalUse(models.TextChoices):
        CALIBRATION = "calibration"
        EXPERIMENT = "experiment"

    name = models.CharField(max_length=200, unique=True)
    weight = models.PositiveIntegerField(
        default=1,
        validators=[MinValueValidator(1)],
        help_text="Under contention, twice the weight gets twice the tokens.",
    )
    max_concurrent_requests = models.PositiveIntegerField(
        null=True, blank=True, help_text="On each served model. Empty for no limit."
    )
    monthly_allowance_micro_usd = models.PositiveBigIntegerField(
        "monthly allowance",
        default=0,
        help_text="Refilled to this once a month; a change counts from the next refill.",
    )
    internal_use = models.CharField(
        max_length=20,
        choices=InternalUse,
        blank=True,
        default="",
        db_default="",
        help_text="Set if the service made it for its own work. Its charges are not revenue.",
    )
    # Without it, a cache hit would tell one tenant what another has asked.
    cache_salt = models.CharField(max_length=64, default=new_cache_salt, editable=False)
    created_at = models.DateTimeField(default=timezone.now, editable=False)

    class Meta:
        constraints = [models.CheckConstraint(name="tenant_has_weight", condition=Q(weight__gt=0))]

    def __str__(self) -> str:
        return self.name


class ApiKey(models.Model):
    tenant = models.ForeignKey(Tenant, models.PROTECT, related_name="keys")
    name = models.CharField(max_length=200, blank=True)
    hint = models.CharField(max_length=20, editable=False)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_at = models.DateTimeField(default=timezone.now, editable=False)
    revoked_at = models.DateTimeField(null=True, editable=False)

    class Meta:
        verbose_name = "API key"

    def __str__(self) -> str:
        return f"{self.name} {self.hint}".strip()


class Wallet(models.Model):
    """A tenant's balances, under the tenant's id. Only `billing.ledger` writes them."""

    tenant = models.OneToOneField(Tenant, models.PROTECT, primary_key=True, related_name="wallet")
    available_micro_usd = models.PositiveBigIntegerField(default=0)
    held_micro_usd = models.PositiveBigIntegerField(default=0)
    debt_micro_usd = models.PositiveBigIntegerField(default=0)

    class Meta:
        constraints = [
            models.CheckConstraint(
                name="debt_is_repaid_first",
                condition=Q(available_micro_usd=0) | Q(debt_micro_usd=0),
            )
        ]

    def __str__(self) -> str:
        return f"Wallet of {self.tenant}"


class Hold(models.Model):
    """Credit reserved for one purpose, and how much was charged. Its wallet's lock guards it."""

    wallet = models.ForeignKey(Wallet, models.PROTECT, related_name="holds")
    reference = models.CharField(max_length=100, unique=True)
    held_micro_usd = models.PositiveBigIntegerField(default=0)
    captured_micro_usd = models.PositiveBigIntegerField(default=0)
    refunded_micro_usd = models.PositiveBigIntegerField(default=0)
    postings = models.PositiveIntegerField(default=0)
    closed_at = models.DateTimeField(null=True, db_index=True)

    class Meta:
        constraints = [
            models.CheckConstraint(
                name="closed_hold_is_empty",
                condition=Q(closed_at__isnull=True) | Q(held_micro_usd=0),
            ),
            models.CheckConstraint(
                name="refund_within_captures",
                condition=Q(refunded_micro_usd__lte=F("captured_micro_usd")),
            ),
        ]

    def __str__(self) -> str:
        return self.reference

    @property
    def cost_micro_usd(self) -> int:
        return self.captured_micro_usd - self.refunded_micro_usd

    @property
    def funded_micro_usd(self) -> int:
        """The total that captures may reach without more credit."""
        return self.captured_micro_usd + self.held_micro_usd


class Posting(models.Model):
    """One line of the ledger."""

    class Kind(models.TextChoices):
        CREDIT = "credit"
        HOLD = "hold"
        CAPTURE = "capture"
        RELEASE = "release"
        REFUND = "refund"
        REVERSAL = "reversal"  # A card payment was refunded or disputed.

    wallet = models.ForeignKey(Wallet, models.PROTECT, related_name="postings")
    hold = models.ForeignKey(Hold, models.PROTECT, null=True, related_name="+")
    kind = models.CharField(max_length=20, choices=Kind)
    source = models.CharField(max_length=200, unique=True)
    amount_micro_usd = models.PositiveBigIntegerField()
    available_change = models.BigIntegerField()
    held_change = models.BigIntegerField()
    debt_change = models.BigIntegerField()
    memo = models.TextField(blank=True)
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        indexes = [models.Index(name="postings_by_time", fields=["created_at"])]
        constraints = [
            models.CheckConstraint(name="posting_moves_money", condition=Q(amount_micro_usd__gt=0)),
            models.CheckConstraint(
                name="only_reversals_create_debt",
                condition=Q(debt_change__lte=0) | Q(kind="reversal"),
            ),
        ]
        triggers = [
            pgtrigger.Trigger(
                name="append_only",
                when=pgtrigger.Before,
                operation=pgtrigger.Update | pgtrigger.Delete | pgtrigger.Truncate,
                level=pgtrigger.Statement,
                func="RAISE EXCEPTION 'the ledger is append-only';",
            )
        ]

    def __str__(self) -> str:
        return f"{self.kind} {format_usd(self.amount_micro_usd)}"


class Allowance(models.Model):
    """One month's refill of a tenant's allowance."""

    tenant = models.ForeignKey(Tenant, models.PROTECT, related_name="allowances")
    month = models.DateField()  # Its first day.
    amount_micro_usd = models.PositiveBigIntegerField()  # What the refill credited.
    carried_micro_usd = models.PositiveBigIntegerField()  # What was left of earlier months.
    spent_before_micro_usd = models.PositiveBigIntegerField()  # The tenant's total until then.

    class Meta:
        constraints = [
            models.UniqueConstraint(name="one_allowance_a_month", fields=["tenant", "month"])
        ]

    def __str__(self) -> str:
        return f"Allowance for {self.month:%Y-%m}"


class Rate(models.Model):
    """The price of a served model in one deadline tier."""

    MAX = 10**10  # 10,000 USD for a million tokens.

    model_name = models.CharField(max_length=200)
    window = models.DurationField(validators=[MinValueValidator(timedelta(seconds=1))])
    input_rate = models.PositiveBigIntegerField(
        validators=[MaxValueValidator(MAX)], help_text="Micro-USD for a million input tokens."
    )
    output_rate = models.PositiveBigIntegerField(
        validators=[MaxValueValidator(MAX)], help_text="Micro-USD for a million output tokens."
    )

    class Meta:
        ordering = ["model_name", "window"]
        constraints = [
            models.UniqueConstraint(name="one_rate_a_tier", fields=["model_name", "window"])
        ]

    def __str__(self) -> str:
        return f"{self.model_name} within {format_duration(self.window)}"

    @property
    def price(self) -> Price:
        return Price(self.input_rate, self.output_rate)


def new_top_up_id() -> str:
    return f"topup_{secrets.token_hex(12)}"


class TopUp(models.Model):
    """One Stripe Checkout session, and what we asked it to collect."""

    class Status(models.TextChoices):
        OPEN = "open"
        PAID = "paid"
        FAILED = "failed"
        EXPIRED = "expired"
        MISMATCHED = "mismatched"  # Paid, but not as asked. The operator decides.

    public_id = models.CharField(max_length=40, unique=True, default=new_top_up_id)
    tenant = models.ForeignKey(Tenant, models.PROTECT, related_name="+")
    amount_micro_usd = models.PositiveBigIntegerField()
    status = models.CharField(max_length=20, choices=Status, default=Status.OPEN)
    session_id = models.CharField(max_length=255, unique=True)
    url = models.TextField()
    livemode = models.BooleanField()
    payment_intent = models.CharField(max_length=255, blank=True, db_index=True)  # Once paid.
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        verbose_name = "top-up"

    def __str__(self) -> str:
        return self.public_id


class Clawback(models.Model):
    """A card refund or dispute. It has no foreign key, since it may arrive before its payment."""

    stripe_id = models.CharField(max_length=255, unique=True)
    payment_intent = models.CharField(max_length=255, db_index=True)
    amount_micro_usd = models.PositiveBigIntegerField()
    undone = models.BooleanField(default=False)  # The refund failed, or the dispute was won.
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.stripe_id
