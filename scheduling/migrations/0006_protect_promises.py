from django.db import migrations, models


def zero_float():
    return models.FloatField(default=0, db_default=0)


def zero_integer():
    return models.PositiveBigIntegerField(default=0, db_default=0)


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0005_plain_field_names")]

    operations = [
        migrations.AddField("job", "shared_input_share", zero_float()),
        migrations.AddField("job", "result_bytes", zero_integer()),
        migrations.AddField("job", "result_bytes_per_token", zero_float()),
        migrations.AddField("request", "was_lost", models.BooleanField(db_default=False)),
        migrations.AddField("speedfit", "slowness", models.JSONField(default=dict, db_default={})),
        migrations.AddField("promiseshare", "held_seconds", zero_float()),
        migrations.AddField("promiseshare", "aborted_seconds", zero_float()),
        migrations.AddField("promiseshare", "aborted_requests", zero_integer()),
        migrations.AddField("promiseshare", "held_at", models.DateTimeField(null=True)),
        # Nothing reads this column any more. It stays, so that no stored value is lost.
        migrations.AlterField("prediction", "joined", models.BooleanField(db_default=False)),
        migrations.SeparateDatabaseAndState(
            state_operations=[migrations.RemoveField("prediction", "joined")]
        ),
    ]
