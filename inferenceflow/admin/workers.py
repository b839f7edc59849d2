from django.contrib import admin
from django.template.loader import render_to_string
from django.utils import timezone

from inferenceflow.admin.base import RecordAdmin
from scheduling.fleet.workers import is_silent
from scheduling.models import Worker
from workers.messages import WorkerState


@admin.register(Worker)
class WorkerAdmin(RecordAdmin):
    editable = ("paused",)
    list_display = ("name", "served_model", "status", "paused", "slots", "hardware", "last_seen_at")
    # Never `boot_id`, by which the worker's reports are recognised.
    fields = (
        *list_display,
        "started_at",
        "generation",
        "revision",
        "engine",
        "slot_policy",
        "configured_slots",
        "reported_slots",
        "latest_samples",
    )
    list_filter = ("served_model", "paused")
    search_fields = ("name",)
    ordering = ("served_model", "name")

    def status(self, worker: Worker) -> str:
        stopped = worker.state == WorkerState.STOPPED.value
        return "silent" if not stopped and is_silent(worker, timezone.now()) else worker.state

    def latest_samples(self, worker: Worker) -> str:
        samples = worker.samples.order_by("-ended_at")[:20]
        return render_to_string("admin/inferenceflow/samples.html", {"samples": samples})
