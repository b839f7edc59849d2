from django.contrib import admin
from django.utils.html import format_html_join

from inferenceflow.admin.base import RecordAdmin
from inferenceflow.models import BookCheck


@admin.register(BookCheck)
class BookCheckAdmin(RecordAdmin):
    empty_hint = "Beat reconciles soon after it starts, or run `inferenceflow reconcile` now."
    fields = list_display = ("checked_at", "mismatch_count", "findings")

    def findings(self, check: BookCheck) -> str:
        rows = ((sentence,) for sentence in check.mismatches)
        return format_html_join("", "{}<br>", rows) or "The books balance."
