"""Read-only admin pages for rented instances and watchdog findings."""

from django.contrib import admin
from django.utils import timezone

from inferenceflow.admin import markup
from inferenceflow.admin.base import RecordAdmin, usd
from inferenceflow.operations.renting import display
from providers.models import Finding, Instance


@admin.register(Instance)
class InstanceAdmin(RecordAdmin):
    empty_hint = "Nothing has been rented. `inferenceflow offers` lists what could be."
    list_display = (
        "name",
        "status",
        "model_name",
        "gpu",
        "estimated_spend",
        "budget",
        "created_at",
        "end_reason",
    )
    fields = (
        *list_display,
        "pod",
        "offer_id",
        "image",
        "disk_gb",
        "hourly",
        "storage_hourly",
        "expires_at",
        "ready_at",
        "busy_at",
        "gone_at",
    )
    list_filter = ("state",)
    search_fields = ("name", "provider_id")

    budget = usd("budget_micro_usd", "budget")
    hourly = usd("hourly_micro_usd", "compute, an hour")
    storage_hourly = usd("storage_hourly_micro_usd", "disk, an hour")

    @admin.display(ordering="state")
    def status(self, instance: Instance) -> str:
        return markup.badge(instance.state)

    def pod(self, instance: Instance) -> str:
        return instance.provider_id or "-"

    @admin.display(description="GPU")
    def gpu(self, instance: Instance) -> str:
        return display.hardware(instance)

    def estimated_spend(self, instance: Instance) -> str:
        return display.usd(instance.spend_micro_usd(timezone.now()))


@admin.register(Finding)
class FindingAdmin(RecordAdmin):
    empty_hint = "The watchdog has found nothing wrong with a rented machine."
    list_display = fields = ("subject", "kind", "message", "first_seen_at", "last_seen_at")
    list_filter = ("kind",)
    search_fields = ("subject",)
