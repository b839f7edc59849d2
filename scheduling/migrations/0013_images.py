import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0012_host_replicas"),
    ]

    operations = [
        migrations.AddField(
            model_name="job",
            name="has_images",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="modelrevision",
            name="image_rule",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="storedfile",
            name="images_of",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="image_packs",
                to="scheduling.job",
            ),
        ),
        migrations.AddField(
            model_name="upload",
            name="purpose",
            field=models.CharField(db_default="batch", default="batch", max_length=20),
        ),
        migrations.AlterField(
            model_name="storedfile",
            name="purpose",
            field=models.CharField(
                choices=[
                    ("batch", "Batch"),
                    ("batch_output", "Batch Output"),
                    ("vision", "Vision"),
                    ("user_data", "User Data"),
                ],
                max_length=20,
            ),
        ),
        migrations.CreateModel(
            name="Attachment",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.BinaryField()),
                ("entries", models.JSONField()),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="scheduling.job",
                    ),
                ),
                (
                    "pack",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="scheduling.storedfile",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("job", "digest"), name="one_attachment")
                ],
            },
        ),
    ]
