"""Admin pages for served models and their rates."""

from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest
from django.utils.timesince import timesince
from unfold.widgets import UnfoldAdminSelectWidget

from billing.errors import DomainError
from billing.models import Rate
from billing.money import format_usd
from inferenceflow.admin.base import ModelAdmin, ReadOnlyInline, RecordAdmin, usd
from inferenceflow.admin.fields import UsdField, WindowField
from scheduling.catalog.chats import describe_chats
from scheduling.fleet.slots import check_override
from scheduling.fleet.workers import ready_workers
from scheduling.models import ModelRevision, Recommendation, ServedModel
from scheduling.policy.durations import format_duration


class RevisionInline(ReadOnlyInline):
    model = ModelRevision
    fields = ("revision", "tokenizer_revision", "context_length", "is_current", "created_at")
    ordering = ("-created_at",)


class ServedModelForm(forms.ModelForm):  # type: ignore[type-arg]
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
    list_display = ("name", "workers_ready", "accepts_jobs", "hourly_cost", "advice")
    fields = ("name", "current_revision", "chats", "workers_ready", "advice", "planned", *editable)
    search_fields = ("name",)
    inlines = (RevisionInline,)

    hourly_cost = usd("hourly_cost_micro_usd", "a worker, an hour", empty="unknown")

    def get_queryset(self, request: HttpRequest) -> QuerySet[ServedModel]:
        ready = Count("workers", filter=Q(workers__in=ready_workers()))
        models = ServedModel.objects.select_related("recommendation")
        return models.annotate(ready=ready).order_by("name")

    def workers_ready(self, model: Any) -> int:
        return int(model.ready)

    def chats(self, model: ServedModel) -> str | None:
        return describe_chats(model.current_revision)

    @admin.display(description="planner's advice")
    def advice(self, model: ServedModel) -> Recommendation | None:
        return getattr(model, "recommendation", None)

    def planned(self, model: ServedModel) -> str | None:
        advice = self.advice(model)
        return f"{timesince(advice.made_at)} ago" if advice else None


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


@admin.register(Rate)
class RateAdmin(ModelAdmin):
    empty_hint = "A model gets three tiers when it is registered."
    form = RateForm
    list_display = ("model_name", "tier", "input", "output")
    list_filter = ("model_name",)

    input = usd("input_rate", "a million input tokens")
    output = usd("output_rate", "a million output tokens")

    @admin.display(ordering="window")
    def tier(self, rate: Rate) -> str:
        return format_duration(rate.window)
