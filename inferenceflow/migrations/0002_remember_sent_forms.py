import django.utils.timezone
from django.contrib.messages.storage import cookie
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("inferenceflow", "0001_initial")]

    operations = [
        migrations.CreateModel(
            name="SentForm",
            fields=[
                ("fingerprint", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("location", models.TextField()),
                (
                    "messages",
                    models.JSONField(decoder=cookie.MessageDecoder, encoder=cookie.MessageEncoder),
                ),
                ("sent_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
    ]
