import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="CachedOffers",
            fields=[
                ("provider", models.CharField(max_length=20, primary_key=True, serialize=False)),
                ("offers", models.JSONField(default=list)),
                ("asked_at", models.DateTimeField(null=True)),
                ("fetched_at", models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Patrol",
            fields=[
                (
                    "key_fingerprint",
                    models.CharField(max_length=16, primary_key=True, serialize=False),
                ),
                ("at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Throughput",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("source", models.CharField(max_length=200, unique=True)),
                ("gpu_name", models.CharField(max_length=200)),
                ("gpu_count", models.PositiveIntegerField()),
                ("repository", models.CharField(max_length=1000)),
                ("revision", models.CharField(max_length=100)),
                ("input_tokens", models.PositiveBigIntegerField()),
                ("output_tokens", models.PositiveBigIntegerField()),
                ("seconds", models.FloatField()),
                ("measured_at", models.DateTimeField(auto_now=True)),
            ],
        ),
        migrations.CreateModel(
            name="CachedSize",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("repository", models.CharField(max_length=1000)),
                ("revision", models.CharField(max_length=100)),
                ("size", models.JSONField()),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("repository", "revision"), name="one_size")
                ],
            },
        ),
        migrations.CreateModel(
            name="Finding",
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
                            ("deleted", "Deleted"),
                            ("vanished", "Vanished"),
                            ("never_created", "Never Created"),
                            ("stranger", "Stranger"),
                            ("unconfirmed", "Unconfirmed"),
                            ("unreachable", "Unreachable"),
                        ],
                        max_length=20,
                    ),
                ),
                ("subject", models.CharField(max_length=200)),
                ("message", models.TextField()),
                ("first_seen_at", models.DateTimeField()),
                ("last_seen_at", models.DateTimeField()),
            ],
            options={
                "ordering": ["-last_seen_at"],
                "constraints": [
                    models.UniqueConstraint(fields=("kind", "subject"), name="one_finding")
                ],
            },
        ),
        migrations.CreateModel(
            name="Instance",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "name",
                    models.CharField(
                        help_text="Of the pod and of its worker.", max_length=63, unique=True
                    ),
                ),
                (
                    "key",
                    models.CharField(
                        blank=True, help_text="One key rents only once.", max_length=200
                    ),
                ),
                ("provider", models.CharField(max_length=20)),
                ("provider_id", models.CharField(blank=True, max_length=200)),
                ("key_fingerprint", models.CharField(max_length=16)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("creating", "Creating"),
                            ("active", "Active"),
                            ("draining", "Draining"),
                            ("deleting", "Deleting"),
                            ("gone", "Gone"),
                            ("never_created", "Never Created"),
                        ],
                        default="creating",
                        max_length=20,
                    ),
                ),
                ("end_reason", models.CharField(blank=True, max_length=300)),
                ("model_name", models.CharField(max_length=200)),
                ("offer_id", models.CharField(max_length=300)),
                ("gpu_name", models.CharField(max_length=200)),
                ("gpu_count", models.PositiveIntegerField()),
                ("cloud", models.CharField(max_length=20)),
                ("disk_gb", models.PositiveIntegerField()),
                ("image", models.TextField()),
                ("hourly_micro_usd", models.PositiveBigIntegerField()),
                ("storage_hourly_micro_usd", models.PositiveBigIntegerField()),
                ("ancillary_micro_usd", models.PositiveBigIntegerField(default=0)),
                ("budget_micro_usd", models.PositiveBigIntegerField()),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("expires_at", models.DateTimeField()),
                ("ready_at", models.DateTimeField(null=True)),
                ("busy_at", models.DateTimeField(null=True)),
                ("drain_until", models.DateTimeField(null=True)),
                ("gone_at", models.DateTimeField(null=True)),
            ],
            options={
                "ordering": ["-created_at"],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("key", ""), _negated=True),
                        fields=("key",),
                        name="one_rental_a_key",
                    ),
                    models.UniqueConstraint(
                        condition=models.Q(("provider_id", ""), _negated=True),
                        fields=("provider", "provider_id"),
                        name="one_instance_a_pod",
                    ),
                ],
            },
        ),
    ]
