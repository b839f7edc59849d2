"""What keeps jobs from starting, running or ending until an operator acts."""

from collections.abc import Iterator
from datetime import datetime
from urllib.parse import urlencode

from django.db.models import Count, F, QuerySet
from django.template.defaultfilters import filesizeformat, pluralize

from billing.models import Rate, Tenant
from billing.tenants import internal_tenants
from inferenceflow.admin.base import list_url, row_url
from inferenceflow.admin.overview.problems import Problem
from inferenceflow.monitoring.disks import failing_disks
from inferenceflow.monitoring.server_errors import has_recent_server_error
from scheduling.fleet.pools import pool_served_models
from scheduling.fleet.workers import TAKES_IMAGES, ready_workers
from scheduling.jobs.queries import NO_WORKER_FOR_ADAPTER, adapter_waits
from scheduling.models import Job, ModelRevision, ScalingPlan, ServedModel, Worker


def of_jobs(now: datetime) -> Iterator[Problem]:
    yield from _server()
    yield from _without_a_worker(now)
    yield from _without_a_worker_for_images(now)
    yield from _without_a_worker_for_adapters()
    yield from _stopped_tenants()
    yield from _retried()


def of_models() -> Iterator[Problem]:
    priced = Rate.objects.values("model_name")
    for model in ServedModel.objects.filter(accepts_jobs=True).exclude(name__in=priced):
        link = f"{list_url(Rate)}add/?{urlencode({'model_name': model.name})}"
        yield Problem(f"{model} has no rates, so its new jobs fail: add one.", link, urgent=True)


def _server() -> Iterator[Problem]:
    for disk in failing_disks():
        if disk.write_error:
            yield Problem(f"{disk.folder} cannot be written: {disk.write_error}.", urgent=True)
        else:
            free = filesizeformat(disk.free_bytes)
            text = f"The disk of {disk.folder} is nearly full, with {free} free."
            yield Problem(text, urgent=not disk.free_bytes)
    if has_recent_server_error():
        yield Problem("A call got status 500 in the last minute: read the web server's log.")


def _waiting_jobs() -> QuerySet[Job]:
    ended = F("answered_requests") + F("failed_requests")
    return Job.objects.filter(status=Job.Status.IN_PROGRESS, total_requests__gt=ended)


def _without_a_worker(now: datetime) -> Iterator[Problem]:
    """A job runs only on the revision that it was admitted with, so each revision is checked."""
    served = ready_workers(now).filter(revision__isnull=False).values("revision")
    funded = _waiting_jobs().filter(credit_needed_micro_usd=0)
    unserved = ModelRevision.objects.filter(pk__in=funded.values("revision")).exclude(pk__in=served)
    unserved = unserved.exclude(served_model__name__in=pool_served_models(now))
    plans = ScalingPlan.objects.current(now).in_bulk()
    for revision in unserved.select_related("served_model").order_by("pk"):
        if (plan := plans.get(revision.pk)) and not plan.blocker:
            continue  # `autoscale` will start one in time.
        model = revision.served_model
        name = model.name if revision.is_current else f"An earlier revision of {model}"
        link = f"{list_url(Job)}?status__exact=in_progress&revision__id__exact={revision.pk}"
        text = f"{name} has jobs waiting, and no ready worker. {plan or ''}".strip()
        yield Problem(text, link, urgent=True)


def _without_a_worker_for_images(now: datetime) -> Iterator[Problem]:
    ready = ready_workers(now).filter(revision__isnull=False)
    jobs = _waiting_jobs().filter(has_images=True, revision__in=ready.values("revision"))
    unserved = jobs.exclude(revision__in=ready.filter(TAKES_IMAGES).values("revision"))
    for name in sorted(set(unserved.values_list("revision__served_model__name", flat=True))):
        text = f"{name} has jobs with images waiting, which its workers cannot run: upgrade one."
        yield Problem(text, list_url(Worker), urgent=True)


def _without_a_worker_for_adapters() -> Iterator[Problem]:
    jobs = _waiting_jobs().filter(adapter__isnull=False).select_related("adapter__served_model")
    waits = adapter_waits(list(jobs))
    for name in sorted({str(j.model) for j in jobs if waits.get(j.pk) == NO_WORKER_FOR_ADAPTER}):
        text = (
            f"The adapter {name} has jobs waiting, which its base's workers cannot run: read their "
            "logs. Those of an earlier release, or on an existing server, run no adapter."
        )
        yield Problem(text, list_url(Worker), urgent=True)


def _stopped_tenants() -> Iterator[Problem]:
    """Tenants whose limit is 0, except internal ones: an experiment pauses its job that way."""
    stopped = Tenant.objects.filter(max_concurrent_requests=0, jobs__in=_waiting_jobs())
    customers = stopped.exclude(pk__in=internal_tenants())
    for tenant in customers.annotate(waiting=Count("jobs")).order_by("name"):
        jobs = f"{tenant.waiting:,} job{pluralize(tenant.waiting)}"
        text = f"{jobs} of {tenant} cannot run: its limit on concurrent requests is 0."
        yield Problem(text, row_url(tenant), urgent=True)


def _retried() -> Iterator[Problem]:
    failed = Job.objects.filter(status__in=Job.IN_BACKGROUND).exclude(last_failure="")
    for cause, count in (
        failed.values_list("last_failure").annotate(Count("pk")).order_by("last_failure")
    ):
        jobs = f"{count:,} job{pluralize(count)}"
        query = urlencode({"status__in": ",".join(Job.IN_BACKGROUND), "last_failure": cause})
        text = f"The control worker is retrying {jobs} ({cause}): read its log."
        yield Problem(text, f"{list_url(Job)}?{query}")
