"""The control plane's Celery app, for the control worker and beat."""

import os
from typing import Any

from celery import Celery
from django.conf import settings

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "inferenceflow.settings")


def _configuration() -> dict[str, Any]:
    """Only Celery's own settings: `celery inspect conf` and Flower show all that it is given."""
    names = (name for name in dir(settings) if name.startswith("CELERY_"))
    return {name.removeprefix("CELERY_").lower(): getattr(settings, name) for name in names}


app = Celery("inferenceflow", task_cls="inferenceflow.logs:DiscreetTask")
app.add_defaults(_configuration)
app.set_default()
app.autodiscover_tasks()
app.autodiscover_tasks(["inferenceflow.renting"])
