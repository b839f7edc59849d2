"""The control worker's periodic tasks for the fleet. Each is safe to lose and safe to repeat."""

from celery import shared_task
from django.utils import timezone

from scheduling.fleet import samples


@shared_task(name="scheduling.prune_telemetry")
def prune_telemetry() -> None:
    samples.prune(timezone.now())
