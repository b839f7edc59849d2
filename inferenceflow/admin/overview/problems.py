"""The problems that the dashboard lists for an operator, with one function for each panel."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.conf import settings
from django.template.defaultfilters import pluralize

from inferenceflow.admin.base import list_url, row_url
from inferenceflow.admin.overview.queue import Queue
from inferenceflow.models import BookCheck
from inferenceflow.monitoring.stats import WorkerStats
from providers.models import Finding
from providers.watchdog import MISSED_AFTER
from scheduling.models import Job, Recommendation, ScalingPlan, ServedModel
from scheduling.policy.planner import Action

_PLANNER_MISSED_AFTER = timedelta(minutes=2)
_BEAT = "Check that beat and the control worker run."
# The other kinds of finding record something that is already resolved.
_OPEN_FINDINGS = (Finding.Kind.STRANGER, Finding.Kind.UNCONFIRMED, Finding.Kind.UNREACHABLE)


@dataclass(frozen=True, slots=True)
class Problem:
    text: str
    link: str = ""
    urgent: bool = False


def about_deadlines(queue: Queue) -> Iterator[Problem]:
    running = f"{list_url(Job)}?status__exact=in_progress"
    if count := queue.promises_at_risk:
        text = f"{count:,} {pluralize(count, 'promise is,promises are')} at risk."
        yield Problem(text, f"{running}&strict__exact=1", urgent=True)
    if count := queue.late:
        text = f"{count:,} best-effort {pluralize(count, 'job is,jobs are')} late, or will be."
        yield Problem(text, f"{running}&strict__exact=0")


def about_workers(loads: list[WorkerStats]) -> Iterator[Problem]:
    """Silent, crashed or outdated workers, except drained ones, which are expected to stop."""
    advice = {
        "silent": "is silent: check it, and the dispatcher",
        "crashed": "crashed: read its log",
        "outdated": "cannot rerank, so it gets no work: upgrade it",
    }
    for load in loads:
        if load.status in advice and not load.worker.paused:
            yield Problem(f"Worker {load.worker} {advice[load.status]}.", row_url(load.worker))


def about_plans(
    plans: list[Recommendation], oldest: ServedModel | None, now: datetime
) -> Iterator[Problem]:
    """Advice to add workers, or a warning that the planner has not run lately."""
    planned_at = max((plan.made_at for plan in plans), default=None)
    if oldest and now - (planned_at or oldest.created_at) > _PLANNER_MISSED_AFTER:
        yield Problem(f"The planner is not running. {_BEAT}", row_url(oldest), urgent=True)
        return
    scaled = {*ScalingPlan.objects.current(now).values_list("revision__served_model", flat=True)}
    for plan in plans:
        if plan.action == Action.ADD and plan.served_model_id not in scaled:
            yield Problem(f"{plan.served_model}: {plan}", row_url(plan.served_model))


def about_findings(findings: list[Finding], now: datetime) -> Iterator[Problem]:
    for finding in findings:
        if finding.kind in _OPEN_FINDINGS and now - finding.last_seen_at < MISSED_AFTER:
            urgent = finding.kind == Finding.Kind.UNCONFIRMED
            yield Problem(finding.message, row_url(finding), urgent=urgent)


def about_reconciliation(check: BookCheck | None, now: datetime) -> Iterator[Problem]:
    if check is None:
        return
    if check.mismatch_count:
        yield Problem("The books do not balance.", row_url(check), urgent=True)
    overdue = timedelta(seconds=2 * settings.RECONCILE_SECONDS) + _PLANNER_MISSED_AFTER
    if now - check.checked_at > overdue:
        yield Problem(f"Reconciliation is overdue. {_BEAT}", row_url(check))
