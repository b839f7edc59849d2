import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0014_standby_workers"),
    ]

    operations = [
        migrations.CreateModel(
            name="ScalingPlan",
            fields=[
                (
                    "revision",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="scheduling.modelrevision",
                    ),
                ),
                ("launcher", models.CharField(max_length=20)),
                ("engine", models.CharField(max_length=200)),
                ("most_workers", models.PositiveIntegerField()),
                ("startup_seconds", models.FloatField()),
                ("wanted", models.PositiveIntegerField()),
                ("starts_at", models.DateTimeField(null=True)),
                ("reason", models.TextField()),
                ("blocker", models.TextField(blank=True)),
                ("made_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Launch",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=63, unique=True)),
                ("launcher", models.CharField(max_length=20)),
                ("site", models.CharField(blank=True, max_length=255)),
                ("place", models.PositiveIntegerField()),
                ("external_id", models.CharField(blank=True, max_length=200)),
                ("worker_name", models.CharField(max_length=63)),
                ("earlier_generation", models.PositiveIntegerField()),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("intended", "Intended"),
                            ("running", "Running"),
                            ("stopping", "Stopping"),
                            ("ended", "Ended"),
                        ],
                        default="intended",
                        max_length=20,
                    ),
                ),
                ("reason", models.TextField()),
                ("end_reason", models.TextField(blank=True)),
                ("failed", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("seen_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("ready_at", models.DateTimeField(null=True)),
                ("stopping_at", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(db_index=True, null=True)),
                (
                    "revision",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="launches",
                        to="scheduling.modelrevision",
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "launches",
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("ended_at", None)),
                        fields=("worker_name",),
                        name="one_open_launch_a_worker",
                    ),
                    models.UniqueConstraint(
                        condition=models.Q(("ended_at", None)),
                        fields=("launcher", "site", "place"),
                        name="one_open_launch_a_place",
                    ),
                ],
            },
        ),
    ]
