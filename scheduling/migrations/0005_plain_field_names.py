"""Renames fields in Python only: every column keeps its name, so no SQL runs."""

from django.db import migrations, models

RENAMED = [
    ("job", "setbacks", "attempts", models.PositiveIntegerField, {"default": 0}),
    ("prediction", "exposure", "contention_delay", models.FloatField, {"default": 0}),
    ("request", "crowd_limit", "isolation_size", models.PositiveIntegerField, {"null": True}),
    (
        "servedmodel",
        "fair_clock",
        "virtual_time",
        models.FloatField,
        {"default": 0, "editable": False},
    ),
    ("worker", "reach", "kv_limited_concurrency", models.PositiveIntegerField, {"default": 0}),
    ("worker", "window", "counter_epoch", models.PositiveBigIntegerField, {"default": 0}),
    ("workersample", "window", "counter_epoch", models.PositiveBigIntegerField, {}),
]
INDEXES = [
    models.Index(
        name="requests_in_order",
        fields=["job", "lease", "isolation_size", "rank", "prefix", "line"],
    ),
    models.Index(
        name="queued_suspects",
        fields=["job", "isolation_size"],
        condition=models.Q(lease=None, isolation_size__isnull=False),
    ),
]


def state_operations():
    for index in INDEXES:
        yield migrations.RemoveIndex("request", index.name)
    for model, old, new, field, options in RENAMED:
        yield migrations.RenameField(model, old, new)
        yield migrations.AlterField(model, new, field(db_column=old, **options))
    for index in INDEXES:
        yield migrations.AddIndex("request", index)


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0004_thinking_and_renderers")]

    operations = [migrations.SeparateDatabaseAndState(state_operations=list(state_operations()))]
