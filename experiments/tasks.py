"""The control worker's task for experiments. It is safe to lose and safe to repeat."""

from celery import shared_task

from experiments.runs.sessions import tidy_abandoned_runs


@shared_task(name="experiments.tidy")
def tidy() -> None:
    tidy_abandoned_runs()
