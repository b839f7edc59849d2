import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="RepeatedLine",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("line", models.PositiveIntegerField()),
                ("has_outcome", models.BooleanField(db_default=False)),
            ],
        ),
        migrations.AddField(
            model_name="job",
            name="copied_input_tokens",
            field=models.PositiveBigIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="job",
            name="copied_output_tokens",
            field=models.PositiveBigIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="job",
            name="copied_requests",
            field=models.PositiveIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="job",
            name="open_repeat_input",
            field=models.PositiveBigIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="job",
            name="open_repeat_limit",
            field=models.PositiveBigIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="job",
            name="open_repeats",
            field=models.PositiveIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="request",
            name="digest",
            field=models.BinaryField(null=True),
        ),
        migrations.AddField(
            model_name="request",
            name="repeat_of",
            field=models.PositiveIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="request",
            name="size_bytes",
            field=models.PositiveIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="request",
            name="token_ids",
            field=models.BinaryField(null=True),
        ),
        migrations.AddField(
            model_name="servedmodel",
            name="runs_repeats_once",
            field=models.BooleanField(
                default=True,
                help_text="Run a job's equal lines once, if their answer is not random.",
            ),
        ),
        migrations.AddField(
            model_name="worker",
            name="features",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="worker",
            name="recent_work",
            field=models.JSONField(null=True),
        ),
        migrations.CreateModel(
            name="PromptPrefix",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("token_ids", models.BinaryField()),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="scheduling.job",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="request",
            name="shared_prefix",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="scheduling.promptprefix",
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("repeat_of__isnull", False)),
                fields=["job", "repeat_of", "line"],
                name="waiting_repeats",
            ),
        ),
        migrations.AddField(
            model_name="repeatedline",
            name="job",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="scheduling.job",
            ),
        ),
        migrations.AddIndex(
            model_name="repeatedline",
            index=models.Index(fields=["job", "has_outcome", "line"], name="repeated_lines"),
        ),
    ]
