"""Themed form fields that parse and format amounts and durations as the commands do."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from django import forms
from unfold.widgets import UnfoldAdminTextInputWidget

from billing.errors import DomainError
from billing.money import format_usd, parse_usd
from scheduling.policy.durations import format_duration, parse_duration

T = TypeVar("T")


class TextField(forms.CharField):
    widget = UnfoldAdminTextInputWidget


class UsdField(forms.Field):
    """An amount that is entered in dollars and cleaned to micro-USD."""

    widget = UnfoldAdminTextInputWidget

    def to_python(self, value: str | None) -> int | None:
        return _parse(parse_usd, value)

    def prepare_value(self, value: Any) -> Any:
        return format_usd(value)[1:].replace(",", "") if isinstance(value, int) else value


class WindowField(forms.Field):
    widget = UnfoldAdminTextInputWidget

    def to_python(self, value: str | None) -> timedelta | None:
        return _parse(parse_duration, value)

    def prepare_value(self, value: Any) -> Any:
        return format_duration(value) if isinstance(value, timedelta) else value


def _parse(parse: Callable[[str], T], text: str | None) -> T | None:
    try:
        return parse(text.strip()) if text else None
    except DomainError as error:
        raise forms.ValidationError(str(error)) from None
