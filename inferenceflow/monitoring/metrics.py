"""The metrics, read from PostgreSQL and Redis at each scrape.

No process counts anything in its own memory, so every web process gives the same figures, and a
restart loses none. No label names a tenant or a job.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db.models import Count, Max, Min, Q, Sum
from django.db.models.functions import Coalesce
from django.utils import timezone
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from inferenceflow.models import BookCheck
from inferenceflow.monitoring import stats
from inferenceflow.monitoring.health import redis_is_up
from inferenceflow.monitoring.server_errors import server_errors
from providers.models import Finding, Instance
from scheduling.fleet.pools import planned_turns
from scheduling.forecasting.scaling import desired_workers
from scheduling.models import Job, ModelRevision, PromiseShare, ScalingPlan, ServedModel
from scheduling.models.catalog import base_models

_FINDING_MAX_AGE = timedelta(minutes=5)  # The watchdog renews findings that still hold.
_STATUS_ENTERED_AT = {
    Job.Status.VALIDATING: "created_at",
    Job.Status.FINALIZING: "finalizing_at",
    Job.Status.CANCELLING: "cancelling_at",
}

# Samples by label values: a string for one label, else a tuple. None values are omitted.
Values = Mapping[Any, float | None]


class Metrics(Collector):
    def collect(self) -> Iterator[Metric]:
        now = timezone.now()
        for read in (_backlogs, _totals, _workers, _scaling, _background_tasks, _rentals, _servers):
            yield from read(now)


def _backlogs(now: datetime) -> Iterator[Metric]:
    backlogs = {backlog.model.name: backlog for backlog in stats.backlogs(now)}
    risks = stats.promises_at_risk(now).values_list("revision__served_model__name", flat=True)
    at_risk = Counter(risks)
    for name, field, text in (
        ("backlog_jobs", "jobs", "Jobs in progress."),
        ("backlog_unfunded_jobs", "unfunded_jobs", "Jobs in progress that wait for credit."),
        ("backlog_requests", "requests", "Requests of jobs in progress that have not ended."),
        ("ready_workers", "ready_workers", "Workers that may be given leases."),
    ):
        yield _gauge(name, text, ["model"], {m: getattr(b, field) for m, b in backlogs.items()})
    finishes = {m: b.finish_at for m, b in backlogs.items() if b.finish_at}
    left = {m: max(0, (finish_at - now).total_seconds()) for m, finish_at in finishes.items()}
    text = "Predicted time until the last job in progress finishes."
    yield _gauge("backlog_seconds", text, ["model"], left)
    yield _gauge(
        "promises_at_risk",
        "Strict jobs that are late, are predicted to be, or have no ready worker.",
        ["model"],
        {model: at_risk[model] for model in backlogs},
    )
    turns = planned_turns(now)
    coming = {m: [t.ready_at > now for t in turns.get(b.model.pk, ())] for m, b in backlogs.items()}
    text = "Loads of the model that pooled workers have begun or plan."
    yield _gauge("coming_loads", text, ["model"], {m: sum(each) for m, each in coming.items()})
    yield from _protection({model: backlog.protection for model, backlog in backlogs.items()})


def _protection(costs: Mapping[str, PromiseShare]) -> Iterator[Metric]:
    seconds = {(m, "held"): cost.held_seconds for m, cost in costs.items()}
    seconds |= {(m, "aborted"): cost.aborted_seconds for m, cost in costs.items()}
    text = "Estimated seconds of one worker that protecting promises has cost."
    yield _counter("promise_protection_seconds", text, ["model", "cause"], seconds)
    aborted = {model: cost.aborted_requests for model, cost in costs.items()}
    text = "Running requests that were queued again, to protect a promise."
    yield _counter("promise_aborted_requests", text, ["model"], aborted)


def _totals(now: datetime) -> Iterator[Metric]:
    sums = ("answered_requests", "failed_requests", "input_tokens", "output_tokens")
    model_of = dict(ModelRevision.objects.values_list("pk", "served_model__name"))
    totals: Counter[tuple[str, str]] = Counter()
    batches = Count("pk", filter=Q(kind=Job.Kind.BATCH))
    groups = Job.objects.values("revision", "status").annotate(*map(Sum, sums), jobs=batches)
    for group in groups:
        model = model_of.get(group["revision"], "")  # A job may fail before its model is known.
        totals[model, group["status"]] += group["jobs"]
        totals.update({(model, name): int(group[f"{name}__sum"]) for name in sums})
    # Export every series from 0, or Prometheus would miss its first increase.
    models = list(base_models().values_list("name", flat=True))
    ends = [status.value for status in Job.Status if status not in Job.ACTIVE]
    yield _counter(
        "jobs_ended",
        "Jobs that reached a final status.",
        ["model", "status"],
        {(model, end): totals[model, end] for model in ("", *models) for end in ends},
    )
    for name, text, label, kinds in (
        ("requests", "Requests that ended.", "outcome", ("answered", "failed")),
        ("tokens", "Tokens that were billed.", "kind", ("input", "output")),
    ):
        values = {(m, kind): totals[m, f"{kind}_{name}"] for m in models for kind in kinds}
        yield _counter(name, text, ["model", label], values)


def _workers(now: datetime) -> Iterator[Metric]:
    loads = {(w.worker.served_model.name, w.worker.name): w for w in stats.worker_stats(now)}
    labels = ["model", "worker"]
    statuses = {(*key, load.status): 1 for key, load in loads.items()}
    yield _gauge("worker_status", "1, for its present status.", [*labels, "status"], statuses)
    slots = {key: load.worker.slots for key, load in loads.items()}
    yield _gauge("worker_slots", "Requests that it may run at once.", labels, slots)
    for name, field, text in (
        ("worker_requests", "in_flight", "Requests in its engine."),
        ("worker_kv_usage_ratio", "kv_usage", "The share of its KV cache in use."),
        ("worker_output_tokens_per_second", "output_per_second", "Its recent speed."),
    ):
        yield _gauge(name, text, labels, {key: getattr(w, field) for key, w in loads.items()})


def _scaling(now: datetime) -> Iterator[Metric]:
    text = "Workers that should be ready or starting now, to meet every deadline."
    yield _gauge("desired_workers", text, ["model"], desired := desired_workers(now))
    deferred = ScalingPlan.objects.current(now).filter(wanted=0, blocker="", starts_at__gt=now)
    starts = deferred.order_by("-starts_at").values_list(
        "revision__served_model__name", "starts_at"
    )
    left = {model: (at - now).total_seconds() for model, at in starts if at}
    text = "Time until `autoscale` starts the first worker for jobs that can wait."
    yield _gauge("start_deferred_seconds", text, ["model"], dict.fromkeys(desired, 0.0) | left)


def _background_tasks(now: datetime) -> Iterator[Metric]:
    oldest = {
        status.value: Job.objects.filter(status=status).aggregate(at=Min(since))["at"]
        for status, since in _STATUS_ENTERED_AT.items()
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
        "Time since the planner last ran. It needs beat, Redis and the control worker.",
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
    yield _gauge("overdue_instances", "Machines past their time or budget.", [], overdue)
    recent = Finding.objects.filter(last_seen_at__gte=now - _FINDING_MAX_AGE)
    kinds = Counter(recent.values_list("kind", flat=True))
    findings = {kind: kinds[kind] for kind in Finding.Kind.values}
    yield _gauge("watchdog_findings", "Seen in the last five minutes.", ["kind"], findings)


def _servers(now: datetime) -> Iterator[Metric]:
    urls = {"control": settings.REDIS_URL, "workers": settings.WORKER_REDIS_URL}
    is_up = {url: redis_is_up(url) for url in set(urls.values())}
    ups = {role: is_up[url] for role, url in urls.items()}
    yield _gauge("redis_up", "Whether each Redis answers a ping.", ["redis"], ups)
    errors = {(): server_errors()} if ups["control"] else {}
    yield _counter("server_errors", "Responses with status 500.", [], errors)


def _age(moment: datetime | None, now: datetime) -> float | None:
    return max(0, (now - moment).total_seconds()) if moment else None


def _gauge(name: str, text: str, labels: Sequence[str], values: Values) -> Metric:
    return _filled(GaugeMetricFamily(f"inferenceflow_{name}", text, labels=labels), values)


def _counter(name: str, text: str, labels: Sequence[str], values: Values) -> Metric:
    return _filled(CounterMetricFamily(f"inferenceflow_{name}", text, labels=labels), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    for key, value in values.items():
        if value is not None:
            family.add_metric([key] if isinstance(key, str) else key, value)
    return family
