from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0013_images"),
    ]

    operations = [
        migrations.AlterField(
            model_name="worker",
            name="state",
            field=models.CharField(
                choices=[
                    ("loading", "loading"),
                    ("ready", "ready"),
                    ("standby", "standby"),
                    ("draining", "draining"),
                    ("stopped", "stopped"),
                    ("crashed", "crashed"),
                ],
                default="stopped",
                max_length=20,
            ),
        ),
    ]
