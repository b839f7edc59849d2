"""The control worker's task for experiments. It is safe to lose and safe to repeat."""

from celery import shared_task

from experiments.runs.sessions import clean_up_abandoned_runs


@shared_task(name="experiments.tidy")
def tidy() -> None:
    clean_up_abandoned_runs()
