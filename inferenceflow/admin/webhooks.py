from django.contrib import admin

from inferenceflow.admin.base import RecordAdmin
from inferenceflow.models import Delivery, WebhookEndpoint


@admin.register(WebhookEndpoint)
class WebhookEndpointAdmin(RecordAdmin):
    empty_hint = "Tenants add their own, through the API."
    list_display = ("public_id", "tenant", "name", "last_error", "disabled_at", "deleted_at")
    fields = (*list_display, "url", "event_types", "created_at")
    search_fields = ("public_id", "tenant__name")


@admin.register(Delivery)
class DeliveryAdmin(RecordAdmin):
    empty_hint = "One appears when a job ends, if its tenant has a webhook endpoint."
    fields = list_display = (
        "event_id",
        "endpoint",
        "event_type",
        "batch_id",
        "attempts",
        "delivered_at",
        "next_attempt_at",
        "last_error",
    )
    list_filter = (("delivered_at", admin.EmptyFieldListFilter),)
    search_fields = ("batch_id", "endpoint__public_id", "endpoint__tenant__name")
