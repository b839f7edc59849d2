"""Signing in to the console with an API key, and signing out."""

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_http_methods, require_POST

from billing.errors import DomainError
from inferenceflow.sign_in import sessions
from inferenceflow.sign_in.views import next_page


@never_cache
@sensitive_post_parameters("key")
@require_http_methods(["GET", "HEAD", "POST"])
def sign_in(request: HttpRequest) -> HttpResponse:
    context = {"has_sso": settings.PUBLIC_BETA_ENABLED, "next": next_page(request, "/")}
    if request.method == "POST":
        try:
            sessions.open_for_key(request, _pasted_key(request.POST.get("key", "")))
        except DomainError as error:
            return render(request, "console/sign_in.html", context | {"error": error})
    if sessions.customer_of(request):
        return redirect(context["next"])
    return render(request, "console/sign_in.html", context)


@require_POST
def sign_out(request: HttpRequest) -> HttpResponse:
    sessions.close(request)
    return redirect("console:sign-in")


def _pasted_key(text: str) -> str:
    """The key alone, if it was pasted with the rest of its line: `OPENAI_API_KEY="sk-…"`."""
    return text.rpartition("=")[2].strip().strip("'\"")
