"""Admin pages for served models and their rates."""

from datetime import timedelta
from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest
from unfold.widgets import UnfoldAdminSelectWidget

from billing.errors import DomainError
from billing.models import Rate
from billing.money import format_usd
from inferenceflow.admin.base import HistoryAdmin, ReadOnlyInline, RecordAdmin, usd
from inferenceflow.admin.fields import UsdField, WindowField
from inferenceflow.admin.markup import with_code
from inferenceflow.admin.tags import from_now
from scheduling.catalog.chats import describe_chats
from scheduling.fleet.slots import check_override
from scheduling.fleet.workers import ready_workers
from scheduling.models import ModelRevision, ServedModel
from scheduling.policy.durations import format_duration


class RevisionInline(ReadOnlyInline):
    model = ModelRevision
    fields = ("revision", "tokenizer_revision", "context_length", "is_current", "created_at")
    ordering = ("-created_at",)


class ServedModelForm(forms.ModelForm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if field := self.fields.get("adaptive_slots"):  # Django calls the empty choice "Unknown".
            field.widget.choices = [("unknown", "As the setting says"), *field.widget.choices[1:]]

    def clean_default_output_limit(self) -> int:
        limit: int = self.cleaned_data["default_output_limit"]
        context = self.instance.current_revision.context_length
        if limit >= context:
            raise forms.ValidationError(f"It must be less than the context of {context:,} tokens.")
        return limit

    def clean(self) -> None:
        super().clean()
        fields = self.cleaned_data
        try:
            check_override(fixed=fields.get("fixed_slots"), adaptive=fields.get("adaptive_slots"))
        except DomainError as error:
            raise forms.ValidationError({"fixed_slots": str(error)}) from error


@admin.register(ServedModel)
class ServedModelAdmin(RecordAdmin):
    """Edits served models. Only `register_model` adds one, since that needs the model hub."""

    empty_hint = "Register one with `inferenceflow register_model Qwen/Qwen3-4B`."
    form = ServedModelForm
    editable = (
        "accepts_jobs",
        "hourly_cost_micro_usd",
        "default_output_limit",
        "thinks_by_default",
        "fixed_slots",
        "adaptive_slots",
        "reorders_requests",
        "runs_repeats_once",
        "trace_requests",
    )
    of_adapters = ("accepts_jobs", "default_output_limit", "thinks_by_default")
    list_display = ("name", "workers_ready", "accepts_jobs", "hourly_cost", "advice")
    fields = ("name", "current_revision", "chats", "workers_ready", "advice", "planned", *editable)
    search_fields = ("name",)
    inlines = (RevisionInline,)

    hourly_cost = usd("hourly_cost_micro_usd", "a worker, an hour", empty="unknown")

    def get_queryset(self, request: HttpRequest) -> QuerySet[ServedModel]:
        own = Count("workers", filter=Q(workers__in=ready_workers()))
        of_base = Count("base__workers", filter=Q(base__workers__in=ready_workers()))
        models = ServedModel.objects.select_related("recommendation")
        return models.annotate(ready=own + of_base).order_by("name")

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        """An adapter is scheduled by its base's settings."""
        if obj and obj.base:
            return ["name", "base", "current_adapter", "chats", "workers_ready", *self.of_adapters]
        return super().get_fields(request, obj)

    def workers_ready(self, model: Any) -> int:
        return int(model.ready)

    def chats(self, model: ServedModel) -> str:
        return with_code(describe_chats(model.current_revision, model) or "-")

    @admin.display(description="planner's advice")
    def advice(self, model: ServedModel) -> str:
        return with_code(getattr(model, "recommendation", "-"))

    def planned(self, model: ServedModel) -> str:
        advice = getattr(model, "recommendation", None)
        return from_now(advice.made_at) if advice else "-"


def _model_names() -> list[tuple[str, str]]:
    return [(name, name) for name in ServedModel.objects.values_list("name", flat=True)]


def _check_rate(micro_usd: int) -> None:
    if micro_usd > Rate.MAX:
        raise forms.ValidationError(f"A rate is at most {format_usd(Rate.MAX)}.")


class RateForm(forms.ModelForm):  # type: ignore[type-arg]
    model_name = forms.ChoiceField(
        label="Served model", choices=_model_names, widget=UnfoldAdminSelectWidget
    )
    window = WindowField(help_text="Such as 1h. A job takes the longest tier within its window.")
    input_rate = UsdField(help_text="USD for a million input tokens.", validators=[_check_rate])
    output_rate = UsdField(help_text="USD for a million output tokens.", validators=[_check_rate])

    def clean_window(self) -> timedelta:
        window: timedelta = self.cleaned_data["window"]
        if not window:
            raise forms.ValidationError("A rate's window is at least 1s.")
        return window


@admin.register(Rate)
class RateAdmin(HistoryAdmin):
    empty_hint = "A model gets three tiers when it is registered."
    form = RateForm
    list_display = ("model_name", "tier", "input", "output")
    list_filter = ("model_name",)

    input = usd("input_rate", "a million input tokens")
    output = usd("output_rate", "a million output tokens")

    @admin.display(ordering="window")
    def tier(self, rate: Rate) -> str:
        return format_duration(rate.window)
