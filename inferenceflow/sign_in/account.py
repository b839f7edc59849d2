"""A customer's account page, with the wallet and API keys. A customer is not a Django user."""

from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST, require_safe

from billing import tenants
from billing.models import Tenant
from billing.money import format_usd
from inferenceflow.sign_in.models import Identity

MAX_LIVE_KEYS = 10
_IDENTITY = "sign_in_identity"
# A session flag. The page creates the key as it shows it, so the session never holds a secret,
# and a reload creates no second key.
_WANTS_KEY = "sign_in_wants_key"


def require_beta() -> None:
    if not settings.PUBLIC_BETA_ENABLED:
        raise Http404


def open_session(request: HttpRequest, identity: Identity) -> None:
    request.session.flush()  # Otherwise this would extend an operator's session unchecked.
    request.session[_IDENTITY] = identity.pk
    request.session[_WANTS_KEY] = bool(identity.tenant and not identity.tenant.keys.exists())


@require_safe
@never_cache
def page(request: HttpRequest) -> HttpResponse:
    if not (tenant := _tenant(request)):
        return render(request, "sign_in/welcome.html")
    keys = tenant.keys.filter(revoked_at=None).order_by("-pk")
    is_due = request.session.pop(_WANTS_KEY, False) and keys.count() < MAX_LIVE_KEYS
    context = {
        "tenant": tenant,
        "secret": tenants.issue_key(tenant) if is_due else None,
        "keys": keys,
        "max_keys": MAX_LIVE_KEYS,
        "base_url": request.build_absolute_uri("/v1"),
        "available": format_usd(tenant.wallet.available_micro_usd),
        "takes_cards": settings.STRIPE_ENABLED,
    }
    return render(request, "sign_in/account.html", context)


@require_POST
def new_key(request: HttpRequest) -> HttpResponse:
    if _tenant(request):
        request.session[_WANTS_KEY] = True
    return redirect("sign_in:account")


@require_POST
def revoke_key(request: HttpRequest, key_id: int) -> HttpResponse:
    if tenant := _tenant(request):
        tenants.revoke_key(get_object_or_404(tenant.keys, pk=key_id))
    return redirect("sign_in:account")


@require_POST
def sign_out(request: HttpRequest) -> HttpResponse:
    request.session.flush()
    return redirect("sign_in:account")


def _tenant(request: HttpRequest) -> Tenant | None:
    require_beta()
    identities = Identity.objects.select_related("tenant__wallet").filter(is_blocked=False)
    identity = identities.filter(pk=request.session.get(_IDENTITY, 0)).first()
    return identity.tenant if identity else None
