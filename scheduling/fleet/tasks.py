"""The control worker's periodic tasks for the fleet. Each is safe to lose and safe to repeat."""

from celery import shared_task
from django.utils import timezone

from scheduling.fleet import planning, samples


@shared_task(name="scheduling.prune_telemetry")
def prune_telemetry() -> None:
    samples.prune(timezone.now())


@shared_task(name="scheduling.plan_capacity")
def plan_capacity() -> None:
    planning.refresh_recommendations(timezone.now())
