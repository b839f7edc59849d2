"""Status badges, progress bars and code spans, for the change lists and the templates."""

import re

from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe

from scheduling.models import Job

_TONES = {
    "good": ("completed", "ready", "active", "paid"),
    "busy": ("validating", "in_progress", "finalizing", "loading", "creating", "starting"),
    "warn": ("cancelling", "expired", "paused", "draining", "standby", "deleting"),
    "bad": ("failed", "silent", "outdated", "crashed", "mismatched"),
}
_TONE_OF = {status: tone for tone, statuses in _TONES.items() for status in statuses}


def badge(status: str) -> SafeString:
    tone = _TONE_OF.get(status, "")
    return format_html('<span class="badge {}">{}</span>', tone, status.replace("_", " "))


def with_code(text: object) -> SafeString:
    """Escape a message, and show what it has in backticks as code."""
    return mark_safe(re.sub("`(.+?)`", r"<code>\1</code>", escape(text)))


def meter(part: float, whole: float, label: str) -> SafeString:
    return format_html(
        '<span class="meter"><progress value="{}" max="{}" aria-label="{label}"></progress>'
        "<span>{label}</span></span>",
        part,
        whole or 1,
        label=label,
    )


def progress(job: Job) -> SafeString:
    label = f"{job.answered_requests:,} of {job.total_requests:,}"
    return meter(job.answered_requests, job.total_requests, label)
