"""Runs the watchdog with each worker's activity, and revokes ended instances' Redis access."""

from django.db.models import Max
from django.db.models.functions import Coalesce
from django.utils import timezone

from providers import watchdog
from providers.models import Finding, Instance
from scheduling.fleet.hosts import revoke_host
from scheduling.fleet.workers import ready_workers
from scheduling.locks import try_task_lock
from scheduling.models import Host, Job, Worker


def supervise() -> list[Finding] | None:
    """Run the watchdog once and return its findings, or None if it is running already."""
    with try_task_lock("watchdog") as acquired:
        if not acquired:
            return None
        findings = watchdog.run(activity_of)
        revoke_ended_hosts()
        return findings


def worker_of(instance: Instance) -> Worker | None:
    return Worker.objects.filter(name=instance.name, served_model__name=instance.model_name).first()


def activity_of(instance: Instance) -> watchdog.Activity:
    """When the worker became ready and was last busy, by our records: telemetry could lie."""
    worker = worker_of(instance)
    if worker is None:
        return watchdog.Activity()
    starts = worker.starts.exclude(ready_at=None).order_by("ready_at")
    ready_at = starts.values_list("ready_at", flat=True).first()
    if worker.leases.exists():
        return watchdog.Activity(ready_at=ready_at, busy_at=timezone.now())
    if not ready_workers().filter(pk=worker.pk).exists():
        return watchdog.Activity(ready_at=ready_at)
    # A short job can come and go between two watchdog runs, and leave no lease to see.
    jobs = Job.objects.filter(revision=worker.revision, in_progress_at__isnull=False)
    busy_at = jobs.aggregate(last=Max(Coalesce("active_at", "finalizing_at")))["last"]
    return watchdog.Activity(ready_at=ready_at, busy_at=busy_at)


def revoke_ended_hosts() -> None:
    """Revoke the Redis users of ended instances, even if RunPod has not deleted their pods."""
    ended = Instance.objects.filter(state__in=[Instance.State.DELETING, *Instance.CLOSED])
    for host in Host.objects.filter(name__in=ended.values("name")):
        revoke_host(host.name)
