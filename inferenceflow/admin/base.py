"""Base classes and helpers for the admin's pages."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from django import forms
from django.contrib import admin, messages
from django.db.models import Field, Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, reverse
from django.utils.http import url_has_allowed_host_and_scheme

from billing.money import format_usd
from inferenceflow.admin.fields import UsdField
from inferenceflow.admin.history import describe_changes
from inferenceflow.admin.repeats import acts_once

if TYPE_CHECKING:  # The theme has no types, and only the stubs make Django's classes generic.
    ThemedAdmin = admin.ModelAdmin[Any]
    TabularInline = admin.TabularInline[Any, Any]
else:
    from unfold.admin import ModelAdmin as ThemedAdmin
    from unfold.admin import TabularInline

_MONEY_SUFFIX = "_micro_usd"
_MAX_ROWS = 500  # Each row is a field of the confirmation form, and Django accepts 1,000.
_SECRET_FIELDS = {"boot_id", "cache_salt", "digest", "old_secret", "secret"}


class ModelAdmin(ThemedAdmin):
    """The base of every admin here. Each of its forms acts once, however often it is sent."""

    def get_urls(self) -> list[URLPattern]:
        patterns = super().get_urls()
        for pattern in patterns:
            pattern.callback = acts_once(pattern.callback)
        return patterns


class HistoryAdmin(ModelAdmin):
    """An admin whose history has the old and new values. Django's has only the fields' names."""

    def construct_change_message(
        self, request: HttpRequest, form: Any, formsets: Any, add: bool = False
    ) -> Any:
        return describe_changes(form, is_new=add)


class RecordAdmin(HistoryAdmin):
    """An admin for rows that services create and nobody deletes. Only `editable` fields change."""

    editable: tuple[str, ...] = ()
    empty_hint = ""  # Shown in place of an empty list.
    list_per_page = 50

    def get_fields(self, request: HttpRequest, obj: Model | None = None) -> list[Any]:
        """The form's fields. Read-only users get each `x_micro_usd` as `x`, in dollars."""
        if self.has_change_permission(request):
            return list(self.fields or ())
        return [str(field).removesuffix(_MONEY_SUFFIX) for field in self.fields or ()]

    def get_readonly_fields(self, request: HttpRequest, obj: Model | None = None) -> list[Any]:
        return [field for field in self.get_fields(request, obj) if field not in self.editable]

    def formfield_for_dbfield(
        self, db_field: "Field[Any, Any]", request: HttpRequest, **kwargs: Any
    ) -> forms.Field | None:
        if not db_field.name.endswith(_MONEY_SUFFIX):
            return super().formfield_for_dbfield(db_field, request, **kwargs)
        return UsdField(
            label=str(db_field.verbose_name).removesuffix(" micro usd").capitalize(),
            help_text=db_field.help_text,
            required=not db_field.blank,
        )

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        """Refuse filters on secrets: `?secret__startswith=` would leak one letter by letter."""
        is_secret = not _SECRET_FIELDS.isdisjoint(lookup.split("__"))
        return not is_secret and super().lookup_allowed(lookup, value, request)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return bool(self.editable) and self.has_act_permission(request)

    def has_delete_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def has_act_permission(self, request: HttpRequest) -> bool:
        """Whether the user may run actions: Django's "change" permission, even if read-only."""
        return super().has_change_permission(request)

    def save_model(self, request: HttpRequest, obj: Model, form: forms.Form, change: bool) -> None:
        # The dispatcher writes these rows too. Saving a whole one would undo its work.
        obj.save(update_fields=form.changed_data)

    def response_action(self, request: HttpRequest, queryset: Any) -> HttpResponse | None:
        """Run an action, then redirect to the page whose button started it."""
        response = super().response_action(request, queryset)
        if isinstance(response, HttpResponseRedirect):
            return HttpResponseRedirect(_return_url(request))
        return response

    def page(self, request: HttpRequest, template: str, **context: Any) -> TemplateResponse:
        context = {**self.admin_site.each_context(request), "opts": self.opts, **context}
        return TemplateResponse(request, f"admin/inferenceflow/{template}.html", context)

    def confirmation(
        self, request: HttpRequest, rows: Sequence[Model], **context: Any
    ) -> TemplateResponse | None:
        """Render an action's confirmation page, which posts it again with `confirmed`."""
        if len(rows) > _MAX_ROWS:
            self.message_user(request, f"Select at most {_MAX_ROWS} at a time.", messages.ERROR)
            return None
        action = {"action": request.POST["action"], "rows": rows, "back": _return_url(request)}
        return self.page(request, "service_form", **action, **context)


class ReadOnlyInline(TabularInline):
    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission


def is_confirmed(request: HttpRequest) -> bool:
    return "confirmed" in request.POST


def may_view(request: HttpRequest, model: type[Model]) -> bool:
    return admin.site.get_model_admin(model).has_view_permission(request)


def list_url(model: type[Model]) -> str:
    return reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist")


def row_url(row: Model) -> str:
    return reverse(f"admin:{row._meta.app_label}_{row._meta.model_name}_change", args=[row.pk])


def usd(path: str, label: str, *, sortable: bool = True, empty: str = "-") -> Callable[..., str]:
    """A column or read-only field that shows micro-USD in dollars. `path` may follow relations."""

    @admin.display(description=label, ordering=path if sortable else None)
    def show(model_admin: ModelAdmin, row: Model) -> str:
        value: Any = row
        for name in path.split("__"):
            value = None if value is None else getattr(value, name)
        return empty if value is None else format_usd(value)

    return show


def _return_url(request: HttpRequest) -> str:
    back = request.POST.get("back", "")
    is_local = back.startswith("/") and url_has_allowed_host_and_scheme(back, allowed_hosts=None)
    return back if is_local else request.get_full_path()
