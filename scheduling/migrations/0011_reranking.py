from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0010_single_requests"),
    ]

    operations = [
        migrations.AddField(
            model_name="modelrevision",
            name="scores_pairs",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="worker",
            name="is_outdated",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AlterField(
            model_name="job",
            name="endpoint",
            field=models.CharField(
                choices=[
                    ("/v1/chat/completions", "Chat"),
                    ("/v1/completions", "Completions"),
                    ("/v1/embeddings", "Embeddings"),
                    ("/v1/responses", "Responses"),
                    ("/v1/rerank", "Rerank"),
                    ("/v1/score", "Score"),
                ],
                max_length=40,
            ),
        ),
    ]
