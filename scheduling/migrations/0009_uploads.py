import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import scheduling.models.files


class Migration(migrations.Migration):
    dependencies = [
        ("billing", "0001_initial"),
        ("scheduling", "0008_index_failures_by_code"),
    ]

    operations = [
        migrations.CreateModel(
            name="Upload",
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
                        default=scheduling.models.files.new_upload_id, max_length=40, unique=True
                    ),
                ),
                ("filename", models.CharField(max_length=255)),
                ("size_bytes", models.PositiveBigIntegerField()),
                ("file_expires_after", models.DurationField(null=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("expires_at", models.DateTimeField(db_index=True)),
                ("cancelled_at", models.DateTimeField(null=True)),
                ("parts_digest", models.CharField(blank=True, max_length=64)),
                (
                    "file",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="scheduling.storedfile",
                    ),
                ),
                (
                    "tenant",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="uploads",
                        to="billing.tenant",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="storedfile",
            name="part_of",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="parts",
                to="scheduling.upload",
            ),
        ),
    ]
