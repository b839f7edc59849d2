"""The metrics, read from PostgreSQL and Redis at each scrape.

No process counts anything in its own memory, so every web process gives the same figures, and a
restart loses none. No label names a tenant or a job.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db.models import Count, Max, Min, Sum
from django.db.models.functions import Coalesce
from django.utils import timezone
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from inferenceflow.models import BookCheck
from inferenceflow.monitoring import stats
from inferenceflow.monitoring.health import answers
from inferenceflow.monitoring.server_errors import server_errors
from providers.models import Finding, Instance
from scheduling.models import Job, ModelRevision, ServedModel

_FINDINGS_STAND_FOR = timedelta(minutes=5)  # The watchdog renews each that is still true.
_CHORES = {
    Job.Status.VALIDATING: "created_at",
    Job.Status.FINALIZING: "finalizing_at",
    Job.Status.CANCELLING: "cancelling_at",
}

# By their labels' values: a string for one label, else a tuple. What is None is left out.
Values = Mapping[Any, float | None]


class Metrics(Collector):
    def collect(self) -> Iterator[Metric]:
        now = timezone.now()
        for read in (_backlogs, _totals, _workers, _upkeep, _rentals, _servers):
            yield from read(now)


def _backlogs(now: datetime) -> Iterator[Metric]:
    backlogs = {backlog.model.name: backlog for backlog in stats.backlogs(now)}
    risks = stats.promises_at_risk(now).values_list("revision__served_model__name", flat=True)
    at_risk = Counter(risks)
    for name, field, meaning in (
        ("backlog_jobs", "jobs", "Jobs in progress."),
        ("backlog_unfunded_jobs", "unfunded_jobs", "Jobs in progress that wait for credit."),
        ("backlog_requests", "requests", "Requests of jobs in progress that have not ended."),
        ("ready_workers", "ready_workers", "Workers that may be given leases."),
    ):
        yield _gauge(name, meaning, ["model"], {m: getattr(b, field) for m, b in backlogs.items()})
    yield _gauge(
        "backlog_seconds",
        "Predicted time until the last job in progress finishes.",
        ["model"],
        {
            m: max(0, (b.finish_at - now).total_seconds())
            for m, b in backlogs.items()
            if b.finish_at
        },
    )
    yield _gauge(
        "promises_at_risk",
        "Strict jobs that are late, are predicted to be, or have no ready worker.",
        ["model"],
        {model: at_risk[model] for model in backlogs},
    )


def _totals(now: datetime) -> Iterator[Metric]:
    sums = ("answered_requests", "failed_requests", "input_tokens", "output_tokens")
    model_of = dict(ModelRevision.objects.values_list("pk", "served_model__name"))
    totals: Counter[tuple[str, str]] = Counter()
    groups = Job.objects.values("revision", "status").annotate(*map(Sum, sums), jobs=Count("pk"))
    for group in groups:
        model = model_of.get(group["revision"], "")  # A job may fail before its model is known.
        totals[model, group["status"]] += group["jobs"]
        totals.update({(model, name): int(group[f"{name}__sum"]) for name in sums})
    # From 0, or Prometheus would not see the first increase.
    models = list(ServedModel.objects.values_list("name", flat=True))
    ends = [status.value for status in Job.Status if status not in Job.ACTIVE]
    yield _counter(
        "jobs_ended",
        "Jobs that reached a final status.",
        ["model", "status"],
        {(model, end): totals[model, end] for model in ("", *models) for end in ends},
    )
    for name, meaning, label, kinds in (
        ("requests", "Requests that ended.", "outcome", ("answered", "failed")),
        ("tokens", "Tokens that were billed.", "kind", ("input", "output")),
    ):
        values = {(m, kind): totals[m, f"{kind}_{name}"] for m in models for kind in kinds}
        yield _counter(name, meaning, ["model", label], values)


def _workers(now: datetime) -> Iterator[Metric]:
    loads = {(w.worker.served_model.name, w.worker.name): w for w in stats.worker_stats(now)}
    labels = ["model", "worker"]
    statuses = {(*key, load.status): 1 for key, load in loads.items()}
    yield _gauge("worker_status", "1, for its present status.", [*labels, "status"], statuses)
    slots = {key: load.worker.slots for key, load in loads.items()}
    yield _gauge("worker_slots", "Requests that it may run at once.", labels, slots)
    for name, field, meaning in (
        ("worker_requests", "in_flight", "Requests in its engine."),
        ("worker_kv_usage_ratio", "kv_usage", "The share of its KV cache in use."),
        ("worker_output_tokens_per_second", "output_per_second", "Its speed of late."),
    ):
        yield _gauge(name, meaning, labels, {key: getattr(w, field) for key, w in loads.items()})


def _upkeep(now: datetime) -> Iterator[Metric]:
    oldest = {
        status.value: Job.objects.filter(status=status).aggregate(at=Min(since))["at"]
        for status, since in _CHORES.items()
    }
    yield _gauge(
        "oldest_chore_age_seconds",
        "How long a job has been in a status that the control worker moves it on from.",
        ["status"],
        {status: _age(at or now, now) for status, at in oldest.items()},
    )
    planned = ServedModel.objects.aggregate(
        at=Coalesce(Max("recommendation__made_at"), Min("created_at"))
    )
    yield _gauge(
        "planner_age_seconds",
        "Since the planner last ran, which takes beat, Redis and the control worker.",
        [],
        {(): _age(planned["at"], now)},
    )
    check = BookCheck.objects.first()
    mismatches = {(): check.mismatch_count} if check else {}
    yield _gauge("books_mismatches", "Found by the last reconciliation.", [], mismatches)
    age = {(): _age(check.checked_at, now)} if check else {}
    yield _gauge("books_check_age_seconds", "Since the last reconciliation.", [], age)


def _rentals(now: datetime) -> Iterator[Metric]:
    rented = list(Instance.objects.open())
    yield _gauge("rented_instances", "Machines that cost money, or may.", [], {(): len(rented)})
    overdue = {(): sum(instance.ends_at < now for instance in rented)}
    yield _gauge("overdue_instances", "Those that are past their time or budget.", [], overdue)
    standing = Finding.objects.filter(last_seen_at__gte=now - _FINDINGS_STAND_FOR)
    kinds = Counter(standing.values_list("kind", flat=True))
    findings = {kind: kinds[kind] for kind in Finding.Kind.values}
    yield _gauge("watchdog_findings", "Seen in the last five minutes.", ["kind"], findings)


def _servers(now: datetime) -> Iterator[Metric]:
    urls = {"control": settings.REDIS_URL, "workers": settings.WORKER_REDIS_URL}
    is_up = {url: answers(url) for url in set(urls.values())}
    ups = {role: is_up[url] for role, url in urls.items()}
    yield _gauge("redis_up", "Whether it answers.", ["redis"], ups)
    errors = {(): server_errors()} if ups["control"] else {}
    yield _counter("server_errors", "Responses with status 500.", [], errors)


def _age(moment: datetime | None, now: datetime) -> float | None:
    return max(0, (now - moment).total_seconds()) if moment else None


def _gauge(name: str, meaning: str, labels: Sequence[str], values: Values) -> Metric:
    return _filled(GaugeMetricFamily(f"inferenceflow_{name}", meaning, labels=labels), values)


def _counter(name: str, meaning: str, labels: Sequence[str], values: Values) -> Metric:
    return _filled(CounterMetricFamily(f"inferenceflow_{name}", meaning, labels=labels), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    for key, value in values.items():
        if value is not None:
            family.add_metric([key] if isinstance(key, str) else key, value)
    return family
