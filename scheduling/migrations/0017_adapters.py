import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0016_pools"),
    ]

    operations = [
        migrations.AddField(
            model_name="servedmodel",
            name="base",
            field=models.ForeignKey(
                editable=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="adapters",
                to="scheduling.servedmodel",
            ),
        ),
        migrations.AddField(
            model_name="servedmodel",
            name="has_adapters",
            field=models.BooleanField(db_default=False, default=False, editable=False),
        ),
        migrations.CreateModel(
            name="Adapter",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("repository", models.CharField(max_length=1000)),
                ("revision", models.CharField(max_length=100)),
                ("rank", models.PositiveIntegerField()),
                ("is_current", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "served_model",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="adapter_revisions",
                        to="scheduling.servedmodel",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="job",
            name="adapter",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="jobs",
                to="scheduling.adapter",
            ),
        ),
        migrations.AddConstraint(
            model_name="adapter",
            constraint=models.UniqueConstraint(
                condition=models.Q(("is_current", True)),
                fields=("served_model",),
                name="one_current_adapter",
            ),
        ),
    ]
