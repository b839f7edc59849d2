"""What every page of the console needs: a signed-in customer, and forms that act once."""

import functools
import secrets
from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponseBase, HttpResponseRedirect
from django.urls import reverse
from django.utils.crypto import salted_hmac
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods

from billing.errors import DomainError
from inferenceflow.console import errors
from inferenceflow.sign_in import sessions
from inferenceflow.sign_in.sessions import Customer

View = Callable[..., HttpResponseBase]
SESSION_ENDED = "Your session has ended, so nothing was changed. Sign in, and try again."


class CustomerRequest(HttpRequest):
    customer: Customer


def customer_page(*methods: str) -> Callable[[View], View]:
    """Decorate a view that needs a customer. A `DomainError` that it raises becomes a page."""

    def decorate(view: View) -> View:
        @never_cache
        @require_http_methods([*methods, "HEAD"] if "GET" in methods else list(methods))
        @functools.wraps(view)
        def page(request: CustomerRequest, **kwargs: Any) -> HttpResponseBase:
            if (customer := sessions.customer_of(request)) is None:
                return _to_sign_in(request)
            request.customer = customer
            try:
                return view(request, **kwargs)
            except DomainError as error:
                return errors.refusal(request, error)

        return page

    return decorate


def form_digest(request: CustomerRequest, *parts: object, token: str = "") -> str:
    """64 hex digits that are the same each time that this form is sent, and that nobody can guess.

    What a form creates is named after them, so the second click finds what the first one made.
    `parts` say what the form asks for: if it is edited and sent again, it is another request.
    """
    token = token or request.POST.get("form_token") or secrets.token_hex()
    value = ascii([request.session.session_key, request.path_info, token, *parts])
    return salted_hmac("inferenceflow.console.form", value, algorithm="sha256").hexdigest()


def _to_sign_in(request: HttpRequest) -> HttpResponseBase:
    if errors.is_from_sdk(request):
        return errors.not_found(request, LookupError())
    page = request.get_full_path()
    if request.method == "POST":
        messages.error(request, SESSION_ENDED)
        origin = request.build_absolute_uri("/").removesuffix("/")
        page = request.headers.get("Referer", "/").removeprefix(origin)
    return HttpResponseRedirect(reverse("console:sign-in", query={"next": page}))
