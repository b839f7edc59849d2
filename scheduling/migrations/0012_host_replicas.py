from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0011_reranking")]

    operations = [
        migrations.AddField(
            model_name="host", name="replicas", field=models.PositiveIntegerField(null=True)
        )
    ]
