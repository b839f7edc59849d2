"""Builds the dashboard's panels. An operator sees those whose models they may view."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db.models import Model
from django.http import HttpRequest
from django.utils import timezone

from billing.models import Posting
from inferenceflow.admin.base import may_view
from inferenceflow.admin.overview import pools, problems, stalls
from inferenceflow.admin.overview.accuracy import accuracy
from inferenceflow.admin.overview.money import earnings
from inferenceflow.admin.overview.periods import MONEY_PERIODS
from inferenceflow.admin.overview.queue import read_queue
from inferenceflow.admin.overview.scaling import read_scaling
from inferenceflow.admin.overview.throughput import throughput_plot
from inferenceflow.models import BookCheck
from inferenceflow.monitoring.stats import backlogs, worker_stats
from providers.models import Finding, Instance
from scheduling.models import Job, Recommendation, ServedModel, Worker

Panel = dict[str, Any]

_FINDINGS_WITHIN = timedelta(days=1)
_SHOWN_FINDINGS = 5


def add_panels(request: HttpRequest, context: dict[str, Any]) -> dict[str, Any]:
    now = timezone.now()
    readers: dict[str, tuple[type[Model], Callable[[datetime], Panel]]] = {
        "work": (Job, _work),
        "fleet": (Worker, _fleet),
        "planner": (ServedModel, _planner),
        "money": (Posting, lambda now: _money(request.GET.get("period", ""), now)),
        "watchdog": (Finding, _watchdog),
        "reconciliation": (BookCheck, _reconciliation),
    }
    panels = {
        name: read(now) for name, (model, read) in readers.items() if may_view(request, model)
    }
    found = [problem for panel in panels.values() for problem in panel.get("problems", ())]
    return context | {
        **panels,
        "now": now,
        "problems": sorted(found, key=lambda problem: not problem.urgent),
        "sees_any": bool(panels),
        "sees_all": len(panels) == len(readers),
    }


def _work(now: datetime) -> Panel:
    queue, by_model = read_queue(now), backlogs(now)
    finishes = [backlog.finish_at for backlog in by_model if backlog.jobs]
    return {
        "queue": queue,
        "backlogs": by_model,
        "accepts_jobs": any(backlog.model.accepts_jobs for backlog in by_model),
        "requests": sum(backlog.requests for backlog in by_model),
        "finish_at": max(filter(None, finishes)) if finishes and all(finishes) else None,
        "accuracy": accuracy(),
        "predicts": settings.SCHEDULER_V2_ENABLED,
        "problems": [*stalls.of_jobs(now), *problems.about_deadlines(queue)],
    }


def _fleet(now: datetime) -> Panel:
    loads, found = worker_stats(now), pools.read_pools(now)
    speeds = [load.tokens_per_second for load in loads if load.tokens_per_second is not None]
    return {
        "loads": loads,
        "ready": sum(load.status == "ready" for load in loads),
        "simulated": any(load.worker.engine == "simulated" for load in loads),
        "tokens_per_second": sum(speeds) if speeds else None,
        "plot": throughput_plot([load.worker for load in loads], now),
        "pools": found,
        "scaling": read_scaling(now),
        "problems": [*problems.about_workers(loads), *pools.problems_of(found, now)],
    }


def _planner(now: datetime) -> Panel:
    plans = list(Recommendation.objects.select_related("served_model").order_by("served_model"))
    oldest = ServedModel.objects.order_by("created_at").first()
    found = [*stalls.of_models(), *problems.about_plans(plans, oldest, now)]
    return {"plans": plans, "problems": found}


def _money(choice: str, now: datetime) -> Panel:
    chosen = choice if choice in MONEY_PERIODS else "24h"
    totals = earnings(MONEY_PERIODS[chosen], now)
    return {"earnings": totals, "periods": list(MONEY_PERIODS), "chosen": chosen}


def _watchdog(now: datetime) -> Panel:
    findings = list(Finding.objects.filter(last_seen_at__gte=now - _FINDINGS_WITHIN))
    return {
        "findings": findings[:_SHOWN_FINDINGS],
        "rented": Instance.objects.open().count(),
        "problems": problems.about_findings(findings, now),
    }


def _reconciliation(now: datetime) -> Panel:
    check = BookCheck.objects.first()
    return {"check": check, "problems": problems.about_reconciliation(check, now)}
