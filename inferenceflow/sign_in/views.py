"""Views that redirect to the OIDC provider and handle its callback."""

import logging
from datetime import timedelta

from django.conf import settings
from django.contrib.auth import login
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET

from billing.errors import DomainError, UpstreamError
from inferenceflow.sign_in import identities, provider, sessions

logger = logging.getLogger(__name__)

# The provider is asked only at sign-in, so a user whom it removes keeps access for this long.
# A timedelta is a fixed expiry. Seconds would restart with each change to the session.
SESSION_LIFETIME = timedelta(hours=8)
_ADMIN_PAGE = "sign_in_admin_page"  # Session key: an operator's next page. Unset for customers.
_CONSOLE_PAGE = "sign_in_console_page"


def next_page(request: HttpRequest, default: str) -> str:
    """The page that `?next=` names, if it is on this site."""
    page = request.GET.get("next", "")
    is_local = page.startswith("/") and url_has_allowed_host_and_scheme(page, None)
    return page if is_local and page.isprintable() else default


@require_GET
@never_cache
def as_operator(request: HttpRequest) -> HttpResponse:
    request.session[_ADMIN_PAGE] = next_page(request, reverse("admin:index"))
    return _start(request)


@require_GET
@never_cache
def as_customer(request: HttpRequest) -> HttpResponse:
    _require_beta()
    request.session.pop(_ADMIN_PAGE, None)
    request.session[_CONSOLE_PAGE] = next_page(request, "/")
    return _start(request)


@require_GET
@never_cache
def callback(request: HttpRequest) -> HttpResponse:
    if not settings.OIDC_ISSUER:
        raise Http404
    console_page = request.session.get(_CONSOLE_PAGE, "/")
    try:
        person = provider.returning_person(request)
        if page := request.session.get(_ADMIN_PAGE):
            login(request, identities.admit_operator(person))
        else:
            _require_beta()
            sessions.open_for_identity(request, identities.admit_customer(person))
    except DomainError as error:
        return _error_page(request, error)
    request.session.set_expiry(SESSION_LIFETIME)
    logger.info("subject %r signed in as %s", person.subject, "operator" if page else "customer")
    return redirect(page or ("console:keys" if sessions.wants_first_key(request) else console_page))


def _require_beta() -> None:
    if not settings.PUBLIC_BETA_ENABLED:
        raise Http404


def _start(request: HttpRequest) -> HttpResponse:
    try:
        if not settings.OIDC_ISSUER:
            raise UpstreamError("Sign-in is not set up: the operator has yet to set OIDC_ISSUER.")
        return provider.send_to_provider(request)
    except DomainError as error:
        return _error_page(request, error)


def _error_page(request: HttpRequest, error: DomainError) -> HttpResponse:
    is_customer = settings.PUBLIC_BETA_ENABLED and _ADMIN_PAGE not in request.session
    back = reverse("console:sign-in" if is_customer else "admin:index")
    status = {identities.NotAllowedError: 403, UpstreamError: 502}.get(type(error), 400)
    return render(request, "sign_in/refusal.html", {"reason": error, "back": back}, status=status)
