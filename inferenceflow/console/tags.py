"""Template tags of the console. It also uses the admin's filters for amounts and times."""

import secrets
from datetime import datetime, timedelta

from django import template
from django.middleware.csrf import get_token
from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString

from billing.money import format_usd
from scheduling.models import Job
from scheduling.policy.durations import format_duration

register = template.Library()


@register.simple_tag(takes_context=True)
def form_tokens(context: template.RequestContext) -> SafeString:
    """A form's hidden fields: Django's CSRF token, and the token for `access.form_digest`."""
    return format_html(
        '<input type="hidden" name="csrfmiddlewaretoken" value="{}">'
        '<input type="hidden" name="form_token" value="{}">',
        get_token(context.request),
        secrets.token_urlsafe(32),
    )


@register.simple_tag
def icon(name: str) -> SafeString:
    """A Material Symbols icon. The stylesheet draws it, so its name is not part of the text."""
    return format_html('<i data-icon="{}" aria-hidden="true"></i>', name)


@register.filter
def change(micro_usd: int) -> str:
    return f"{'+' if micro_usd > 0 else ''}{format_usd(micro_usd)}" if micro_usd else ""


@register.filter
def purpose(reference: str) -> str:
    """What a hold was for. A rolling job's id would mean nothing to its tenant."""
    return "Single requests" if reference.startswith(Job.ROLLING_PREFIX) else reference


@register.filter
def predicted(moment: datetime) -> str:
    """The time until a predicted moment, no more exactly than a prediction deserves."""
    seconds = (moment - timezone.now()).total_seconds()
    if seconds < 1:
        return "in a moment"
    unit = 3600 if seconds > 86400 else 60 if seconds > 120 else 1
    return f"in {format_duration(timedelta(seconds=round(seconds / unit) * unit))}"
