from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html_join

from billing.errors import DomainError
from inferenceflow.admin.base import RecordAdmin, usd
from scheduling.execution.jobs import waiting_reasons
from scheduling.execution.stopping import cancel_job
from scheduling.models import Job

_SECTIONS = {
    None: (
        "public_id",
        "tenant",
        "status",
        "waiting_reason",
        "progress",
        "errors_by_code",
        "faults",
    ),
    "Asked for": (
        "served_model",
        "revision",
        "endpoint",
        "completion_window",
        "strict",
        "max_cost",
        "skip_invalid_lines",
        "metadata",
        "api_key",
    ),
    "Bill": (
        "cost",
        "held",
        "input_tokens",
        "output_tokens",
        "input_price",
        "output_price",
        "hold",
    ),
    "Times": ("deadline_at", "expires_at", "timeline", "predicted"),
    "Files": ("input_file", "output_file", "error_file"),
}


@admin.register(Job)
class JobAdmin(RecordAdmin):
    fieldsets = [(title, {"fields": fields}) for title, fields in _SECTIONS.items()]
    list_display = (
        "public_id",
        "tenant",
        "served_model",
        "status",
        "progress",
        "cost",
        "created_at",
        "deadline_at",
    )
    list_select_related = ("tenant", "hold", "revision__served_model")
    list_filter = ("status", "revision__served_model")
    search_fields = ("public_id", "tenant__name")
    actions = ("cancel",)

    cost = usd("hold__cost_micro_usd", "cost", sortable=False)
    held = usd("hold__held_micro_usd", "held")
    max_cost = usd("max_cost_micro_usd", "max cost")
    input_price = usd("input_rate", "a million input tokens")
    output_price = usd("output_rate", "a million output tokens")

    @admin.display(description="model", ordering="revision__served_model__name")
    def served_model(self, job: Job) -> str:
        return job.revision.served_model.name if job.revision else "-"

    def progress(self, job: Job) -> str:
        failed = f", {job.failed_requests:,} failed" if job.failed_requests else ""
        return f"{job.answered_requests:,} of {job.total_requests:,} answered{failed}"

    def waiting_reason(self, job: Job) -> str:
        return waiting_reasons([job]).get(job.pk, "-")

    def faults(self, job: Job) -> str:
        rows = (
            (
                f"Line {fault['line']}: " if fault.get("line") else "",
                fault["message"],
                fault["code"],
            )
            for fault in job.errors
        )
        return format_html_join("", "{}{} ({})<br>", rows) or "-"

    def timeline(self, job: Job) -> str:
        steps = ("created", "validated", *Job.Status.values[1:])
        reached = sorted((at, step) for step in steps if (at := getattr(job, f"{step}_at")))
        rows = ((f"{at:%Y-%m-%d %H:%M:%S}", step.replace("_", " ")) for at, step in reached)
        return format_html_join("", "{} {}<br>", rows)

    def predicted(self, job: Job) -> str:
        rows = (
            (
                "First" if each.is_first else "Latest",
                *(f"{at:%Y-%m-%d %H:%M:%S}" for at in (each.finish_at, each.finish_by)),
                each.source,
            )
            for each in job.predictions.order_by("-is_first")
        )
        return format_html_join("", "{}: at {}, and by {} ({})<br>", rows) or "-"

    @admin.action(description="Cancel the selected jobs", permissions=["act"])
    def cancel(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        for job in jobs:
            try:
                cancel_job(job.pk)
            except DomainError as error:
                self.message_user(request, f"{job}: {error}", messages.WARNING)
            else:
                self.log_change(request, job, "Cancelled.")
                self.message_user(request, f"Cancelled {job}.")
