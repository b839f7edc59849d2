"""The control plane's Celery app, for the control worker and beat."""

import os

from celery import Celery

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "inferenceflow.settings")

app = Celery("inferenceflow", task_cls="inferenceflow.logs:DiscreetTask")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.set_default()
app.autodiscover_tasks()
app.autodiscover_tasks(["inferenceflow.renting"])
