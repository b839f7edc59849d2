import datetime

import django.core.validators
import django.db.models.deletion
import django.utils.timezone
import pgtrigger.compiler
import pgtrigger.migrations
from django.db import migrations, models

import billing.models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Allowance",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("month", models.DateField()),
                ("amount_micro_usd", models.PositiveBigIntegerField()),
                ("carried_micro_usd", models.PositiveBigIntegerField()),
                ("spent_before_micro_usd", models.PositiveBigIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="ApiKey",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(blank=True, max_length=200)),
                ("hint", models.CharField(editable=False, max_length=20)),
                ("digest", models.CharField(editable=False, max_length=64, unique=True)),
                (
                    "created_at",
                    models.DateTimeField(default=django.utils.timezone.now, editable=False),
                ),
                ("revoked_at", models.DateTimeField(editable=False, null=True)),
            ],
            options={
                "verbose_name": "API key",
            },
        ),
        migrations.CreateModel(
            name="Clawback",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("stripe_id", models.CharField(max_length=255, unique=True)),
                ("payment_intent", models.CharField(db_index=True, max_length=255)),
                ("amount_micro_usd", models.PositiveBigIntegerField()),
                ("undone", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.CreateModel(
            name="Hold",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("reference", models.CharField(max_length=100, unique=True)),
                ("held_micro_usd", models.PositiveBigIntegerField(default=0)),
                ("captured_micro_usd", models.PositiveBigIntegerField(default=0)),
                ("refunded_micro_usd", models.PositiveBigIntegerField(default=0)),
                ("postings", models.PositiveIntegerField(default=0)),
                ("closed_at", models.DateTimeField(db_index=True, null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Tenant",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True)),
                (
                    "weight",
                    models.PositiveIntegerField(
                        default=1,
                        help_text="Under contention, twice the weight gets twice the tokens.",
                        validators=[django.core.validators.MinValueValidator(1)],
                    ),
                ),
                (
                    "max_concurrent_requests",
                    models.PositiveIntegerField(
                        blank=True, help_text="On each served model. Empty for no limit.", null=True
                    ),
                ),
                (
                    "monthly_allowance_micro_usd",
                    models.PositiveBigIntegerField(
                        default=0,
                        help_text="Refilled to this once a month; a change counts from the next refill.",
                        verbose_name="monthly allowance",
                    ),
                ),
                (
                    "cache_salt",
                    models.CharField(
                        default=billing.models.new_cache_salt, editable=False, max_length=64
                    ),
                ),
                (
                    "created_at",
                    models.DateTimeField(default=django.utils.timezone.now, editable=False),
                ),
            ],
        ),
        migrations.CreateModel(
            name="TopUp",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "public_id",
                    models.CharField(
                        default=billing.models.new_top_up_id, max_length=40, unique=True
                    ),
                ),
                ("amount_micro_usd", models.PositiveBigIntegerField()),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("open", "Open"),
                            ("paid", "Paid"),
                            ("failed", "Failed"),
                            ("expired", "Expired"),
                            ("mismatched", "Mismatched"),
                        ],
                        default="open",
                        max_length=20,
                    ),
                ),
                ("session_id", models.CharField(max_length=255, unique=True)),
                ("url", models.TextField()),
                ("livemode", models.BooleanField()),
                ("payment_intent", models.CharField(blank=True, db_index=True, max_length=255)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "verbose_name": "top-up",
            },
        ),
        migrations.CreateModel(
            name="Posting",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("credit", "Credit"),
                            ("hold", "Hold"),
                            ("capture", "Capture"),
                            ("release", "Release"),
                            ("refund", "Refund"),
                            ("reversal", "Reversal"),
                        ],
                        max_length=20,
                    ),
                ),
                ("source", models.CharField(max_length=200, unique=True)),
                ("amount_micro_usd", models.PositiveBigIntegerField()),
                ("available_change", models.BigIntegerField()),
                ("held_change", models.BigIntegerField()),
                ("debt_change", models.BigIntegerField()),
                ("memo", models.TextField(blank=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "hold",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="billing.hold",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Rate",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("model_name", models.CharField(max_length=200)),
                (
                    "window",
                    models.DurationField(
                        validators=[
                            django.core.validators.MinValueValidator(datetime.timedelta(seconds=1))
                        ]
                    ),
                ),
                (
                    "input_rate",
                    models.PositiveBigIntegerField(
                        help_text="Micro-USD for a million input tokens.",
                        validators=[django.core.validators.MaxValueValidator(10000000000)],
                    ),
                ),
                (
                    "output_rate",
                    models.PositiveBigIntegerField(
                        help_text="Micro-USD for a million output tokens.",
                        validators=[django.core.validators.MaxValueValidator(10000000000)],
                    ),
                ),
            ],
            options={
                "ordering": ["model_name", "window"],
                "constraints": [
                    models.UniqueConstraint(fields=("model_name", "window"), name="one_rate_a_tier")
                ],
            },
        ),
        migrations.CreateModel(
            name="Wallet",
            fields=[
                (
                    "tenant",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        related_name="wallet",
                        serialize=False,
                        to="billing.tenant",
                    ),
                ),
                ("available_micro_usd", models.PositiveBigIntegerField(default=0)),
                ("held_micro_usd", models.PositiveBigIntegerField(default=0)),
                ("debt_micro_usd", models.PositiveBigIntegerField(default=0)),
            ],
        ),
        migrations.AddConstraint(
            model_name="tenant",
            constraint=models.CheckConstraint(
                condition=models.Q(("weight__gt", 0)), name="tenant_has_weight"
            ),
        ),
        migrations.AddField(
            model_name="apikey",
            name="tenant",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="keys",
                to="billing.tenant",
            ),
        ),
        migrations.AddField(
            model_name="allowance",
            name="tenant",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="allowances",
                to="billing.tenant",
            ),
        ),
        migrations.AddField(
            model_name="topup",
            name="tenant",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="+", to="billing.tenant"
            ),
        ),
        migrations.AddConstraint(
            model_name="wallet",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    ("available_micro_usd", 0), ("debt_micro_usd", 0), _connector="OR"
                ),
                name="debt_is_repaid_first",
            ),
        ),
        migrations.AddField(
            model_name="posting",
            name="wallet",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="postings",
                to="billing.wallet",
            ),
        ),
        migrations.AddField(
            model_name="hold",
            name="wallet",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="holds",
                to="billing.wallet",
            ),
        ),
        migrations.AddConstraint(
            model_name="allowance",
            constraint=models.UniqueConstraint(
                fields=("tenant", "month"), name="one_allowance_a_month"
            ),
        ),
        migrations.AddIndex(
            model_name="posting",
            index=models.Index(fields=["created_at"], name="postings_by_time"),
        ),
        migrations.AddConstraint(
            model_name="posting",
            constraint=models.CheckConstraint(
                condition=models.Q(("amount_micro_usd__gt", 0)), name="posting_moves_money"
            ),
        ),
        migrations.AddConstraint(
            model_name="posting",
            constraint=models.CheckConstraint(
                condition=models.Q(("debt_change__lte", 0), ("kind", "reversal"), _connector="OR"),
                name="only_reversals_create_debt",
            ),
        ),
        pgtrigger.migrations.AddTrigger(
            model_name="posting",
            trigger=pgtrigger.compiler.Trigger(
                name="append_only",
                sql=pgtrigger.compiler.UpsertTriggerSql(
                    func="RAISE EXCEPTION 'the ledger is append-only';",
                    hash="5350814487b974932eaa9edb81113248333161ba",
                    level="STATEMENT",
                    operation="UPDATE OR DELETE OR TRUNCATE",
                    pgid="pgtrigger_append_only_cd6a1",
                    table="billing_posting",
                    when="BEFORE",
                ),
            ),
        ),
        migrations.AddConstraint(
            model_name="hold",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    ("closed_at__isnull", True), ("held_micro_usd", 0), _connector="OR"
                ),
                name="closed_hold_is_empty",
            ),
        ),
        migrations.AddConstraint(
            model_name="hold",
            constraint=models.CheckConstraint(
                condition=models.Q(("refunded_micro_usd__lte", models.F("captured_micro_usd"))),
                name="refund_within_captures",
            ),
        ),
    ]
