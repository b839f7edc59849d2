from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0002_token_ids_and_repeats"),
    ]

    operations = [
        migrations.AddField(
            model_name="job",
            name="has_large_results",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="job",
            name="unpacks_large",
            field=models.BooleanField(db_default=False, default=False),
        ),
    ]
