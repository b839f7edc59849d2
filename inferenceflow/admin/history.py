"""The text of an entry in a row's history."""

from datetime import timedelta
from typing import Any

from django import forms

from billing.durations import format_duration
from billing.money import format_usd
from inferenceflow.admin.fields import UsdField


def describe_changes(form: forms.BaseForm, *, is_new: bool) -> str:
    """Each field that a saved form changed, with its old and new value."""
    if is_new:
        values = (
            f"{_label(field)} {_text(field, form.cleaned_data[field.name])}" for field in form
        )
        return f"Added with {', '.join(values)}."
    changes = [
        f"Changed {_label(field)} from {_text(field, field.initial)} "
        f"to {_text(field, form.cleaned_data[field.name])}."
        for field in form
        if field.name in form.changed_data
    ]
    return " ".join(changes) or "No fields changed."


def _label(field: forms.BoundField) -> str:
    return str(field.label).lower()


def _text(field: forms.BoundField, value: Any) -> str:
    if value in (None, ""):
        return "empty"
    if isinstance(field.field, UsdField):
        return format_usd(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return format_duration(value) if isinstance(value, timedelta) else str(value)
