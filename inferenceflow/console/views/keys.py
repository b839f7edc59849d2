"""The tenant's API keys: listing, making and revoking them."""

from datetime import timedelta

from django import forms
from django.contrib import messages
from django.db import transaction
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone

from billing import tenants
from billing.errors import ConflictError, DomainError, LimitReachedError, NotFoundError
from billing.models import Tenant
from inferenceflow.console.access import CustomerRequest, customer_page, form_digest
from inferenceflow.sign_in import sessions
from scheduling.locks import Lock, lock

MAX_LIVE_KEYS = 10
_SHOWN_FOR = timedelta(minutes=5)  # To a form that is sent again, by a double click or a reload.


class KeyForm(forms.Form):
    name = forms.CharField(max_length=100, required=False)


@customer_page("GET", "POST")
def keys(request: CustomerRequest) -> HttpResponse:
    tenant, secret = request.customer.tenant, None
    try:
        if request.method == "POST":
            secret = _key_from_form(request)
        elif request.method == "GET" and sessions.wants_first_key(request):
            sessions.note_first_key(request)
            secret = _issue_once(tenant, "", form_digest(request, token="first"))
    except DomainError as error:
        messages.error(request, str(error))
    context = {
        "secret": secret,
        "keys": tenant.keys.filter(revoked_at=None).order_by("-pk"),
        "max_keys": MAX_LIVE_KEYS,
        "base_url": request.build_absolute_uri("/v1"),
    }
    return render(request, "console/keys.html", context)


@customer_page("GET", "POST")
def revoke(request: CustomerRequest, key_id: int) -> HttpResponse:
    key = request.customer.tenant.keys.filter(pk=key_id).first()
    if key is None:
        raise NotFoundError("There is no such key.")
    if request.method != "POST" and not key.revoked_at:
        return render(request, "console/revoke.html", {"key": key})
    tenants.revoke_key(key)
    messages.success(request, f"The key {key} is revoked.")
    return redirect("console:keys")


def _key_from_form(request: CustomerRequest) -> str:
    form = KeyForm(request.POST)
    if not form.is_valid():
        raise DomainError("A key's name is text of at most 100 characters.")
    name = form.cleaned_data["name"]
    return _issue_once(request.customer.tenant, name, form_digest(request, name))


@transaction.atomic
def _issue_once(tenant: Tenant, name: str, digest: str) -> str:
    """Issue the key that a form stands for. Its secret is derived, so it can be shown to the
    second click too without ever being stored."""
    lock(Lock.SUBMISSION, tenant.pk)
    secret = tenants.secret_from(bytes.fromhex(digest))
    if key := tenants.key_with(secret):
        if key.revoked_at or key.created_at < timezone.now() - _SHOWN_FOR:
            raise ConflictError(f"This form made the key {key} before. It is not shown again.")
        return secret
    if tenant.keys.filter(revoked_at=None).count() >= MAX_LIVE_KEYS:
        raise LimitReachedError(f"No key was made: you may have {MAX_LIVE_KEYS}.")
    return tenants.issue_key(tenant, name=name, secret=secret)
