from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0003_mark_jobs_with_large_files"),
    ]

    operations = [
        migrations.AddField(
            model_name="modelrevision",
            name="model_type",
            field=models.CharField(blank=True, db_default="", default="", max_length=100),
        ),
        migrations.AddField(
            model_name="modelrevision",
            name="renderer",
            field=models.CharField(blank=True, db_default="", default="", max_length=20),
        ),
        migrations.AddField(
            model_name="servedmodel",
            name="thinks_by_default",
            field=models.BooleanField(
                blank=True,
                help_text="For requests that do not say, if the model can switch. Unknown leaves it to the chat template.",
                null=True,
            ),
        ),
    ]
