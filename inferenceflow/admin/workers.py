from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from inferenceflow.admin import markup
from inferenceflow.admin.base import RecordAdmin, is_confirmed, usd
from scheduling.fleet import draining
from scheduling.fleet.workers import status_of
from scheduling.models import Worker


@admin.register(Worker)
class WorkerAdmin(RecordAdmin):
    empty_hint = "Start one with `inferenceflow up`, or join a host with `inferenceflow add_host`."
    editable = ("hourly_cost_micro_usd",)
    list_display = ("name", "served_model", "status", "slots", "hardware", "last_seen_at")
    # Never show `boot_id`: it authenticates the worker's reports.
    fields = (
        *list_display,
        *editable,
        "started_at",
        "generation",
        "revision",
        "engine",
        "slot_policy",
        "configured_slots",
        "reported_slots",
    )
    list_filter = ("served_model", "paused")
    search_fields = ("name",)
    ordering = ("served_model", "name")
    actions = ("drain", "resume")

    hourly_cost = usd("hourly_cost_micro_usd", "hourly cost")

    def status(self, worker: Worker) -> str:
        return markup.badge(status_of(worker, timezone.now()))

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        context["samples"] = context["original"].samples.order_by("-ended_at")[:20]
        return super().render_change_form(request, context, *args, **kwargs)

    @admin.action(description="Drain the selected workers", permissions=["act"])
    def drain(self, request: HttpRequest, selection: QuerySet[Worker]) -> HttpResponse | None:
        workers = list(selection)
        if not is_confirmed(request):
            warnings = draining.drain_warnings(workers)
            return self.confirmation(
                request,
                workers,
                title="Drain these workers?" if len(workers) > 1 else "Drain this worker?",
                text="A drained worker finishes what it holds, and is paused until you resume it.",
                warnings=warnings,
                button="Drain anyway" if warnings else "Yes, drain",
                variant="danger" if warnings else "primary",
            )
        draining.drain(workers)
        self._report(request, workers, "Drained")
        return None

    @admin.action(description="Resume the selected workers", permissions=["act"])
    def resume(self, request: HttpRequest, selection: QuerySet[Worker]) -> None:
        workers = list(selection)
        draining.resume(workers)
        self._report(request, workers, "Resumed")

    def _report(self, request: HttpRequest, workers: list[Worker], done: str) -> None:
        for worker in workers:
            self.log_change(request, worker, f"{done}.")
        self.message_user(request, f"{done} {', '.join(map(str, workers))}.", messages.SUCCESS)
