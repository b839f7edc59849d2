from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("console", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="upload",
            name="image_columns",
            field=models.JSONField(default=list),
        ),
    ]
