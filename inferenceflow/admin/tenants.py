"""Admin pages for tenants and their API keys."""

from datetime import timedelta
from typing import Any, cast

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils import timezone
from unfold.widgets import UnfoldAdminIntegerFieldWidget, UnfoldAdminSelectWidget

from billing import tenants
from billing.errors import DomainError
from billing.models import ApiKey, Tenant
from inferenceflow.admin.base import ModelAdmin, RecordAdmin, is_confirmed, list_url, usd
from inferenceflow.admin.fields import TextField, UsdField
from inferenceflow.admin.repeats import form_digest

_SHOWN_FOR = timedelta(minutes=5)  # A repeat of the form shows its key for this long.


class IssuingForm(forms.Form):
    def issue(self, secret: str) -> None:
        """Create what the form describes, with a key that has this secret."""
        raise NotImplementedError


class NewTenantForm(IssuingForm):
    name = TextField(max_length=200)
    credit = UsdField(label="Opening credit (USD)", required=False)
    allowance = UsdField(
        label="Monthly allowance (USD)", required=False, help_text="For an internal team."
    )
    weight = forms.IntegerField(
        min_value=1,
        max_value=2**31 - 1,
        initial=1,
        required=False,
        widget=UnfoldAdminIntegerFieldWidget,
        help_text=Tenant._meta.get_field("weight").help_text,
    )

    @transaction.atomic
    def issue(self, secret: str) -> None:
        given = self.cleaned_data
        tenant = tenants.create_tenant(
            given["name"],
            credit_micro_usd=given["credit"] or 0,
            monthly_allowance_micro_usd=given["allowance"] or 0,
            weight=given["weight"] or 1,
        )
        tenants.issue_key(tenant, secret=secret)


class NewKeyForm(IssuingForm):
    tenant = forms.ModelChoiceField(Tenant.objects.order_by("name"), widget=UnfoldAdminSelectWidget)
    name = TextField(max_length=200, required=False, help_text="What the key is for.")

    def issue(self, secret: str) -> None:
        given = self.cleaned_data
        tenants.issue_key(given["tenant"], name=given["name"], secret=secret)


class IssuingAdmin(RecordAdmin):
    """An admin whose add page issues an API key, and shows its secret once."""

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
                return self._issue(request, form)
            except DomainError as error:
                form.add_error(None, str(error))
        title, back = f"Add {self.opts.verbose_name}", list_url(self.model)
        return self.page(
            request, "service_form", form=form, title=title, back=back, button="Create"
        )

    def _issue(self, request: HttpRequest, form: IssuingForm) -> HttpResponse:
        # Derived from the form, so that a repeat finds and shows the same key, and none is stored.
        secret = tenants.secret_from(form_digest(request, "API key"))
        if (key := tenants.key_with(secret)) is None:
            form.issue(secret)
            key = cast(ApiKey, tenants.key_with(secret))
            self.log_addition(request, self.added(key), [{"added": {}}])
        elif key.revoked_at or timezone.now() - key.created_at > _SHOWN_FOR:
            text = f"This form has already issued the key {key}, which cannot be shown again."
            self.message_user(request, text, messages.WARNING)
            return HttpResponseRedirect(list_url(self.model))
        # Render a page: a Django message would put the secret in a cookie or the session table.
        return self.page(request, "new_key", title=f"New API key for {key.tenant}", secret=secret)


@admin.register(Tenant)
class TenantAdmin(IssuingAdmin):
    add_form = NewTenantForm
    empty_hint = "A tenant is a customer or a team. Add one to get its first API key."
    editable = ("name", "weight", "monthly_allowance_micro_usd", "max_concurrent_requests")
    fields = (*editable, "wallet", "available", "held", "internal_use", "created_at")
    list_display = ("name", "available", "held", "monthly_allowance", "weight", "created_at")
    list_select_related = ("wallet",)
    search_fields = ("name",)
    ordering = ("name",)

    available = usd("wallet__available_micro_usd", "available")
    held = usd("wallet__held_micro_usd", "held")
    monthly_allowance = usd("monthly_allowance_micro_usd", "monthly allowance")

    def added(self, key: ApiKey) -> Tenant:
        return key.tenant


@admin.register(ApiKey)
class ApiKeyAdmin(IssuingAdmin):
    add_form = NewKeyForm
    empty_hint = "A new tenant comes with its first key."
    editable = ("name",)
    fields = ("hint", "tenant", "name", "created_at", "revoked_at")
    list_display = fields
    list_filter = (("revoked_at", admin.EmptyFieldListFilter),)
    search_fields = ("tenant__name", "name", "hint")
    actions = ("revoke",)

    @admin.action(description="Revoke the selected keys", permissions=["act"])
    def revoke(self, request: HttpRequest, selection: QuerySet[ApiKey]) -> HttpResponse | None:
        keys = list(selection.filter(revoked_at=None))
        if not keys:
            self.message_user(request, "Those keys are revoked already.", messages.WARNING)
            return None
        if not is_confirmed(request):
            return self.confirmation(
                request,
                keys,
                title="Revoke these keys?" if len(keys) > 1 else "Revoke this key?",
                text="A revoked key is refused at once, and permanently. Its jobs continue.",
                button="Yes, revoke",
                variant="danger",
            )
        for key in keys:
            tenants.revoke_key(key)
            self.log_change(request, key, "Revoked.")
        self.message_user(request, f"Revoked {', '.join(map(str, keys))}.", messages.SUCCESS)
        return None
