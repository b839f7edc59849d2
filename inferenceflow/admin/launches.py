"""A read-only admin page for the workers that `autoscale` has launched."""

from django.contrib import admin

from inferenceflow.admin.base import RecordAdmin
from scheduling.models import Launch


@admin.register(Launch)
class LaunchAdmin(RecordAdmin):
    empty_hint = "`inferenceflow autoscale` has started no worker."
    list_display = ("worker_name", "revision", "launcher", "state", "created_at", "end_reason")
    fields = (*list_display, "reason", "name", "external_id", "ready_at", "ended_at", "failed")
    list_filter = ("state", "failed")
    list_select_related = ("revision__served_model",)
    ordering = ("-pk",)
    search_fields = ("name", "worker_name", "external_id")
