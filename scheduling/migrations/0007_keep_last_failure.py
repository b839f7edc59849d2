from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0006_protect_promises")]

    operations = [
        migrations.AddField(
            model_name="job",
            name="last_failure",
            field=models.CharField(blank=True, db_default="", default="", max_length=200),
        ),
    ]
