import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import experiments.models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("billing", "0001_initial"),
        ("providers", "0001_initial"),
        ("scheduling", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Approval",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.CharField(max_length=64)),
                ("proposal", models.JSONField()),
                ("approved_by", models.CharField(max_length=200)),
                ("approved_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "instance",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="providers.instance",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Run",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=100, unique=True)),
                (
                    "policy",
                    models.CharField(
                        choices=[
                            ("sequential", "Sequential"),
                            ("fixed", "Fixed"),
                            ("adaptive", "Adaptive"),
                        ],
                        max_length=20,
                    ),
                ),
                ("slots", models.PositiveIntegerField(null=True)),
                ("corpus_fields", models.JSONField()),
                ("corpus_digest", models.CharField(max_length=64)),
                (
                    "idempotency_key",
                    models.CharField(default=experiments.models.new_idempotency_key, max_length=64),
                ),
                ("engine", models.CharField(max_length=200)),
                ("hardware", models.CharField(max_length=200)),
                ("workers", models.JSONField()),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("settings_before", models.JSONField(null=True)),
                ("sittings", models.JSONField(default=list)),
                ("policy_faults", models.JSONField(default=list)),
                ("finished_at", models.DateTimeField(null=True)),
                ("recording_json", models.TextField(blank=True)),
                (
                    "input_file",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="scheduling.storedfile",
                    ),
                ),
                (
                    "instance",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="providers.instance",
                    ),
                ),
                (
                    "revision",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="scheduling.modelrevision",
                    ),
                ),
                (
                    "tenant",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="billing.tenant",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Invoice",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("total_micro_usd", models.PositiveBigIntegerField()),
                ("paid_seconds", models.FloatField()),
                ("attested_by", models.CharField(max_length=200)),
                ("attested_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="invoices",
                        to="experiments.run",
                    ),
                ),
            ],
        ),
    ]
