import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0015_launches"),
    ]

    operations = [
        migrations.AddField(
            model_name="host",
            name="pool_models",
            field=models.JSONField(null=True),
        ),
        migrations.CreateModel(
            name="PooledWorker",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=63, unique=True)),
                ("boot_id", models.CharField(max_length=200)),
                ("replaced_boot_id", models.CharField(blank=True, max_length=200)),
                ("offers", models.JSONField(default=list)),
                ("gpus", models.PositiveIntegerField(default=0)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("unloaded", "unloaded"),
                            ("loading", "loading"),
                            ("ready", "ready"),
                            ("draining", "draining"),
                            ("failed", "failed"),
                            ("stopped", "stopped"),
                        ],
                        max_length=20,
                    ),
                ),
                ("order_taken", models.PositiveBigIntegerField(default=0)),
                ("loads", models.PositiveIntegerField(default=0)),
                ("loading_at", models.DateTimeField(null=True)),
                ("ready_at", models.DateTimeField(null=True)),
                ("failures", models.JSONField(default=dict)),
                ("started_at", models.DateTimeField()),
                ("last_seen_at", models.DateTimeField()),
                ("order", models.PositiveBigIntegerField(default=0)),
                ("drain_seconds", models.FloatField(default=0)),
                ("turns", models.JSONField(default=list)),
                ("unloads_at", models.DateTimeField(null=True)),
                ("planned_at", models.DateTimeField(null=True)),
                ("busy_at", models.DateTimeField(null=True)),
                ("called_at", models.DateTimeField(null=True)),
                (
                    "model",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="scheduling.servedmodel",
                    ),
                ),
                (
                    "wanted",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="scheduling.servedmodel",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="ModelLoad",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("engine", models.CharField(max_length=200)),
                ("hardware", models.CharField(max_length=200)),
                ("started_at", models.DateTimeField()),
                ("load_seconds", models.FloatField(null=True)),
                ("ended_at", models.DateTimeField(null=True)),
                (
                    "served_model",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="scheduling.servedmodel",
                    ),
                ),
                (
                    "worker",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="history",
                        to="scheduling.pooledworker",
                    ),
                ),
            ],
        ),
    ]
