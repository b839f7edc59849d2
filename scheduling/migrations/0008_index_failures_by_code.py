from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0007_keep_last_failure"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="outcome",
            index=models.Index(
                condition=models.Q(("error_code", ""), _negated=True),
                fields=["job", "error_code", "line"],
                name="failures_by_code",
            ),
        ),
    ]
