"""Admin pages for jobs. They read a job's totals and never its lines, which may be millions."""

from datetime import datetime
from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from billing.errors import DomainError
from inferenceflow.admin import markup
from inferenceflow.admin.base import RecordAdmin, is_confirmed, usd
from scheduling.jobs.queries import waiting_reasons
from scheduling.jobs.stopping import cancel_job
from scheduling.models import Job

_STEPS = {
    "created_at": "Created",
    "validated_at": "Validated",
    "in_progress_at": "Admitted",
    "finalizing_at": "Last request ended",
    "cancelling_at": "Cancellation requested",
    "completed_at": "Completed",
    "failed_at": "Failed",
    "expired_at": "Expired",
    "cancelled_at": "Cancelled",
    "deadline_at": "Deadline",
    "purged_at": "Results deleted",
}


@admin.register(Job)
class JobAdmin(RecordAdmin):
    empty_hint = "Jobs appear when a tenant sends a batch. Try `inferenceflow run FILE`."
    fields = ("public_id",)  # The change form's template shows the rest.
    list_display = ("job", "tenant", "served_model", "state", "answered", "cost", "deadline_at")
    list_select_related = ("tenant", "hold", "revision__served_model", "adapter__served_model")
    list_filter = ("status", "kind", "strict", "revision__served_model")
    search_fields = ("public_id", "tenant__name")
    actions = ("cancel",)

    cost = usd("hold__cost_micro_usd", "cost", sortable=False)

    @admin.display(ordering="pk")
    def job(self, job: Job) -> str:
        return job.public_id

    @admin.display(description="model", ordering="revision__served_model__name")
    def served_model(self, job: Job) -> str:
        return job.model.name if job.model else "-"

    @admin.display(description="status", ordering="status")
    def state(self, job: Job) -> str:
        return markup.badge(job.status)

    def answered(self, job: Job) -> str:
        return markup.progress(job)

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        job: Job = context["original"]
        predictions = {each.is_first: each for each in job.predictions.all()}
        context |= {
            "now": timezone.now(),
            "is_active": job.status in Job.ACTIVE,
            "waiting_reason": waiting_reasons([job]).get(job.pk),
            "timeline": _timeline(job),
            "first": predictions.get(True),
            "latest": predictions.get(False),
            # In a template, a customer's key named "items" would hide the method.
            "metadata": list((job.metadata or {}).items()),
            "errors_by_code": sorted(job.errors_by_code.items(), key=lambda item: -item[1]),
        }
        return super().render_change_form(request, context, *args, **kwargs)

    @admin.action(description="Cancel the selected jobs", permissions=["act"])
    def cancel(self, request: HttpRequest, selection: QuerySet[Job]) -> HttpResponse | None:
        jobs = list(selection)
        if not is_confirmed(request):
            return self.confirmation(
                request,
                jobs,
                title="Cancel these jobs?" if len(jobs) > 1 else "Cancel this job?",
                text="Answers so far are kept and billed. The other requests end unrun, and free.",
                button="Yes, cancel",
                variant="danger",
            )
        for job in jobs:
            self._cancel(request, job)
        return None

    def _cancel(self, request: HttpRequest, job: Job) -> None:
        try:
            cancel_job(job.pk)
        except DomainError as error:
            self.message_user(request, f"{job}: {error}", messages.WARNING)
        else:
            self.log_change(request, job, "Cancelled.")
            self.message_user(request, f"Cancelled {job}.", messages.SUCCESS)


def _timeline(job: Job) -> list[tuple[datetime, str]]:
    steps = _STEPS | ({"expires_at": "Expires"} if job.status in Job.ACTIVE else {})
    reached = [(at, step) for field, step in steps.items() if (at := getattr(job, field))]
    return sorted(reached, key=lambda pair: pair[0])
