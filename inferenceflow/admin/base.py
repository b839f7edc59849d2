"""What the admin's pages share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from django import forms
from django.contrib import admin
from django.contrib.admin.helpers import AdminForm
from django.db.models import Model
from django.http import HttpRequest
from django.template.response import TemplateResponse

from billing.money import format_usd

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
    TabularInline = admin.TabularInline[Any, Any]
else:  # Only the stubs make these generic.
    ModelAdmin, TabularInline = admin.ModelAdmin, admin.TabularInline


class RecordAdmin(ModelAdmin):
    """For rows that services create and nobody deletes. Only the `editable` fields can change."""

    editable: tuple[str, ...] = ()

    def get_readonly_fields(self, request: HttpRequest, obj: Model | None = None) -> list[Any]:
        return [field for field in self.fields or () if field not in self.editable]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return bool(self.editable) and self.has_act_permission(request)

    def has_delete_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def has_act_permission(self, request: HttpRequest) -> bool:
        """Actions need Django's "change" permission, also where no field can be edited."""
        return super().has_change_permission(request)

    def save_model(self, request: HttpRequest, obj: Model, form: forms.Form, change: bool) -> None:
        # The dispatcher writes these rows too. Saving a whole one would undo its work.
        obj.save(update_fields=form.changed_data)

    def page(self, request: HttpRequest, template: str, **context: Any) -> TemplateResponse:
        context = {**self.admin_site.each_context(request), "opts": self.opts, **context}
        return TemplateResponse(request, f"admin/inferenceflow/{template}.html", context)

    def form_page(self, request: HttpRequest, form: forms.Form, **context: Any) -> TemplateResponse:
        """Asks for the arguments of a service."""
        visible = [field.name for field in form.visible_fields()]
        layout = AdminForm(form, [(None, {"fields": visible})], {})  # type: ignore[arg-type]
        return self.page(request, "service_form", form=form, layout=layout, **context)


def usd(path: str, label: str, *, sortable: bool = True) -> Callable[..., str]:
    """A column or read-only field that shows micro-USD in dollars. `path` may follow relations."""

    @admin.display(description=label, ordering=path if sortable else None)
    def show(model_admin: ModelAdmin, row: Model) -> str:
        value: Any = row
        for name in path.split("__"):
            value = None if value is None else getattr(value, name)
        return "-" if value is None else format_usd(value)

    return show
