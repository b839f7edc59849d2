"""Celery beat's schedule: each task's period in seconds."""

_PERIODS = {
    "console.purge": 60,
    "console.sweep": 10,
    "renting.refresh_offers": 60,
    "renting.watchdog": 30,
    "inferenceflow.check_books": 30,  # It does nothing until RECONCILE_SECONDS have passed.
    "inferenceflow.forget_deliveries": 3600,
    "inferenceflow.forget_sessions": 3600,
    "inferenceflow.refill_allowances": 30,
    "inferenceflow.send_webhooks": 2,
    "scheduling.place_workers": 2,
    "scheduling.purge": 15,
    "scheduling.refresh_forecasts": 5,
    "experiments.tidy": 5,
    "scheduling.sweep": 5,
    "scheduling.prune_telemetry": 600,
    "scheduling.plan_capacity": 15,
}

CELERY_BEAT_SCHEDULE = {
    # A message expires after one period, so that missed runs do not pile up.
    task: {"task": task, "schedule": seconds, "options": {"expires": seconds}}
    for task, seconds in _PERIODS.items()
}
