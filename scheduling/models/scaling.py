"""What `autoscale` stores: its plan for each revision, and the workers that it has launched."""

from datetime import datetime, timedelta
from typing import Self

from django.db import models
from django.db.models import Q
from django.utils import timezone

from scheduling.models.catalog import ModelRevision

PLAN_LIFETIME = timedelta(minutes=2)


class ScalingPlanQuerySet(models.QuerySet["ScalingPlan"]):
    def current(self, now: datetime) -> Self:
        """The plans that a running `autoscale` still stands behind."""
        return self.filter(made_at__gte=now - PLAN_LIFETIME)


class ScalingPlan(models.Model):
    """What `autoscale` last decided for a revision, and the terms on which it decides."""

    revision = models.OneToOneField(ModelRevision, models.CASCADE, primary_key=True)
    launcher = models.CharField(max_length=20)
    engine = models.CharField(max_length=200)
    most_workers = models.PositiveIntegerField()
    startup_seconds = models.FloatField()

    wanted = models.PositiveIntegerField()  # Workers that should be ready or starting now.
    starts_at = models.DateTimeField(null=True)  # Of the next worker after those.
    reason = models.TextField()
    blocker = models.TextField(blank=True)  # Why a worker that is needed cannot be started.
    made_at = models.DateTimeField()

    objects = ScalingPlanQuerySet.as_manager()

    def __str__(self) -> str:
        if self.blocker:
            return f"No worker can be started. {self.blocker}"
        if self.starts_at:
            return f"{self.reason} The next worker starts at {format_moment(self.starts_at)}."
        return self.reason


class Launch(models.Model):
    """One start of a worker. Its row is stored before the launcher is asked, as an intent."""

    class State(models.TextChoices):
        INTENDED = "intended"  # It may or may not exist.
        RUNNING = "running"  # Its launcher has shown it, though it may still wait in a queue.
        STOPPING = "stopping"
        ENDED = "ended"

    # Unique for ever, so the launcher can be searched for it: a Slurm job's name, or a pod's.
    name = models.CharField(max_length=63, unique=True)
    launcher = models.CharField(max_length=20)
    site = models.CharField(max_length=255, blank=True)  # The only host that can see it, if any.
    place = models.PositiveIntegerField()  # From 0, among its site's open launches.
    external_id = models.CharField(max_length=200, blank=True)
    revision = models.ForeignKey(ModelRevision, models.CASCADE, related_name="launches")
    worker_name = models.CharField(max_length=63)  # Also its host's.
    earlier_generation = models.PositiveIntegerField()  # Names are reused: its worker's is higher.

    state = models.CharField(max_length=20, choices=State, default=State.INTENDED)
    reason = models.TextField()
    end_reason = models.TextField(blank=True)
    failed = models.BooleanField(default=False)
    created_at = models.DateTimeField(default=timezone.now)
    seen_at = models.DateTimeField(default=timezone.now)  # Last shown by its launcher.
    ready_at = models.DateTimeField(null=True)
    stopping_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True, db_index=True)

    class Meta:
        verbose_name_plural = "launches"
        constraints = [
            models.UniqueConstraint(
                name="one_open_launch_a_worker", fields=["worker_name"], condition=Q(ended_at=None)
            ),
            models.UniqueConstraint(
                name="one_open_launch_a_place",
                fields=["launcher", "site", "place"],
                condition=Q(ended_at=None),
            ),
        ]

    def __str__(self) -> str:
        return self.name


def format_moment(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"
