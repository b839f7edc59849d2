"""Template filters and tags for the admin's amounts, times and buttons."""

from datetime import datetime, timedelta
from typing import Any, cast

from django import template
from django.contrib import admin
from django.db.models import Model
from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString

from billing.money import format_usd
from inferenceflow.admin import markup
from inferenceflow.admin.base import RecordAdmin, list_url, row_url
from inferenceflow.operations.renting import display
from scheduling.policy.durations import format_duration

register = template.Library()
register.filter("badge", markup.badge)
register.filter("progress", markup.progress)
register.filter("with_code", markup.with_code)
register.filter("row_url", row_url)


@register.filter
def usd(micro_usd: int | None) -> str:
    return display.UNKNOWN if micro_usd is None else format_usd(micro_usd)


@register.filter
def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}"


@register.filter
def apart_from(one: datetime, other: datetime) -> str:
    """The time between two moments, rounded to its two largest units."""
    seconds = abs((one - other).total_seconds())
    unit = 3600 if seconds > 86400 else 60 if seconds > 3600 else 1
    return format_duration(timedelta(seconds=round(seconds / unit) * unit))


@register.filter
def from_now(moment: datetime) -> SafeString:
    now = timezone.now()
    span = apart_from(moment, now)
    text = f"in {span}" if moment > now else f"{span} ago"
    return format_html('<time title="{}">{}</time>', display.moment(moment), text)


@register.simple_tag
def gauge(part: float | None, whole: float | None = None) -> str:
    """A progress bar for `part` of `whole`, or for the fraction `part` if there is no whole."""
    if part is None:
        return "-"
    if whole is None:
        return markup.meter(part, 1, f"{part:.0%}")
    return markup.meter(part, whole, f"{part:,} of {whole:,}")


@register.inclusion_tag("admin/inferenceflow/action_button.html", takes_context=True)
def action_button(
    context: template.RequestContext, row: Model, action: str, label: str, size: str = ""
) -> dict[str, Any]:
    """A button that runs an admin action on one row. It is hidden without the permission."""
    model_admin = cast(RecordAdmin, admin.site.get_model_admin(type(row)))
    return {
        "allowed": model_admin.has_act_permission(context.request),
        "url": list_url(type(row)),
        "back": context.request.get_full_path(),
        "row": row,
        "action": action,
        "label": label,
        "size": size,
    }
