"""A stock Celery app with a task that does nothing: the control plane's baseline."""

from celery import Celery

QUEUE = "no-op"

app = Celery("no_op", fixups=[], set_as_current=False)
app.conf.task_default_queue = QUEUE


@app.task(name="no_op", shared=False)
def no_op() -> None:
    pass
