"""The control plane's Celery app, for the control worker and beat."""

import os
from typing import Any

from celery import Celery
from celery.signals import task_prerun
from django.conf import settings
from django.db import close_old_connections
from kombu import Queue

from scheduling import queues

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "inferenceflow.settings")


def _configuration() -> dict[str, Any]:
    """The `CELERY_` settings only, since `celery inspect conf` and Flower show every value."""
    names = (name for name in dir(settings) if name.startswith("CELERY_"))
    own = {name.removeprefix("CELERY_").lower(): getattr(settings, name) for name in names}
    # Declare every queue, so that a worker started without --queues consumes them all.
    every_queue = [own["task_default_queue"], *(queue.celery_name for queue in queues.Queue)]
    return own | {"task_queues": [Queue(name, routing_key=name) for name in every_queue]}


app = Celery("inferenceflow", task_cls="inferenceflow.monitoring.logs:RedactingTask")
app.add_defaults(_configuration)
# Celery would reconnect for each task, which costs more than most of beat's tasks do.
app.add_defaults(lambda: {"CELERY_DB_REUSE_MAX": 1000})
app.set_default()
app.autodiscover_tasks()
app.autodiscover_tasks(["inferenceflow.operations.renting"])


@task_prerun.connect
def _check_connection(task: Any, **_: object) -> None:
    """Close broken or expired database connections before a task, as Django does per request."""
    if not task.request.is_eager:
        close_old_connections()
