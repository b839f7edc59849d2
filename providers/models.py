"""Rented instances, the watchdog's records, and the planner's caches."""

import math
from datetime import datetime, timedelta
from typing import Self

from django.db import models
from django.db.models import Q
from django.utils import timezone

HOUR = timedelta(hours=1)


class InstanceQuerySet(models.QuerySet["Instance"]):
    def open(self) -> Self:
        """The instances that may still be costing money."""
        return self.exclude(state__in=Instance.CLOSED)


class Instance(models.Model):
    """A rented machine. Its row is stored before the create call, as a write-ahead intent."""

    class State(models.TextChoices):
        CREATING = "creating"  # The pod may or may not exist.
        ACTIVE = "active"
        DRAINING = "draining"
        DELETING = "deleting"
        GONE = "gone"
        NEVER_CREATED = "never_created"

    CLOSED = (State.GONE, State.NEVER_CREATED)

    name = models.CharField(max_length=63, unique=True, help_text="Of the pod and of its worker.")
    key = models.CharField(max_length=200, blank=True, help_text="One key rents only once.")
    provider = models.CharField(max_length=20)
    provider_id = models.CharField(max_length=200, blank=True)
    # Identifies the API key that last saw the pod. To another key, a running pod may look deleted.
    key_fingerprint = models.CharField(max_length=16)
    state = models.CharField(max_length=20, choices=State, default=State.CREATING)
    end_reason = models.CharField(max_length=300, blank=True)

    model_name = models.CharField(max_length=200)
    offer_id = models.CharField(max_length=300)
    gpu_name = models.CharField(max_length=200)
    gpu_count = models.PositiveIntegerField()
    cloud = models.CharField(max_length=20)
    disk_gb = models.PositiveIntegerField()
    image = models.TextField()

    hourly_micro_usd = models.PositiveBigIntegerField()
    storage_hourly_micro_usd = models.PositiveBigIntegerField()
    ancillary_micro_usd = models.PositiveBigIntegerField(default=0)
    budget_micro_usd = models.PositiveBigIntegerField()

    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField()
    ready_at = models.DateTimeField(null=True)
    busy_at = models.DateTimeField(null=True)
    drain_until = models.DateTimeField(null=True)
    gone_at = models.DateTimeField(null=True)

    objects = InstanceQuerySet.as_manager()

    class Meta:
        ordering = ["-created_at"]
        constraints = [
            models.UniqueConstraint(name="one_rental_a_key", fields=["key"], condition=~Q(key="")),
            models.UniqueConstraint(
                name="one_instance_a_pod",
                fields=["provider", "provider_id"],
                condition=~Q(provider_id=""),
            ),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def is_open(self) -> bool:
        return self.state not in self.CLOSED

    @property
    def all_in_hourly_micro_usd(self) -> int:
        return self.hourly_micro_usd + self.storage_hourly_micro_usd

    @property
    def ends_at(self) -> datetime:
        """The time at which its duration or its budget runs out, whichever is first."""
        hours = (self.budget_micro_usd - self.ancillary_micro_usd) / self.all_in_hourly_micro_usd
        return self.created_at + HOUR * min(hours, (self.expires_at - self.created_at) / HOUR)

    def paid_uptime(self, now: datetime) -> timedelta:
        """The time from the intent until the pod was seen gone: an upper bound on billed time."""
        if self.state == self.State.NEVER_CREATED:
            return timedelta(0)
        return max(timedelta(0), (self.gone_at or now) - self.created_at)

    def spend_micro_usd(self, now: datetime) -> int:
        """The spend so far, estimated from the rates. It is not an invoice."""
        running = math.ceil(self.all_in_hourly_micro_usd * (self.paid_uptime(now) / HOUR))
        return running + self.ancillary_micro_usd


class Finding(models.Model):
    """Something that the watchdog did, or that an operator should look at."""

    class Kind(models.TextChoices):
        DELETED = "deleted"
        VANISHED = "vanished"
        NEVER_CREATED = "never_created"
        STRANGER = "stranger"
        UNCONFIRMED = "unconfirmed"
        UNREACHABLE = "unreachable"

    kind = models.CharField(max_length=20, choices=Kind)
    subject = models.CharField(max_length=200)
    message = models.TextField()
    first_seen_at = models.DateTimeField()
    last_seen_at = models.DateTimeField()

    class Meta:
        ordering = ["-last_seen_at"]
        constraints = [models.UniqueConstraint(name="one_finding", fields=["kind", "subject"])]

    def __str__(self) -> str:
        return self.message


class Patrol(models.Model):
    """The time of the watchdog's last scheduled run with an API key."""

    key_fingerprint = models.CharField(max_length=16, primary_key=True)
    at = models.DateTimeField()

    def __str__(self) -> str:
        return f"Patrol at {self.at}"


class Throughput(models.Model):
    """A model's throughput on a real GPU, as an experiment measured it."""

    source = models.CharField(max_length=200, unique=True)
    gpu_name = models.CharField(max_length=200)
    gpu_count = models.PositiveIntegerField()
    repository = models.CharField(max_length=1000)
    revision = models.CharField(max_length=100)
    input_tokens = models.PositiveBigIntegerField()
    output_tokens = models.PositiveBigIntegerField()
    seconds = models.FloatField()
    measured_at = models.DateTimeField(auto_now=True)

    def __str__(self) -> str:
        return self.source


class CachedOffers(models.Model):
    """A provider's catalog, cached so that the planner never waits for a provider."""

    provider = models.CharField(max_length=20, primary_key=True)
    offers = models.JSONField(default=list)
    asked_at = models.DateTimeField(null=True)
    fetched_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return f"Offers of {self.provider}"


class CachedSize(models.Model):
    """A model's `ModelSize`, cached so that the planner never waits for the model hub."""

    repository = models.CharField(max_length=1000)
    revision = models.CharField(max_length=100)
    size = models.JSONField()

    class Meta:
        constraints = [models.UniqueConstraint(name="one_size", fields=["repository", "revision"])]

    def __str__(self) -> str:
        return f"Size of {self.repository}"
