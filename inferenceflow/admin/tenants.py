from typing import Any, cast

from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from billing import tenants
from billing.errors import DomainError
from billing.models import ApiKey, Tenant
from inferenceflow.admin.base import ModelAdmin, RecordAdmin, usd
from inferenceflow.admin.fields import UsdField


class IssuingForm(forms.Form):
    def issue(self) -> str:
        """Create what the form describes, and return the new key's secret."""
        raise NotImplementedError


class NewTenantForm(IssuingForm):
    name = forms.CharField(max_length=200)
    credit = UsdField(label="Opening credit (USD)", required=False)

    @transaction.atomic
    def issue(self) -> str:
        name, credit = self.cleaned_data["name"], self.cleaned_data["credit"]
        return tenants.issue_key(tenants.create_tenant(name, credit_micro_usd=credit or 0))


class NewKeyForm(IssuingForm):
    tenant = forms.ModelChoiceField(Tenant.objects.order_by("name"))
    name = forms.CharField(max_length=200, required=False, help_text="What the key is for.")

    def issue(self) -> str:
        return tenants.issue_key(self.cleaned_data["tenant"], name=self.cleaned_data["name"])


class IssuingAdmin(RecordAdmin):
    """Its add page ends by showing a new key's secret."""

    add_form: type[IssuingForm]

    def added(self, key: ApiKey) -> ApiKey | Tenant:
        return key

    def has_add_permission(self, request: HttpRequest) -> bool:
        return ModelAdmin.has_add_permission(self, request)

    def add_view(
        self, request: HttpRequest, form_url: str = "", extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        if not self.has_add_permission(request):
            raise PermissionDenied
        form = self.add_form(request.POST or None)
        if form.is_valid():
            try:
                return self._show_secret(request, form.issue())
            except DomainError as error:
                form.add_error(None, str(error))
        return self.form_page(request, form, title=f"Add {self.opts.verbose_name}", button="Create")

    def _show_secret(self, request: HttpRequest, secret: str) -> HttpResponse:
        key = cast(ApiKey, tenants.authenticate(secret))
        self.log_addition(request, self.added(key), [{"added": {}}])
        # A page and not a message, which would pass through a cookie or the session table.
        return self.page(request, "new_key", title=f"New API key for {key.tenant}", secret=secret)


@admin.register(Tenant)
class TenantAdmin(IssuingAdmin):
    add_form = NewTenantForm
    editable = ("name", "weight", "max_concurrent_requests")
    fields = (*editable, "wallet", "available", "held", "created_at")
    list_display = (*editable, "available", "held", "created_at")
    list_select_related = ("wallet",)
    search_fields = ("name",)
    ordering = ("name",)

    available = usd("wallet__available_micro_usd", "available")
    held = usd("wallet__held_micro_usd", "held")

    def added(self, key: ApiKey) -> Tenant:
        return key.tenant


@admin.register(ApiKey)
class ApiKeyAdmin(IssuingAdmin):
    add_form = NewKeyForm
    editable = ("name",)
    fields = ("hint", "tenant", "name", "created_at", "revoked_at")
    list_display = fields
    list_filter = (("revoked_at", admin.EmptyFieldListFilter),)
    search_fields = ("tenant__name", "name", "hint")
    actions = ("revoke",)

    @admin.action(description="Revoke the selected keys", permissions=["act"])
    def revoke(self, request: HttpRequest, keys: QuerySet[ApiKey]) -> None:
        live = list(keys.filter(revoked_at=None))
        for key in live:
            tenants.revoke_key(key)
            self.log_change(request, key, "Revoked.")
        self.message_user(request, f"Revoked {len(live)} key(s). Their jobs go on.")
